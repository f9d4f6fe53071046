"""Gives a forest's sums at every cell of a box, at a cost for each cell that does not depend on the trees."""

import threading
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.compiled.cpu import Cpu
from edcap_dist.engines.compiled.device import Device, Launch
from edcap_dist.engines.compiled.forests import layout, patches, sweep
from edcap_dist.engines.compiled.forests.corners import CORNER_FIELDS, cornering
from edcap_dist.engines.compiled.forests.indexed import IndexedForest
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

# Room after each unit's cells, for whole vectors. It also keeps each unit on a cache line.
SPARE = 64
# The sums of a box. A CPU's should stay in the last cache; a GPU's take 256 MB, and as much again to add up.
_CPU_SUMS, _GPU_CELLS_A_SUM = 1 << 22, 32
# A box pays for each leaf that it meets, so larger forests take larger boxes.
_CELLS_A_LEAF, _MOST_CPU_SUMS = 64, 1 << 24
# A box with more patches or corners than this is painted in parts.
_RECORDS = 1 << 21


class _Memory(threading.local):
    """Arrays that each thread keeps from one box to the next, since fresh pages cost more than painting them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Device], Any] = {}

    def array(self, name: str, size: int, device: Device, dtype: str = "int32") -> Any:
        if device.name != "cpu":
            return device.empty(size, dtype)  # torch keeps them, and knows which queue used them
        if len(self._kept.get((name, device), ())) < max(1, size):
            self._kept[name, device] = device.empty(size, dtype)
        return self._kept[name, device][:size]


_SCRATCH, _HOST = _Memory(), Cpu()


class Painter:
    def __init__(self, forest: Forest, features: Features, device: Device) -> None:
        """The forest reads the graph's input, or a slice of it."""
        self._forest, self._fields = IndexedForest.of(forest, features), _Memory()
        self._width, self._span = forest.width, forest.values.shape[1]
        self._device, self._costs = device, layout.COSTS[device.name]
        self._cut, self._list_corners = _host_kernels()
        self._sweep = _sweep_kernel(device)
        # A single cell always fits.
        self._capacity = max(_RECORDS, 2 * len(self._forest.roots) * self._span + 1)
        sums = min(_MOST_CPU_SUMS, _CELLS_A_LEAF * len(forest.values) * forest.width)
        usual = _CPU_SUMS if device.name == "cpu" else device.most_cells // _GPU_CELLS_A_SUM
        self.batch_cells = max(1, max(sums, usual) // forest.width)

    def paint(self, box: Box) -> Any:
        """The int32 sums, `(width, at least cells + SPARE)`. This thread's next call writes over them."""
        stride = (-(-box.cells // SPARE) + 1) * SPARE
        field = self._fields.array("sums", self._width * stride, self._device).reshape(self._width, stride)
        self._paint(box, field, 0)
        return field

    def _paint(self, box: Box, field: Any, first_cell: int) -> None:
        if (found := self._patches(box)) is not None:
            # A patch mostly changes one unit or two. Rounding the count lets boxes share the choice.
            changes = 1 << (len(found) * min(self._span, 2)).bit_length()
            split = layout.cheapest_split(box.shape, self._width, changes, self._costs)
            plan = _layout(box.shape, split, self._device)
            if (corners := self._corners(found, plan)) is not None:
                self._sweep_rows(plan, *corners, field, first_cell)
                return
        for part, place in box.slabs(box.cells // 2):
            self._paint(part, field, first_cell + place.start)

    def _patches(self, box: Box) -> np.ndarray | None:
        """None if there are too many."""
        forest, packing, count = self._forest, layout.packing(box.shape), np.ones(1, np.int64)
        found = self._records("patches", len(patches.PATCH_FIELDS), "int64")
        found[0] = 0
        arrays = forest.roots, forest.splits, forest.cuts, np.array(box.start), packing.axes, found, count
        self._cut((*arrays, packing.last_cell, self._capacity, len(forest.roots)))
        return found[: count[0]] if count[0] <= self._capacity else None

    def _corners(self, found: np.ndarray, plan: layout.PaintingPlan) -> tuple[np.ndarray, np.ndarray] | None:
        """Where those of each unit and row start, and all of them; None if there are too many."""
        (rows, levels), count = plan.links.shape[:2], np.empty(1, np.int64)
        starts, offsets = np.zeros(self._width * rows + 2, np.int32), np.empty(rows, np.int32)
        listed, ordered = (self._records(name, len(CORNER_FIELDS), "int32") for name in ("listed", "ordered"))
        arrays = plan.levels, found, count, self._forest.leaves, offsets, starts, listed, ordered
        sizes = len(found), self._span, levels, rows, self._width * rows
        self._list_corners((*arrays, *sizes, plan.column_mask, self._capacity, 1))
        return (starts, ordered[: count[0]]) if count[0] <= self._capacity else None

    def _records(self, name: str, fields: int, dtype: str) -> np.ndarray:
        return _SCRATCH.array(name, (self._capacity + 1) * fields, _HOST, dtype).reshape(-1, fields)

    def _sweep_rows(
        self, plan: layout.PaintingPlan, starts: Any, corners: Any, field: Any, first_cell: int
    ) -> None:
        (rows, levels), pitch = plan.links.shape[:2], len(plan.columns)
        sums, vectors = plan.running_rows * pitch, pitch // self._costs.lanes
        # A CPU takes the units in turn, in the same memory. A GPU thread takes one column of one unit.
        blocks, groups, running_stride = vectors, 1, 0
        if self._device.name != "cpu":
            blocks, groups, running_stride = 1, vectors, sums
            starts, corners = self._device.upload(starts), self._device.upload(corners)
        running = _SCRATCH.array("running", max(sums, running_stride * self._width), self._device)
        arrays = starts, corners, plan.links, plan.columns, running, field
        sizes = plan.guards, rows, levels, plan.length, blocks, groups
        self._sweep(
            (*arrays, *sizes, running_stride, first_cell, field.shape[1], pitch, groups * self._width)
        )
        # Another thread may drop the plan from its cache, and its memory must not be reused meanwhile.
        self._device.finished(field)


@lru_cache(16)
def _layout(shape: tuple[int, ...], split: int, device: Device) -> layout.PaintingPlan:
    plan = layout.layout(shape, split, layout.COSTS[device.name].lanes)
    links, columns = (device.finished(device.upload(array)) for array in (plan.links, plan.columns))
    return replace(plan, links=links, columns=columns)


@cache
def _host_kernels() -> tuple[Launch, Launch]:
    return _HOST.compile(patches.cutting()), _HOST.compile(cornering())


@cache
def _sweep_kernel(device: Device) -> Launch:
    return device.compile(sweep.sweeping(device.name != "cpu", layout.COSTS[device.name].lanes))
