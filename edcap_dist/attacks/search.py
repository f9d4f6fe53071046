"""What every method is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from edcap_dist.attacks.distances import DISTANCES
from edcap_dist.attacks.options import METHODS, AttackOptions
from edcap_dist.attacks.victim import Victim
from edcap_dist.core.errors import InputError

# A method refuses those of these that it does not name in `settings`.
_SETTINGS = ("epsilons", "steps", "step_size", "restarts")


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
        if self.has_budget and not self.space.free.any():
            raise InputError(
                "No feature can move: each has text, or only a few values in these rows. Give train or bounds."
            )
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """Refuses a model that the method cannot attack, before any worker starts."""

    @property
    def points_a_row(self) -> int:
        """How many it has judged for each row."""
        return len(self.epsilons)

    def on(self, device: str) -> Self:
        """The search, ready to run on that device."""
        return self

    @abstractmethod
    def run(self, batch: Batch) -> Iterator[Trials]: ...
