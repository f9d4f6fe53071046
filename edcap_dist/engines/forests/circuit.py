"""Forests as one Boolean circuit, from the bits of a cell's indices to the bits of their sums in fixed point.

A slot holds one bit of many cells, so that each instruction works on all of them. The instructions are data, which
`interpreter` runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from edcap_dist.engines.codegen.words import WORD_BITS
from edcap_dist.engines.forests.indexing import FixedPoint, split_axes, turning_points
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest

# The slots that never change, and the first of those that hold the indices' bits.
ZEROS, ONES, INPUTS = range(3)
XOR_TERMS = 4
FIELDS = 2 + XOR_TERMS


class Operation(IntEnum):
    """With the fields of an instruction, which are slots."""

    SELECT = 0  # result, condition, if set, if not
    # Result, 0 or -1, and the terms. With -1 the result before is a term too.
    XOR = 2
    SPLIT = 1  # the cells at a node, its condition, and the results for its first and second child
    # One bit of a sum, and the bit to add to it. The carry goes to the next instruction.
    ADD = 3


@dataclass(frozen=True)
class Circuit:
    """All arrays are int32. Each word of the input has `WORD_BITS` slots, and so has each unit's sum."""

    packing: np.ndarray  # (axes that are read, 3): the axis, its word, and its lowest bit there
    words: int
    runs: np.ndarray  # (rounds, operations): how many instructions of each follow
    instructions: np.ndarray  # (instructions, FIELDS)
    offsets: np.ndarray  # (units,) to add to the sums, which are never negative
    slots: int


def circuit_of(forests: Sequence[Forest], points: Sequence[FixedPoint], features: Features) -> Circuit:
    """The forests' units follow each other."""
    turns = [turning_points(forest, features) for forest in forests]
    pairs = zip(forests, turns, strict=True)
    axes = np.concatenate([split_axes(forest, features)[splits] for forest, (splits, _) in pairs])
    cells = dict(zip(features.axes, map(len, features.values), strict=True))
    read, position = np.unique(axes, return_inverse=True)
    bits = np.array([(cells[axis] - 1).bit_length() for axis in read.tolist()], np.int64)
    lowest = _packed(bits)
    words = int(lowest.max(initial=-1)) // WORD_BITS + 1
    sums = INPUTS + words * WORD_BITS
    writer = _Writer(sums + WORD_BITS * sum(forest.width for forest in forests))
    passed = writer.at_least(INPUTS + lowest[position], bits[position], np.concatenate([t[1] for t in turns]))
    offsets = []
    for forest, point, (splits, _) in zip(forests, points, turns, strict=True):
        writer.route(forest, splits, passed[: len(splits)])
        offsets.append(writer.add_leaves(forest, point, sums))
        passed, sums = passed[len(splits) :], sums + WORD_BITS * forest.width
    packing = np.column_stack([read, *np.divmod(lowest, WORD_BITS)]).astype(np.int32)
    return Circuit(packing, words, *writer.finished(), np.concatenate(offsets).astype(np.int32), writer.slots)


def _packed(bits: np.ndarray) -> np.ndarray:
    """Where each field of so many bits starts, if none may straddle two words."""
    starts, free = np.empty_like(bits), 0
    for position, length in enumerate(bits.tolist()):
        starts[position] = free if free % WORD_BITS + length <= WORD_BITS else free + -free % WORD_BITS
        free = starts[position] + length
    return starts


def _ranks(groups: np.ndarray) -> np.ndarray:
    """Each item's position in its group. The groups' numbers are sorted."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))


class _Writer:
    """Writes each step for all of a forest's trees at once, and then puts the instructions in order, tree by tree.

    The trees take turns in the same slots, which therefore stay in the cache. The first of them are the leaves'.
    """

    def __init__(self, first_free: int) -> None:
        self._shared = self.slots = first_free
        self._trees_before = 1  # Tree 0 stands for the comparisons that all trees share.
        self._parts: list[np.ndarray] = []
        self._reached = np.empty(0, np.int64)

    def at_least(self, lowest: np.ndarray, bits: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """The slots that tell whether numbers, of so many bits from the slot `lowest` on, reach these bounds."""
        slots = np.select([bounds <= 0, bounds >= 1 << bits, bits == 1], [ONES, ZEROS, lowest], -1)
        if not len(rest := np.flatnonzero(slots < 0)):
            return slots
        keys = (lowest[rest] * WORD_BITS + bits[rest] << WORD_BITS) + bounds[rest]
        _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
        lowest, bits, bounds = (each[rest[firsts]] for each in (lowest, bits, bounds))
        # The upper half must reach its bound if the lower one does, and pass it otherwise.
        half = bits // 2
        upper = lowest + half, bits - half
        halves = (
            (lowest, half, bounds % (1 << half)),
            (*upper, bounds >> half),
            (*upper, (bounds >> half) + 1),
        )
        operands = self.at_least(*np.hstack(halves)).reshape(3, -1)
        results = self._shared + np.arange(len(firsts))
        self._shared = self.slots = self._shared + len(firsts)
        self._write(Operation.SELECT, np.full(len(results), -1), results, *operands)
        slots[rest] = results[copies]
        return slots

    def route(self, forest: Forest, splits: np.ndarray, passed: np.ndarray) -> None:
        """Find each leaf's cells. A split sends a cell on to its second child if an odd number of its slots is set."""
        children, swapped = forest.children.copy(), splits[passed == ONES]
        children[swapped] = children[swapped, ::-1]
        splits, passed = splits[passed != ONES], passed[passed != ONES]
        levels, trees = _levels(forest.roots, children)
        splits, passed = splits[trees[splits] >= 0], passed[trees[splits] >= 0]

        conditions, is_compound = np.full(len(children), ZEROS), np.bincount(splits)[splits] > 1
        conditions[splits] = passed
        lists = trees[splits[is_compound]] * len(children) + splits[is_compound]
        lists, results = self._xor(forest, lists, len(children), passed[is_compound])
        conditions[lists % len(children)] = results

        # A node borrows the slot of its first leaf. Leaves are counted from the end, so that `~leaf` finds them.
        own = self._shared + _ranks(_trees_of_leaves(forest))
        slots = np.concatenate([np.zeros(len(children), np.int64), own[::-1]])
        for level in reversed(levels):
            slots[level] = slots[children[level, 0]]
        order = np.concatenate(levels)
        cells = np.where(np.arange(len(order)) < len(levels[0]), ONES, slots[order])
        self._write(Operation.SPLIT, trees[order], cells, conditions[order], *slots[children[order]].T)
        self._reached = np.full(len(own), ZEROS)
        leaves = ~children[order][children[order] < 0]
        self._reached[leaves] = own[leaves]

    def add_leaves(self, forest: Forest, point: FixedPoint, sums: int) -> np.ndarray:
        """Add the value of each cell's leaf to the sums that start at this slot, and give the units' offsets."""
        values, trees = point.whole(forest.values).astype(np.int64), _trees_of_leaves(forest)
        least, span = forest.by_tree(np.minimum, values), values.shape[1]
        values -= least[trees]
        leaves, columns = np.nonzero(values)
        octets = values[leaves, columns].astype("<u4").view(np.uint8)
        terms, bits = np.divmod(np.flatnonzero(np.unpackbits(octets, bitorder="little")), WORD_BITS)
        # A cell's value has a bit set if its leaf is one of those whose value has.
        lists = (trees[leaves] * span + columns)[terms] * WORD_BITS + bits
        lists, results = self._xor(forest, lists, span * WORD_BITS, self._reached[leaves[terms]])

        # No sum carries out of its highest bit, so one run of additions may follow another.
        lengths = np.frexp(forest.total(forest.by_tree(np.maximum, values)))[1]
        addends, firsts, which = np.unique(lists // WORD_BITS, return_index=True, return_inverse=True)
        terms = np.full((len(addends), WORD_BITS), ZEROS)
        terms[which, lists % WORD_BITS] = results
        units, bits = forest.units[addends // span] + addends % span, np.arange(WORD_BITS)
        which, bits = np.nonzero((lists[firsts, None] % WORD_BITS <= bits) & (bits < lengths[units, None]))
        self._write(
            Operation.ADD, addends[which] // span, sums + units[which] * WORD_BITS + bits, terms[which, bits]
        )
        self._trees_before += len(forest.roots)
        return point.whole(forest.bias) + forest.total(least).astype(np.int64)

    def finished(self) -> tuple[np.ndarray, np.ndarray]:
        """The runs and the instructions."""
        rows = np.concatenate(self._parts)
        rows = rows.take(np.argsort(rows[:, 0], kind="stable"), axis=0)
        rounds = np.cumsum(np.diff(rows[:, 1], prepend=0) < 0)
        runs = np.bincount(
            rounds * len(Operation) + rows[:, 1], minlength=(rounds.max(initial=-1) + 1) * len(Operation)
        )
        runs = runs.reshape(-1, len(Operation))
        return runs.astype(np.int32), rows[:, 2:]

    def _xor(
        self, forest: Forest, lists: np.ndarray, a_tree: int, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lists' numbers and the slots of their results, given each term's list. A tree has so many numbers."""
        order = np.argsort(lists, kind="stable")
        lists, ranks = lists[order], _ranks(lists[order])
        opens, numbers = ranks % XOR_TERMS == 0, lists[ranks == 0]
        results = self._shared + np.diff(forest.leaf_starts)[numbers // a_tree] + _ranks(numbers // a_tree)
        self.slots = max(self.slots, int(results.max(initial=0)) + 1)
        operands = np.full((XOR_TERMS, np.count_nonzero(opens)), ZEROS)
        operands[ranks % XOR_TERMS, np.cumsum(opens) - 1] = terms[order]
        is_first = ranks[opens] == 0
        self._write(
            Operation.XOR, lists[opens] // a_tree, results[np.cumsum(is_first) - 1], is_first - 1, *operands
        )
        self.slots = max(self.slots, self._shared + int(np.diff(forest.leaf_starts).max()))
        return numbers, results

    def _write(self, operation: Operation, trees: np.ndarray, *fields: np.ndarray) -> None:
        rows = np.zeros((len(trees), 2 + FIELDS), np.int32)
        for column, values in enumerate([trees + self._trees_before, operation, *fields]):
            rows[:, column] = values
        self._parts.append(rows)


def _trees_of_leaves(forest: Forest) -> np.ndarray:
    return np.repeat(np.arange(len(forest.roots)), np.diff(forest.leaf_starts))


def _levels(roots: np.ndarray, children: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The splits at each depth, and each split's tree, or -1 where pruning has cut it off."""
    levels, trees = [roots[roots >= 0]], np.full(len(children), -1)
    trees[levels[0]] = np.flatnonzero(roots >= 0)
    while len(levels[-1]):
        below = children[levels[-1]].ravel()
        trees[below[below >= 0]] = trees[levels[-1]].repeat(2)[below >= 0]
        levels.append(below[below >= 0])
    return levels, trees
