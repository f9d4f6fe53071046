"""Decision trees as one node, whichever library grew them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edcap_dist.graph import nodes

# Whole numbers up to this are exact in float32, and so are their sums and differences.
_EXACT_COUNT = 2**23
_WALKS_A_BATCH, _FEW_UNITS = 1 << 16, 16


@dataclass(frozen=True, eq=False)
class Forest(nodes.Unary):
    """`bias` plus, for each tree, the values of the leaf that the point reaches.

    A split sends a point to its second child if an odd number of its cuts lie below the feature, in
    float64. Most splits have one cut. A set of categories, or a value that means "missing", takes more.
    A missing value is a number above its feature's others, and takes one more where it goes to the first child.
    Roots and children are the number of a split, or `~leaf`.
    """

    roots: np.ndarray  # (trees,)
    units: np.ndarray  # (trees,) the first of the `span` units that the tree adds to
    leaf_starts: np.ndarray  # (trees + 1,) into `values`
    features: np.ndarray  # (splits,)
    children: np.ndarray  # (splits, 2)
    cut_starts: np.ndarray  # (splits + 1,) into `cuts`
    cuts: np.ndarray  # at least one for each split, ascending; they may be infinite
    values: np.ndarray  # (leaves, span)
    bias: np.ndarray  # (width,)
    # The library's unit roundoff as it sums, and what its later steps blur, as a distance between sums.
    roundoff: float = 2.0**-53
    blur: float = 0.0

    @cached_property
    def width(self) -> int:
        return len(self.bias)

    @cached_property
    def work(self) -> int:
        """Roughly the operations that walking the trees costs a cell."""
        return int(np.sum(4 * np.log2(np.diff(self.leaf_starts)) + self.values.shape[1]))

    @cached_property
    def depth(self) -> int:
        """The most splits on the way to a leaf."""
        level, depth = self.roots, 0
        while np.any(level >= 0):
            level, depth = self.children[level[level >= 0]].ravel(), depth + 1
        return depth

    @cached_property
    def terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The leaf, the unit and the value of each value but 0. Most leaves have one, however many the classes."""
        leaves, offsets = np.nonzero(self.values)
        units = np.repeat(self.units, np.diff(self.leaf_starts))[leaves] + offsets
        return leaves, units, self.values[leaves, offsets]

    @cached_property
    def low(self) -> np.ndarray:
        return self.bias + self.total(self._extremes[0])

    @cached_property
    def high(self) -> np.ndarray:
        return self.bias + self.total(self._extremes[1])

    @cached_property
    def size(self) -> np.ndarray:
        """No partial sum of a unit is larger."""
        return abs(self.bias) + self.total(abs(self._extremes).max(axis=0))

    @cached_property
    def grain(self) -> float:
        """The largest power of two up to 1 that divides every value, if that makes all sums exact; else 0."""
        if self._inexact_leaves.any() or np.any(self.bias % self._finest_grain):
            return 0.0
        steps = np.append(self.terms[2], self.bias) / self._finest_grain
        bits = int(np.bitwise_or.reduce(steps.astype(np.int64)))
        return min(1.0, (bits & -bits) * self._finest_grain) or 1.0

    @cached_property
    def error(self) -> np.ndarray:
        """How far each unit can lie from its true value, as the library and `evaluate` compute it."""
        return self.blur + self.summing_error(self.roundoff)

    def summing_error(self, roundoff: float) -> np.ndarray:
        """The most that rounding the values, and adding them tree by tree, can change each unit."""
        if self.grain:
            return np.zeros(self.width)
        additions = self.total(np.ones((len(self.roots), self.values.shape[1]))) + 2
        return additions * roundoff / (1 - additions * roundoff) * self.size

    @cached_property
    def counting_inexact(self) -> "Forest | None":
        """This forest with one more unit, which is 0 where the others have no error at all.

        Pure leaves tie often, and a few impure ones should not put every tie in doubt. The result is
        None where the unit is not worth its cost.
        """
        inexact = self._inexact_leaves
        whole = self.values.shape[1] == self.width and not self.blur and not self.bias.any()
        if not whole or self.grain or self.by_tree(np.logical_and, inexact).any():
            return None
        # Marks this small leave the largest sum as it is, and with it the fixed point's scale.
        values = np.column_stack([self.values, inexact * self._finest_grain])
        return replace(self, values=values, bias=np.zeros(self.width + 1))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """The `(n, width)` sums at the `(n, source.width)` points."""
        sums = np.tile(self.bias, (len(x), 1))
        span = self.values.shape[1]
        rows = max(1, _WALKS_A_BATCH // len(self.roots) // -(-span // _FEW_UNITS))
        trees_of = {unit: np.flatnonzero(self.units == unit) for unit in np.unique(self.units)}
        for start in range(0, len(x), rows):
            leaves = self._leaves(x[start : start + rows])
            for unit, trees in trees_of.items():
                reached = self.values.take(leaves[trees], axis=0)
                # Unlike `sum`, this adds in one order whatever the batch's size.
                sums[start : start + rows, unit : unit + span] += reached.cumsum(axis=0)[-1]
        return np.where(np.isnan(x).any(axis=1, keepdims=True), np.nan, sums)

    def by_tree(self, reduction: np.ufunc, of_leaves: np.ndarray) -> np.ndarray:
        # `reduceat` runs down one column after another, which is slow where they are many.
        if of_leaves[0].size > _FEW_UNITS:
            return np.array([reduction.reduce(part) for part in np.split(of_leaves, self.leaf_starts[1:-1])])
        return reduction.reduceat(of_leaves, self.leaf_starts[:-1])

    def total(self, of_trees: np.ndarray) -> np.ndarray:
        """The `(width,)` sums of `(trees, span)` amounts."""
        units = self.units[:, None] + np.arange(self.values.shape[1])
        return np.bincount(units.ravel(), of_trees.ravel(), self.width)

    @cached_property
    def _finest_grain(self) -> float:
        return float(2 ** np.ceil(np.log2(max(1.0, self.size.max()) / _EXACT_COUNT)))

    @cached_property
    def _inexact_leaves(self) -> np.ndarray:
        leaves, _, values = self.terms
        return np.bincount(leaves[values % self._finest_grain != 0], minlength=len(self.values)) > 0

    @cached_property
    def _extremes(self) -> np.ndarray:
        """`(2, trees, span)`: each tree's least and greatest values."""
        return np.array([self.by_tree(np.minimum, self.values), self.by_tree(np.maximum, self.values)])

    def _leaves(self, x: np.ndarray) -> np.ndarray:
        """The `(trees, n)` leaves that the points reach."""
        reached, columns = np.repeat(self.roots, len(x)), x.T.ravel()
        walking = np.flatnonzero(reached >= 0)
        splits, points = reached[walking], walking % len(x)
        while len(walking):
            value = columns[self.features[splits] * len(x) + points]
            cut, stop = self.cut_starts[splits], self.cut_starts[splits + 1]
            second = value > self.cuts[cut]
            passed = np.flatnonzero(second & (cut + 1 < stop))
            while len(passed):
                cut[passed] += 1
                passed = passed[value[passed] > self.cuts[cut[passed]]]
                second[passed] ^= True
                passed = passed[cut[passed] + 1 < stop[passed]]
            reached[walking] = splits = self.children.ravel()[2 * splits + second]
            going = np.flatnonzero(splits >= 0)
            walking, splits, points = walking[going], splits[going], points[going]
        return ~reached.reshape(len(self.roots), len(x))


def odd_ones(keys: np.ndarray) -> np.ndarray:
    """The keys that occur an odd number of times, in order. Two equal cuts undo each other."""
    distinct, counts = np.unique(keys, return_counts=True)
    return distinct[counts % 2 == 1]


def rounded_down(cuts: np.ndarray, real: type[np.floating]) -> np.ndarray:
    """A number of this type lies above such a cut just where it lies above the true one."""
    with np.errstate(over="ignore"):
        nearest = cuts.astype(real)
        return np.where(nearest > cuts, np.nextafter(nearest, real(-np.inf)), nearest)
