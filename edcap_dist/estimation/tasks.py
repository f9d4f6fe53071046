"""What workers do for an estimate. A task has its own seed, so it gives the same answer wherever it runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.estimation.mixture import Proposal, Uniform
from edcap_dist.estimation.pilot import Leads, fit_proposal
from edcap_dist.estimation.probing import DrawLabeller
from edcap_dist.estimation.tally import WeightSums
from edcap_dist.scanning.worker import Worker

_KEPT_HITS = 256
_NO_KEYS = np.empty(0, np.int64)


class Done(NamedTuple):
    seed: tuple[int, ...]
    answer: Any
    draws: int
    evaluations: int
    engine: str


@dataclass(frozen=True)
class Sampling:
    seed: tuple[int, ...]
    draws: int
    shape: np.ndarray
    known: Callable[[], Mapping[int | None, np.ndarray]]  # gives `Known.keys()`
    label: int | None  # if it counts one alone

    def __call__(self, worker: Worker) -> Done:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed[0], spawn_key=self.seed[1:]))
        with DrawLabeller(worker, self.shape, self.known().get(self.label, _NO_KEYS), rng) as probe:
            answer = self.answer(probe)
        return Done(
            self.seed,
            answer,
            probe.draws,
            probe.evaluations,
            f"{worker.engine.name} ({worker.engine.device})",
        )

    def answer(self, probe: DrawLabeller) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class ScreeningDraws(Sampling):
    """Uniform draws. The answer has, for each label that came up, its hits and the first few of their cells."""

    def answer(self, probe: DrawLabeller) -> dict[int, tuple[int, np.ndarray]]:
        found: dict[int, tuple[int, np.ndarray]] = {}
        for cells, labels in probe.draw(Uniform(self.shape), self.draws):
            for label, chosen in places_by_label(labels).items():
                hits, kept = found.get(label, (0, cells[:, :0]))
                more = cells[:, chosen[: _KEPT_HITS - kept.shape[1]]]
                found[label] = hits + len(chosen), np.hstack([kept, more])
        return found


@dataclass(frozen=True)
class Pilot(Sampling):
    label: int
    leads: Leads

    def answer(self, probe: DrawLabeller) -> Proposal | None:
        return fit_proposal(probe, self.label, self.leads, self.draws)


@dataclass(frozen=True)
class Guide:
    """A class's proposal, frozen, with all the draws that it gets."""

    proposal: Proposal
    draws: int
    uniform_weight: float  # the logarithm of the cells for each uniform draw

    def log_weights(self, cells: np.ndarray) -> np.ndarray:
        """A hit weighs 1 / the expected number of times that its cell is drawn, by either kind of draw."""
        return -np.logaddexp(
            self.proposal.log_probability(cells) + math.log(self.draws), -self.uniform_weight
        )


Guides = Callable[[], Mapping[int, Guide]]


@dataclass(frozen=True)
class GuidedDraws(Sampling):
    """They count for their own class alone, so the cost of weighing does not grow with the classes."""

    label: int
    guides: Guides

    def answer(self, probe: DrawLabeller) -> WeightSums:
        guide = self.guides()[self.label]
        batches = probe.draw(guide.proposal, self.draws)
        hits = (cells.compress(labels == self.label, axis=1) for cells, labels in batches)
        return sum((WeightSums.of(guide.log_weights(cells)) for cells in hits), WeightSums())


@dataclass(frozen=True)
class UniformDraws(Sampling):
    """They count for every label. The answer has each label's hits, and tallies for those with a guide."""

    labels: int
    guides: Guides

    def answer(self, probe: DrawLabeller) -> tuple[np.ndarray, dict[int, WeightSums]]:
        hits, tallies = np.zeros(self.labels, np.int64), defaultdict[int, WeightSums](WeightSums)
        guides = self.guides()
        for cells, labels in probe.draw(Uniform(self.shape), self.draws):
            counts = np.bincount(labels, minlength=self.labels)
            hits += counts
            for label in guides.keys() & np.flatnonzero(counts).tolist():
                tallies[label] += WeightSums.of(
                    guides[label].log_weights(cells.compress(labels == label, axis=1))
                )
        return hits, tallies


@dataclass(frozen=True)
class Weighing(Sampling):
    """No draws. The answer has the weights that these cells would have had."""

    label: int
    guides: Guides
    cells: np.ndarray

    def answer(self, probe: DrawLabeller) -> np.ndarray:
        return self.guides()[self.label].log_weights(self.cells)


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))
