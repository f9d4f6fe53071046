"""Multiple importance sampling: uniform screening draws, a pilot for each rare class, and then the sample itself.

Each task has its own seed, so it gives the same answer wherever it runs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.grid import Grid
from edcap_dist.estimation.enclosure import Enclosure
from edcap_dist.estimation.intervals import Enclosed, Hits, Sample, WeightSums
from edcap_dist.estimation.labelling import DrawLabeller, KnownCells, places_by_label
from edcap_dist.estimation.pilot import StartingCells, fit_proposal
from edcap_dist.estimation.proposals import Proposal, Uniform
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Worker

_SCREENING_SHARE, _LONGEST_SCREENING = 0.08, 1 << 20
_PILOT_SHARE, _SHORTEST_PILOT = 0.35, 50
_LEAST_UNIFORM_SHARE = 0.25
# A class needs no proposal if it has this share of the box, or this much of an even share.
_COMMON, _COMMON_AMONG_MANY, _SURE_HITS = 0.05, 0.3, 5
_TASK_VALUES, _FEWEST_TASK_DRAWS, _MOST_TASKS = 1 << 19, 1 << 13, 2048
# Of a class's screening hits, so many are kept by each task, and in all.
_KEPT_HITS, _MOST_FOUND = 256, 2000
# Each draw from an enclosure is weighed under all its ellipsoids, so past a few it gets fewer.
_ENCLOSED_SHARE, _FEW_ELLIPSOIDS = 0.1, 10
# The stages, as they enter the tasks' seeds.
_SCREENING, _PILOT, _UNIFORM, _GUIDED, _CHECK, _ENCLOSED = range(6)
_NO_KEYS = np.empty(0, np.int64)

# What a task does on a worker, with so many draws.
Work = Callable[[DrawLabeller, int], Any]


class TaskResult(NamedTuple):
    stream: tuple[int, ...]
    answer: Any
    draws: int
    evaluations: int
    engine: str


@dataclass(frozen=True)
class SamplingTask:
    """A piece of work, with its own stream of random numbers."""

    work: Work
    draws: int
    seed: int
    stream: tuple[int, ...]
    shape: np.ndarray
    known: Callable[[], Mapping[int | None, np.ndarray]]  # gives `KnownCells.keys()`
    label: int | None  # if it counts one alone

    def __call__(self, worker: Worker) -> TaskResult:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=self.stream))
        with DrawLabeller(worker, self.shape, self.known().get(self.label, _NO_KEYS), rng) as labeller:
            answer = self.work(labeller, self.draws)
        engine = f"{worker.engine.name} ({worker.engine.device})"
        return TaskResult(self.stream, answer, labeller.draws, labeller.evaluations, engine)


@dataclass(frozen=True)
class FrozenProposal:
    """A class's fitted proposal, with all the draws that it gets."""

    proposal: Proposal
    draws: int
    uniform_weight: float  # the logarithm of the cells for each uniform draw

    def log_weights(self, cells: np.ndarray) -> np.ndarray:
        """The balance heuristic: a hit weighs 1 / the expected number of times that either kind draws its cell."""
        guided = self.proposal.log_probability(cells) + math.log(self.draws)
        return -np.logaddexp(guided, -self.uniform_weight)


SharedProposals = Callable[[], Mapping[int, FrozenProposal]]


class Sampler:
    """Spends an estimate's draws. How they are cut into tasks depends on their number alone, and not on the workers."""

    def __init__(
        self,
        executor: Executor,
        grid: Grid,
        classes: int,
        known: KnownCells,
        seed: int,
        advanced: Callable[[int], None],
    ) -> None:
        self._executor, self._classes, self._known = executor, classes, known
        self._shape, self._seed, self._advanced = np.array(grid.shape, float)[:, None], seed, advanced
        self._keys = executor.share(known.keys())
        self._spent = self.evaluations = 0
        self.engines: set[str] = set()

    def sample(self, draws: int, enclosure: Enclosure | None) -> Sample:
        enclosed = self._enclosed(enclosure, draws) if enclosure else None
        starts, common = self._screen(min(int(_SCREENING_SHARE * draws), _LONGEST_SCREENING))
        proposals = self._pilot(starts, int(_PILOT_SHARE * draws))
        common += sum(start.found.size > 0 for label, start in starts.items() if label not in proposals)
        rare_share = min(1 - _LEAST_UNIFORM_SHARE, len(proposals) / max(1, len(proposals) + common))
        each = int((draws - self._spent) * rare_share / max(1, len(proposals)))
        sample = self._weigh(proposals, each, draws - self._spent - each * len(proposals))
        return replace(sample, enclosed=enclosed)

    def _enclosed(self, enclosure: Enclosure, samples: int) -> Enclosed | None:
        """None if uniform draws could cover the enclosure as densely."""
        draws = math.ceil(samples * _ENCLOSED_SHARE * min(1, _FEW_ELLIPSOIDS / enclosure.ellipsoids))
        if enclosure.log_cells > Uniform(self._shape).log_cells + math.log(draws / samples):
            return None
        sizes = self._perform(
            self._tasks(partial(_enclosed_sizes, enclosure, self._classes), draws, _ENCLOSED)
        )
        return Enclosed(np.sum(sizes, axis=0).tolist(), enclosure.log_cells - math.log(draws))

    def _screen(self, draws: int) -> tuple[dict[int, StartingCells], int]:
        """Where to start for each class that needs a proposal, and the number of classes that do not."""
        answers = self._perform(self._tasks(_screening_hits, draws, _SCREENING))
        enough = max(_SURE_HITS, draws * min(_COMMON, _COMMON_AMONG_MANY / self._classes))
        starts, common = {}, 0
        for label in range(self._classes):
            parts = [answer[label] for answer in answers if label in answer]
            hits = sum(count for count, _ in parts)
            if hits >= enough:
                common += 1
            elif (anchors := self._known.anchors(label)).size or hits:
                found = np.hstack([anchors[:, :0], *(cells for _, cells in parts)])[:, :_MOST_FOUND]
                starts[label] = StartingCells(
                    anchors, found, draws * found.shape[1] / hits if hits else draws
                )
        return starts, common

    def _pilot(self, starts: dict[int, StartingCells], draws: int) -> dict[int, Proposal]:
        if (each := draws // max(1, len(starts))) < _SHORTEST_PILOT:
            return {}
        tasks = [
            self._task(partial(fit_proposal, label, start), each, (_PILOT, label), label)
            for label, start in starts.items()
        ]
        fitted = zip(starts, self._perform(tasks), strict=True)
        return {label: proposal for label, proposal in fitted if proposal is not None}

    def _weigh(self, proposals: dict[int, Proposal], each: int, uniform_draws: int) -> Sample:
        weight = Uniform(self._shape).log_cells - math.log(uniform_draws)
        frozen = self._executor.share(
            {label: FrozenProposal(proposals[label], each, weight) for label in proposals}
        )
        uniform = self._tasks(partial(_uniform_hits, frozen, self._classes + 1), uniform_draws, _UNIFORM)
        guided = []
        for label in proposals:
            guided += self._tasks(partial(_guided_hits, frozen, label), each, _GUIDED, label)
        answers = self._perform(uniform + guided)
        counts, sums = zip(*answers[: len(uniform)], strict=True)
        labels = [Hits(WeightSums.of_equal(hits, weight)) for hits in np.sum(counts, axis=0).tolist()]
        own = defaultdict[int | None, WeightSums](WeightSums)
        for task, answer in zip(guided, answers[len(uniform) :], strict=True):
            own[task.label] += answer
        checks = {}
        for label in proposals:
            of_uniform = sum((part[label] for part in sums if label in part), WeightSums())
            labels[label] = Hits(of_uniform, own[label], each)
            if labels[label].may_neglect:
                work = partial(_weights_if_drawn, frozen, label, self._known.members(label))
                checks[label] = self._task(work, 0, (_CHECK, label), label)
        for label, weights in zip(checks, self._perform(list(checks.values())), strict=True):
            labels[label] = labels[label].checked_against(weights)
        return Sample(labels, uniform_draws, weight)

    def _tasks(self, work: Work, draws: int, stage: int, label: int | None = None) -> list[SamplingTask]:
        """Tasks that share these draws evenly."""
        usual = max(_FEWEST_TASK_DRAWS, min(_TASK_VALUES // len(self._shape), 8 * _FEWEST_TASK_DRAWS))
        count = min(math.ceil(draws / usual), _MOST_TASKS)
        stream = (stage,) if label is None else (stage, label)
        return [self._task(work, (draws + part) // count, (*stream, part), label) for part in range(count)]

    def _task(self, work: Work, draws: int, stream: tuple[int, ...], label: int | None) -> SamplingTask:
        return SamplingTask(work, draws, self._seed, stream, self._shape, self._keys, label)

    def _perform(self, tasks: Sequence[SamplingTask]) -> list[Any]:
        """The answers, in the order of the tasks."""
        answers = {}
        with closing(self._executor.map(tasks)) as results:
            for result in results:
                answers[result.stream] = result.answer
                self._spent += result.draws
                self.evaluations += result.evaluations
                self.engines.add(result.engine)
                self._advanced(self._spent)
        return [answers[task.stream] for task in tasks]


def _screening_hits(labeller: DrawLabeller, draws: int) -> dict[int, tuple[int, np.ndarray]]:
    """For each label that comes up in uniform draws, the number of its hits and the first few of their cells."""
    found: dict[int, tuple[int, np.ndarray]] = {}
    for cells, labels in labeller.draw(Uniform(labeller.shape), draws):
        for label, chosen in places_by_label(labels).items():
            hits, kept = found.get(label, (0, cells[:, :0]))
            more = cells[:, chosen[: _KEPT_HITS - kept.shape[1]]]
            found[label] = hits + len(chosen), np.hstack([kept, more])
    return found


def _uniform_hits(
    frozen: SharedProposals, label_count: int, labeller: DrawLabeller, draws: int
) -> tuple[np.ndarray, dict[int, WeightSums]]:
    """Each label's number of hits in uniform draws, and the weights of those whose label has a proposal."""
    hits, sums = np.zeros(label_count, np.int64), defaultdict[int, WeightSums](WeightSums)
    proposals = frozen()
    for cells, labels in labeller.draw(Uniform(labeller.shape), draws):
        counts = np.bincount(labels, minlength=label_count)
        hits += counts
        for label in proposals.keys() & np.flatnonzero(counts).tolist():
            sums[label] += WeightSums.of(
                proposals[label].log_weights(cells.compress(labels == label, axis=1))
            )
    return hits, sums


def _guided_hits(frozen: SharedProposals, label: int, labeller: DrawLabeller, draws: int) -> WeightSums:
    """The weights of a proposal's hits. They count for its class alone, so that many classes cost no more."""
    own = frozen()[label]
    hits = (cells.compress(labels == label, axis=1) for cells, labels in labeller.draw(own.proposal, draws))
    return sum((WeightSums.of(own.log_weights(cells)) for cells in hits), WeightSums())


def _weights_if_drawn(frozen: SharedProposals, label: int, cells: np.ndarray, *_: object) -> np.ndarray:
    return frozen()[label].log_weights(cells)


def _enclosed_sizes(enclosure: Enclosure, classes: int, labeller: DrawLabeller, draws: int) -> np.ndarray:
    """An unbiased size for each class, in units of the most that a hit can weigh."""
    sizes = np.zeros(classes)
    for cells, labels in labeller.draw(enclosure.proposal, draws):
        accepted = labels < classes
        logs = enclosure.proposal.log_probability(cells[:, accepted]) + enclosure.log_cells
        sizes += np.bincount(labels[accepted], np.exp(-logs), classes)
    return sizes
