"""Walks a forest with a vector of intervals, into every subtree that one of the lanes reaches."""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import Records, add, at_least, one_if
from edcap_dist.engines.compiled.program import I32, Index, Integer, Program, Variable
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.graph.forests import Forest, rounded_down

Inputs = Callable[[Index], Vector]
# Gives the address of an array of int32, or of the kernel's floats, in the device's memory.
Table = Callable[[np.ndarray], ir.Value]
_FEATURE, _FIRST_CUT = 2, 3


def emit_walk(
    program: Program, forest: Forest, low: Inputs, high: Inputs, table: Table, straddled: Buffer | None = None
) -> tuple[Buffer, Buffer]:
    """Each unit's least and greatest sum for inputs from `low` to `high`, but for `forest.summing_error`.

    Passing one function for both is faster, and then the two results are one. For each
    feature, `straddled` is raised by the splits at which the lane took both ways.
    """
    walk = _Walk(program, forest, low, high, table)
    with program.loop(len(forest.roots)) as tree:
        walk.add_tree(tree, straddled)
    return walk.sums[0], walk.sums[-1]


class _Walk:
    def __init__(self, program: Program, forest: Forest, low: Inputs, high: Inputs, table: Table) -> None:
        self._program, self._low, self._high, self._span = program, low, high, forest.values.shape[1]
        real = np.float32 if program.dialect.bits == 32 else np.float64
        # One more record ends the last split's cuts.
        splits = np.zeros((len(forest.cut_starts), 4), np.int32)
        splits[:-1, :_FEATURE], splits[:-1, _FEATURE] = forest.children, forest.features
        splits[:, _FIRST_CUT] = forest.cut_starts
        self._trees = Records(
            program, table(np.column_stack([forest.roots, forest.units]).astype(np.int32)), 2
        )
        self._splits = Records(program, table(splits), 4)
        self._cuts = table(rounded_down(np.append(forest.cuts, np.inf), real))
        self._values = table(forest.values.astype(real))
        self._one_cut_each = len(forest.cuts) == len(forest.features)
        # The subtrees that are still to be walked, each with the lanes that reach it.
        self._nodes = Records(program, program.allocate(I32, forest.depth + 1))
        self._lane_bits = ir.IntType(program.dialect.lanes)
        self._lanes = program.allocate(self._lane_bits, forest.depth + 1)

        self.sums = [Buffer(program, forest.width) for _ in range(1 if low is high else 2)]
        self._extremes = [] if low is high else [Buffer(program, self._span) for _ in self.sums]
        bias = table(forest.bias.astype(real))
        for sums in self.sums:
            program.repeat(
                forest.width, lambda unit, sums=sums: sums.__setitem__(unit, self._read(bias, unit))
            )

    def add_tree(self, tree: Integer, straddled: Buffer | None) -> None:
        program, builder, first_unit = self._program, self._program.builder, self._trees[tree, 1]
        for extremes, start in zip(self._extremes, (math.inf, -math.inf), strict=False):
            with program.loop(self._span) as unit:
                extremes[unit] = start
        waiting = program.variable(0)
        self._push(
            waiting,
            self._trees[tree, 0],
            Mask(program, ir.VectorType(ir.IntType(1), program.dialect.lanes)(1)),
        )
        with program.loop_while(lambda: at_least(waiting.get(), 1)):
            add(waiting, -1)
            node, packed = self._nodes[waiting.get()], program.load(self._lanes, waiting.get())
            reaching = Mask(
                program, builder.bitcast(packed, ir.VectorType(ir.IntType(1), program.dialect.lanes))
            )
            with builder.if_else(node < 0) as (at_leaf, at_split):
                with at_leaf, program.loop(self._span) as unit:
                    self._meet(
                        self._read(self._values, (node * -1 + -1) * self._span + unit),
                        reaching,
                        first_unit,
                        unit,
                    )
                with at_split:
                    for child, side in enumerate(sides := self._sides(node)):
                        self._push(waiting, self._splits[node, child], reaching & side)
                    if straddled:
                        count = straddled[feature := self._splits[node, _FEATURE]]
                        straddled[feature] = (reaching & sides[0] & sides[1]).choose(count + 1, count)
        for sums, extremes in zip(self.sums, self._extremes, strict=False):
            with program.loop(self._span) as unit:
                sums[first_unit + unit] = sums[first_unit + unit] + extremes[unit]

    def _sides(self, split: Integer) -> tuple[Mask, Mask]:
        """The lanes that can take the first child, and those that can take the second."""
        feature, first = self._splits[split, _FEATURE], self._splits[split, _FIRST_CUT]
        ends = [read(feature) for read in (self._low, self._high)[: len(self.sums)]]
        if self._one_cut_each:
            cut = self._read(self._cuts, first)
            return ~ends[0].compare(">", cut), ends[-1].compare(">", cut)
        # The sign is that of the side that the low end takes; 0 once a cut lies between the ends.
        sign = Buffer(self._program, 1)
        sign[0] = -1.0
        with self._program.loop(self._splits[split + 1, _FIRST_CUT] - first) as offset:
            cut = self._read(self._cuts, first + offset)
            sign[0] = (
                ends[0]
                .compare(">", cut)
                .choose(sign[0] * -1.0, ends[-1].compare(">", cut).choose(0.0, sign[0]))
            )
        return sign[0].compare("<=", 0.0), sign[0].compare(">=", 0.0)

    def _meet(self, value: Vector, reaching: Mask, first_unit: Integer, unit: Integer) -> None:
        if not self._extremes:
            total = self.sums[0][first_unit + unit]
            self.sums[0][first_unit + unit] = reaching.choose(total + value, total)
        for extremes, better in zip(self._extremes, (Vector.minimum, Vector.maximum), strict=False):
            extremes[unit] = reaching.choose(better(extremes[unit], value), extremes[unit])

    def _push(self, waiting: Variable, node: Integer, lanes: Mask) -> None:
        """It stays only if some lane reaches it."""
        program = self._program
        self._nodes[waiting.get()] = node
        program.builder.store(
            program.builder.bitcast(lanes.value, self._lane_bits), program.address(self._lanes, waiting.get())
        )
        add(waiting, one_if(program, lanes.any()))

    def _read(self, pointer: ir.Value, index: Index) -> Vector:
        return Vector.splat(self._program, self._program.load(pointer, index))
