"""An estimate's tasks. Their draws follow from the seed and their numbers, so it does not matter where they run."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.grid import Grid
from edcap_dist.engines.lists import BLOCK
from edcap_dist.estimation.labelling import DrawLabeller, KnownCells, Sieve
from edcap_dist.estimation.proposals import Uniform
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Worker

# The stages, as they enter the tasks' seeds.
SCREENING, PILOT, UNIFORM, GUIDED, CHECK, ENCLOSED = range(6)
NO_KEYS = np.empty(0, np.int64)
_TASK_VALUES, _FEWEST_TASK_DRAWS, _MOST_TASKS = 1 << 19, 1 << 13, 2048
# A task of uniform draws for a kernel has about so much arithmetic, and a share of a list no less than this.
_TASK_WORK, _LEAST_LIST_WORK, _FEWEST_LISTED = 1 << 33, 1 << 26, 64

# What a task does on a worker, with so many draws.
Work = Callable[[DrawLabeller, int], Any]


class TaskResult(NamedTuple):
    number: int
    answer: Any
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
    following: int = 0  # the number of the draw after its last
    number: int = 0  # among those that run together

    def __call__(self, worker: Worker) -> TaskResult:
        rng, known = generator(self.seed, self.stream), self.known().get(self.label, NO_KEYS)
        with DrawLabeller(worker, self.shape, known, self.sieve(), rng) as labeller:
            answer = self.work(labeller, self.draws)
        return TaskResult(self.number, answer, labeller.evaluations, worker.engine.description)


class Tasks:
    """Cuts one model's draws into tasks, and runs them."""

    def __init__(
        self, executor: Executor, grid: Grid, known: KnownCells, seed: int, work: int | None
    ) -> None:
        """`work` is a cell's arithmetic, if the model has a kernel."""
        self.executor, self.known, self.seed, self.work = executor, known, seed, work
        self.shape, self.keys, self.engines = np.array(grid.shape, float)[:, None], known.keys(), set[str]()
        self._keys = executor.share(self.keys)
        self._sieve = executor.share(Sieve.of(known.rows.indices.T, self.shape))
        self._draws = int(
            np.clip(_TASK_VALUES // len(self.shape), _FEWEST_TASK_DRAWS, 8 * _FEWEST_TASK_DRAWS)
        )

    @cached_property
    def slots(self) -> int:
        return self.executor.start()[0].slots

    def one(
        self, work: Work, draws: int, stream: tuple[int, ...], label: int | None = None, following: int = 0
    ) -> SamplingTask:
        return SamplingTask(
            work, draws, self.seed, stream, self.shape, self._keys, self._sieve, label, following
        )

    def keyed(
        self,
        work: Work,
        first: int,
        stop: int,
        stream: tuple[int, ...],
        label: int | None = None,
        most: int | None = None,
    ) -> list[SamplingTask]:
        """Each has a stream of its own. The cuts follow from `stop` alone, so they stay when some tasks are done."""
        size = math.ceil(stop / min(math.ceil(stop / (most or self._draws)), _MOST_TASKS))
        cuts = [first, *range(first - first % size + size, stop, size), stop] if first < stop else []
        return [self.one(work, b - a, (*stream, a), label, b) for a, b in pairwise(cuts)]

    def uniform(self, work: Callable[..., Any], first: int, draws: int, stage: int) -> list[SamplingTask]:
        """Tasks that share one stream, in runs. A kernel's are few, since each calls the model for its near ties."""
        if draws <= 0:
            return []
        count = math.ceil(draws / self._draws)
        if self.work is not None:
            count = min(count, math.ceil(draws * self.work / _TASK_WORK / self.slots) * self.slots)
        size = math.ceil(draws / min(count, _MOST_TASKS) / BLOCK) * BLOCK
        cuts = [*range(first, first + draws, size), first + draws]
        return [
            self.one(partial(work, Uniform(self.shape, a)), b - a, (stage,), None, b + -b % BLOCK)
            for a, b in pairwise(cuts)
        ]

    def label(self, cells: np.ndarray) -> np.ndarray:
        """The labels of `(axes, n)` cells, with a share for each worker."""
        least = _FEWEST_LISTED if self.work is None else max(_FEWEST_LISTED, _LEAST_LIST_WORK // self.work)
        shares = np.array_split(cells, np.clip(cells.shape[1] // least, 1, self.slots), axis=1)
        tasks = [self.one(partial(_labels, share), 0, ()) for share in shares]
        return np.concatenate([result.answer for result in self.in_order(tasks)])

    def in_order(self, tasks: Sequence[SamplingTask]) -> Generator[TaskResult]:
        """Each result, as soon as those before it are in."""
        early, following = {}, 0
        with closing(self.executor.map(replace(task, number=n) for n, task in enumerate(tasks))) as results:
            for result in results:
                early[result.number] = result
                self.engines.add(result.engine)
                while following in early:
                    yield early.pop(following)
                    following += 1


def generator(seed: int, stream: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def _labels(cells: np.ndarray, labeller: DrawLabeller, _: int) -> np.ndarray:
    return labeller.label(cells)
