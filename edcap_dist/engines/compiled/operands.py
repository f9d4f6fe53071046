"""Where a kernel finds its numbers: weights in a pool, and first layers in two tables.

A first layer is a sum over the axes. With a box's cells laid out as rows (its leading axes) by
columns (the rest), each unit is one entry of a row table plus one of a column table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.program import Index, Program
from edcap_dist.engines.compiled.vectors import Operand, Vector
from edcap_dist.graph import nodes

# Each parameter starts on a boundary of this many floats, so that a GPU can load four at once.
_ALIGNMENT = 4


@dataclass
class Layout:
    """What the emitter asked to have in the pool and in the tables, in order."""

    pool: list[np.ndarray] = field(default_factory=list)
    first_layers: list[nodes.Affine] = field(default_factory=list)
    # For each unit of the tables, whether they hold 2 to the power of their part of the sum.
    exponential: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Operands:
    program: Program
    layout: Layout
    pool: ir.Value
    # One unit of the row table and of the column table, for the cells being labelled.
    read_tables: Callable[[Index], tuple[Vector, Vector]]

    def parameter(self, arrays: Sequence[np.ndarray], member: Index) -> Callable[[Index], Operand]:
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
            return Vector.splat(self.program, self.program.load(self.pool, member * stride + index + start))

        return read

    def first_layer(
        self, layers: Sequence[nodes.Affine], member: Index, exponential: bool
    ) -> Callable[[Index], Vector]:
        """Reads the running member's layer x or, if `exponential`, 1 + 2^x, since 2^(a + b) is 2^a 2^b."""
        start, width = len(self.layout.exponential), layers[0].width
        self.layout.first_layers.extend(layers)
        self.layout.exponential.extend([exponential] * (width * len(layers)))

        def read(index: Index) -> Vector:
            row, column = self.read_tables(member * width + index + start)
            return row.multiply_add(column, 1.0) if exponential else row + column

        return read
