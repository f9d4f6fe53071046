"""The runner that stays in the calling process."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from edcap_dist.engines import hardware
from edcap_dist.errors import InputError
from edcap_dist.graph import members
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.library_threads import limit_libraries, limit_this_thread
from edcap_dist.scanning.runner import Capacity, Runner, Take
from edcap_dist.scanning.worker import Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels

# The CPU does this much arithmetic in less time than a GPU takes to start.
_WORTH_A_GPU = 10**11
# Without labels to compress, more threads than this only queue for the GPU.
_THREADS_A_GPU = 2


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
        with ThreadPoolExecutor(slots, initializer=limit_this_thread, initargs=(self._worker,)) as pool:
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


@contextmanager
def local_runner(subject: Subject, options: ScanOptions, storing: bool) -> Iterator[Runner]:
    worker, threads = Worker(subject, _use_gpu(subject, options)), options.threads or hardware.cores()
    with limit_libraries(subject, worker, threads):
        yield LocalRunner(worker, threads, storing)


def _use_gpu(subject: Subject, options: ScanOptions) -> bool:
    device, cells = options.device, options.samples if options.estimate else subject.grid.cells
    if device == "cuda" and not hardware.has_gpu():
        raise InputError("device is 'cuda', but torch finds no CUDA device on this machine.")
    if device != "auto" or not subject.can_use_gpu:
        return device == "cuda" and subject.can_use_gpu
    small = subject.lowered and cells * members.work(*subject.lowered.graph.nodes) < _WORTH_A_GPU
    return hardware.gpu_is_started() or (not small and hardware.has_gpu())
