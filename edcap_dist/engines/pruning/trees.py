"""Bounds a forest by walking it with a vector of intervals, into every subtree that one of the lanes reaches."""

import math

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import Records, add, at_least, leaf_of
from edcap_dist.engines.compiled.forests.splits import Splits, Table
from edcap_dist.engines.compiled.program import I32, Integer, Program
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.engines.compiled.walk import Units
from edcap_dist.graph.forests import Forest


def emit_forest_bounds(
    program: Program, forest: Forest, low: Units, high: Units, table: Table, straddled: Buffer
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
        self, program: Program, forest: Forest, low: Units, high: Units, table: Table, straddled: Buffer
    ) -> None:
        self._program, self._splits, self._straddled = program, Splits(program, forest, table), straddled
        self._ends = low, high
        self._span, self._values, bias = forest.values.shape[1], table(forest.values), table(forest.bias)
        self._trees = Records(program, table(np.column_stack([forest.roots, forest.units])), 2)

        # The subtrees that wait to be walked, each with a bit for each lane that reaches it.
        self._waiting = program.variable(0)
        self._nodes = Records(program, program.allocate(I32, forest.depth + 1))
        self._lanes = program.allocate(ir.IntType(program.dialect.lanes), forest.depth + 1)
        self._mask_type = ir.VectorType(ir.IntType(1), program.dialect.lanes)

        self._least_leaf, self._greatest_leaf = Buffer(program, self._span), Buffer(program, self._span)
        self.least, self.greatest = Buffer(program, forest.width), Buffer(program, forest.width)
        with program.loop(forest.width) as unit:
            self.least[unit] = self.greatest[unit] = Vector.read(self._program, bias, unit)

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
            value = Vector.read(self._program, self._values, leaf * self._span + unit)
            least, greatest = self._least_leaf[unit], self._greatest_leaf[unit]
            self._least_leaf[unit] = reaching.choose(least.minimum(value), least)
            self._greatest_leaf[unit] = reaching.choose(greatest.maximum(value), greatest)

    def _meet_split(self, split: Integer, reaching: Mask) -> None:
        first, second = (reaching & side for side in self._splits.sides(split, *self._ends))
        self._push(self._splits.child(split, 0), first)
        self._push(self._splits.child(split, 1), second)
        count = self._straddled[feature := self._splits.feature(split)]
        self._straddled[feature] = (first & second).choose(count + 1, count)

    def _push(self, node: Integer, reaching: Mask) -> None:
        program, place = self._program, self._waiting.get()
        with program.builder.if_then(reaching.any()):
            self._nodes[place] = node
            lanes = program.builder.bitcast(reaching.value, self._lanes.type.pointee)
            program.builder.store(lanes, program.address(self._lanes, place))
            add(self._waiting, 1)
