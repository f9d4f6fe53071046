"""The Ray actor: a worker with one replica of the model."""

from typing import TYPE_CHECKING

from edcap_dist.box import Box
from edcap_dist.lowering.subject import Subject
from edcap_dist.scanning.reducer import FinishedShard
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

    def run(self, shard: Box, labels: "Labels | None") -> FinishedShard:
        # The first copy to arrive is kept, with its array open.
        return self._worker.run(shard, self._labels.setdefault(labels, labels))
