"""Keeps a model's libraries from starting threads of their own on the cores that a worker's threads fill."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from edcap_dist.engines.black_box import BlackBoxEngine
from edcap_dist.graph import members
from edcap_dist.lowering.subject import Subject
from edcap_dist.scanning.worker import Worker

# BLAS starts no threads for the reference of a smaller graph.
_WORK_FOR_BLAS = 4000


@contextmanager
def limit_libraries(subject: Subject, worker: Worker, threads: int) -> Iterator[None]:
    """A black box that only one thread may call gets all `threads` for its libraries."""
    with ExitStack() as stack:
        if subject.lowered is None:
            limit = 1 if worker.engine.thread_safe else threads
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(limit)
            stack.enter_context(threadpool_limits(limit))
        elif members.work(*subject.lowered.graph.nodes) > _WORK_FOR_BLAS:
            # After a few near-ties, its idle threads would spin on the cores that the kernels need.
            stack.enter_context(threadpool_limits(1, "blas"))
        yield


def limit_this_thread(worker: Worker) -> None:
    """For each of several threads that run tasks, since OpenMP's limit holds only in the one that sets it."""
    if isinstance(worker.engine, BlackBoxEngine) and worker.engine.thread_safe:
        threadpool_limits(1, "openmp")
