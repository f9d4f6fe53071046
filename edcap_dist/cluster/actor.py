"""The Ray actor: a worker with one replica of the model."""

import pickle
import threading
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import ray

from edcap_dist.errors import RunError
from edcap_dist.scanning.library_threads import limit_libraries, limit_this_thread
from edcap_dist.scanning.runner import Task
from edcap_dist.scanning.worker import Speed, Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels


@lru_cache(maxsize=4)
def fetch(shared: "ray.ObjectRef") -> Any:
    return ray.get(shared)


@ray.remote
class ScanActor:
    def __init__(self) -> None:
        self._limits = ExitStack()

    # Not the constructor, whose errors Ray reports as a death.
    def load(self, pickled: bytes, on_gpu: bool, threads: int) -> tuple[str, Speed]:
        """Returns this node's id, too."""
        self._limits.close()
        vars(self).pop("_worker", None)  # An earlier model may fill the GPU.
        subject = pickle.loads(pickled)
        self._worker, self._limited = Worker(subject, on_gpu), set[int]()
        self._limits.enter_context(limit_libraries(subject, self._worker, threads))
        return ray.get_runtime_context().get_node_id(), self._worker.measure()

    def join(self, labels: "Labels") -> None:
        try:
            labels.prove_shared()
        except RunError as error:
            raise RunError(f"On node {ray.util.get_node_ip_address()}: {error}") from error
        self._labels = labels

    def run(self, task: Task, storing: bool) -> Any:
        if (thread := threading.get_ident()) not in self._limited:
            self._limited.add(thread)
            limit_this_thread(self._worker)
        return task(self._worker, self._labels if storing else None)
