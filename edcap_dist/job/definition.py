"""Job files: a whole experiment in TOML."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, structs

from edcap_dist.durable import is_url
from edcap_dist.files.datasets import BUILT_IN
from edcap_dist.files.models import located
from edcap_dist.files.recipes import build_estimator
from edcap_dist.files.toml_file import read_toml
from edcap_dist.options import ClusterOptions, Options, ScanOptions, TableOptions, checked


class ModelEntry(Options, frozen=True, kw_only=True):
    """Either a recipe to train (a file, a built-in name or an inline table), or a trained model's file."""

    recipe: str | dict[str, Any] | None = None
    file: str | None = None
    train_on_cluster: bool = False

    def __post_init__(self) -> None:
        if (self.recipe is None) == (self.file is None):
            raise ValueError("A model needs either `recipe` or `file`")


class Job(Options, frozen=True, kw_only=True):
    data: str
    output: str
    models: Annotated[dict[str, ModelEntry], Meta(min_length=1)]
    holdout: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    include: list[str] = msgspec.field(default_factory=list)  # further files that a submitted job needs
    table: TableOptions = msgspec.field(default_factory=TableOptions)
    scan: ScanOptions = msgspec.field(default_factory=ScanOptions)
    cluster: ClusterOptions = msgspec.field(default_factory=ClusterOptions)

    def with_inputs(self, file: Callable[[str], str], model: Callable[[str], str]) -> "Job":
        """The job with its inputs renamed. Built-in names and URLs mean the same everywhere, and stay."""

        def renamed(entry: ModelEntry) -> ModelEntry:
            if entry.file is not None:
                return entry if is_url(entry.file) else structs.replace(entry, file=model(entry.file))
            is_path = isinstance(entry.recipe, str) and not entry.recipe.isalnum()
            return structs.replace(entry, recipe=file(str(entry.recipe))) if is_path else entry

        return structs.replace(
            self,
            data=self.data if self.data.startswith(BUILT_IN) or is_url(self.data) else file(self.data),
            include=[file(name) for name in self.include],
            models={name: renamed(entry) for name, entry in self.models.items()},
        )


def read_job(path: Path) -> Job:
    """The job as it is written."""
    return checked(Job, read_toml(path), str(path))


def load_job(path: Path) -> Job:
    """The job, with its paths taken from the file's own folder."""

    def beside(name: str) -> str:
        return name if is_url(name) else str((path.parent / Path(name).expanduser()).resolve())

    job = read_job(path).with_inputs(beside, lambda name: located(name, path.parent))
    return structs.replace(job, output=beside(job.output))


def build_recipes(job: Job) -> dict[str, Any]:
    """An unfitted classifier for each model that the job trains."""
    recipes = {name: entry.recipe for name, entry in job.models.items()}
    return {name: build_estimator(recipe) for name, recipe in recipes.items() if recipe is not None}
