"""Gives a forest's sums at every cell of a box, at a cost for each cell that does not depend on the trees."""

import threading
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from edcap_dist.box import Box
from edcap_dist.engines.compiled.cpu import Cpu
from edcap_dist.engines.compiled.device import Device, Launch
from edcap_dist.engines.compiled.forests import layout, patches, sweep
from edcap_dist.engines.compiled.forests.indexed import IndexedForest, fixed_point
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

__all__ = ["Painter", "fixed_point"]

# Room after each unit's cells, for whole vectors. It also keeps each unit on a cache line.
SPARE = 64
# The sums of a box: on a CPU they should stay in the last cache.
_SUMS = {"cpu": 1 << 21, "cuda": 1 << 27}
# A box pays for each leaf that it meets, so larger forests take larger boxes.
_CELLS_A_LEAF, _MOST_CPU_SUMS = 64, 1 << 24
# Memory is only reserved for this many. A box that needs more is painted in parts.
_RECORDS = 1 << 22


class Painter:
    def __init__(self, forest: Forest, features: Features, device: Device) -> None:
        """The forest reads the graph's input, or a slice of it."""
        self._forest, self._width = IndexedForest.of(forest, features), forest.width
        self._device, self._gpu = device, device.name != "cpu"
        self._costs = layout.GPU if self._gpu else layout.CPU
        self._cut, self._list_corners = _host_kernels()
        self._sweep = _sweep_kernel(device)
        self._span = forest.values.shape[1]
        self._capacity = max(_RECORDS, 2 * len(self._forest.roots) * self._span)
        self._memory = threading.local()
        sums = min(_MOST_CPU_SUMS, _CELLS_A_LEAF * len(forest.values) * forest.width)
        self.batch_cells = max(1, max(sums, _SUMS[device.name]) // forest.width)

    def paint(self, box: Box) -> Any:
        """The int32 sums, `(width, at least cells + SPARE)`. This thread's next call writes over them."""
        stride = (-(-box.cells // SPARE) + 1) * SPARE
        field = self._reused("field", self._width * stride, self._device).reshape(self._width, stride)
        self._paint(box, field, 0)
        return field

    def _paint(self, box: Box, field: Any, first_cell: int) -> None:
        if not self._paint_whole(box, field, first_cell):
            for part, place in box.slabs(box.cells // 2):
                self._paint(part, field, first_cell + place.start)

    def _paint_whole(self, box: Box, field: Any, first_cell: int) -> bool:
        """False if the box has too many patches or corners."""
        forest, shape, capacity, host = self._forest, box.shape, self._capacity, _host()
        packing, count = layout.packing(shape), np.ones(1, np.int64)
        cut = self._reused("patches", (capacity + 1) * len(patches.PATCH_FIELDS), host, "int64")
        cut[: len(patches.PATCH_FIELDS)] = 0
        trees = forest.roots, forest.splits, forest.cuts
        self._cut(
            (
                *trees,
                np.array(box.start),
                packing.axes,
                cut,
                count,
                packing.last_cell,
                capacity,
                len(forest.roots),
            )
        )
        found, count[0] = int(count[0]), 1
        if found > capacity:
            return False

        # Rounding the count lets boxes share the choice.
        changes = 1 << (found * min(self._span, 2)).bit_length()
        plan = _layout(shape, layout.cheapest_split(shape, self._width, changes, self._costs), self._device)
        rows, levels = plan.links.shape[:2]
        heads, offsets = np.zeros(self._width * rows, np.int32), np.empty(rows, np.int32)
        corners = self._reused("corners", capacity * len(patches.CORNER_FIELDS), host)
        arrays = forest.leaves, plan.levels, cut, offsets, heads, corners, count
        self._list_corners((*arrays, self._span, levels, rows, plan.column_mask, capacity, found))
        if count[0] >= capacity:
            return False
        self._sweep_rows(plan, heads, corners[: count[0] * len(patches.CORNER_FIELDS)], field, first_cell)
        return True

    def _sweep_rows(self, plan: layout.Layout, heads: Any, corners: Any, field: Any, first_cell: int) -> None:
        (rows, levels), pitch = plan.links.shape[:2], len(plan.columns)
        sums, vectors = plan.running_rows * pitch, pitch // self._costs.lanes
        # A CPU takes the units in turn, in the same memory. A GPU thread takes one column of one unit.
        blocks, groups, running_stride = (1, vectors, sums) if self._gpu else (vectors, 1, 0)
        if self._gpu:
            heads, corners = self._device.upload(heads), self._device.upload(corners)
        running = self._reused("running", max(sums, running_stride * self._width), self._device)
        arrays = heads, corners, plan.links, plan.columns, running, field
        places = running_stride, first_cell, field.shape[1], pitch
        self._sweep(
            (*arrays, plan.guards, rows, levels, plan.length, blocks, groups, *places, groups * self._width)
        )

    def _reused(self, name: str, size: int, device: Device, dtype: str = "int32") -> Any:
        """Memory that this thread keeps. A GPU's allocator does that itself, and knows which queue used it."""
        if device.name != "cpu":
            return device.empty(size, dtype)
        kept = vars(self._memory)
        if len(kept.get(name, ())) < size:
            kept[name] = device.empty(size, dtype)
        return kept[name][:size]


@lru_cache(16)
def _layout(shape: tuple[int, ...], split: int, device: Device) -> layout.Layout:
    plan = layout.layout(shape, split, (layout.CPU if device.name == "cpu" else layout.GPU).lanes)
    links, columns = (device.finished(device.upload(array)) for array in (plan.links, plan.columns))
    return replace(plan, links=links, columns=columns)


_host = cache(Cpu)


@cache
def _host_kernels() -> tuple[Launch, Launch]:
    return _host().compile(patches.cutting()), _host().compile(patches.cornering())


@cache
def _sweep_kernel(device: Device) -> Launch:
    gpu = device.name != "cpu"
    return device.compile(sweep.sweeping(gpu, (layout.GPU if gpu else layout.CPU).lanes))
