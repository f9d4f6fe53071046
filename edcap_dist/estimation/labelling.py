"""Labels drawn cells on a worker, leaving out the cells that hold a row, which are counted exactly."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.estimation.proposals import Proposal, slices
from edcap_dist.scanning.worker import Worker

_BATCH_VALUES = 1 << 19
_NONE = np.empty(0, np.intp)
# Weighing a cell costs time for each anchor, and more in many dimensions.
_MOST_ANCHORS, _ANCHOR_VALUES, _FEWEST_ANCHORS = 2048, 1 << 17, 128


@dataclass
class DrawLabeller:
    """Draws cells and has a worker label them.

    Inside `with`, only the model gets BLAS's threads: on the sampler's small products they mostly wait.
    """

    worker: Worker
    shape: np.ndarray
    known: np.ndarray  # the sorted keys of cells that are counted exactly
    rng: np.random.Generator
    draws: int = 0
    evaluations: int = 0

    def __enter__(self) -> Self:
        self._limit = _blas().limit(limits=1)
        return self

    def __exit__(self, *_: object) -> None:
        self._limit.restore_original_limits()

    def draw(self, proposal: Proposal, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of cells and their labels. A draw outside the grid, or on a known cell, yields nothing."""
        self.draws += count
        for batch in slices(count, len(self.shape), _BATCH_VALUES):
            cells = proposal.draw(batch.stop - batch.start, self.rng)
            yield self.label(_chosen(cells, np.all((cells >= 0) & (cells < self.shape), axis=0)))

    def label(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.worker.stopped.is_set():
            raise CancelledError
        indices = cells.astype(np.int64)
        if len(self.known):
            keys = keys_of(indices)
            new = self.known.take(np.searchsorted(self.known, keys), mode="clip") != keys
            cells, indices = _chosen(cells, new), _chosen(indices, new)
        self.evaluations += cells.shape[1]
        self._limit.restore_original_limits()
        labels = self.worker.label_cells(indices.T) if cells.size else np.empty(0, np.int64)
        _blas().limit(limits=1)
        return cells, labels

    def hits(self, proposal: Proposal, count: int, label: int) -> np.ndarray:
        return np.hstack([_chosen(cells, labels == label) for cells, labels in self.draw(proposal, count)])


@dataclass(frozen=True)
class KnownCells:
    """The cells that hold a row. Their labels are counted exactly, and they show the pilot where to begin."""

    rows: TrainingCells

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted keys and their places. Being hashes, they also give an order that is as good as random."""
        return np.unique(keys_of(self.rows.indices.T), return_index=True)

    @cached_property
    def _labelled(self) -> dict[int, np.ndarray]:
        return places_by_label(self.rows.labels[self._distinct[1]])

    @cached_property
    def _owned(self) -> dict[int, np.ndarray]:
        return places_by_label(self.rows.owners[self._distinct[1]])

    def keys(self) -> dict[int | None, np.ndarray]:
        """The keys of each label's cells, and under None those of all."""
        keys = self._distinct[0]
        return {None: keys, **{label: keys[places] for label, places in self._labelled.items()}}

    def count(self, label: int) -> int:
        return len(self._labelled.get(label, _NONE))

    def members(self, label: int) -> np.ndarray:
        """A sample of the cells that have this label, from the other end than the anchors, to check those by."""
        return self._sample(self._labelled.get(label, _NONE)[::-1])

    def anchors(self, label: int) -> np.ndarray:
        """A sample of the label's cells and of its class's rows, since a thin region may just miss their centres."""
        labelled = self._labelled.get(label, _NONE)[:_MOST_ANCHORS]
        owned = self._owned.get(label, _NONE)[:_MOST_ANCHORS]
        return self._sample(np.union1d(labelled, owned))

    def _sample(self, places: np.ndarray) -> np.ndarray:
        most = np.clip(_ANCHOR_VALUES // self.rows.indices.shape[1], _FEWEST_ANCHORS, _MOST_ANCHORS)
        return np.ascontiguousarray(self.rows.indices[self._distinct[1][places[:most]]].T, np.float64)


def keys_of(cells: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each cell, from whole numbers of shape `(axes, n)`."""
    factors = np.random.default_rng(0).integers(-(2**63), 2**63, len(cells)) | 1
    return np.einsum("a,an->n", factors, cells)


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _chosen(cells: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return cells if mask.all() else cells.compress(mask, axis=1)
