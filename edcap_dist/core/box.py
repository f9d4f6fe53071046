"""Hyper-rectangles of cells. Shards, chunks and batches are all boxes."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Box:
    """The cells from `start` up to, but not including, `stop` on each axis. Cells are in C order."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def slices_within(self, frame: "Box") -> tuple[slice, ...]:
        return tuple(
            slice(a - first, b - first)
            for a, b, first in zip(self.start, self.stop, frame.start, strict=True)
        )

    def halves(self, axis: int, index: int) -> tuple["Box", "Box"]:
        """The cells before this index of the axis, and the others."""
        lower = Box(self.start, (*self.stop[:axis], index, *self.stop[axis + 1 :]))
        return lower, Box((*self.start[:axis], index, *self.start[axis + 1 :]), self.stop)

    def tiles(self, shape: Sequence[int]) -> Iterator["Box"]:
        """Boxes of this shape, cut off at the edges, that cover this one."""
        for start in itertools.product(*map(range, self.start, self.stop, shape)):
            yield Box(start, tuple(min(a + n, b) for a, n, b in zip(start, shape, self.stop, strict=True)))

    def slabs(self, most_cells: int) -> Iterator[tuple["Box", slice]]:
        """Consecutive runs of cells that cover this box, each with its place among the box's cells."""
        offset = 0
        for slab in self.tiles(slab_shape(self.shape, most_cells)):
            yield slab, slice(offset, offset + slab.cells)
            offset += slab.cells

    def indices(self, offsets: np.ndarray) -> np.ndarray:
        """The `(n, axes)` grid indices of the cells at the `(n,)` offsets within this box."""
        return unravelled(offsets, self.shape) + self.start

    def fill(self, points: Any, values: Sequence[Any], previous: "Box | None" = None) -> Any:
        """Write each cell's value on each axis into the `(cells, axes)` numpy or torch array.

        If that holds a `previous` box of this shape, only the axes that differ are written.
        """
        before = 1
        for axis, (column, span, length) in enumerate(zip(values, self.slices, self.shape, strict=True)):
            if previous is None or previous.start[axis] != span.start:
                points.reshape(before, length, -1, len(values))[..., axis] = column[span, None]
            before *= length
        return points


@dataclass(frozen=True)
class MergedBox(Box):
    """A box whose cells each hold a box of the grid's, and stand at its first. `stop` gives only the shape."""

    # For each axis, the grid's index at which each merged cell starts, and that at which the last one stops.
    borders: tuple[np.ndarray, ...]

    @staticmethod
    def between(borders: Sequence[np.ndarray]) -> "MergedBox":
        start = tuple(int(each[0]) for each in borders)
        stop = tuple(first + len(each) - 1 for first, each in zip(start, borders, strict=True))
        return MergedBox(start, stop, tuple(borders))

    @cached_property
    def unmerged(self) -> Box:
        return Box(self.start, tuple(int(each[-1]) for each in self.borders))

    def tiles(self, shape: Sequence[int]) -> Iterator["MergedBox"]:
        for tile in Box.whole(self.shape).tiles(shape):
            yield self.within(tile)

    def within(self, part: Box) -> "MergedBox":
        """These of its merged cells, which are counted from 0."""
        ends = zip(self.borders, part.start, part.stop, strict=True)
        return MergedBox.between([each[start : stop + 1] for each, start, stop in ends])

    def indices(self, offsets: np.ndarray, last: Any = 0) -> np.ndarray:
        """On the `(n, axes)` that are marked `last`, a merged cell's last index in place of its first."""
        places = (unravelled(offsets, self.shape) + last).T
        return np.column_stack(list(map(np.take, self.borders, places))) - last

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each merged cell, an array that broadcasts to the grid's cells."""
        values = values.reshape(self.shape)
        for axis in reversed(range(len(self.shape))):
            if 1 < self.shape[axis] < self.unmerged.shape[axis]:
                values = values.repeat(np.diff(self.borders[axis]), axis)
        return values


def unravelled(offsets: np.ndarray, lengths: Any) -> np.ndarray:
    """`(n, axes)` indices. An axis's length is one number, or one for each of the `(n,)` offsets."""
    indices = np.empty((len(offsets), len(lengths)), np.int64)
    for axis in reversed(range(len(lengths))):
        offsets, indices[:, axis] = np.divmod(offsets, lengths[axis])
    return indices


def slab_shape(shape: Sequence[int], most_cells: int) -> tuple[int, ...]:
    """The largest shape (1, ..., 1, some, all, ..., all) within `most_cells`, evened out."""
    slab = []
    for length in reversed(shape):
        parts = -(-length // max(1, most_cells))
        slab.append(-(-length // parts))
        most_cells = most_cells // length if parts == 1 else 1
    return tuple(reversed(slab))
