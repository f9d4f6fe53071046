"""Walks a forest with a vector of intervals, into every subtree that one of the lanes reaches."""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import Records, add, at_least, leaf_of
from edcap_dist.engines.compiled.program import I32, Index, Integer, Program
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

    For each feature, `straddled` is raised by the splits at which the lane took both ways.
    """
    walk = _Walk(program, forest, low, high, table, straddled)
    with program.loop(len(forest.roots)) as tree:
        walk.add_tree(tree)
    return walk.least, walk.greatest


class _Walk:
    def __init__(
        self,
        program: Program,
        forest: Forest,
        low: Inputs,
        high: Inputs,
        table: Table,
        straddled: Buffer | None,
    ) -> None:
        self._program, self._low, self._high, self._straddled = program, low, high, straddled
        self._span, self._one_cut_each = forest.values.shape[1], len(forest.cuts) == len(forest.features)
        real = np.float32 if program.dialect.bits == 32 else np.float64
        # One more record ends the last split's cuts.
        splits = np.zeros((len(forest.cut_starts), 4), np.int32)
        splits[:-1, :_FEATURE], splits[:-1, _FEATURE] = forest.children, forest.features
        splits[:, _FIRST_CUT] = forest.cut_starts
        trees = np.column_stack([forest.roots, forest.units]).astype(np.int32)
        self._trees, self._splits = Records(program, table(trees), 2), Records(program, table(splits), 4)
        self._cuts = table(rounded_down(np.append(forest.cuts, np.inf), real))
        self._values, bias = table(forest.values.astype(real)), table(forest.bias.astype(real))

        # The subtrees that wait to be walked, each with a bit for each lane that reaches it.
        self._waiting = program.variable(0)
        self._nodes = Records(program, program.allocate(I32, forest.depth + 1))
        self._lanes = program.allocate(ir.IntType(program.dialect.lanes), forest.depth + 1)
        self._mask_type = ir.VectorType(ir.IntType(1), program.dialect.lanes)

        self._least_leaf, self._greatest_leaf = Buffer(program, self._span), Buffer(program, self._span)
        self.least, self.greatest = Buffer(program, forest.width), Buffer(program, forest.width)
        with program.loop(forest.width) as unit:
            self.least[unit] = self.greatest[unit] = self._read(bias, unit)

    def add_tree(self, tree: Integer) -> None:
        program, builder = self._program, self._program.builder
        with program.loop(self._span) as unit:
            self._least_leaf[unit], self._greatest_leaf[unit] = math.inf, -math.inf
        self._push(self._trees[tree, 0], Mask(program, self._mask_type(1)))
        with program.loop_while(lambda: at_least(self._waiting.get(), 1)):
            add(self._waiting, -1)
            node, lanes = self._nodes[self._waiting.get()], program.load(self._lanes, self._waiting.get())
            reaching = Mask(program, builder.bitcast(lanes, self._mask_type))
            with builder.if_else(node < 0) as (at_leaf, at_split):
                with at_leaf:
                    self._meet_leaf(leaf_of(node), reaching)
                with at_split:
                    self._meet_split(node, reaching)
        with program.loop(self._span) as unit:
            place = self._trees[tree, 1] + unit
            self.least[place] += self._least_leaf[unit]
            self.greatest[place] += self._greatest_leaf[unit]

    def _meet_leaf(self, leaf: Integer, reaching: Mask) -> None:
        with self._program.loop(self._span) as unit:
            value = self._read(self._values, leaf * self._span + unit)
            least, greatest = self._least_leaf[unit], self._greatest_leaf[unit]
            self._least_leaf[unit] = reaching.choose(least.minimum(value), least)
            self._greatest_leaf[unit] = reaching.choose(greatest.maximum(value), greatest)

    def _meet_split(self, split: Integer, reaching: Mask) -> None:
        first, second = (reaching & side for side in self._sides(split))
        self._push(self._splits[split, 0], first)
        self._push(self._splits[split, 1], second)
        if self._straddled:
            count = self._straddled[feature := self._splits[split, _FEATURE]]
            self._straddled[feature] = (first & second).choose(count + 1, count)

    def _sides(self, split: Integer) -> tuple[Mask, Mask]:
        """The lanes that can take the first child, and those that can take the second."""
        feature, first_cut = self._splits[split, _FEATURE], self._splits[split, _FIRST_CUT]
        low, high = self._low(feature), self._high(feature)
        if self._one_cut_each:
            cut = self._read(self._cuts, first_cut)
            return low.compare("<=", cut), high.compare(">", cut)
        # The sign is that of the side that the low end takes; 0 once a cut lies between the ends.
        sign = Buffer(self._program, 1)
        sign[0] = -1.0
        with self._program.loop(self._splits[split + 1, _FIRST_CUT] - first_cut) as offset:
            cut = self._read(self._cuts, first_cut + offset)
            unless_passed = high.compare(">", cut).choose(0.0, sign[0])
            sign[0] = low.compare(">", cut).choose(sign[0] * -1.0, unless_passed)
        return sign[0].compare("<=", 0.0), sign[0].compare(">=", 0.0)

    def _push(self, node: Integer, reaching: Mask) -> None:
        program, place = self._program, self._waiting.get()
        with program.builder.if_then(reaching.any()):
            self._nodes[place] = node
            lanes = program.builder.bitcast(reaching.value, self._lanes.type.pointee)
            program.builder.store(lanes, program.address(self._lanes, place))
            add(self._waiting, 1)

    def _read(self, pointer: ir.Value, index: Index) -> Vector:
        return Vector.splat(self._program, self._program.load(pointer, index))
