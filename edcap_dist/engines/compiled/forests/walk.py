"""Walks a forest with a vector of cells, for a forest that cannot be painted.

A step is a node with a bit for each lane that reaches it. The steps of several trees wait in one queue, so
that none depends on the one before, and no branch depends on the cells.
"""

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


def emit_walk(program: Program, forest: Forest, low: Units, high: Units, table: Table) -> tuple[Buffer, Mask]:
    """The sums, but for `forest.summing_error`, and the lanes in doubt, which met a cut between `low` and `high`."""
    together = 1 if program.dialect.gpu else _TREES_TOGETHER
    walk, roots = (
        _Walk(program, forest, Splits(program, forest, low, high, table), table, together),
        table(forest.roots),
    )
    with program.loop(-(-len(forest.roots) // together)) as group:
        with program.loop((group * -together + len(forest.roots)).minimum(together)) as tree:
            walk.offer(program.integer(roots, group * together + tree), I64(-1 % 2**program.dialect.lanes))
        walk.descend()
        walk.add_leaves()
    return walk.sums, Mask.of_bits(program, as_value(walk.doubtful.get()))


class _Walk:
    def __init__(self, program: Program, forest: Forest, splits: Splits, table: Table, together: int) -> None:
        self._program, self._splits = program, splits
        # A lane is at one node of each tree. The queue of splits is a ring, and the leaves come after it.
        self._ring = 2 * together * program.dialect.lanes
        self._steps = Records(program, program.allocate(I64, 2 * 2 * self._ring), 2)
        self._head, self._tail, self._leaves, self.doubtful = (program.variable(0) for _ in range(4))

        leaves, units, values = forest.terms
        self._starts = Records(program, table(np.searchsorted(leaves, np.arange(len(forest.values) + 1))))
        self._units, self._values = Records(program, table(units)), table(values)
        self.sums, bias = Buffer(program, forest.width), table(forest.bias)
        with program.loop(forest.width) as unit:
            self.sums[unit] = Vector.read(program, bias, unit)

    def offer(self, node: Integer, lanes: ir.Value) -> None:
        """The step is written either way, and kept if it has a lane."""
        program, builder = self._program, self._program.builder
        is_leaf, is_kept = node < 0, builder.icmp_unsigned("!=", lanes, I64(0))
        slots = as_value(self._leaves.get() + self._ring), as_value(self._tail.get() % self._ring)
        slot = Integer(builder, builder.select(is_leaf, *slots))
        self._steps[slot, _NODE], self._steps[slot, _LANES] = node, Integer(builder, lanes)
        add(self._leaves, one_if(program, builder.and_(is_kept, is_leaf)))
        add(self._tail, one_if(program, builder.and_(is_kept, builder.not_(is_leaf))))

    def descend(self) -> None:
        program, builder = self._program, self._program.builder
        with program.loop_while(lambda: self._head.get() < self._tail.get()):
            split, lanes = self._step(self._head.get() % self._ring)
            add(self._head, 1)
            can_first, can_second = (side.bits for side in self._splits.sides(split))
            first = builder.and_(lanes, can_first)
            doubtful = builder.or_(as_value(self.doubtful.get()), builder.and_(first, can_second))
            self.doubtful.set(Integer(builder, doubtful))
            self.offer(self._splits.child(split, 0), first)
            self.offer(self._splits.child(split, 1), builder.xor(lanes, first))

    def add_leaves(self) -> None:
        program = self._program
        with program.loop(self._leaves.get()) as slot:
            node, lanes = self._step(slot + self._ring)
            reaching, first = Mask.of_bits(program, lanes), self._starts[leaf_of(node)]
            with each(program, self._starts[leaf_of(node) + 1] - first) as term:
                unit, value = self._units[first + term], Vector.read(program, self._values, first + term)
                before = self.sums[unit]
                self.sums[unit] = reaching.choose(before + value, before)
        self._leaves.set(0)

    def _step(self, slot: Integer) -> tuple[Integer, ir.Value]:
        return self._steps[slot, _NODE], as_value(self._steps[slot, _LANES])
