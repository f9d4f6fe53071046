"""The Ray actor: a worker with one replica of the model."""

from typing import TYPE_CHECKING, Any

from edcap_dist.lowering.subject import Subject
from edcap_dist.scanning.runner import Task
from edcap_dist.scanning.worker import Speed, Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.store import Labels


class ScanActor:
    def __init__(self) -> None:
        self._labels: dict[Labels | None, Labels | None] = {}

    # Not the constructor, whose errors Ray reports as a death.
    def load(self, subject: Subject, on_gpu: bool) -> Speed:
        self._worker = Worker(subject, on_gpu)
        return self._worker.measure()

    def run(self, task: Task, labels: "Labels | None") -> Any:
        # The first copy to arrive is kept, with its array open.
        return task(self._worker, self._labels.setdefault(labels, labels))
