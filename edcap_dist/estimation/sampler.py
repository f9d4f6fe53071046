"""Multiple importance sampling: uniform screening draws, a pilot for each rare class, and then the sample itself.

Each task's draws follow from the seed and their numbers, so it gives the same answer wherever it runs.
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
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.lists import BLOCK, CellList
from edcap_dist.estimation.enclosure import Enclosure
from edcap_dist.estimation.intervals import Enclosed, Hits, Sample, WeightSums
from edcap_dist.estimation.labelling import DrawLabeller, KnownCells, Sieve
from edcap_dist.estimation.pilot import StartingCells, fit_proposal
from edcap_dist.estimation.proposals import Mixture, Uniform
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Worker

_SCREENING_SHARE, _LONGEST_SCREENING = 0.08, 1 << 20
_PILOT_SHARE, _SHORTEST_PILOT = 0.35, 50
_LEAST_UNIFORM_SHARE = 0.25
# A class needs no proposal if it has this share of the box, or this much of an even share.
_COMMON, _COMMON_AMONG_MANY, _SURE_HITS = 0.05, 0.3, 5
# Such a class decides Excess and Approx. Beside it, another needs no proposal if uniform draws would hit it so often,
# and otherwise gets so many draws, or this share of the budget.
_ENOUGH_BESIDE_COMMON, _DRAWS_BESIDE_COMMON, _SHARE_BESIDE_COMMON = 1000, 100_000, 0.01
_TASK_VALUES, _FEWEST_TASK_DRAWS, _MOST_TASKS = 1 << 19, 1 << 13, 2048
# A task of uniform draws for a kernel has about so much arithmetic.
_TASK_WORK = 1 << 33
# Of a class's screening hits, so many are kept.
_MOST_FOUND = 2000
# Each draw from an enclosure is weighed under all its ellipsoids, so past a few it gets fewer.
_ENCLOSED_SHARE, _FEW_ELLIPSOIDS = 0.1, 10
# The stages, as they enter the tasks' seeds.
_SCREENING, _PILOT, _UNIFORM, _GUIDED, _CHECK, _ENCLOSED = range(6)
_NO_KEYS = np.empty(0, np.int64)

# What a task does on a worker, with so many draws.
Work = Callable[[DrawLabeller, int], Any]


class TaskResult(NamedTuple):
    number: int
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
    sieve: Callable[[], Sieve]
    label: int | None  # if it counts one alone
    number: int = 0  # among those that run together

    def __call__(self, worker: Worker) -> TaskResult:
        rng = _generator(self.seed, self.stream)
        known = self.known().get(self.label, _NO_KEYS)
        with DrawLabeller(worker, self.shape, known, self.sieve(), rng) as labeller:
            answer = self.work(labeller, self.draws)
        engine = f"{worker.engine.name} ({worker.engine.device})"
        return TaskResult(self.number, answer, labeller.draws, labeller.evaluations, engine)


@dataclass(frozen=True)
class FrozenProposal:
    """A class's fitted proposal, with all the draws that it gets."""

    proposal: Mixture
    draws: int
    uniform_weight: float  # the logarithm of the cells for each uniform draw

    def log_weights(self, cells: np.ndarray | CellList) -> np.ndarray:
        """The balance heuristic: a hit weighs 1 / the expected number of times that either kind draws its cell."""
        guided = self.proposal.log_probability(cells) + math.log(self.draws)
        return -np.logaddexp(guided, -self.uniform_weight)


SharedProposals = Callable[[], Mapping[int, FrozenProposal]]


class Sampler:
    """Spends an estimate's draws. Which cells they are depends neither on the workers nor on the engine."""

    def __init__(
        self,
        executor: Executor,
        grid: Grid,
        classes: int,
        known: KnownCells,
        seed: int,
        advanced: Callable[[int], None],
        work: int | None,
    ) -> None:
        """`work` is a cell's arithmetic, if the model has a kernel."""
        self._work = work
        self._executor, self._classes, self._known = executor, classes, known
        self._shape, self._seed, self._advanced = np.array(grid.shape, float)[:, None], seed, advanced
        self._keys = executor.share(known.keys())
        self._sieve = executor.share(Sieve.of(known.rows.indices.T, self._shape))
        self._task_draws = max(
            _FEWEST_TASK_DRAWS, min(_TASK_VALUES // len(self._shape), 8 * _FEWEST_TASK_DRAWS)
        )
        self._spent = self.evaluations = 0
        self.engines: set[str] = set()

    def sample(self, draws: int, enclosure: Enclosure | None) -> Sample:
        enclosed = self._enclosed(enclosure, draws) if enclosure else None
        starts, common = self._screen(draws)
        beside_common = len(starts) * max(_DRAWS_BESIDE_COMMON, _SHARE_BESIDE_COMMON * draws)
        for_rare = min(draws, beside_common) if common else draws
        proposals = self._pilot(starts, int(_PILOT_SHARE * for_rare))
        common += sum(start.found.size > 0 for label, start in starts.items() if label not in proposals)
        rare_share = min(1 - _LEAST_UNIFORM_SHARE, len(proposals) / max(1, len(proposals) + common))
        guided = min(
            (draws - self._spent) * rare_share, (1 - _PILOT_SHARE) * for_rare if for_rare < draws else draws
        )
        each = int(guided / max(1, len(proposals)))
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

    def _screen(self, budget: int) -> tuple[dict[int, StartingCells], int]:
        """Where to start for each class that needs a proposal, and the number of classes that do not."""
        draws = min(int(_SCREENING_SHARE * budget), _LONGEST_SCREENING)
        answers = self._perform(self._uniform_tasks(_screening_hits, draws, _SCREENING))
        enough = max(_SURE_HITS, draws * min(_COMMON, _COMMON_AMONG_MANY / self._classes))
        hits = np.sum([counts for counts, _ in answers], axis=0)[:-1]
        if hits.max() >= enough:
            enough = min(enough, max(_SURE_HITS, _ENOUGH_BESIDE_COMMON * draws / budget))
        rare = {
            label: np.sort(np.concatenate([numbers.get(label, _NO_KEYS) for _, numbers in answers]))[
                :_MOST_FOUND
            ]
            for label in np.flatnonzero(hits < enough).tolist()
        }
        starts = {}
        for label, found in self._drawn_again(rare).items():
            if (anchors := self._known.anchors(label)).size or hits[label]:
                share = found.shape[1] / hits[label] if hits[label] else 1
                starts[label] = StartingCells(anchors, found, draws * share)
        return starts, self._classes - len(rare)

    def _drawn_again(self, numbers: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """The screening's cells with each label's numbers. Sending those of every label would take longer."""
        wanted, first, parts = np.sort(np.concatenate([_NO_KEYS, *numbers.values()])), 0, [self._shape[:, :0]]
        rng, draws = _generator(self._seed, (_SCREENING,)), int(wanted.max(initial=-1)) + 1
        for cells in Uniform(self._shape).lists(HOST, self._shape, draws, rng):
            parts.append(cells.on_host(wanted[(first <= wanted) & (wanted < first + cells.count)] - first))
            first += cells.count
        found = np.hstack(parts)
        return {label: found.take(wanted.searchsorted(own), axis=1) for label, own in numbers.items()}

    def _pilot(self, starts: dict[int, StartingCells], draws: int) -> dict[int, Mixture]:
        if (each := draws // max(1, len(starts))) < _SHORTEST_PILOT:
            return {}
        tasks = [
            self._task(partial(fit_proposal, label, start), each, (_PILOT, label), label)
            for label, start in starts.items()
        ]
        fitted = zip(starts, self._perform(tasks), strict=True)
        return {label: proposal for label, proposal in fitted if proposal is not None}

    def _weigh(self, proposals: dict[int, Mixture], each: int, uniform_draws: int) -> Sample:
        weight = Uniform(self._shape).log_cells - math.log(uniform_draws)
        frozen = self._executor.share(
            {label: FrozenProposal(proposals[label], each, weight) for label in proposals}
        )
        uniform = self._uniform_tasks(
            partial(_uniform_hits, frozen, self._classes + 1), uniform_draws, _UNIFORM
        )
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
        count = min(math.ceil(draws / self._task_draws), _MOST_TASKS)
        stream = (stage,) if label is None else (stage, label)
        return [self._task(work, (draws + part) // count, (*stream, part), label) for part in range(count)]

    def _uniform_tasks(self, work: Callable[..., Any], draws: int, stage: int) -> list[SamplingTask]:
        """Tasks that share one stream, in runs. A kernel's are few, since each calls the model for its near ties."""
        count = math.ceil(draws / self._task_draws)
        if self._work is not None:
            slots = self._executor.start()[0].slots
            count = min(count, math.ceil(draws * self._work / _TASK_WORK / slots) * slots)
        size = math.ceil(draws / min(count, _MOST_TASKS) / BLOCK) * BLOCK
        return [
            self._task(partial(work, Uniform(self._shape, first)), min(size, draws - first), (stage,), None)
            for first in range(0, draws, size)
        ]

    def _task(self, work: Work, draws: int, stream: tuple[int, ...], label: int | None) -> SamplingTask:
        return SamplingTask(work, draws, self._seed, stream, self._shape, self._keys, self._sieve, label)

    def _perform(self, tasks: Sequence[SamplingTask]) -> list[Any]:
        """The answers, in the order of the tasks."""
        answers = {}
        with closing(self._executor.map(replace(task, number=n) for n, task in enumerate(tasks))) as results:
            for result in results:
                answers[result.number] = result.answer
                self._spent += result.draws
                self.evaluations += result.evaluations
                self.engines.add(result.engine)
                self._advanced(self._spent)
        return [answers[number] for number in range(len(tasks))]


def _generator(seed: int, stream: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def _screening_hits(
    uniform: Uniform, labeller: DrawLabeller, draws: int
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Each label's number of hits in uniform draws, and the numbers of the first ones, among some others."""
    hits, kept = (
        np.zeros(labeller.worker.engine.classes + 1, np.int64),
        defaultdict[int, list[np.ndarray]](list),
    )
    for batch in labeller.draw(uniform, draws):
        for label in np.flatnonzero(batch.counts).tolist():
            # Near ties come late, and may have been drawn before the hits that are kept so far.
            if hits[label] < _MOST_FOUND or not isinstance(batch.numbers, int):
                kept[label].append(batch.numbers_of(label, _MOST_FOUND) + uniform.first)
        hits += batch.counts
    return hits, {label: np.concatenate(parts) for label, parts in kept.items()}


def _uniform_hits(
    frozen: SharedProposals, label_count: int, uniform: Uniform, labeller: DrawLabeller, draws: int
) -> tuple[np.ndarray, dict[int, WeightSums]]:
    """Each label's number of hits in uniform draws, and the weights of those whose label has a proposal."""
    hits, sums = np.zeros(label_count, np.int64), defaultdict[int, WeightSums](WeightSums)
    proposals = frozen()
    for batch in labeller.draw(uniform, draws):
        hits += batch.counts
        for label in proposals.keys() & np.flatnonzero(batch.counts).tolist():
            sums[label] += WeightSums.of(proposals[label].log_weights(batch.hits(label)))
    return hits, sums


def _guided_hits(frozen: SharedProposals, label: int, labeller: DrawLabeller, draws: int) -> WeightSums:
    """The weights of a proposal's hits. They count for its class alone, so that many classes cost no more."""
    own = frozen()[label]
    hits = (batch.hits(label) for batch in labeller.draw(own.proposal, draws))
    return sum((WeightSums.of(own.log_weights(cells)) for cells in hits), WeightSums())


def _weights_if_drawn(frozen: SharedProposals, label: int, cells: np.ndarray, *_: object) -> np.ndarray:
    return frozen()[label].log_weights(cells)


def _enclosed_sizes(enclosure: Enclosure, classes: int, labeller: DrawLabeller, draws: int) -> np.ndarray:
    """An unbiased size for each class, in units of the most that a hit can weigh."""
    sizes = np.zeros(classes)
    for cells, labels, *_ in labeller.draw(enclosure.proposal, draws):
        accepted = cells.device.positions(labels < classes)
        logs = enclosure.proposal.log_probability(cells.at(accepted)) + enclosure.log_cells
        sizes += np.bincount(cells.device.to_host(labels[accepted]), np.exp(-logs), classes)
    return sizes
