"""Labels drawn cells on a worker, leaving out the cells that hold a row, which are counted exactly."""

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.engines.base import Engine
from edcap_dist.engines.lists import CellList
from edcap_dist.estimation.proposals import Proposal, Uniform
from edcap_dist.scanning.worker import Worker

# Near ties wait for each other, up to so many indices, since a call of the model can take milliseconds.
_WAITING_VALUES = 1 << 19
# Uniform draws are not searched for known cells if each has a smaller chance than this of being one.
_NO_CHANCE = 1e-24
# A sieve reads the longest axes until they have so many cells, and has so many slots for each known cell.
_SIEVED_CELLS, _SLOTS_A_CELL, _MOST_SLOT_BITS = 1 << 24, 128, 24
_NONE = np.empty(0, np.intp)
# Weighing a cell costs time for each anchor, and more in many dimensions.
_MOST_ANCHORS, _ANCHOR_VALUES, _FEWEST_ANCHORS = 2048, 1 << 17, 128


class Batch(NamedTuple):
    """Labelled cells. A cell whose label comes in a later batch has one past "rejected" here."""

    cells: CellList
    labels: Any  # on the cells' device
    counts: np.ndarray  # by label
    numbers: int | np.ndarray  # each cell's place in the order of drawing, or the first of a run

    def hits(self, label: int) -> CellList:
        return self.cells.at(self.cells.device.positions(self.labels == label))

    def numbers_of(self, label: int, most: int) -> np.ndarray:
        """The numbers of the label's first cells."""
        return self.numbers_at(self.cells.device.positions(self.labels == label)[:most])

    def numbers_at(self, positions: Any) -> np.ndarray:
        places = self.cells.device.to_host(positions).astype(np.int64)
        return places + self.numbers if isinstance(self.numbers, int) else self.numbers[places]


@dataclass(frozen=True)
class Sieve:
    """A quick test of a few axes, which every known cell passes, and few others."""

    axes: list[int]
    table: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray, shape: np.ndarray) -> Self:
        longest = np.argsort(-shape[:, 0], kind="stable")
        axes = longest[: np.searchsorted(np.log(shape[longest, 0]).cumsum(), np.log(_SIEVED_CELLS)) + 1]
        bits = min(_MOST_SLOT_BITS, (_SLOTS_A_CELL * (cells.shape[1] + 1)).bit_length())
        sieve = cls(axes.tolist(), np.zeros(1 << bits, bool))
        sieve.table[sieve.slots(cells)] = True
        return sieve

    def slots(self, indices: Any) -> Any:
        total = indices[self.axes[0]]
        for axis in self.axes[1:]:
            total = total * 0x9E3779B + indices[axis]
        return total & len(self.table) - 1


@dataclass
class DrawLabeller:
    """Draws cells and has a worker label them, on the worker's device.

    Inside `with`, only the model gets BLAS's threads: on the sampler's small products they mostly wait.
    """

    worker: Worker
    shape: np.ndarray
    known: np.ndarray  # the sorted keys of cells that are counted exactly
    sieve: Sieve
    rng: np.random.Generator
    evaluations: int = 0

    @property
    def classes(self) -> int:
        return self.worker.engine.classes

    def __enter__(self) -> Self:
        self._engine, self._device, self._stack = (
            self.worker.engine,
            self.worker.engine.list_device,
            ExitStack(),
        )
        self._stack.enter_context(self._device.queue())
        if self._engine.name == "compiled":
            # The model only settles near ties, and its idle threads would spin on the kernels' cores.
            self._stack.enter_context(_libraries(len(sys.modules)).limit(limits=1, user_api="openmp"))
        self._limit = self._stack.enter_context(one_blas_thread())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def draw(self, proposal: Proposal, count: int) -> Iterator[Batch]:
        """Each batch lasts until the next. A draw outside the grid, or on a known cell, yields nothing."""
        device, first, waiting = self._device, 0, list[np.ndarray]()
        chance = len(self.known) * (math.exp(-proposal.log_cells) if isinstance(proposal, Uniform) else 1)
        for drawn in proposal.lists(device, self.shape, count, self.rng):
            kept = self._unknown(drawn) if chance > _NO_CHANCE else None
            cells, numbers = (drawn, first) if kept is None else (drawn.at(device.upload(kept)), kept + first)
            first += drawn.count
            if not cells.count:
                continue
            self.evaluations += cells.count
            labels, counts, unsure = self._ask(self._engine.label_list, cells)
            batch = Batch(cells, labels, counts, numbers)
            if len(unsure):
                labels[unsure] = len(counts)
                waiting.append(np.vstack([batch.numbers_at(unsure), cells.on_host(unsure)]))
            yield batch
            if sum(part.size for part in waiting) > _WAITING_VALUES:
                yield self._settled(waiting)
                waiting = []
        if waiting:
            yield self._settled(waiting)

    def label(self, cells: np.ndarray, engine: Engine | None = None) -> np.ndarray:
        """By the worker's engine, or by another."""
        return (
            self._ask((engine or self._engine).label_cells, cells.T.astype(np.int64)) if cells.size else _NONE
        )

    def _settled(self, waiting: list[np.ndarray]) -> Batch:
        joined = np.hstack(waiting)
        joined = joined.take(joined[0].argsort(), axis=1)
        labels = self._ask(self._engine.settle_cells, joined[1:].T)
        counts = np.bincount(labels, minlength=self._engine.classes + 1)
        return Batch(CellList.of(self._device, joined[1:]), self._device.upload(labels), counts, joined[0])

    def _unknown(self, cells: CellList) -> np.ndarray | None:
        """The positions of the cells that are not known; None if that is all of them."""
        device = self._device
        suspects = device.positions(self._sieve_table[self.sieve.slots(cells.indices[:, : cells.count])])
        if not (known := are_among(self.known, cells.on_host(suspects))).any():
            return None
        return np.delete(np.arange(cells.count), device.to_host(suspects)[known])

    @cached_property
    def _sieve_table(self) -> Any:
        return self.sieve.table if self._device.name == "cpu" else self._device.upload(self.sieve.table)

    def _ask(self, label: Callable[[Any], Any], cells: Any) -> Any:
        if self.worker.stopped.is_set():
            raise CancelledError
        if self._engine.thread_safe:
            return label(cells)
        self._limit.restore_original_limits()
        try:
            return label(cells)
        finally:
            one_blas_thread()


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

    def rows_of(self, label: int | None) -> int:
        """The cells that hold a row of this class, or of any; at least 1."""
        return max(1, len(self._distinct[0] if label is None else self._owned.get(label, _NONE)))

    def members(self, label: int) -> np.ndarray:
        """A sample of the cells that have this label, from the other end than the anchors, to check those by."""
        return self._sample(self._labelled.get(label, _NONE)[::-1])

    def anchors(self, label: int | None) -> np.ndarray:
        """A sample of the label's cells and of its class's rows, since a thin region may just miss their centres.

        None stands for all the classes.
        """
        if label is None:
            return self._sample(np.arange(len(self._distinct[0])))
        labelled = self._labelled.get(label, _NONE)[:_MOST_ANCHORS]
        owned = self._owned.get(label, _NONE)[:_MOST_ANCHORS]
        return self._sample(np.union1d(labelled, owned))

    def _sample(self, places: np.ndarray) -> np.ndarray:
        most = np.clip(_ANCHOR_VALUES // self.rows.indices.shape[1], _FEWEST_ANCHORS, _MOST_ANCHORS)
        return np.ascontiguousarray(self.rows.indices[self._distinct[1][places[:most]]].T, np.float64)


def are_among(keys: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Whether each cell has one of these sorted keys."""
    if not len(keys):
        return np.zeros(cells.shape[1], bool)
    own = keys_of(cells.astype(np.int64))
    return keys.take(np.searchsorted(keys, own), mode="clip") == own


def keys_of(cells: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each cell, from whole numbers of shape `(axes, n)`."""
    return np.einsum("a,an->n", _factors(len(cells)), cells)


@cache
def _factors(axes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**63), 2**63, axes) | 1


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))


def one_blas_thread() -> Any:
    """Sets the limit, and gives a context manager that lifts it."""
    return _libraries(len(sys.modules)).select(user_api="blas").limit(limits=1)


@lru_cache(1)
def _libraries(modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and there are new ones only if there are new modules."""
    return ThreadpoolController()
