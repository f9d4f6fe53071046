"""A forest in whole numbers: its cuts as indices of cells, and its values in fixed point."""

from dataclasses import dataclass

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest, odd_ones

# Ends each split's cuts.
NO_CUT = 2**31 - 1
# Sums stay below this, with room for the rounding of the values.
_LARGEST_SUM = 2**30


@dataclass(frozen=True)
class FixedPoint:
    scale: float  # a power of two: a sum is its whole number divided by this
    error: np.ndarray  # (width,) how far that can lie from the true sum

    def whole(self, values: np.ndarray) -> np.ndarray:
        """Only sums need to fit, since terms that wrap around still add up exactly."""
        return np.rint(values * self.scale).astype(np.int64).astype(np.int32)


def fixed_point(forest: Forest) -> FixedPoint:
    if forest.grain:
        return FixedPoint(1 / forest.grain, np.zeros(forest.width))
    scale = float(2 ** np.floor(np.log2(_LARGEST_SUM / max(1.0, forest.size.max()))))

    def lost(values: np.ndarray) -> np.ndarray:
        return abs(np.rint(values * scale) / scale - values)

    return FixedPoint(
        scale, lost(forest.bias) + forest.total(forest.by_tree(np.maximum, lost(forest.values)))
    )


@dataclass(frozen=True)
class IndexedForest:
    """As `Forest`, in int32. A cell passes a cut if its index on the split's axis is at least that."""

    roots: np.ndarray  # (trees,)
    splits: np.ndarray  # (splits, 4): both children, the axis, and the place of the first cut
    cuts: np.ndarray
    leaves: (
        np.ndarray
    )  # (leaves, 1 + span): the first unit and the values. The first leaf is zeros, in no tree.

    @staticmethod
    def of(forest: Forest, features: Features) -> "IndexedForest":
        first_feature = forest.source.start if isinstance(forest.source, nodes.Slice) else 0
        used, span, whole = forest.features + first_feature, forest.values.shape[1], fixed_point(forest).whole
        owners, indices = _changes(forest, used, features)
        starts = np.searchsorted(owners, np.arange(len(used)))
        cuts = np.full(len(owners) + len(used), NO_CUT)
        cuts[np.arange(len(owners)) + owners] = indices

        # The bias becomes trees of one leaf.
        bias_units = np.arange(0, forest.width, span)
        units = np.concatenate([[0], np.repeat(forest.units, np.diff(forest.leaf_starts)), bias_units])
        values = np.vstack([np.zeros(span), forest.values, forest.bias.reshape(-1, span)])
        roots = np.append(forest.roots, ~np.arange(len(forest.values), len(values) - 1))
        children = forest.children - (forest.children < 0)
        splits = np.column_stack([children, np.take(features.axes, used), starts + np.arange(len(used))])
        arrays = roots - (roots < 0), splits, cuts, np.column_stack([units, whole(values)])
        return IndexedForest(*(np.ascontiguousarray(array, np.int32) for array in arrays))


def _changes(forest: Forest, used: np.ndarray, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Each split and index, in order, at which a cell takes another side than the cell before it."""
    owners = np.repeat(np.arange(len(used)), np.diff(forest.cut_starts))
    order = np.lexsort((forest.cuts, used[owners]))
    owners, cuts = owners[order], forest.cuts[order]
    starts = np.searchsorted(used[owners], np.arange(len(features.values) + 1))
    longest, keys = max(map(len, features.values)), []
    for values, start, stop in zip(features.values, starts, starts[1:], strict=False):
        # A step along the axis, up or down, crosses a run of the feature's cuts.
        passed = np.append(0, np.searchsorted(cuts[start:stop], values))
        first, crossed = np.minimum(passed[:-1], passed[1:]), np.abs(passed[1:] - passed[:-1])
        places = np.repeat(first + crossed - np.cumsum(crossed), crossed) + np.arange(crossed.sum())
        keys.append(owners[start + places] * longest + np.repeat(np.arange(len(values)), crossed))
    return np.divmod(odd_ones(np.concatenate(keys)), longest)
