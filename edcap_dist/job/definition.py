"""Job files: a whole experiment in TOML."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, structs

from edcap_dist.attacks.options import AttackOptions
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import (
    ClusterOptions,
    Count,
    DiffGateOptions,
    GateOptions,
    Options,
    ScanOptions,
    TableOptions,
    checked,
)
from edcap_dist.files.contents import read_toml, user_path
from edcap_dist.files.datasets import BUILT_IN
from edcap_dist.files.models import located
from edcap_dist.files.recipes import build_estimator, keys_of, with_network
from edcap_dist.runtime.cluster import shipping
from edcap_dist.store.locations import is_url


class ModelEntry(Options, frozen=True, kw_only=True):
    recipe: str | dict[str, Any] | None = None  # to train: a file, a built-in name or an inline table
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)  # in place of the recipe's own
    file: str | None = None  # a trained model
    estimator: str | None = None  # a scikit-learn estimator, of which a copy is fitted on the job's rows
    guard: str | None = None  # an earlier model of the job, before which gates are fitted
    train_on_cluster: bool = False

    def __post_init__(self) -> None:
        if [self.recipe, self.file, self.estimator, self.guard].count(None) != 3:
            raise ValueError("A model needs either `recipe` or `file` or `estimator` or `guard`")
        if self.parameters and self.recipe is None and self.guard is None:
            raise ValueError("`parameters` are for a `recipe` or a `guard`")


class AttackEntry(AttackOptions, frozen=True, kw_only=True):
    models: Annotated[list[str], Meta(min_length=1)] | None = None  # by default, all
    surrogate: str | None = None  # one of the job's models
    on: Literal["held-out", "training"] = "held-out"  # without held-out rows, the training rows
    data: str | None = None  # rows of no class, in place of the job's


class DiffEntry(DiffGateOptions, frozen=True, kw_only=True):
    old: str  # one of the job's models
    new: str


# It becomes the name of files.
StepName = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9_-]*\Z", max_length=100)]
SCAN_TABLE = "edcap"


class Job(Options, frozen=True, kw_only=True):
    data: str
    output: str
    models: Annotated[dict[str, ModelEntry], Meta(min_length=1)]
    attacks: dict[StepName, AttackEntry] = msgspec.field(default_factory=dict)
    diffs: dict[StepName, DiffEntry] = msgspec.field(default_factory=dict)
    holdout: Annotated[float, Meta(ge=0, lt=1)] | Literal["test"] = 0.2  # "test": the images' own test part
    splits: Annotated[int, Meta(ge=1, le=1000)] = 1
    training_rows: Count | None = None
    grid: str | None = None  # a saved one, in place of the scan's cells and step
    outliers: str | None = None  # rows that every model should reject
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    include: list[str] = msgspec.field(default_factory=list)  # further files that a submitted job needs
    table: TableOptions = msgspec.field(default_factory=TableOptions)
    scan: ScanOptions = msgspec.field(default_factory=ScanOptions)
    gate: GateOptions = msgspec.field(default_factory=GateOptions)
    cluster: ClusterOptions = msgspec.field(default_factory=ClusterOptions)

    def __post_init__(self) -> None:
        if SCAN_TABLE in self.attacks:
            raise ValueError(f"`{SCAN_TABLE}` is the name of the scan's table, so no attack can have it")
        for position, (name, each) in enumerate(self.models.items()):
            if each.guard is not None and each.guard not in list(self.models)[:position]:
                raise ValueError(f"`{name}` guards `{each.guard}`, which is not one of the models before it")
        for name, entry in self.attacks.items():
            for model in [*(entry.models or ()), entry.surrogate]:
                if model is not None and model not in self.models:
                    raise ValueError(f"The attack `{name}` names `{model}`, which is not one of the models")
        for name, pair in self.diffs.items():
            for model in {pair.old, pair.new} - set(self.models):
                raise ValueError(f"The diff `{name}` names `{model}`, which is not one of the models")

    @property
    def scans(self) -> bool:
        """A job with attacks scans only if it gives a grid, an estimate, outliers, a gate or diffs."""
        grid = (self.scan.cells, self.scan.step, self.scan.spacing != "auto", self.grid)
        asked = (*grid, self.scan.estimate, self.outliers, self.gate != GateOptions(), bool(self.diffs))
        return not self.attacks or any(each not in (None, False) for each in asked)

    def with_inputs(self, file: Callable[[str], str], model: Callable[[str], str]) -> "Job":
        """The job with its inputs renamed. Built-in names and URLs mean the same everywhere, and stay."""

        def rows(name: str) -> str:
            return name if name.startswith(BUILT_IN) or is_url(name) else file(name)

        def renamed(entry: ModelEntry) -> ModelEntry:
            for key in ("file", "estimator"):
                if (name := getattr(entry, key)) is not None:
                    return entry if is_url(name) else structs.replace(entry, **{key: model(name)})
            recipe, parameters = entry.recipe, entry.parameters
            if isinstance(recipe, dict):
                recipe = with_network(recipe, model)
            elif recipe is not None and not recipe.isalnum():
                recipe = file(recipe)
            return structs.replace(entry, recipe=recipe, parameters=with_network(parameters, model))

        pip = self.cluster.pip and [
            file(each) if shipping.is_file(each) else each for each in self.cluster.pip
        ]

        return structs.replace(
            self,
            data=rows(self.data),
            grid=self.grid and rows(self.grid),
            outliers=self.outliers and rows(self.outliers),
            gate=structs.replace(self.gate, baseline=self.gate.baseline and rows(self.gate.baseline)),
            attacks={
                name: structs.replace(entry, data=entry.data and rows(entry.data))
                for name, entry in self.attacks.items()
            },
            cluster=structs.replace(self.cluster, pip=pip),
            include=[file(name) for name in self.include],
            models={name: renamed(entry) for name, entry in self.models.items()},
        )


def read_job(path: Path, quick: bool = False) -> Job:
    """The job as it is written or, if `quick`, with the keys of its [quick] table in place of its own."""
    keys = dict(read_toml(path))
    lighter = keys.pop("quick", None)
    if quick and not isinstance(lighter, dict):
        raise InputError(f"{path} has no [quick] table.")
    return checked(Job, _merged(keys, lighter) if quick else keys, str(path))


def load_job(path: Path, quick: bool = False) -> Job:
    """The job, with its paths taken from the file's own folder."""

    def beside(name: str) -> str:
        return name if is_url(name) else str((path.parent / user_path(name)).resolve())

    job = read_job(path, quick).with_inputs(beside, lambda name: located(name, path.parent))
    return structs.replace(job, output=beside(job.output))


def build_recipes(job: Job, split: int = 0) -> dict[str, Any]:
    """An unfitted classifier for each model that the job trains. Each split has other first weights."""
    built = {}
    for name, entry in job.models.items():
        if entry.recipe is not None:
            model = build_estimator(entry.recipe, entry.parameters)
            built[name] = model.set_params(random_state=model.get_params()["random_state"] + split)
    return built


def checked_recipes(job: Job) -> Job:
    """The job, with any network that a recipe's file names among its parameters, where it counts as an input.

    No code runs, since this machine may lack what a network imports.
    """
    models = dict(job.models)
    for name, entry in job.models.items():
        if entry.recipe is not None:
            build_estimator(entry.recipe, entry.parameters, load=lambda *_: object)
            if isinstance(entry.recipe, str) and "network" in (keys := keys_of(entry.recipe)):
                models[name] = structs.replace(
                    entry, parameters={"network": keys["network"]} | entry.parameters
                )
    return structs.replace(job, models=models)


def _merged(own: Any, other: Any) -> Any:
    if not (isinstance(own, dict) and isinstance(other, dict)):
        return other
    return own | {key: _merged(own.get(key), value) for key, value in other.items()}
