"""The Ray actor: a worker with one replica of the model."""

import pickle
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import ray

from edcap_dist.errors import RunError
from edcap_dist.scanning.runner import Task
from edcap_dist.scanning.worker import Speed, Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels


@lru_cache(maxsize=4)
def fetch(shared: "ray.ObjectRef") -> Any:
    return ray.get(shared)


@ray.remote
class ScanActor:
    # Not the constructor, whose errors Ray reports as a death.
    def load(self, subject: bytes, on_gpu: bool) -> tuple[str, Speed]:
        """Returns this node's id, too."""
        vars(self).clear()  # An earlier model may fill the GPU.
        self._worker = Worker(pickle.loads(subject), on_gpu)
        return ray.get_runtime_context().get_node_id(), self._worker.measure()

    def join(self, labels: "Labels") -> None:
        try:
            labels.prove_shared()
        except RunError as error:
            raise RunError(f"On node {ray.util.get_node_ip_address()}: {error}") from error
        self._labels = labels

    def run(self, task: Task, storing: bool) -> Any:
        return task(self._worker, self._labels if storing else None)
