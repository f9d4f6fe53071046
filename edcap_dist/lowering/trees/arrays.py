"""What the readers of trees share: a form for the nodes, exact cuts for comparisons, and the trees' input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes
from edcap_dist.graph.forests import Forest, odd_ones, rounded_down
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, against_zero, floats, scaled
from edcap_dist.lowering.blocks.columns import Columns, Source
from edcap_dist.lowering.blocks.lookups import SparseInput


@dataclass(frozen=True)
class TreeInput:
    """The node that trees read, and how its units stand for the model's columns."""

    node: nodes.Node
    # For each unit, the limit above which it stands for a missing value. None if there are no missing values.
    limits: np.ndarray | None = None
    # Where the columns are not the units: the columns, and the unit that stands for each.
    sparse: tuple[SparseInput, np.ndarray] | None = None


class TreeArrays:
    """The nodes of several trees, numbered one tree after another, each root first.

    A node sends every point to the left until it is given cuts. Each cut swaps the sides of all the
    values above it, so one at minus infinity swaps the children and two mark out a range.
    """

    def __init__(self, sizes: Sequence[int], left: np.ndarray, right: np.ndarray, features: np.ndarray):
        """`left` and `right` number the nodes within each tree; `left` is negative at a leaf."""
        self.missing_left: np.ndarray | None = None  # whether each node sends a missing value to the left
        self.starts = np.cumsum([0, *sizes])
        self.trees = np.repeat(np.arange(len(sizes)), sizes)
        self.is_split, self._features = left >= 0, features
        self._children = np.column_stack([left, right]).astype(np.int64) + self.starts[self.trees, None]
        self._owners: list[np.ndarray] = []
        self._cuts: list[np.ndarray] = []

    def cut(self, owners: np.ndarray, *cuts: np.ndarray | float) -> None:
        """Give cuts to the nodes with these numbers."""
        for each in cuts:
            self._owners.append(np.asarray(owners, np.int64))
            self._cuts.append(np.broadcast_to(each, len(owners)))

    def divert(
        self, owners: np.ndarray, low: float, high: float, thresholds: np.ndarray, left: np.ndarray
    ) -> None:
        """Send values above `low` and up to `high` to the `left` or right, whatever these nodes' one cut says."""
        meeting = np.clip(thresholds, low, high)
        self.cut(owners, meeting, np.where(left, high, low))

    def forest(
        self, x: TreeInput, values: np.ndarray, bias: Any, units: Any = 0, **rounding: float
    ) -> Forest:
        """The trees as a node. Only the leaves' `(nodes, span)` values count, and `units` is as in `Forest`."""
        splits, leaves = np.flatnonzero(self.is_split), np.flatnonzero(~self.is_split)
        self._check(splits, (x.node if x.sparse is None else x.sparse[0]).width)
        if x.sparse is not None:
            self._read_indices(splits, *x.sparse)
        if x.limits is not None and not np.all(x.limits == np.inf):
            self._send_missing(splits, x.limits)
        numbers = np.empty(len(self.is_split), np.int64)
        numbers[splits], numbers[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
        owners, cuts = self._remaining_cuts()
        return Forest(
            x.node,
            roots=numbers[self.starts[:-1]],
            units=np.zeros(len(self.starts) - 1, np.int64) + units,
            leaf_starts=np.searchsorted(leaves, self.starts),
            features=self._features[splits].astype(np.int64),
            children=numbers[self._children[splits]],
            cut_starts=np.append(np.searchsorted(owners, splits), len(cuts)),
            cuts=cuts,
            values=values[leaves].astype(np.float64, copy=False),
            bias=floats(bias),
            **rounding,
        )

    def _read_indices(self, splits: np.ndarray, columns: SparseInput, units: np.ndarray) -> None:
        """Turn each split on an indicator into one that singles out the indicator's cell by its index."""
        on_indicator = splits[columns.is_indicator[self._features[splits]]]
        read = self._features[on_indicator]
        elsewhere = self._goes_right(on_indicator, 0.0)
        singled = self._goes_right(on_indicator, columns.heights[read]) != elsewhere
        self._drop_cuts_from(on_indicator, -np.inf)
        self.cut(on_indicator[elsewhere], -np.inf)
        self.cut(on_indicator[singled], *(columns.cells[read[singled]] + side for side in (-0.5, 0.5)))
        self._features = units.take(self._features, mode="clip")

    def _send_missing(self, splits: np.ndarray, limits: np.ndarray) -> None:
        """Cut at the limit where a stand-in would otherwise take another side than a missing value does."""
        if self.missing_left is None or np.isnan(limits).any():
            raise NotLowered("its trees have no compiled form for these missing values")
        gapped = splits[limits[self._features[splits]] < np.inf]
        limits = limits[self._features[gapped]]
        self._drop_cuts_from(gapped, limits)
        astray = self._goes_right(gapped, limits) == (self.missing_left[gapped] > 0)
        self.cut(gapped[astray], limits[astray])

    def _goes_right(self, splits: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        """For each of these splits and a value."""
        return np.bincount(self._cuts_below(splits, values)[0], minlength=len(self.trees))[splits] % 2 > 0

    def _drop_cuts_from(self, splits: np.ndarray, values: np.ndarray | float) -> None:
        self._owners, self._cuts = ([part] for part in self._cuts_below(splits, values))

    def _cuts_below(self, splits: np.ndarray, values: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The owners and cuts, less those of these splits that are at least the split's value."""
        owners, cuts = np.concatenate(self._owners), np.concatenate(self._cuts)
        ends = np.full(len(self.trees), np.nan)
        ends[splits] = values
        kept = ~(cuts >= ends[owners])
        return owners[kept], cuts[kept]

    def _remaining_cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """Owners and cuts in order. Equal cuts undo each other, and a split left with none gets infinity."""
        owners, cuts = np.concatenate(self._owners), np.concatenate(self._cuts)
        if np.array_equal(owners, np.flatnonzero(self.is_split)):
            return owners, cuts
        levels, ranks = np.unique(np.append(cuts, np.inf), return_inverse=True)
        keys = odd_ones(owners * len(levels) + ranks[:-1])
        bare = np.setdiff1d(np.flatnonzero(self.is_split), keys // len(levels))
        owners, ranks = np.divmod(np.sort(np.append(keys, bare * len(levels) + ranks[-1])), len(levels))
        return owners, levels[ranks]

    def _check(self, splits: np.ndarray, width: int) -> None:
        """Refuses damaged trees, since kernels follow these numbers unchecked."""
        children, trees, features = self._children[splits], self.trees[splits, None], self._features[splits]
        inside = (self.starts[trees] < children) & (children < self.starts[trees + 1])
        if not inside.all() or np.any(np.bincount(children.ravel()) > 1):
            raise InputError("The model is damaged: its nodes do not form trees.")
        if np.any((features < 0) | (features >= width)):
            raise InputError("The model is damaged: a tree splits on a feature that it does not have.")


def before(values: Any) -> np.ndarray:
    """The cuts that these values are the first to lie above."""
    return np.nextafter(floats(values), -np.inf)


def at_most_in_float32(thresholds: Any) -> np.ndarray:
    """The largest numbers that are at most the thresholds once they are rounded to float32."""
    below = rounded_down(floats(thresholds), np.float32)
    with np.errstate(over="ignore"):
        middle = (floats(below) + floats(np.nextafter(below, np.float32(np.inf)))) / 2
        return np.where(middle.astype(np.float32) > below, before(middle), middle)


def below_in_float32(thresholds: Any) -> np.ndarray:
    return at_most_in_float32(before(thresholds))


def members(bitsets: np.ndarray) -> np.ndarray:
    """For sets held as `(..., words)` of 32 bits, whether each holds 0, 1, 2 and so on."""
    return np.unpackbits(np.ascontiguousarray(bitsets, "<u4").view(np.uint8), axis=-1, bitorder="little") > 0


def boosted(forest: Forest, steepness: float = 1) -> Heads:
    """A booster's heads. Its probabilities, the softmax of `steepness` times the sums, blur near ties."""
    forest = replace(forest, blur=forest.blur + 2 * (forest.width + 8) * forest.roundoff / steepness)
    scores = against_zero(forest) if forest.width == 1 else forest
    return Heads(scores, nodes.Softmax(scores if steepness == 1 else scaled(scores, steepness)), forest)


def tree_input(x: Source) -> TreeInput:
    """Trees only compare, so unlike other models they may be given float32 and missing values."""
    if not isinstance(x, Columns):
        return TreeInput(x)
    if isinstance(x.traced, SparseInput):
        features, units = x.traced.for_trees()
        sparse = x.traced, units
    else:
        features, sparse = x.traced, None
    features, limits = features.with_stand_ins()
    return TreeInput(x.tracer.input_for(features), limits, sparse)


def category_columns(x: Source) -> list[int]:
    table = x.table if isinstance(x, Columns) else None
    kinds = table.dtypes if isinstance(table, pd.DataFrame) else []
    return [column for column, kind in enumerate(kinds) if isinstance(kind, pd.CategoricalDtype)]


def coded(x: Source, known: Sequence[Sequence[Any]] | None) -> TreeInput:
    """The trees' input, with codes for pandas categories. `known` has the model's levels of each, if any."""
    if not isinstance(x, Columns) or not (columns := category_columns(x)):
        return tree_input(x)
    table = x.table.copy()
    for number, position in enumerate(columns):
        column = table.iloc[:, position]
        codes = (column if known is None else column.cat.set_categories(known[number])).cat.codes
        if (column.notna() & (codes < 0)).any():
            raise NotLowered(f"{column.name} has a level that it was not trained on")
        table.isetitem(position, np.where(codes < 0, np.nan, codes))
    return tree_input(replace(x, table=table))
