"""A kernel's memory: arrays on its stack, weights in a pool, sums over axes in two tables, and other arrays.

A first layer is a sum over the axes, and so is a distance. With a box's cells laid out as rows (its
leading axes) by columns (the rest), each unit is one entry of a row table plus one of a column table.
"""

import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.program import I32, Index, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Operand, Vector
from edcap_dist.graph import nodes
from edcap_dist.graph.forests import Forest

# Each parameter starts on a boundary of this many floats, so that a GPU can load four at once.
_ALIGNMENT = 4


@dataclass(frozen=True)
class Records:
    """An array of integers of any size, `fields` to a record."""

    program: Program
    pointer: ir.Value
    fields: int = 1

    def __getitem__(self, place: Index | tuple[Index, Index]) -> Integer:
        return self.program.integer(self._address(place), 0)

    def __setitem__(self, place: Index | tuple[Index, Index], value: Index) -> None:
        builder = self.program.builder
        builder.store(builder.trunc(as_value(value), self.pointer.type.pointee), self._address(place))

    def _address(self, place: Index | tuple[Index, Index]) -> ir.Value:
        record, field = place if isinstance(place, tuple) else (place, 0)
        return self.program.address(self.pointer, record * self.fields + field)


class Buffer:
    """An array of vectors on the stack."""

    def __init__(self, program: Program, length: int) -> None:
        self._program = program
        self._memory = program.allocate(program.vector, length)

    def __getitem__(self, index: Index) -> Vector:
        return Vector(self._program, self._program.load(self._memory, index))

    def __setitem__(self, index: Index, vector: Operand) -> None:
        self._program.store(Vector.of(self._program, vector).value, self._memory, index)

    def lane(self, index: Index, lane: Index) -> ir.Value:
        return self._program.builder.load(self._lane_address(index, lane))

    def _lane_address(self, index: Index, lane: Index) -> ir.Value:
        program = self._program
        scalars = program.address_as(program.real, self._memory, index)
        return program.address(scalars, lane)


@dataclass(frozen=True)
class TableSection:
    """One node's units in the tables: their parts of its sum or, given a `rate`, 2 ** max(rate * part, least)."""

    node: nodes.Affine | nodes.Distances
    rate: float = 0.0
    least: float = -math.inf


@dataclass
class MemoryLayout:
    """What the emitter asked to have on the device, in order."""

    pool: list[np.ndarray] = field(default_factory=list)
    tabled: list[TableSection] = field(default_factory=list)
    # Each has an address and a stride in the directory. A forest stands for its painted sums.
    arrays: list[np.ndarray | Forest] = field(default_factory=list)


@dataclass(frozen=True)
class Operands:
    """The arrays that a kernel reads, recorded in its `layout` as they are asked for.

    In a loop over members, a method that takes a sequence takes an item for each member, or one for them all.
    """

    program: Program
    layout: MemoryLayout
    pool: ir.Value
    directory: ir.Value
    # The loop's variable is private, so that `_member_start` alone turns it into an address.
    _member: Index = 0
    _members: int = 1

    def in_loop(self, member: Index, members: int) -> "Operands":
        return replace(self, _member=member, _members=members)

    def parameter(self, arrays: Sequence[np.ndarray]) -> Callable[[Index], Operand]:
        """Reads the running member's flattened array: as a literal where that is known, else from the pool."""
        values = np.array([array.ravel() for array in arrays], np.float64)
        known = (values == values[0]).all(axis=0)

        @cache
        def place() -> tuple[int, int]:
            start = sum(map(len, self.layout.pool))
            padded = np.pad(values, ((0, 0), (0, -values.shape[1] % _ALIGNMENT)))
            self.layout.pool.append(padded.ravel())
            return start, padded.shape[1]

        def read(index: Index) -> Operand:
            if isinstance(index, int) and known[index]:
                return float(values[0, index])
            start, stride = place()
            return Vector.read(self.program, self.pool, self._member_start(arrays, stride) + index + start)

        return read

    def array(self, values: np.ndarray) -> ir.Value:
        """A pointer to the values, as int32 or as the kernel's floats."""
        whole = values.dtype.kind != "f"
        dtype = "int32" if whole else f"float{self.program.config.bits}"
        self.layout.arrays.append(values.astype(dtype, "C"))
        return self._last_array(I32 if whole else self.program.real)

    def member_array(self, arrays: Sequence[np.ndarray]) -> ir.Value:
        """A pointer to the running member's array."""
        stacked = np.stack([array.ravel() for array in arrays])
        return self.program.address(self.array(stacked), self._member_start(arrays, stacked.shape[1]))

    def painted(self, forest: Forest) -> tuple[ir.Value, Integer]:
        """A pointer to the forest's `(width, stride)` sums in fixed point, and the stride."""
        self.layout.arrays.append(forest)
        stride = self.program.load(self.directory, 2 * len(self.layout.arrays) - 1)
        return self._last_array(I32), Integer(self.program.builder, stride)

    def table(self, members: Sequence[TableSection]) -> Index:
        """The first of the running member's units in the tables."""
        start = sum(each.node.width for each in self.layout.tabled)
        self.layout.tabled.extend(members)
        return self._member_start(members, members[0].node.width) + start

    def _member_start(self, items: Sized, stride: int) -> Index:
        if len(items) not in (1, self._members):
            raise ValueError(f"{self._members} members cannot read {len(items)} arrays")
        return self._member * stride if len(items) > 1 else 0

    def _last_array(self, kind: ir.Type) -> ir.Value:
        address = self.program.load(self.directory, 2 * len(self.layout.arrays) - 2)
        return self.program.builder.inttoptr(address, kind.as_pointer())
