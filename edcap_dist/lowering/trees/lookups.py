"""Tables of several dimensions as trees, so that a graph can look values up by several features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.trees.arrays import TreeArrays, TreeInput


class Lookup(NamedTuple):
    # For each dimension, the unit whose whole number is its index, less an offset. An index stops at either end.
    sides: list[tuple[int, int]]
    table: np.ndarray  # (..., values)


def lookup_forest(x: nodes.Node, lookups: Sequence[Lookup]) -> Forest:
    """A tree for each table, whose values start at the tree's own unit."""
    span = max(lookup.table.shape[-1] for lookup in lookups)
    trees = [_tree(lookup, span) for lookup in lookups]
    left, units, cuts, values = map(np.concatenate, zip(*trees, strict=True))
    arrays = TreeArrays([len(tree[0]) for tree in trees], left, left + 1, units)
    arrays.cut(np.flatnonzero(arrays.is_split), cuts[arrays.is_split])
    return arrays.forest(TreeInput(x), values, np.zeros(span * len(trees)), span * np.arange(len(trees)))


def _tree(lookup: Lookup, span: int) -> tuple[np.ndarray, ...]:
    """Each node's first child, unit, cut and values. Dimensions are halved in turn, until a part is all alike."""
    *shape, width = lookup.table.shape
    bits = [(length - 1).bit_length() for length in shape]
    padding = [(0, (1 << count) - length) for count, length in zip(bits, shape, strict=True)]
    rows = np.pad(lookup.table, [*padding, (0, 0)], "edge").reshape(-1, width)
    # A part is a run of the flat table, and is all alike where this does not rise along it.
    changes = np.append(0, (rows[1:] != rows[:-1]).any(axis=1).cumsum())
    steps = [
        (*side, count, bit)
        for side, count in zip(lookup.sides, bits, strict=True)
        for bit in range(count)[::-1]
    ]
    levels, firsts, size, listed = [], np.zeros(1, np.int64), len(rows), 0
    for unit, offset, count, bit in [*steps, (0, 0, 0, 0)]:
        is_split, listed = changes[firsts] != changes[firsts + size - 1], listed + len(firsts)
        left = np.where(is_split, listed + 2 * is_split.cumsum() - 2, -1)
        index = (firsts // max(1, size >> (bit + 1))) % (1 << count)
        levels.append((left, np.full(len(left), unit), offset + index + (1 << bit) - 0.5, firsts))
        size //= 2
        firsts = np.add.outer(firsts[is_split], [0, size]).ravel()
    *columns, firsts = map(np.concatenate, zip(*levels, strict=True))
    return *columns, np.pad(rows[firsts], ((0, 0), (0, span - width)))
