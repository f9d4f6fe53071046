"""Job files: a whole experiment in TOML."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, structs

from edcap_dist.files.datasets import BUILT_IN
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
    table: TableOptions = msgspec.field(default_factory=TableOptions)
    scan: ScanOptions = msgspec.field(default_factory=ScanOptions)
    cluster: ClusterOptions = msgspec.field(default_factory=ClusterOptions)


def load_job(path: Path) -> Job:
    """The job, with its paths taken from the file's own folder."""
    job = checked(Job, read_toml(path), str(path))

    def beside(name: str) -> str:
        return str((path.parent / Path(name).expanduser()).resolve())

    def located(entry: ModelEntry) -> ModelEntry:
        if entry.file is not None:
            return structs.replace(entry, file=beside(entry.file))
        is_path = isinstance(entry.recipe, str) and not entry.recipe.isalnum()
        return structs.replace(entry, recipe=beside(str(entry.recipe))) if is_path else entry

    return structs.replace(
        job,
        data=job.data if job.data.startswith(BUILT_IN) else beside(job.data),
        output=beside(job.output),
        models={name: located(entry) for name, entry in job.models.items()},
    )
