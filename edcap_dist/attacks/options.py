"""The methods, and the options of an attack. A new method is a module and a row of `METHODS`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from edcap_dist.core.options import Count, Options, about


@dataclass(frozen=True)
class Method:
    search: str  # `module.Class` in this package, imported on use so that --help stays quick
    distance: str | None = None  # in which epsilon is measured; None for a method without a budget
    epsilons: tuple[float, ...] = (0.0,)
    probes: bool = False  # it tries many points a row, of which only the failures are kept


METHODS = {
    "linf-pgd": Method("pgd.ProjectedGradient", "linf", (0.05, 0.1, 0.3)),
    "l2-pgd": Method("pgd.ProjectedGradient", "l2", (0.3, 1.0, 3.0)),
    "boundary": Method("boundary.Boundary", "l2", (0.3, 1.0, 3.0)),
    "one-feature": Method("search.OneFeature", "linf", (0.05,), probes=True),
    "noise": Method("search.Noise"),
    "shuffled": Method("search.Shuffled"),
    "clean": Method("search.Clean"),
}

# Those of `ScanOptions` that say how to run a model and read its answers.
MODEL_OPTIONS = (
    "random_state",
    "input_shape",
    "classes",
    "reject_label",
    "threshold",
    "confidence",
    "device",
    "threads",
)

Epsilon = Annotated[float, Meta(ge=0, le=1e6)]


class AttackOptions(Options, frozen=True, kw_only=True):
    method: Annotated[Literal[tuple(METHODS)], about("the attack")] = "linf-pgd"  # type: ignore[valid-type]
    epsilons: Annotated[
        Annotated[list[Epsilon], Meta(min_length=1, max_length=100)] | None,
        about("how far a row may move, in shares of each feature's range"),
    ] = None
    objective: Annotated[
        Literal["aware", "paper"], about("aware seeks a wrong answer that is not rejected; paper, any change")
    ] = "aware"
    steps: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None,
        about("steps of the search, or offsets of the one-feature probe"),
    ] = None
    step_size: Annotated[
        Annotated[float, Meta(gt=0, le=2)] | None, about("plain PGD, with steps of this share of epsilon")
    ] = None
    restarts: Annotated[
        Annotated[int, Meta(ge=0, le=1000)], about("further runs of PGD from random starts")
    ] = 0
    sweep: Annotated[bool, about("score the same rows at each of the model's thresholds")] = False
    thresholds: Annotated[
        Annotated[list[float], Meta(min_length=1, max_length=100)] | None,
        about("the values of correct, agreement, confidence or recall to sweep"),
    ] = None
    bounds: Annotated[
        list[float | tuple[float, float]] | None,
        about("low,high of every feature (default: its range in the rows)"),
    ] = None
    rows: Annotated[
        Count | None, about("attack only so many rows: the first, unless they come in order of class")
    ] = None
    per_class: Annotated[bool, about("give each class a line, with precision, recall and F-score")] = False

    @property
    def seeks_errors(self) -> bool:
        """Whether it searches for the one point of each row that fools a model most."""
        method = METHODS[self.method]
        return self.objective == "aware" and method.distance is not None and not method.probes
