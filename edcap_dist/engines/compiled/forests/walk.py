"""Walks a forest with a vector of cells, where it cannot be painted.

A step is a node with a bit for each lane that reaches it. The steps of several trees wait in queues, so that
none depends on the one before, and no branch depends on the cells. Deep in a tree the lanes part ways, and a
step that only one lane takes is done with single numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.forests.scalars import Records, add, each, leaf_of, one_if
from edcap_dist.engines.compiled.forests.splits import Splits, Table
from edcap_dist.engines.compiled.program import I64, Integer, Program, as_value
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.engines.compiled.walk import Units
from edcap_dist.graph.forests import Forest

# A power of two. A GPU hides the wait for one step with other threads instead.
_TREES_TOGETHER = 32
_NODE, _LANES = range(2)


def emit_walk(
    program: Program, forest: Forest, low: Buffer, high: Buffer, table: Table
) -> tuple[Buffer, Mask]:
    """The sums, but for `forest.summing_error`, and the lanes in doubt, which met a cut between `low` and `high`."""
    together, trees = 1 if program.dialect.gpu else _TREES_TOGETHER, len(forest.roots)
    walk, roots = _Walk(program, forest, table, together), table(forest.roots)
    with program.loop(-(-trees // together)) as group:
        with program.loop((group * -together + trees).minimum(together)) as tree:
            walk.offer(program.integer(roots, group * together + tree), I64(2**program.dialect.lanes - 1))
        walk.descend_together(low, high)
        walk.descend_alone(low, high)
        walk.add_leaves()
    return walk.sums, Mask.of_bits(program, as_value(walk.doubtful.get()))


class _Queue:
    """A ring of so many steps, from `first` on."""

    def __init__(self, program: Program, steps: Records, first: int, size: int) -> None:
        self._program, self._steps, self._first, self._size = program, steps, first, size
        self._head, self._tail = program.variable(0), program.variable(0)

    @property
    def free_slot(self) -> ir.Value:
        return as_value(self._tail.get() % self._size + self._first)

    def keep(self, condition: ir.Value) -> None:
        """What was written to the free slot."""
        add(self._tail, one_if(self._program, condition))

    @contextmanager
    def until_empty(self) -> Iterator[tuple[Integer, ir.Value]]:
        with self._program.loop_while(lambda: self._head.get() < self._tail.get()):
            slot = self._head.get() % self._size + self._first
            add(self._head, 1)
            yield self._steps[slot, _NODE], as_value(self._steps[slot, _LANES])


class _Walk:
    def __init__(self, program: Program, forest: Forest, table: Table, together: int) -> None:
        self._program, self._splits = program, Splits(program, forest, table)
        # A lane is at one node of each tree, so a queue is at most half full.
        size = 2 * together * program.dialect.lanes
        self._steps = Records(program, program.allocate(I64, 2 * 3 * size), 2)
        self._shared, self._lone, self._leaves = (
            _Queue(program, self._steps, n * size, size) for n in range(3)
        )

        leaves, units, values = forest.terms
        self._starts = Records(program, table(np.searchsorted(leaves, np.arange(len(forest.values) + 1))))
        self._units, self._values, bias = Records(program, table(units)), table(values), table(forest.bias)
        self.sums, self.doubtful = Buffer(program, forest.width), program.variable(0)
        with program.loop(forest.width) as unit:
            self.sums[unit] = Vector.read(program, bias, unit)

    def offer(self, node: Integer, lanes: ir.Value) -> None:
        """The step is written either way, and kept if it has a lane."""
        builder, count = self._program.builder, self._program.builder.ctpop(lanes)
        is_leaf, is_shared = node < 0, builder.icmp_unsigned(">", count, I64(1))
        if_split = builder.select(is_shared, self._shared.free_slot, self._lone.free_slot)
        self._write(builder.select(is_leaf, self._leaves.free_slot, if_split), node, lanes)
        self._leaves.keep(builder.and_(is_leaf, builder.icmp_unsigned("!=", count, I64(0))))
        self._shared.keep(builder.and_(builder.not_(is_leaf), is_shared))
        self._lone.keep(builder.and_(builder.not_(is_leaf), builder.icmp_unsigned("==", count, I64(1))))

    def descend_together(self, low: Buffer, high: Buffer) -> None:
        builder = self._program.builder
        with self._shared.until_empty() as (split, lanes):
            can_first, can_second = self._splits.sides(split, low.__getitem__, high.__getitem__)
            first = builder.and_(lanes, can_first.bits)
            self._doubt(builder.and_(first, can_second.bits))
            self.offer(self._splits.child(split, 0), first)
            self.offer(self._splits.child(split, 1), builder.xor(lanes, first))

    def descend_alone(self, low: Buffer, high: Buffer) -> None:
        builder, single = self._program.builder, self._program.with_one_lane()
        with self._lone.until_empty() as (split, lanes):
            lane = Integer(builder, builder.cttz(lanes, ir.IntType(1)(1)))

            def own(ends: Buffer) -> Units:
                return lambda feature: Vector.gather(single, [ends.lane(feature, lane)])

            can_first, can_second = self._splits.sides(split, own(low), own(high))
            self._doubt(builder.mul(lanes, (can_first & can_second).bits))
            node = self._splits.child(split, Integer(builder, (~can_first).bits))
            self._write(builder.select(node < 0, self._leaves.free_slot, self._lone.free_slot), node, lanes)
            self._leaves.keep(node < 0)
            self._lone.keep(builder.not_(node < 0))

    def add_leaves(self) -> None:
        program = self._program
        with self._leaves.until_empty() as (node, lanes):
            reaching, first = Mask.of_bits(program, lanes), self._starts[leaf_of(node)]
            with each(program, self._starts[leaf_of(node) + 1] - first) as term:
                unit, value = self._units[first + term], Vector.read(program, self._values, first + term)
                before = self.sums[unit]
                self.sums[unit] = reaching.choose(before + value, before)

    def _write(self, slot: ir.Value, node: Integer, lanes: ir.Value) -> None:
        place = Integer(self._program.builder, slot)
        self._steps[place, _NODE], self._steps[place, _LANES] = node, Integer(place.builder, lanes)

    def _doubt(self, lanes: ir.Value) -> None:
        builder = self._program.builder
        self.doubtful.set(Integer(builder, builder.or_(as_value(self.doubtful.get()), lanes)))
