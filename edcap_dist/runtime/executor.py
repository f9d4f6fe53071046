"""An executor runs tasks on workers, each of which holds some state: a model's replica, or an attack."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from threadpoolctl import threadpool_limits

from edcap_dist.core import hardware
from edcap_dist.core.errors import WrongResultError

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels

# A function of a worker's state. It can be pickled, and running it twice does no harm.
Task = Callable[[Any], Any]
# Gives the next task, or None if there is none for now: a result may lead to more.
Take = Callable[[], Task | None]
Value = TypeVar("Value")
# From benchmarks/cluster.py.
_DRIVER_SECONDS_A_TASK = 0.0006


@dataclass
class WorkerContext:
    """What an executor tells a worker."""

    on_gpu: bool
    stopped: threading.Event = field(default_factory=threading.Event)  # asks long tasks to give up
    labels: "Labels | None" = None  # where this worker may write
    fallback: str | None = None  # why it has left its GPU for the CPU


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How to make a worker's state, and what that state needs of the hardware."""

    load: Callable[[WorkerContext], Any]
    warm_up: Task = lambda _: None  # runs once on each worker, before it gets tasks
    device: str
    threads: int | None
    thread_safe: bool
    can_use_gpu: bool
    worth_a_gpu: bool = True  # whether there is enough work to repay starting one
    compiled: bool = False  # into our own kernels, which give the same results on any device
    uses_blas: bool = True
    stores_labels: bool = False

    @contextmanager
    def loaded(self, context: WorkerContext, threads: int) -> Iterator[tuple[Any, Any]]:
        """The state and the result of its warm-up. With device="auto", a GPU on which either fails is left."""
        with ExitStack() as stack:
            try:
                started = stack.enter_context(self._started(context, threads))
            except Exception as error:
                if not context.on_gpu or self.device != "auto" or isinstance(error, WrongResultError):
                    raise
                context.on_gpu, context.fallback = False, hardware.fallback_note(error)
                started = stack.enter_context(self._started(context, threads))
            yield started

    @contextmanager
    def _started(self, context: WorkerContext, threads: int) -> Iterator[tuple[Any, Any]]:
        """Meanwhile, the state's libraries start no threads on the cores that the worker's own threads fill."""
        state, limit = self.load(context), 1 if self.thread_safe else threads
        with ExitStack() as stack:
            if not self.compiled and (torch := sys.modules.get("torch")):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(limit)
            if self.uses_blas:
                stack.enter_context(threadpool_limits(limit, "blas" if self.compiled else None))
            yield state, self.warm_up(state)

    def limit_this_thread(self) -> None:
        """For each thread that runs tasks, since OpenMP's limit holds only in the one that sets it."""
        if self.thread_safe and not self.compiled:
            threadpool_limits(1, "openmp")


@dataclass(frozen=True)
class Capacity:
    slots: int  # tasks that can run at once
    processors: int  # cores or GPUs behind them
    description: str
    forecast_workers: int | None = None  # in a dry run, the Ray workers that this process stands in for

    def seconds(self, of_work: float, tasks: int) -> float:
        """However many workers there are, one driver hands out every task."""
        return max(of_work, tasks * _DRIVER_SECONDS_A_TASK) if self.forecast_workers else of_work


class Executor(ABC):
    @abstractmethod
    def start(self) -> tuple[Capacity, Any]:
        """Waits for a worker of the main kind, and gives the result of its warm-up too. `run` does not need it."""

    @abstractmethod
    def run(self, take: Take, labels: "Labels | None" = None) -> Generator[Any]:
        """Each task's result exactly once, in any order, until none is running and `take` has none.

        Closing the generator stops the work.
        """

    def map(self, tasks: Iterable[Task]) -> Generator[Any]:
        """The same, for tasks that store no labels and lead to no more."""
        waiting = iter(tasks)
        return self.run(lambda: next(waiting, None))

    def share(self, value: Value) -> Callable[[], Value]:
        """A way for many tasks to read something large, which then travels to each worker once."""
        return lambda: value
