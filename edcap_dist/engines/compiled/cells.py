"""How a kernel knows its cells: as entries of tables, or as places in boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.core.box import Box, unravelled
from edcap_dist.engines.codegen.memory import Buffer, Operands
from edcap_dist.engines.codegen.program import I32, Index, Integer, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.devices.base import Device
from edcap_dist.graph.features import Features


@dataclass(frozen=True)
class TabledCells:
    """Neighbouring columns of one row."""

    program: Program
    rows: ir.Value  # to the row's entry for unit 0
    columns: ir.Value  # to the columns' vector of entries for unit 0
    place: Integer  # of the first cell in its box
    flags: None = None

    def entries(self, unit: Index) -> tuple[Vector, Vector]:
        program, config = self.program, self.program.config
        alignment = min(16, config.lanes * config.bits // 8)
        row = Vector.read(program, self.rows, unit * config.row_block)
        return row, row.like(program.builder.load(program.address(self.columns, unit), align=alignment))

    def painted(self, sums: ir.Value, stride: Integer) -> Callable[[Index], Vector]:
        return lambda unit: Vector.load_whole(self.program, sums, stride * unit + self.place)

    def features(self) -> Callable[[Index], Vector]:
        raise AssertionError("Whatever reads the input is tabled")


@dataclass(frozen=True)
class Boxes:
    """A box for each lane. In memory they are the columns of an int32 array with these rows, in this order."""

    starts: Sequence[Vector]
    lengths: Sequence[Vector]
    flags: Vector  # see `proof_flags`

    @staticmethod
    def read(row: Callable[[int], Vector], axes: int) -> "Boxes":
        return Boxes([row(a) for a in range(axes)], [row(axes + a) for a in range(axes)], row(2 * axes))

    @property
    def rows(self) -> list[Vector]:
        return [*self.starts, *self.lengths, self.flags]


def box_array(box: Box) -> np.ndarray:
    return np.array([*box.start, *box.shape, 0], np.int32)[:, None]


def box_of(column: np.ndarray) -> Box:
    starts, lengths = column[:-1].reshape(2, -1)
    return Box(tuple(starts.tolist()), tuple((starts + lengths).tolist()))


def cells_at(device: Device, boxes: Any, columns: int, places: Any) -> np.ndarray:
    """The `(n, axes)` indices of the cells at these places. A place is `box * columns + offset in the box`."""
    starts, lengths = np.split(device.to_host(boxes[:-1, places // columns]), 2)
    return starts.T + unravelled(device.to_host(places % columns), lengths)


class BoxedCells:
    """A cell of each lane's box, whose features the kernel works out itself."""

    def __init__(self, operands: Operands, features: Features, boxes: Boxes) -> None:
        self._operands, self._features, self._boxes = operands, features, boxes
        self.flags = boxes.flags
        self._inverses = [1 / length for length in boxes.lengths]
        # Half a cell keeps a quotient's rounding away from the whole numbers.
        self._halves = [inverse * 0.5 for inverse in self._inverses]
        self._firsts = {
            feature: feature_at(operands, features, feature, boxes.starts[axis])
            for feature, axis in enumerate(features.axes)
            if features.steps[feature] is not None
        }
        self._values = Buffer(operands.program, len(features.axes))

    def move_to(self, offsets: Vector) -> None:
        indices = {}
        for axis in reversed(range(1, len(self._inverses))):
            quotients = offsets.multiply_add(self._inverses[axis], self._halves[axis]).floor()
            indices[axis] = (quotients * -1).multiply_add(self._boxes.lengths[axis], offsets)
            offsets = quotients
        indices[0] = offsets
        for feature, axis in enumerate(self._features.axes):
            if (step := self._features.steps[feature]) is None:
                index = indices[axis] + self._boxes.starts[axis]
                self._values[feature] = feature_at(self._operands, self._features, feature, index)
            else:
                self._values[feature] = indices[axis].multiply_add(step, self._firsts[feature])

    def features(self) -> Callable[[Index], Vector]:
        return self._values.__getitem__


Cells = TabledCells | BoxedCells


def feature_at(operands: Operands, features: Features, feature: int, index: Vector) -> Vector:
    """The feature less its origin, at these cells of its axis."""
    offsets, step = features.values[feature] - features.origin[feature], features.steps[feature]
    return look_up(operands, offsets, index) if step is None else index.multiply_add(step, float(offsets[0]))


def look_up(operands: Operands, values: np.ndarray, index: Vector) -> Vector:
    program, table = operands.program, operands.array(values)
    builder, indices = program.builder, index.whole()
    scalars = (builder.extract_element(indices, I32(lane)) for lane in range(program.config.lanes))
    places = [Integer.of(builder, scalar) for scalar in scalars]
    return Vector.gather(program, [program.load(table, place) for place in places])
