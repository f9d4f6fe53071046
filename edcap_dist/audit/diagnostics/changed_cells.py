"""Samples of the cells where two models differ, over the whole grid and between neighbouring rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from edcap_dist.audit.diagnostics.points import BATCH_VALUES, DistanceMetric, PointLabeller, spread
from edcap_dist.audit.diagnostics.ranks import LabelCells, RankLabeller
from edcap_dist.audit.diagnostics.regions import Region, regions
from edcap_dist.core.axis import Axis

# Changed cells that are enough for rules, and so few that all of them are listed.
ENOUGH_HITS, LISTED_CELLS = 1 << 12, 32
_MOST_LABELS = 12
_NEAR_POINTS, _FIRST_DRAWS = 1 << 14, 1 << 14
# A label with fewer hits than this is looked for in the shards.
_FEW_HITS = 16
_NEAR_ROWS, _NEIGHBOURS, _COMPARED_ROWS, _SEEDS = 1024, 4, 1 << 13, 256
# Walks are worth their time only for a part of the change that a rule could tell of.
_WALKED_SHARE = 0.02

# For some labels, `(n, axes)` cells that have that label.
Samples = dict[int, np.ndarray]
# Gives so many cells of each of these labels, from an exact scan's shards.
Locate = Callable[[Mapping[int, int]], Samples]


@dataclass(frozen=True)
class CellLabeller(RankLabeller):
    """Every point stands for its cell, on equal axes too."""

    def labels(self, points: np.ndarray) -> np.ndarray:
        return self.label_cells(self.cells(points))

    def cells(self, points: np.ndarray) -> np.ndarray:
        return self.space.cells_at(self.space.unit(points))

    def points(self, cells: np.ndarray) -> np.ndarray:
        space = self.space
        return space.low + space.span * space.spread_over((cells + 0.5) / space.grid.shape, slice(None))

    def values(self, points: np.ndarray) -> np.ndarray:
        """Those of the cells themselves, to the last bit."""
        axes, cells = self.by_value.space.grid.axes, self.cells(points)
        columns = (
            own if axis.levels is not None else axis.centres[own]
            for axis, own in zip(axes, cells.T, strict=True)
        )
        return np.column_stack(list(columns)).astype(np.float64)


class ChangeSampler:
    """`counts` has the cells of each label that is a change, and 0 for the others."""

    def __init__(
        self,
        by_value: PointLabeller,
        label_cells: LabelCells,
        is_change: np.ndarray,
        counts: Sequence[int],
        rows: np.ndarray,
        row_labels: np.ndarray,
    ) -> None:
        """The rows are given by their `(n, axes)` cells, and their labels are those at the rows themselves."""
        ranked = RankLabeller.of(by_value, label_cells)
        self._labeller = CellLabeller(ranked.space, ranked.own, by_value, label_cells)
        self._label_cells, self._is_change = label_cells, is_change
        self._counts, self._total = counts, sum(counts)
        self._grid, self._metric = by_value.space.grid, DistanceMetric(ranked.space)
        inside = (rows >= 0).all(axis=1)
        self._rows, self._row_labels = rows[inside], row_labels[inside]
        self._row_points = self._labeller.points(spread(self._rows, _COMPARED_ROWS))
        self._random = np.random.default_rng(0)

    def _regions(self, most_draws: int, locate: Locate | None, near: Samples) -> dict[int, Region]:
        """An even sample of each of the commonest changes, over the grid and near the rows."""
        drawn, none = self._hits(most_draws, locate is not None), self._rows[:0]
        hits = {label: drawn.get(label, none) for label in self._commonest(near)}
        seeds = {label: near.get(label, none)[:_SEEDS] for label in hits}
        rare = [label for label in hits if len(hits[label]) < _FEW_HITS and self._counts[label]]
        if locate and rare:
            hits |= locate({label: self._to_locate(label) for label in rare})
            seeds |= dict.fromkeys(rare, none)
        hits, seeds = ({label: self._labeller.points(own[label]) for label in hits} for own in (hits, seeds))
        wide = {
            label: points
            for label, points in hits.items()
            if self._total > LISTED_CELLS and self._counts[label] / self._total >= _WALKED_SHARE
        }
        some_rows = spread(self._row_points, _NEAR_ROWS)
        walked = regions(self._labeller, self._metric, wide, seeds, some_rows, ENOUGH_HITS, self._random)
        unwalked = {label: points if len(points) else seeds[label] for label, points in hits.items()}
        found = {label: Region(each, each[:0], False, np.empty(0)) for label, each in unwalked.items()}
        return {label: region for label, region in (found | walked).items() if len(region.points)}

    def _commonest(self, near: Samples) -> list[int]:
        """The commonest changes over the grid take turns with those near the rows."""
        changes = [label for label, count in enumerate(self._counts) if count]
        by_size = sorted(changes, key=lambda label: -self._counts[label])
        in_turn = dict.fromkeys(chain(*zip_longest(by_size, near)))
        return [label for label in in_turn if label is not None][:_MOST_LABELS]

    def _to_locate(self, label: int) -> int:
        """A change that is a trifle beside the others needs only an example."""
        return max(1, LISTED_CELLS * self._counts[label] // self._total)

    def _hits(self, most_draws: int, can_locate: bool) -> Samples:
        """The changed cells among uniform draws. None are drawn in vain."""
        cells, shape = self._grid.cells, self._grid.shape
        expected = most_draws * self._total / cells
        if can_locate and (expected < _FEW_HITS or self._total <= LISTED_CELLS):
            return {}
        if expected < 1 / _FEW_HITS:
            return {}
        draws = min(most_draws, max(_FIRST_DRAWS, ENOUGH_HITS * cells // self._total))
        found, batch = [], 1 + BATCH_VALUES // len(shape)
        for start in range(0, draws, batch):
            drawn = self._random.integers(shape, size=(min(batch, draws - start), len(shape)))
            labels = self._label_cells(drawn)
            found.append((drawn[self._is_change[labels]], labels[self._is_change[labels]]))
        return self._by_label(*map(np.concatenate, zip(*found, strict=True)))

    def _by_label(self, cells: np.ndarray, labels: np.ndarray) -> Samples:
        """The cells of each change, the commonest first."""
        counts = np.bincount(labels, minlength=len(self._is_change)) * self._is_change
        order = np.argsort(-counts, kind="stable")[: min(_MOST_LABELS, np.count_nonzero(counts))]
        return {label: cells[labels == label] for label in order.tolist()}

    def _between_rows(self, turn: int) -> np.ndarray:
        """Cells on the lines from rows to their neighbours."""
        if not len(self._rows):
            return self._rows
        random, rows = self._random, spread(self._rows, _COMPARED_ROWS)
        # A second turn takes other rows, if there are enough, so that rules are measured on rows that are new to them.
        own = spread(
            np.arange(len(rows))[turn::2] if len(rows) >= _NEAR_ROWS else np.arange(len(rows)), _NEAR_ROWS
        )
        pairs = [
            (own, part[self._metric.nearest(self._row_points[own], self._row_points[part], apart=1e-6)[0]])
            for part in np.array_split(random.permutation(len(rows)), min(len(rows), _NEIGHBOURS))
        ]
        ends = np.hstack(pairs)
        first, second = rows[ends[:, random.integers(ends.shape[1], size=self._some(_NEAR_POINTS))]]
        # One fraction for all columns keeps their relations, such as a charge that is a rate times minutes.
        fractions = random.random(len(first))
        columns = zip(self._grid.axes, first.T, second.T, strict=True)
        return np.column_stack([_between(*each, fractions) for each in columns])

    def _some(self, points: int) -> int:
        """Wide rows are fewer."""
        return min(points, max(256, 4 * BATCH_VALUES // len(self._grid.axes)))


def _between(axis: Axis, first: np.ndarray, second: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The cells so far from the first to the second. A category or a missing value is that of the nearer."""
    nearer = np.where(fractions < 0.5, first, second)
    if not axis.is_ordered:
        return nearer
    centres = axis.centres.astype(np.float64)
    values = centres[first] * (1 - fractions) + centres[second] * fractions
    present = centres[: axis.present_cells]
    return np.where(np.isnan(values), nearer, np.searchsorted(present[:-1] / 2 + present[1:] / 2, values))
