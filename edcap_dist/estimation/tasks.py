"""What workers do for an estimate. A task has its own seed, so it gives the same answer wherever it runs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.estimation.mixture import Proposal, Uniform
from edcap_dist.estimation.pilot import Leads, fit_proposal
from edcap_dist.estimation.probing import Probe
from edcap_dist.estimation.tally import Tally
from edcap_dist.scanning.worker import Worker

_KEPT_HITS = 256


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
    known: np.ndarray

    def __call__(self, worker: Worker, _: object) -> Done:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed[0], spawn_key=self.seed[1:]))
        with Probe(worker, self.shape, self.known, rng) as probe:
            answer = self.answer(probe)
        return Done(
            self.seed,
            answer,
            probe.draws,
            probe.evaluations,
            f"{worker.engine.name} ({worker.engine.device})",
        )

    def answer(self, probe: Probe) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Survey(Sampling):
    """Uniform draws. The answer has, for each label that came up, its hits and the first few of their cells."""

    def answer(self, probe: Probe) -> dict[int, tuple[int, np.ndarray]]:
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

    def answer(self, probe: Probe) -> Proposal | None:
        return fit_proposal(probe, self.label, self.leads, self.draws)


@dataclass(frozen=True)
class Weighing(Sampling):
    """Draws for the estimate itself: from one class's proposal, for that class alone, or uniform ones for all.

    A hit weighs 1 / the expected number of times that its cell is drawn for its label, by either kind of draw.
    """

    label: int | None
    labels: int
    uniform_draws: int
    proposals: dict[int, tuple[Proposal, int]]  # with all the draws that each one gets

    def answer(self, probe: Probe) -> Tally:
        tally = Tally.empty(self.labels)
        if self.label is not None:
            for cells, labels in probe.draw(self.proposals[self.label][0], self.draws):
                tally.add(
                    self.label, self._log_weights(self.label, cells.compress(labels == self.label, axis=1))
                )
            return tally
        for cells, labels in probe.draw(Uniform(self.shape), self.draws):
            hits = np.bincount(labels, minlength=self.labels)
            for label in self.proposals.keys() & np.flatnonzero(hits).tolist():
                tally.add(label, self._log_weights(label, cells.compress(labels == label, axis=1)))
                hits[label] = 0
            tally += Tally.of_equal_weights(hits, log_uniform_weight(self.shape, self.uniform_draws))
        return tally

    def _log_weights(self, label: int, cells: np.ndarray) -> np.ndarray:
        return log_weights(cells, *self.proposals[label], log_uniform_weight(self.shape, self.uniform_draws))


def log_uniform_weight(shape: np.ndarray, draws: int) -> float:
    return Uniform(shape).log_cells - math.log(draws)


def log_weights(cells: np.ndarray, proposal: Proposal, draws: int, uniform_weight: float) -> np.ndarray:
    return -np.logaddexp(proposal.log_probability(cells) + math.log(draws), -uniform_weight)


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))
