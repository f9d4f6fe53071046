"""How a kernel knows its cells: as entries of tables, as places in boxes, or by their indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.core.box import Box
from edcap_dist.engines.codegen.memory import Buffer, Operands, Records
from edcap_dist.engines.codegen.program import Index, Integer, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.lists import CellList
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


def list_of(device: Device, boxes: Any, columns: int, places: Any) -> CellList:
    """The cells at these places. A place is `box * columns + offset in the box`."""
    axes, offsets = len(boxes) // 2, places
    if boxes.shape[1] > 1:
        boxes, offsets = device.columns(boxes, places // columns), places % columns
    cells = CellList.empty(device, axes, len(places))
    for axis in reversed(range(axes)):
        quotients = offsets // boxes[axes + axis]
        cells.indices[axis, : cells.count] = offsets - quotients * boxes[axes + axis] + boxes[axis]
        offsets = quotients
    return cells


def cells_at(device: Device, boxes: Any, columns: int, places: Any) -> np.ndarray:
    """The same, as `(n, axes)` indices on the host."""
    return list_of(device, boxes, columns, places).on_host().T.astype(np.int64)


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


@dataclass(frozen=True)
class ListedCells:
    """Neighbours in a `CellList`. Each feature is looked up, so that hundreds take no more code than one."""

    operands: Operands
    values: Features
    indices: ir.Value
    stride: Integer
    place: Integer  # of the first cell in the list
    flags: None = None

    @property
    def lanes(self) -> int:
        return self.operands.program.config.lanes

    def index(self, axis: Index, lane: Index) -> Integer:
        return self.operands.program.integer(self.indices, self.stride * axis + self.place + lane)

    def features(self, chosen: np.ndarray | None = None) -> Callable[[Index], Vector]:
        """The chosen features, or all, less their origin."""
        program, features = self.operands.program, self.values
        chosen = np.arange(len(features.axes)) if chosen is None else chosen
        offsets = [features.values[f] - features.origin[f] for f in chosen]
        starts = np.cumsum([0, *map(len, offsets[:-1])])
        layout = Records(
            program, self.operands.array(np.column_stack([np.take(features.axes, chosen), starts])), 2
        )
        table, found = self.operands.array(np.concatenate(offsets)), Buffer(program, len(chosen))
        with program.loop(len(chosen)) as feature:
            own, first = (
                program.address(table, layout[feature, 1]),
                self.stride * layout[feature, 0] + self.place,
            )
            indices = (program.integer(self.indices, first + lane) for lane in range(self.lanes))
            found[feature] = Vector.gather(program, [program.load(own, index) for index in indices])
        return found.__getitem__


Cells = TabledCells | BoxedCells | ListedCells


def feature_at(operands: Operands, features: Features, feature: int, index: Vector) -> Vector:
    """The feature less its origin, at these cells of its axis."""
    offsets, step = features.values[feature] - features.origin[feature], features.steps[feature]
    return look_up(operands, offsets, index) if step is None else index.multiply_add(step, float(offsets[0]))


def look_up(operands: Operands, values: np.ndarray, index: Vector) -> Vector:
    return Vector.look_up(operands.program, operands.array(values), index.whole())
