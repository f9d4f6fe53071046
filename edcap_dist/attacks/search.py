"""The interface of an attack method, the norms of its budget, and the methods that ask no model.

Changes are `(rows, features)`, in shares of each feature's range.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from edcap_dist.attacks.options import METHODS, AttackOptions
from edcap_dist.attacks.victim import Victim
from edcap_dist.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


Changes = TypeVar("Changes", np.ndarray, "Tensor")
_TINY = 1e-30

# A method refuses those of these that it does not name in `settings`.
_SETTINGS = ("epsilons", "steps", "step_size", "restarts")

_OFFSETS = 10
_VALUES_AT_ONCE = 1 << 22


class Distance(ABC):
    """A norm that a budget is measured in."""

    name: str

    @abstractmethod
    def size(self, changes: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def within(self, changes: Changes, epsilon: float) -> Changes:
        """The nearest changes whose size is at most epsilon."""

    @abstractmethod
    def steepest(self, gradients: "Tensor") -> "Tensor":
        """The changes of size 1 that gain most along the gradients."""

    @abstractmethod
    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Changes spread evenly over the ball of size 1."""


class LInfinity(Distance):
    name = "linf"

    def size(self, changes: np.ndarray) -> np.ndarray:
        return abs(changes).max(axis=1)

    def within(self, changes: Changes, epsilon: float) -> Changes:
        return changes.clip(-epsilon, epsilon)

    def steepest(self, gradients: "Tensor") -> "Tensor":
        return gradients.sign()

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return 2 * random.random(shape, np.float32) - 1


class Euclidean(Distance):
    name = "l2"

    def size(self, changes: np.ndarray) -> np.ndarray:
        return lengths(changes)[:, 0]

    def within(self, changes: Changes, epsilon: float) -> Changes:
        return changes * (epsilon / lengths(changes)).clip(max=1)

    def steepest(self, gradients: "Tensor") -> "Tensor":
        # The squares of a saturated model's gradients would underflow.
        scaled = gradients / gradients.abs().amax(1, keepdim=True).clip(min=_TINY)
        return scaled / lengths(scaled)

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        directions = random.standard_normal(shape, np.float32)
        return directions / lengths(directions) * random.random((shape[0], 1), np.float32) ** (1 / shape[1])


def lengths(changes: Changes) -> Changes:
    """`(rows, 1)`, and never 0."""
    return ((changes * changes).sum(1)[:, None] ** 0.5).clip(min=_TINY)


DISTANCES = {each.name: each for each in (LInfinity(), Euclidean())}


@dataclass(frozen=True)
class Batch:
    points: np.ndarray  # (rows, features)
    truth: np.ndarray  # (rows,) as the attacked model numbers its classes
    random: np.random.Generator


class Trials(NamedTuple):
    """Points that a method wants judged."""

    epsilon: int  # its position in `Search.epsilons`
    points: np.ndarray
    sources: np.ndarray  # for each point, the row of the batch that it came from
    unstarted: np.ndarray | None = None  # True where the search found nowhere to start


class Search(ABC):
    """A method, set up against one model. It travels to the workers.

    transfer: other models will judge the points, so barely fooling this one is not enough.
    others: some of all the rows, as points.
    """

    settings: ClassVar[tuple[str, ...]] = ()
    keeps_labels: ClassVar[bool] = True  # False where its points belong to no class
    uses_model: ClassVar[bool] = False
    can_use_gpu = False

    def __init__(self, victim: Victim, options: AttackOptions, transfer: bool, others: np.ndarray) -> None:
        self.victim, self.space, self.options = victim, victim.space, options
        self.transfer, self.others = transfer, others
        method, defaults = METHODS[options.method], AttackOptions()
        self.epsilons = sorted(set(options.epsilons or method.epsilons))
        self.has_budget, self.distance = bool(method.distance), DISTANCES[method.distance or "l2"]
        self.probes = method.probes
        for name in _SETTINGS:
            if name not in self.settings and getattr(options, name) != getattr(defaults, name):
                raise InputError(f"The method {options.method} takes no {name}.")
        if transfer and not self.uses_model:
            raise InputError(f"The method {options.method} asks no model, so it takes no surrogate.")
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """Refuses a model that the method cannot attack, before any worker starts."""

    @property
    def points_a_row(self) -> int:
        """How many points it hands to the judges for each row."""
        return len(self.epsilons)

    def on(self, device: str) -> Self:
        """The search, ready to run on that device."""
        return self

    @abstractmethod
    def run(self, batch: Batch) -> Iterator[Trials]: ...


class Clean(Search):
    def run(self, batch: Batch) -> Iterator[Trials]:
        yield Trials(0, batch.points, np.arange(len(batch.points)))


class Noise(Search):
    keeps_labels = False

    def run(self, batch: Batch) -> Iterator[Trials]:
        yield Trials(0, self.space.draw(batch.random, len(batch.points)), np.arange(len(batch.points)))


class Shuffled(Search):
    """Rows whose features each come from another row: every value is plausible and their combination is not."""

    keeps_labels = False

    def run(self, batch: Batch) -> Iterator[Trials]:
        donors = batch.random.integers(len(self.others), size=batch.points.shape)
        yield Trials(0, np.take_along_axis(self.others, donors, axis=0), np.arange(len(donors)))


class OneFeature(Search):
    """The probe of Gurina and Eliseev: each feature in turn is moved by evenly spaced offsets.

    A missing value gets no probes.
    """

    settings = ("epsilons", "steps")

    def prepare(self) -> None:
        if self.options.steps == 1:
            raise InputError("The probe's offsets run from -epsilon to epsilon, so steps must be at least 2.")

    @property
    def points_a_row(self) -> int:
        return len(self.epsilons) * int(self.space.free.sum()) * (self.options.steps or _OFFSETS)

    def run(self, batch: Batch) -> Iterator[Trials]:
        space, (rows, width) = self.space, batch.points.shape
        features, offsets = np.flatnonzero(space.free), np.linspace(-1, 1, self.options.steps or _OFFSETS)
        total, at_once = rows * len(features) * len(offsets), max(1, _VALUES_AT_ONCE // width)
        for position, epsilon in enumerate(self.epsilons):
            for first in range(0, total, at_once):
                numbers = np.arange(first, min(total, first + at_once))
                sources, feature, offset = np.unravel_index(numbers, (rows, len(features), len(offsets)))
                present = ~np.isnan(batch.points[sources, features[feature]])
                if not present.any():
                    continue
                sources, column, offset = sources[present], features[feature[present]], offset[present]
                points = batch.points[sources]
                points[np.arange(len(points)), column] += epsilon * offsets[offset] * space.span[column]
                if space.is_closed:
                    points = points.clip(space.low, space.high)
                yield Trials(position, points, sources)
