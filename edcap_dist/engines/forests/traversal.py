"""Traverses a forest's trees inside a kernel: with a vector of cells for their sums, or of intervals for bounds."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer, Records
from edcap_dist.engines.codegen.program import I32, I64, Index, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Mask, Units, Vector
from edcap_dist.graph.forests import Forest, rounded_down

# Gives the address of an array of int32, or of the kernel's floats, in the device's memory.
Upload = Callable[[np.ndarray], ir.Value]
_FEATURE, _FIRST_CUT = 2, 3

# A power of two. A GPU hides the wait for one step with other threads instead.
_TREES_TOGETHER = 32
_NODE, _LANES = range(2)


def leaf_of(node: Integer) -> Integer:
    """`~node`."""
    return node * -1 + -1


class Splits:
    """A forest's splits in a kernel's memory, and which way they send a vector of intervals."""

    def __init__(self, program: Program, forest: Forest, upload: Upload) -> None:
        self._one_cut_each = len(forest.cuts) == len(forest.features)
        # One more record ends the last split's cuts.
        splits = np.zeros((len(forest.cut_starts), 4), np.int32)
        splits[:-1, :_FEATURE], splits[:-1, _FEATURE] = forest.children, forest.features
        splits[:, _FIRST_CUT] = forest.cut_starts
        self._splits = Records(program, upload(splits), 4)
        real = np.float32 if program.config.bits == 32 else np.float64
        self._cuts = upload(rounded_down(np.append(forest.cuts, np.inf), real))

    def child(self, split: Integer, side: Index) -> Integer:
        return self._splits[split, side]

    def feature(self, split: Integer) -> Integer:
        return self._splits[split, _FEATURE]

    def sides(self, split: Integer, lows: Units, highs: Units) -> tuple[Mask, Mask]:
        """The lanes that can take the first child, and those that can take the second."""
        feature = self.feature(split)
        low, high = lows(feature), highs(feature)
        program = low.program
        if self._one_cut_each:
            cut = Vector.read(program, self._cuts, split)
            return low.compare("<=", cut), high.compare(">", cut)
        # The sign is that of the side that the low end takes; 0 once a cut lies between the ends.
        sign, first_cut = Buffer(program, 1), self._splits[split, _FIRST_CUT]
        sign[0] = -1.0
        with program.loop(self._splits[split + 1, _FIRST_CUT] - first_cut) as offset:
            cut = Vector.read(program, self._cuts, first_cut + offset)
            unless_passed = high.compare(">", cut).choose(0.0, sign[0])
            sign[0] = low.compare(">", cut).choose(sign[0] * -1.0, unless_passed)
        return sign[0].compare("<=", 0.0), sign[0].compare(">=", 0.0)


def emit_forest_sums(
    program: Program, forest: Forest, low: Buffer, high: Buffer, upload: Upload
) -> tuple[Buffer, Mask]:
    """The sums, but for `forest.summing_error`, and the lanes in doubt, which met a cut between `low` and `high`."""
    together, trees = 1 if program.config.gpu else _TREES_TOGETHER, len(forest.roots)
    traversal, roots = _CellTraversal(program, forest, upload, together), upload(forest.roots)
    with program.loop(-(-trees // together)) as group:
        with program.loop((group * -together + trees).minimum(together)) as tree:
            traversal.offer(program.integer(roots, group * together + tree), I64(2**program.config.lanes - 1))
        traversal.descend_together(low, high)
        traversal.descend_alone(low, high)
        traversal.add_leaves()
    return traversal.sums, Mask.of_bits(program, as_value(traversal.doubtful.get()))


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
        self._tail.add(self._program.unsigned(condition))

    @contextmanager
    def until_empty(self) -> Iterator[tuple[Integer, ir.Value]]:
        with self._program.loop_while(lambda: self._head.get() < self._tail.get()):
            slot = self._head.get() % self._size + self._first
            self._head.add(1)
            yield self._steps[slot, _NODE], as_value(self._steps[slot, _LANES])


class _CellTraversal:
    """A breadth-first traversal with a vector of cells.

    A step is a node with a bit for each lane that reaches it. The steps of several trees wait in queues, so that
    none depends on the one before, and no branch depends on the cells. Deep in a tree the lanes part ways, and a
    step that only one lane takes is done with single numbers.
    """

    def __init__(self, program: Program, forest: Forest, upload: Upload, together: int) -> None:
        self._program, self._splits = program, Splits(program, forest, upload)
        # A lane is at one node of each tree, so a queue is at most half full.
        size = 2 * together * program.config.lanes
        self._steps = Records(program, program.allocate(I64, 2 * 3 * size), 2)
        queues = (_Queue(program, self._steps, number * size, size) for number in range(3))
        self._shared, self._lone, self._leaves = queues

        leaves, units, values = forest.terms
        self._starts = Records(program, upload(np.searchsorted(leaves, np.arange(len(forest.values) + 1))))
        self._units, self._values, bias = Records(program, upload(units)), upload(values), upload(forest.bias)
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
        builder, single = self._program.builder, self._program.with_lanes(1)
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
            with program.loop_if_any(self._starts[leaf_of(node) + 1] - first) as term:
                unit, value = self._units[first + term], Vector.read(program, self._values, first + term)
                before = self.sums[unit]
                self.sums[unit] = reaching.choose(before + value, before)

    def _write(self, slot: ir.Value, node: Integer, lanes: ir.Value) -> None:
        place = Integer(self._program.builder, slot)
        self._steps[place, _NODE], self._steps[place, _LANES] = node, Integer(place.builder, lanes)

    def _doubt(self, lanes: ir.Value) -> None:
        builder = self._program.builder
        self.doubtful.set(Integer(builder, builder.or_(as_value(self.doubtful.get()), lanes)))


def emit_forest_bounds(
    program: Program, forest: Forest, low: Units, high: Units, upload: Upload, straddled: Buffer
) -> tuple[Buffer, Buffer]:
    """Each unit's least and greatest sum for inputs from `low` to `high`, but for `forest.summing_error`.

    For each feature, `straddled` is raised by the splits at which the lane took both ways.
    """
    traversal = _IntervalTraversal(program, forest, low, high, upload, straddled)
    with program.loop(len(forest.roots)) as tree:
        traversal.add_tree(tree)
    return traversal.least, traversal.greatest


class _IntervalTraversal:
    """A depth-first traversal with a vector of intervals, into every subtree that one of the lanes reaches."""

    def __init__(
        self, program: Program, forest: Forest, low: Units, high: Units, upload: Upload, straddled: Buffer
    ) -> None:
        self._program, self._splits, self._straddled = program, Splits(program, forest, upload), straddled
        self._ends = low, high
        self._span, self._values, bias = forest.values.shape[1], upload(forest.values), upload(forest.bias)
        self._trees = Records(program, upload(np.column_stack([forest.roots, forest.units])), 2)

        # The subtrees that wait to be walked, each with a bit for each lane that reaches it.
        self._waiting = program.variable(0)
        self._nodes = Records(program, program.allocate(I32, forest.depth + 1))
        self._lanes = program.allocate(ir.IntType(program.config.lanes), forest.depth + 1)
        self._mask_type = ir.VectorType(ir.IntType(1), program.config.lanes)

        self._least_leaf, self._greatest_leaf = Buffer(program, self._span), Buffer(program, self._span)
        self.least, self.greatest = Buffer(program, forest.width), Buffer(program, forest.width)
        with program.loop(forest.width) as unit:
            self.least[unit] = self.greatest[unit] = Vector.read(self._program, bias, unit)

    def add_tree(self, tree: Integer) -> None:
        program, builder = self._program, self._program.builder
        with program.loop(self._span) as unit:
            self._least_leaf[unit], self._greatest_leaf[unit] = math.inf, -math.inf
        self._push(self._trees[tree, 0], Mask(program, self._mask_type(1)))
        with program.loop_while(lambda: self._waiting.get() >= 1):
            self._waiting.add(-1)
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
            program.store(lanes, self._lanes, place)
            self._waiting.add(1)
