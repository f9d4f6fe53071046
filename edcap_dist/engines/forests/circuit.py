"""Forests as one Boolean circuit, from the bits of a cell's indices to their sums in fixed point.

Each different threshold is compared once. A split then costs one instruction, which finds the cells that end at or
after its second child's first leaf. Any bit of a leaf's number or value is an exclusive or of those.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edcap_dist.engines.codegen.words import WORD_BITS
from edcap_dist.engines.forests.indexing import FixedPoint, fixed_point, split_axes, turning_points
from edcap_dist.engines.forests.instructions import (
    FEWEST_INDEX_BITS,
    INPUTS,
    MOST_INDEX_BITS,
    MOST_TALLIED,
    ONES,
    VALUE_BITS,
    ZEROS,
    Operation,
    Writer,
    ranks,
)
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import is_painted, stacked_on
from edcap_dist.graph.forests import Forest

# Trees run in groups of about so many leaves, so that an instruction seldom waits for the one before.
_GROUP_LEAVES = 96
# Values of fewer bits are added up sooner than they are looked up.
_LEAST_LOOKED_UP = 16


@dataclass(frozen=True)
class Circuit:
    """The input's words have `WORD_BITS` slots each, from `INPUTS` on. The sums come next, and start at 0."""

    word_starts: np.ndarray  # (words + 1,) into `packing`
    packing: np.ndarray  # (axes that are read, 2): the axis, and its lowest bit in its word
    rounds: np.ndarray  # see `Writer.finished`
    code: np.ndarray
    outputs: (
        np.ndarray
    )  # (units, 3): the first of its `WORD_BITS` slots, whether they are bits, and an offset
    tables: np.ndarray  # of bytes
    sums: int  # slots
    slots: int


def circuit_of(
    forests: Sequence[Forest], points: Sequence[FixedPoint], features: Features, looks_up: bool
) -> Circuit:
    """The forests' units follow each other. `looks_up` is whether the device has a quick lookup of bytes."""
    inner = {
        each: _Trees(each, fixed_point(each), features) for forest in forests for each in stacked_on(forest)
    }
    extended, units = _with_sums(features, list(inner.values()))
    outer = [
        _Trees(_flattened(forest, len(features.axes), units), point, extended)
        for forest, point in zip(forests, points, strict=True)
    ]

    cells = dict(zip(extended.axes, map(len, extended.values), strict=True))
    read = np.unique(np.concatenate([trees.comparisons[1] for trees in [*inner.values(), *outer]]))
    read = read[read <= max(features.axes)]
    bits = np.array([(cells.get(axis, 1) - 1).bit_length() for axis in range(max(extended.axes) + 1)])
    lowest, packed = np.zeros(len(bits), np.int64), _packed(bits[read])
    words = int(packed.max(initial=-1)) // WORD_BITS + 1
    writer, of_sums = Writer(first_sum := INPUTS + words * WORD_BITS), slice(max(features.axes) + 1, None)
    lowest[read] = INPUTS + packed
    lowest[of_sums] = writer.lasting(int(bits[of_sums].sum())) + bits[of_sums].cumsum() - bits[of_sums]
    targets = [
        writer.lasting(trees.width * WORD_BITS) + WORD_BITS * np.arange(trees.width) for trees in outer
    ]
    tallies = writer.lasting(WORD_BITS * max(trees.span for trees in outer))
    sums, tables, outputs = writer.lasting(0) - first_sum, [np.empty(0, np.uint8)], []

    for forest, trees in inner.items():
        own = lowest[np.take(extended.axes, units[forest])]
        trees.add(writer, trees.compared(writer, lowest, bits), own)
    for trees, own in zip(outer, targets, strict=True):
        passed, looked_up = trees.compared(writer, lowest, bits), looks_up and trees.fit_tables
        if looked_up:
            tables.append(trees.look_up(writer, passed, own, tallies, sum(map(len, tables))))
        else:
            trees.add(writer, passed, own)
        outputs.append(np.column_stack([own, np.full(len(own), not looked_up), trees.offsets]))
    rounds, code, slots = writer.finished()
    word_starts = np.searchsorted(packed, WORD_BITS * np.arange(words + 1))
    packing, table = np.column_stack([read, packed % WORD_BITS]), np.vstack(outputs)
    starts, packing, table = (array.astype(np.int32) for array in (word_starts, packing, table))
    return Circuit(starts, packing, rounds, code, table, np.concatenate(tables), sums, slots)


def _packed(bits: np.ndarray) -> np.ndarray:
    """Where each field of so many bits starts, if none may straddle two words."""
    starts, free = np.empty_like(bits), 0
    for position, length in enumerate(bits.tolist()):
        starts[position] = free if free % WORD_BITS + length <= WORD_BITS else free + -free % WORD_BITS
        free = starts[position] + length
    return starts


def _with_sums(features: Features, inner: list["_Trees"]) -> tuple[Features, dict[Forest, np.ndarray]]:
    """The features, then each exact sum of these forests on an axis of its own; and each forest's among them."""
    values, units = list(features.values), {}
    for trees in inner:
        units[trees.forest] = len(values) + np.arange(trees.width)
        ranges = zip(trees.offsets, trees.sum_bits, strict=True)
        values += [(offset + np.arange(1 << bits)) / trees.point.scale for offset, bits in ranges]
    first = max(features.axes) + 1
    return Features(
        (*features.axes, *range(first, first + len(values) - len(features.axes))), tuple(values)
    ), units


def _flattened(forest: Forest, features: int, units: dict[Forest, np.ndarray]) -> Forest:
    """The forest as one that reads those features."""
    if is_painted(forest):
        return forest
    parts = forest.source.sources
    read = [
        units[part] if isinstance(part, Forest) else getattr(part, "start", 0) + np.arange(part.width)
        for part in parts
    ]
    return replace(forest, source=nodes.Input(features), features=np.concatenate(read)[forest.features])


class _Trees:
    """A forest's instructions. A leaf's place is its position from left to right, through all the trees."""

    def __init__(self, forest: Forest, point: FixedPoint, features: Features) -> None:
        self.forest, self.point, self._features = forest, point, features
        self.width, self.span = forest.width, forest.values.shape[1]
        values = np.rint(forest.values * point.scale).astype(np.int64)
        least = forest.by_tree(np.minimum, values)
        self._values = values - np.repeat(least, np.diff(forest.leaf_starts), axis=0)
        self.offsets = point.whole(forest.bias) + forest.total(least).astype(np.int64)
        self.sum_bits = np.frexp(forest.total(forest.by_tree(np.maximum, self._values)))[1]

        # The splits at each depth, each split's tree, and the leaves below it. Pruning may have cut some off.
        self._levels, self._tree = [forest.roots[forest.roots >= 0]], np.full(len(forest.children), -1)
        self._tree[self._levels[0]] = np.flatnonzero(forest.roots >= 0)
        while len(level := self._levels[-1]):
            below = forest.children[level].ravel()
            self._tree[below[below >= 0]] = self._tree[level].repeat(2)[below >= 0]
            self._levels.append(below[below >= 0])
        self._leaves = np.ones(len(forest.children) + len(values), np.int64)
        for level in reversed(self._levels):
            self._leaves[level] = (
                self._leaves[forest.children[level, 0]] + self._leaves[forest.children[level, 1]]
            )
        self._sizes = self._leaves[forest.roots]
        self._index_bits = np.maximum(FEWEST_INDEX_BITS, np.frexp(self._sizes - 1)[1])
        # Trees of one unit, and then of one size, follow each other.
        self._order, self._groups = (
            np.lexsort((self._index_bits, forest.units)),
            np.empty(len(self._sizes), np.int64),
        )
        ordered = self._sizes[self._order]
        self._groups[self._order] = np.unique(
            (ordered.cumsum() - ordered) // _GROUP_LEAVES, return_inverse=True
        )[1]

    @property
    def fit_tables(self) -> bool:
        is_small = self._index_bits.max() <= MOST_INDEX_BITS
        return bool(is_small and _LEAST_LOOKED_UP <= self._values.max() < 1 << VALUE_BITS)

    @cached_property
    def comparisons(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Splits, axes and indices. A cell takes a split's second child if it reaches an odd number of these."""
        splits, indices = turning_points(self.forest, self._features)
        kept = self._tree[splits] >= 0
        return splits[kept], split_axes(self.forest, self._features)[splits[kept]], indices[kept]

    def compared(self, writer: Writer, lowest: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """The slots of the comparisons, given each axis's first slot and number of bits."""
        _, axes, indices = self.comparisons
        writer.begin(1)
        passed = writer.at_least(lowest[axes], bits[axes], indices)
        writer.begin(int(self._groups.max()) + 1)
        return passed

    def add(self, writer: Writer, passed: np.ndarray, targets: np.ndarray) -> None:
        """Add each cell's values, bit by bit, to the sums that start at these slots."""
        leaves, reaching = self._routed(writer, passed)
        addends, terms = self._bits_of(writer, self._values[leaves], reaching)
        trees, bits = addends // self.span, np.arange(WORD_BITS)
        units = self.forest.units[trees] + addends % self.span
        # No sum carries out of its highest bit, so one run of additions may follow another.
        which, bits = np.nonzero(
            ((terms != ZEROS).argmax(axis=1)[:, None] <= bits) & (bits < self.sum_bits[units, None])
        )
        writer.write(
            Operation.ADD, self._groups[trees[which]], targets[units[which]] + bits, terms[which, bits]
        )

    def look_up(
        self, writer: Writer, passed: np.ndarray, targets: np.ndarray, tallies: int, first_byte: int
    ) -> np.ndarray:
        """Add each cell's values, from the tables that are returned, to the words that start at these slots."""
        trees, index = self._trees_by_place, np.full((len(self._sizes), MOST_INDEX_BITS), ZEROS)
        numbers = np.arange(len(trees)) - self._starts[trees]
        if (firsts := self._symmetric_levels(passed)) is None:
            # Neighbours' Gray codes differ in one bit, so that each split is a term of only one.
            (leaves, reaching), numbers = self._routed(writer, passed), numbers ^ numbers >> 1
            which, terms = self._bits_of(writer, numbers[:, None], reaching)
            index[which] = terms[:, :MOST_INDEX_BITS]
        else:
            leaves, own = self._placed(self.forest.children)[0], np.isin(self.comparisons[0], firsts)
            conditions = self._conditions(writer, self.comparisons[0][own], passed[own])
            index[self._tree[firsts], np.frexp(self._leaves[firsts])[1] - 2] = conditions[firsts]
        values = np.zeros((len(self._sizes), self.span, 1 << MOST_INDEX_BITS), np.int64)
        values[trees, :, numbers] = self._values[leaves]

        # The tallies serve one unit after another, and are emptied before they could overflow.
        order, units = self._order, self.forest.units[self._order]
        is_last = (np.diff(units, append=-1) != 0) | (ranks(units) % MOST_TALLIED == MOST_TALLIED - 1)
        steps = np.column_stack(
            [np.ones((len(order), self.span), bool), is_last[:, None].repeat(self.span, 1)]
        )
        position, step = np.nonzero(steps)
        trees, column, collects = order[position], step % self.span, step >= self.span
        operations = np.where(
            collects, Operation.COLLECT, Operation.LOOK_UP_16 - FEWEST_INDEX_BITS + self._index_bits[trees]
        )
        table = first_byte + ((trees * self.span + column) * 2 << MOST_INDEX_BITS)
        second = np.where(collects, targets[units[position] + column], table)
        writer.write(operations, self._groups[trees], tallies + column * WORD_BITS, second, *index[trees].T)
        return np.stack([values & 255, values >> 8], axis=2).astype(np.uint8).ravel()

    @cached_property
    def _starts(self) -> np.ndarray:
        return self._sizes.cumsum() - self._sizes

    @cached_property
    def _trees_by_place(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._sizes)), self._sizes)

    def _symmetric_levels(self, passed: np.ndarray) -> np.ndarray | None:
        """The first split of each tree's levels, if the trees are full and a level's splits are all the same."""
        children, splits, firsts = self.forest.children, self.comparisons[0], []
        like = np.arange(len(children))
        for level in self._levels:
            is_first = np.diff(self._tree[level], prepend=-1) != 0
            firsts.append(level[is_first])
            like[level] = firsts[-1][is_first.cumsum() - 1]
            if np.any(self._leaves[children[level, 0]] != self._leaves[children[level, 1]]):
                return None
        starts = np.searchsorted(splits, np.arange(len(children) + 1))
        if np.any(np.diff(starts) != np.diff(starts)[like]):
            return None
        same = np.array_equal(passed, passed[np.arange(len(splits)) - starts[splits] + starts[like[splits]]])
        return np.concatenate(firsts) if same else None

    def _conditions(self, writer: Writer, splits: np.ndarray, passed: np.ndarray) -> np.ndarray:
        conditions = np.full(len(self.forest.children), ZEROS)
        which, results = writer.xor(splits, self._groups[self._tree[splits]], passed)
        conditions[which] = results
        return conditions

    def _placed(self, children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leaf at each place, and each node's first place. Leaves count from the end, so `~leaf` finds them."""
        firsts, leaves = np.full(len(self._leaves), -1), np.empty(self._sizes.sum(), np.int64)
        firsts[self.forest.roots] = self._starts
        for level in self._levels:
            firsts[children[level, 0]] = firsts[level]
            firsts[children[level, 1]] = firsts[level] + self._leaves[children[level, 0]]
        places = firsts[len(children) :][::-1]
        leaves[places[places >= 0]] = np.flatnonzero(places >= 0)
        return leaves, firsts

    def _routed(self, writer: Writer, passed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By place, the leaf, and the slot of the cells that end there or further right."""
        splits, children = self.comparisons[0], self.forest.children.copy()
        swapped = splits[passed == ONES]
        children[swapped] = children[swapped, ::-1]
        conditions = self._conditions(writer, splits[passed != ONES], passed[passed != ONES])
        (leaves, firsts), order = self._placed(children), np.concatenate(self._levels)
        groups, reaching = self._groups[self._tree[order]], np.full(len(leaves) + 1, ONES)
        reaching[firsts[children[order, 1]]] = results = writer.temporary(groups)
        # Past a tree's last leaf is the next tree's first.
        beyond = reaching[firsts[order] + self._leaves[order]]
        writer.write(
            Operation.SELECT,
            groups,
            results,
            conditions[order],
            reaching[firsts[order]],
            np.where(beyond == ONES, ZEROS, beyond),
        )
        return leaves, reaching[:-1]

    def _bits_of(
        self, writer: Writer, numbers: np.ndarray, reaching: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given `(places, columns)` numbers, each `tree * columns + column` that has any, and its bits' slots."""
        changes = numbers ^ np.roll(numbers, 1, axis=0)
        changes[self._starts] = numbers[self._starts]
        places, columns = np.nonzero(changes)
        octets = changes[places, columns].astype("<u4").view(np.uint8)
        terms, bits = np.divmod(np.flatnonzero(np.unpackbits(octets, bitorder="little")), WORD_BITS)
        trees = self._trees_by_place[places[terms]]
        lists = (trees * numbers.shape[1] + columns[terms]) * WORD_BITS + bits
        lists, results = writer.xor(lists, self._groups[trees], reaching[places[terms]])
        addends, which = np.unique(lists // WORD_BITS, return_inverse=True)
        slots = np.full((len(addends), WORD_BITS), ZEROS)
        slots[which, lists % WORD_BITS] = results
        return addends, slots
