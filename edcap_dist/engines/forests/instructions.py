"""The instructions of a Boolean circuit, and a writer that puts them in order.

A slot holds one bit of many cells, so that each instruction works on all of them. Instructions are data, which
`interpreter` runs.
"""

from enum import IntEnum

import numpy as np

from edcap_dist.engines.codegen.words import WORD_BITS

# The slots that never change, and the first of those that hold the indices' bits.
ZEROS, ONES, INPUTS = range(3)
XOR_TERMS = 4
# A table has 16-bit values, and so many bits of index. Its low bytes come first, and then its high ones.
VALUE_BITS, FEWEST_INDEX_BITS, MOST_INDEX_BITS = 16, 4, 6
# Tallies hold the sums of so many tables' bytes.
MOST_TALLIED = 256
# Until the end, the numbers of slots that only one group uses start here.
_TEMPORARY = 1 << 30


class Operation(IntEnum):
    """With the fields of an instruction, which are slots unless stated."""

    SELECT = 0  # result, condition, if set, if not
    # Result, the number 0 or -1, and the terms. With -1 the result before is a term too.
    XOR = 1
    # One bit of a sum, and the bit to add to it. The carry goes to the next instruction.
    ADD = 2
    # The first of `WORD_BITS` tallies, the first byte of a table, and the bits of an index into it.
    LOOK_UP_16 = 3
    LOOK_UP_32 = 4
    LOOK_UP_64 = 5
    # The first tally, and the first of the slots that take over their sums, as whole words.
    COLLECT = 6


FIELDS = dict(zip(Operation, (4, 2 + XOR_TERMS, 2, 6, 7, 8, 2), strict=True))


def ranks(groups: np.ndarray) -> np.ndarray:
    """Each item's position among those of its group."""
    order, found = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    found[order] = np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))
    return found


class Writer:
    """Takes each step for all groups at once, and then puts the instructions in order, group by group.

    The groups take turns in the same temporary slots, which therefore stay in the cache.
    """

    def __init__(self, first_free: int) -> None:
        self._lasting, self._most_temporary = first_free, 0
        self._first_group, self._used = 0, np.zeros(1, np.int64)
        self._parts: list[np.ndarray] = []

    def begin(self, groups: int) -> None:
        """From here on, group 0 is the first of so many new ones."""
        self._first_group, self._used = (
            self._first_group + len(self._used),
            np.zeros(max(1, groups), np.int64),
        )

    def lasting(self, count: int) -> int:
        """The first of so many slots that no other instruction gets."""
        self._lasting += count
        return self._lasting - count

    def temporary(self, groups: np.ndarray) -> np.ndarray:
        slots = _TEMPORARY + self._used[groups] + ranks(groups)
        self._used += np.bincount(groups, minlength=len(self._used))
        self._most_temporary = max(self._most_temporary, int(self._used.max()))
        return slots

    def write(self, operation: Operation | np.ndarray, groups: np.ndarray, *fields: np.ndarray | int) -> None:
        rows = np.zeros((2 + max(FIELDS.values()), len(groups)), np.int32)
        for row, values in enumerate([groups + self._first_group, operation, *fields]):
            rows[row] = values
        self._parts.append(rows)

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
        results = self.lasting(len(firsts)) + np.arange(len(firsts))
        self.write(Operation.SELECT, np.zeros(len(results), int), results, *operands)
        slots[rest] = results[copies]
        return slots

    def xor(self, lists: np.ndarray, groups: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lists' numbers, in order, and the slots of their results, given each term's list and group."""
        order = np.argsort(lists, kind="stable")
        lists, groups, terms = lists[order], groups[order], terms[order]
        starts = np.flatnonzero(np.diff(lists, prepend=-1))
        lengths, results = np.diff(starts, append=len(lists)), terms[starts]
        long = np.flatnonzero(lengths > 1)
        results[long] = self.temporary(groups[starts[long]])
        owners = np.repeat(long, -(-lengths[long] // XOR_TERMS))
        done = ranks(owners) * XOR_TERMS
        places = done + np.arange(XOR_TERMS)[:, None]
        operands = np.where(places < lengths[owners], terms.take(starts[owners] + places, mode="clip"), ZEROS)
        self.write(Operation.XOR, groups[starts[owners]], results[owners], -np.sign(done), *operands)
        return lists[starts], results

    def finished(self) -> tuple[np.ndarray, np.ndarray, int]:
        """For each round, how many instructions of each operation follow; their fields; and the number of slots."""
        rows = np.hstack(self._parts)
        order = np.argsort(rows[0], kind="stable")
        operations, fields = rows[1].take(order), rows[2:].T.take(order, axis=0)
        rounds = np.cumsum(np.diff(operations, prepend=0) < 0)
        counts = np.bincount(
            rounds * len(Operation) + operations, minlength=(rounds.max(initial=0) + 1) * len(Operation)
        )
        code = fields[np.arange(fields.shape[1]) < np.take([*FIELDS.values()], operations)[:, None]]
        code[code >= _TEMPORARY] -= _TEMPORARY - self._lasting
        return counts.astype(np.int32).reshape(-1, len(Operation)), code, self._lasting + self._most_temporary
