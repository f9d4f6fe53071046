"""The executor that stays in the calling process: one worker, shared by a pool of threads."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from edcap_dist.core import hardware
from edcap_dist.core.errors import InputError
from edcap_dist.runtime.executor import Capacity, Executor, Take, WorkerContext, Workload

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels

# Without labels to compress, more threads than this only queue for the GPU.
_THREADS_A_GPU = 2


class LocalExecutor(Executor):
    def __init__(
        self, workload: Workload, context: WorkerContext, loaded: tuple[Any, Any], threads: int
    ) -> None:
        self._workload, self._context, self._threads = workload, context, threads
        self._state, self._warm_up = loaded
        useful = _THREADS_A_GPU if context.on_gpu and not workload.stores_labels else threads
        self._slots = min(threads, useful) if workload.thread_safe else 1

    def start(self) -> tuple[Capacity, Any]:
        on_gpu, slots = self._context.on_gpu, self._slots
        place = "one GPU" if on_gpu else f"{self._threads} thread{'s' * (self._threads > 1)}"
        return Capacity(slots, 1 if on_gpu else slots, f"this process, {place}"), self._warm_up

    def run(self, take: Take, labels: "Labels | None" = None) -> Generator[Any]:
        slots, self._context.labels = self._slots, labels
        if slots == 1:
            yield from (task(self._state) for task in iter(take, None))
            return
        running: set[Future[Any]] = set()
        with ThreadPoolExecutor(slots, initializer=self._workload.limit_this_thread) as pool:
            try:
                while True:
                    waiting = itertools.islice(iter(take, None), 2 * slots - len(running))
                    running |= {pool.submit(task, self._state) for task in waiting}
                    if not running:
                        return
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in sorted(done, key=lambda f: bool(f.exception())))
            finally:
                if running:
                    self._context.stopped.set()


class ForecastExecutor(LocalExecutor):
    """Measures in this process what one of Ray's workers would do, and plans for all of them."""

    def __init__(self, *arguments: Any, workers: int) -> None:
        super().__init__(*arguments)
        self._workers = workers

    def start(self) -> tuple[Capacity, Any]:
        (own, warm_up), workers, threads = super().start(), self._workers, self._threads
        each = "a GPU" if self._context.on_gpu else "a core" if threads == 1 else f"{threads} cores"
        description = f"{workers:,} Ray actor{'s' * (workers > 1)}, each with {each} like this machine's"
        return Capacity(own.slots * workers, own.processors * workers, description, workers), warm_up


@contextmanager
def local_executor(workload: Workload, forecast_workers: int | None = None) -> Iterator[Executor]:
    context = WorkerContext(_use_gpu(workload))
    threads = workload.threads or (1 if forecast_workers and not context.on_gpu else hardware.cores())
    kind = partial(ForecastExecutor, workers=forecast_workers) if forecast_workers else LocalExecutor
    with workload.loaded(context, threads) as loaded:
        if context.fallback:
            hardware.say_fallback(context.fallback)
        yield kind(workload, context, loaded, threads)


def _use_gpu(workload: Workload) -> bool:
    if workload.device == "cuda" and not hardware.has_gpu():
        raise InputError("device is 'cuda', but torch finds no CUDA device on this machine.")
    if workload.device != "auto" or not workload.can_use_gpu:
        return workload.device == "cuda" and workload.can_use_gpu
    return hardware.gpu_is_started() or (workload.worth_a_gpu and hardware.has_gpu())
