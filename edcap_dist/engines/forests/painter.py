"""Paints a forest: gives its sums at every cell of a box, at a cost for each cell that no tree adds to.

The forest is first put in whole numbers, with its cuts as indices of cells and its values in fixed point.
A plan then lays the box out as rows, for its leading axes, by columns, for the rest.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from edcap_dist.core.box import Box, MergedBox
from edcap_dist.engines.devices.base import Device, Launch, Workspace
from edcap_dist.engines.devices.cpu import Cpu
from edcap_dist.engines.forests import kernels
from edcap_dist.engines.forests.indexing import fixed_point, split_axes, turning_points
from edcap_dist.engines.forests.kernels import CORNER_FIELDS, DISCARDED, ZEROS, build_corners
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

# A cut's position has its axis above so many bits for its index. `_NO_CUT` ends each split's cuts.
INDEX_BITS, _NO_CUT = 20, 2**62

_COLUMN_BITS = 32
# The corners of a patch grow about so much with each leading axis.
_CORNER_GROWTH = 1.3

# Room after each unit's cells, for whole vectors. It also keeps each unit on a cache line.
_SPARE = 64
# The sums of a box. A CPU's should stay in the last cache; a GPU's take 256 MB, and as much again to add up.
_CPU_SUMS, _GPU_CELLS_A_SUM = 1 << 22, 32
# A box pays for each leaf that it meets, so larger forests take larger boxes.
_CELLS_A_LEAF, _MOST_CPU_SUMS = 64, 1 << 24
# A box with more patches or corners than this is painted in parts.
_RECORDS = 1 << 21


@dataclass(frozen=True)
class IndexedForest:
    """As `Forest`, in int32. A cell passes a cut if its index on the split's axis is at least that."""

    roots: np.ndarray  # (trees,)
    splits: np.ndarray  # (splits, 4): both children, the axis, and the place of the first cut
    cuts: np.ndarray  # into `positions`
    # (leaves, 1 + span): the first unit and the values. The first leaf is zeros, in no tree.
    leaves: np.ndarray
    positions: np.ndarray  # int64: of the different cuts, in order

    @staticmethod
    def of(forest: Forest, features: Features) -> "IndexedForest":
        axes, span, whole = split_axes(forest, features), forest.values.shape[1], fixed_point(forest).whole
        owners, indices = turning_points(forest, features)
        starts = np.searchsorted(owners, np.arange(len(axes)))
        cuts = np.full(len(owners) + len(axes), _NO_CUT)
        cuts[np.arange(len(owners)) + owners] = (axes[owners] << INDEX_BITS) + indices
        positions, cuts = np.unique(np.append(cuts, _NO_CUT), return_inverse=True)

        # The bias becomes trees of one leaf.
        bias_units = np.arange(0, forest.width, span)
        units = np.concatenate([[0], np.repeat(forest.units, np.diff(forest.leaf_starts)), bias_units])
        values = np.vstack([np.zeros(span), forest.values, forest.bias.reshape(-1, span)])
        roots = np.append(forest.roots, ~np.arange(len(forest.values), len(values) - 1))
        children = forest.children - (forest.children < 0)
        splits = np.column_stack([children, axes, starts + np.arange(len(axes))])
        arrays = roots - (roots < 0), splits, cuts, np.column_stack([units, whole(values)])
        roots, splits, cuts, leaves = (np.ascontiguousarray(array, np.int32) for array in arrays)
        return IndexedForest(roots, splits, cuts, leaves, positions)

    def indices_within(self, box: Box) -> np.ndarray:
        """For each position, the index within the box of the first cell that passes it."""
        axes, indices = np.divmod(self.positions[:-1], 1 << INDEX_BITS)
        if not isinstance(box, MergedBox):
            return np.append(indices - np.take(box.start, axes), _NO_CUT)
        lengths = np.add(box.shape, 1)
        borders = np.concatenate(box.borders) + (np.arange(len(lengths)) << INDEX_BITS).repeat(lengths)
        return np.append(
            borders.searchsorted(self.positions[:-1]) - (lengths.cumsum() - lengths)[axes], _NO_CUT
        )


@dataclass(frozen=True)
class _Costs:
    """Rough nanoseconds, which only choose between layouts."""

    lanes: int
    fewest_lanes: int  # that keep the device busy
    corner: float  # to list one
    test: float  # of one column against one corner
    row: float
    running_sum: float  # for one cell and axis


# The GPU's are estimates.
_COSTS = {
    "cpu": _Costs(lanes=64, fewest_lanes=1, corner=10, test=0.035, row=4, running_sum=0.04),
    "cuda": _Costs(lanes=1, fewest_lanes=1 << 17, corner=10, test=5e-4, row=0, running_sum=4e-3),
}


@dataclass(frozen=True)
class Packing:
    """Cells as words. Each axis that is longer than one has a field, with a guard bit above it."""

    axes: np.ndarray  # (axes, 5) as `kernels` describes them, with cells in place of rows
    last_cell: int


@dataclass(frozen=True)
class PaintingPlan:
    """How boxes of one shape are painted. `links` and `columns` are on the device."""

    levels: np.ndarray  # the rows of `Packing.axes` for the leading axes that are longer than one
    links: np.ndarray
    running_rows: int
    columns: np.ndarray  # padded to whole vectors
    length: int  # of a row
    column_mask: int
    guards: int


@lru_cache(64)
def _packing(shape: tuple[int, ...]) -> Packing:
    axes, shift, cells = [], 0, 1
    for length in reversed(shape):
        width = (length - 1).bit_length()
        axes.append((shift, (1 << width) - 1, 1 << shift, length, cells))
        shift, cells = shift + width + (length > 1), cells * length
    return Packing(np.array(axes[::-1]), sum(step * (length - 1) for _, _, step, length, _ in axes))


@lru_cache(256)
def cheapest_split(shape: tuple[int, ...], units: int, patches: int, costs: _Costs) -> int:
    """How many leading axes had best be the rows."""

    def cost(split: int) -> float:
        rows, levels = math.prod(shape[:split]), sum(length > 1 for length in shape[:split])
        lanes = -(-math.prod(shape[split:]) // costs.lanes) * costs.lanes
        lanes, corners = max(lanes, costs.fewest_lanes // units), patches * _CORNER_GROWTH**levels
        sweeping = units * rows * (costs.row + lanes * (levels + 1) * costs.running_sum)
        return corners * (costs.corner + lanes * costs.test) + sweeping

    return min((split for split in range(len(shape) + 1) if _bits(shape[split:]) <= _COLUMN_BITS), key=cost)


@lru_cache(16)
def _plan(shape: tuple[int, ...], split: int, device: Device) -> PaintingPlan:
    axes, length = _packing(shape).axes, math.prod(shape[split:])
    columns, guards = np.zeros(1, np.int64), 0
    for _, mask, step, size, _ in axes[split:].tolist():
        columns = np.add.outer(columns, step * np.arange(size)).ravel()
        guards += (mask + 1) * step if mask else 0
    levels = np.array([(*rest, cells // length) for *rest, cells in axes[:split] if rest[-1] > 1], np.int64)

    # An axis keeps its running sum for each row of one step along it.
    rows, first = np.arange(math.prod(shape[:split])), max(ZEROS, DISCARDED) + 1
    links = np.empty((len(rows), len(levels), 2), np.int32)
    for level, (*_, size, stride) in enumerate(levels):
        index, kept = rows // stride % size, first + rows % stride
        links[:, level, 0] = np.where(index == 0, ZEROS, kept)
        links[:, level, 1] = np.where(index == size - 1, DISCARDED, kept)
        first += int(stride)
    padded = np.pad(columns, (0, -length % _COSTS[device.name].lanes)).astype(np.int32)
    links, padded = (device.finished(device.upload(array)) for array in (links, padded))
    return PaintingPlan(levels, links, first, padded, length, (1 << _bits(shape[split:])) - 1, guards)


def _bits(shape: tuple[int, ...]) -> int:
    return sum((length - 1).bit_length() + 1 for length in shape if length > 1)


_SCRATCH, _HOST = Workspace(), Cpu()


def batch_cells(forest: Forest, device: Device) -> int:
    """The most cells to paint at once."""
    sums = min(_MOST_CPU_SUMS, _CELLS_A_LEAF * len(forest.values) * forest.width)
    usual = _CPU_SUMS if device.name == "cpu" else device.most_cells // _GPU_CELLS_A_SUM
    return max(1, max(sums, usual) // forest.width)


class Painter:
    """Paints one forest over boxes, on one device."""

    def __init__(self, forest: Forest, features: Features, device: Device) -> None:
        """The forest reads the graph's input, or a slice of it."""
        self._forest, self._fields = IndexedForest.of(forest, features), Workspace()
        self._width, self._span = forest.width, forest.values.shape[1]
        self._device, self._costs = device, _COSTS[device.name]
        self._cut, self._list_corners = _host_kernels()
        self._sweep = _sweep_kernel(device)
        # A single cell always fits.
        self._capacity = max(_RECORDS, 2 * len(self._forest.roots) * self._span + 1)
        self.batch_cells = batch_cells(forest, device)

    def paint(self, box: Box) -> Any:
        """The int32 sums, `(width, at least cells + _SPARE)`. This thread's next call writes over them."""
        stride = (-(-box.cells // _SPARE) + 1) * _SPARE
        field = self._fields.array("sums", self._width * stride, self._device).reshape(self._width, stride)
        self._paint(box, field, 0)
        return field

    def _paint(self, box: Box, field: Any, first_cell: int) -> None:
        if (found := self._patches(box)) is not None:
            # A patch mostly changes one unit or two. Rounding the count lets boxes share the choice.
            changes = 1 << (len(found) * min(self._span, 2)).bit_length()
            split = cheapest_split(box.shape, self._width, changes, self._costs)
            plan = _plan(box.shape, split, self._device)
            if (corners := self._corners(found, plan)) is not None:
                self._sweep_rows(plan, *corners, field, first_cell)
                return
        for part, place in box.slabs(box.cells // 2):
            self._paint(part, field, first_cell + place.start)

    def _patches(self, box: Box) -> np.ndarray | None:
        """None if there are too many."""
        forest, packing, count = self._forest, _packing(box.shape), np.ones(1, np.int64)
        found = self._records("patches", len(kernels.PATCH_FIELDS), "int64")
        found[0] = 0
        arrays = (
            forest.roots,
            forest.splits,
            forest.cuts,
            forest.indices_within(box),
            packing.axes,
            found,
            count,
        )
        self._cut((*arrays, packing.last_cell, self._capacity, len(forest.roots)))
        return found[: count[0]] if count[0] <= self._capacity else None

    def _corners(self, found: np.ndarray, plan: PaintingPlan) -> tuple[np.ndarray, np.ndarray] | None:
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

    def _sweep_rows(self, plan: PaintingPlan, starts: Any, corners: Any, field: Any, first_cell: int) -> None:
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
        strides = running_stride, first_cell, field.shape[1], pitch
        self._sweep((*arrays, *sizes, *strides, groups * self._width))
        # Another thread may drop the plan from its cache, and its memory must not be reused meanwhile.
        self._device.finished(field)


@cache
def _host_kernels() -> tuple[Launch, Launch]:
    return _HOST.compile(kernels.build_patches()), _HOST.compile(build_corners())


@cache
def _sweep_kernel(device: Device) -> Launch:
    return device.compile(kernels.build_sweep(device.name != "cpu", _COSTS[device.name].lanes))
