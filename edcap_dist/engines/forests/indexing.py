"""A forest in whole numbers: its cuts as indices of cells, and its values in fixed point."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edcap_dist.engines.forests.instructions import VALUE_BITS
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest, odd_ones

# Sums stay below this, with room for the rounding of the values.
_LARGEST_SUM = 2**30
# The error of a coarse fixed point, as a share of the norm of the trees' ranges.
_COARSE_ERROR = 2.0**-12
# It may be so many times larger if the values then fit in a circuit's tables.
_WORTH_FITTING = 32


@dataclass(frozen=True)
class FixedPoint:
    scale: float  # a power of two: a sum is its whole number divided by this
    error: np.ndarray  # (width,) how far that can lie from the true sum

    def whole(self, values: np.ndarray) -> np.ndarray:
        """Only sums need to fit, since terms that wrap around still add up exactly."""
        return np.rint(values * self.scale).astype(np.int64).astype(np.int32)


def fixed_point(forest: Forest, coarse: bool = False) -> FixedPoint:
    """A `coarse` one has only the bits that settle most cells, for kernels whose time goes by the bit."""
    if forest.grain:
        return FixedPoint(1 / forest.grain, np.zeros(forest.width))
    scale = float(2 ** np.floor(np.log2(_LARGEST_SUM / max(1.0, forest.size.max()))))
    if coarse:
        ranges = forest.by_tree(np.maximum, forest.values) - forest.by_tree(np.minimum, forest.values)
        tolerated = max(_COARSE_ERROR * np.linalg.norm(ranges) / np.sqrt(forest.width), forest.error.max())
        tolerated = tolerated or 1 / scale
        wanted = max(1, forest.total(np.ones_like(ranges)).max()) / 2 / tolerated
        fitting = (2**VALUE_BITS - 2) / max(ranges.max(), tolerated)
        chosen = fitting if fitting * _WORTH_FITTING > wanted else wanted
        scale = min(scale, float(2 ** np.floor(np.log2(chosen))))

    def lost(values: np.ndarray) -> np.ndarray:
        return abs(np.rint(values * scale) / scale - values)

    by_trees = forest.total(forest.by_tree(np.maximum, lost(forest.values)))
    return FixedPoint(scale, lost(forest.bias) + by_trees)


class Piece(NamedTuple):
    """A term of a forest's sums: `factor` times the whole sums of another, in the fixed point."""

    forest: Forest
    point: FixedPoint
    factor: float


def pieces_of(forest: Forest, coarse: bool, most: int) -> list[Piece]:
    """Each piece after the first adds up what rounding has left over, until the library's own error is the larger."""
    counting, rest = forest.counting_inexact, forest
    point = fixed_point(forest, coarse and not counting)
    pieces = [Piece(counting or forest, point, 1 / point.scale)]
    while len(pieces) < most and np.any(error_of(pieces) > forest.error / 4):
        values, bias = (
            array * point.scale - np.rint(array * point.scale) for array in (rest.values, rest.bias)
        )
        rest = replace(rest, values=values, bias=bias, roundoff=0.0, blur=0.0)
        point = fixed_point(rest, coarse=True)
        pieces.append(Piece(rest, point, pieces[-1].factor / point.scale))
    return pieces


def error_of(pieces: list[Piece]) -> np.ndarray:
    _, point, factor = pieces[-1]
    return point.error * point.scale * factor


def split_axes(forest: Forest, features: Features) -> np.ndarray:
    """The axis that each split follows. The forest reads the graph's input, or a slice of it."""
    return np.take(features.axes, _split_features(forest))


def turning_points(forest: Forest, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Each split and index, in order, at which a cell takes another side than the cell before it."""
    used = _split_features(forest)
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


def _split_features(forest: Forest) -> np.ndarray:
    return forest.features + (forest.source.start if isinstance(forest.source, nodes.Slice) else 0)
