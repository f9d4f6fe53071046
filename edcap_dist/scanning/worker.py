"""The one shard loop. The in-process scan calls it, and each Ray actor wraps it."""

import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edcap_dist.box import Box, slab_shape
from edcap_dist.engines.base import label_type
from edcap_dist.lowering.subject import Subject
from edcap_dist.scanning.partition import Shard
from edcap_dist.scanning.reducer import FinishedShard

if TYPE_CHECKING:
    from edcap_dist.scanning.store import Labels

_FIRST_SAMPLE = 1024
_SAMPLE_SECONDS = 0.02
# Measuring repeats work, so it takes at most this share of the grid.
_SAMPLE_SHARE = 64


@dataclass(frozen=True)
class Speed:
    engine: str
    on_gpu: bool
    cells_per_second: float  # of one thread
    compile_seconds: float


class Worker:
    """Holds one replica of the model. Several threads may run shards at once if `engine.thread_safe`."""

    def __init__(self, subject: Subject, on_gpu: bool) -> None:
        self.engine = subject.engine(on_gpu)
        self.stopped = threading.Event()
        self._name = f"{self.engine.name} ({self.engine.device})"
        self._shape, self._classes = subject.grid.shape, subject.labeller.classes

    def run(self, shard: Shard, labels: "Labels | None" = None) -> FinishedShard:
        """Count the shard's cells and, given a place for them, make their labels durable first."""
        counts = np.zeros(self._classes + 1, np.int64)
        for chunk in [shard.box] if labels is None else shard.box.tiles(labels.chunk):
            parts = []
            for batch, _ in chunk.slabs(self.engine.batch_cells):
                if self.stopped.is_set():
                    raise CancelledError
                labelled = self.engine.label(batch, keep_labels=labels is not None)
                counts += labelled.counts
                parts += [] if labelled.labels is None else [labelled.labels]
            if labels is not None:
                whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
                labels.write(chunk, whole.view(label_type(self._classes)).reshape(chunk.shape))
        if labels is not None:
            labels.flush()
        return FinishedShard(shard.box, tuple(counts.tolist()), self._name, shard.first)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        """The `(n,)` labels of the cells at the `(n, axes)` indices."""
        return self.engine.label_cells(indices)

    def measure(self) -> Speed:
        """Time ever larger boxes, a third of the way along each axis, until the cost of a call is lost in them."""
        limit, cells = Box.whole(self._shape).cells // _SAMPLE_SHARE, _FIRST_SAMPLE
        while True:
            shape = slab_shape(self._shape, cells)
            start = tuple((length - side) // 3 for length, side in zip(self._shape, shape, strict=True))
            sample = Box(start, tuple(first + side for first, side in zip(start, shape, strict=True)))
            began = time.perf_counter()
            self.run(Shard(sample, 0))
            rate = sample.cells / (time.perf_counter() - began)
            # The first call warms the engine up, so a second always follows if the grid is large.
            larger = min(limit, max(int(rate * _SAMPLE_SECONDS), 4 * cells if cells == _FIRST_SAMPLE else 0))
            if larger < 4 * cells:
                return Speed(self._name, self.engine.device == "cuda", rate, self.engine.compile_seconds)
            cells = larger


@dataclass(frozen=True)
class ScanShard:
    """The task of an exact scan."""

    shard: Shard

    def __call__(self, worker: Worker, labels: "Labels | None") -> FinishedShard:
        return worker.run(self.shard, labels)
