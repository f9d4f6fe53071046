"""Runners take shards to workers. This is the interface, and the runner that stays in the calling process."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from threadpoolctl import threadpool_limits

from edcap_dist.engines import hardware
from edcap_dist.engines.black_box import BlackBoxEngine
from edcap_dist.errors import InputError
from edcap_dist.graph import members
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.worker import Speed, Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels

# Work for one worker. It can be pickled, and doing it twice does no harm.
Task = Callable[[Worker, "Labels | None"], Any]
# Gives the next task, or None if there is none for now: a result may lead to more.
Take = Callable[[], Task | None]
Value = TypeVar("Value")

# The CPU does this much arithmetic in less time than a GPU takes to start.
_WORTH_A_GPU = 10**11
# Without labels to compress, more threads than this only queue for the GPU.
_THREADS_A_GPU = 2
# BLAS starts no threads for the reference of a smaller graph.
_WORK_FOR_BLAS = 4000


@dataclass(frozen=True)
class Capacity:
    speed: Speed
    slots: int  # shards that can run at once
    processors: int  # cores or GPUs behind them
    description: str


class Runner(ABC):
    @abstractmethod
    def measure(self) -> Capacity: ...

    @abstractmethod
    def perform(self, take: Take, labels: "Labels | None") -> Generator[Any]:
        """Each task's result exactly once, in any order, until none is running and `take` has none.

        Closing the generator stops the work.
        """

    def perform_all(self, tasks: Iterable[Task]) -> Generator[Any]:
        """The same, for tasks that store no labels and lead to no more."""
        waiting = iter(tasks)
        return self.perform(lambda: next(waiting, None), None)

    def share(self, value: Value) -> Callable[[], Value]:
        """A way for many tasks to read something large, which then travels to each worker once."""
        return lambda: value


class LocalRunner(Runner):
    def __init__(self, worker: Worker, threads: int, storing: bool) -> None:
        self._worker, self._threads = worker, threads
        useful = _THREADS_A_GPU if worker.engine.device == "cuda" and not storing else threads
        self._slots = min(threads, useful) if worker.engine.thread_safe else 1

    def measure(self) -> Capacity:
        speed, slots = self._worker.measure(), self._slots
        place = "one GPU" if speed.on_gpu else f"{self._threads} thread{'s' * (self._threads > 1)}"
        return Capacity(speed, slots, 1 if speed.on_gpu else slots, f"this process, {place}")

    def perform(self, take: Take, labels: "Labels | None") -> Generator[Any]:
        slots = self._slots
        if slots == 1:
            yield from (task(self._worker, labels) for task in iter(take, None))
            return
        running: set[Future[Any]] = set()
        with ThreadPoolExecutor(slots, initializer=self._start_thread) as pool:
            try:
                while True:
                    waiting = itertools.islice(iter(take, None), 2 * slots - len(running))
                    running |= {pool.submit(task, self._worker, labels) for task in waiting}
                    if not running:
                        return
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in sorted(done, key=lambda f: bool(f.exception())))
            finally:
                if running:
                    self._worker.stopped.set()

    def _start_thread(self) -> None:
        # OpenMP's limit holds only in the thread that sets it.
        if isinstance(self._worker.engine, BlackBoxEngine):
            threadpool_limits(1, "openmp")


@contextmanager
def local_runner(subject: Subject, options: ScanOptions, storing: bool) -> Iterator[Runner]:
    worker, threads = Worker(subject, _use_gpu(subject, options)), options.threads or hardware.cores()
    with ExitStack() as stack:
        if subject.lowered is None:
            stack.enter_context(_library_threads(1 if worker.engine.thread_safe else threads))
        elif members.work(*subject.lowered.graph.nodes) > _WORK_FOR_BLAS:
            # After a few near-ties, its idle threads would spin on the cores that the kernels need.
            stack.enter_context(threadpool_limits(1, "blas"))
        yield LocalRunner(worker, threads, storing)


def _use_gpu(subject: Subject, options: ScanOptions) -> bool:
    device, cells = options.device, options.samples if options.estimate else subject.grid.cells
    if device == "cuda" and not hardware.has_gpu():
        raise InputError("device is 'cuda', but torch finds no CUDA device on this machine.")
    if device != "auto" or not subject.can_use_gpu:
        return device == "cuda" and subject.can_use_gpu
    small = subject.lowered and cells * members.work(*subject.lowered.graph.nodes) < _WORTH_A_GPU
    return hardware.gpu_is_started() or (not small and hardware.has_gpu())


@contextmanager
def _library_threads(threads: int) -> Iterator[None]:
    """Limit the threads that a black box's own libraries start."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(threadpool_limits(threads))
        yield
