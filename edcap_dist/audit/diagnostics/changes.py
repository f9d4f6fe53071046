"""Where two models differ: rules over the grid and near the rows, examples, and pictures. All are of cells' points."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from edcap_dist.audit.diagnostics import rules
from edcap_dist.audit.diagnostics.examples import spacing
from edcap_dist.audit.diagnostics.pictures import Pictures
from edcap_dist.audit.diagnostics.points import BATCH_VALUES, DistanceMetric, PointLabeller, spread
from edcap_dist.audit.diagnostics.ranks import RankLabeller
from edcap_dist.audit.diagnostics.regions import Region, regions
from edcap_dist.store.changes import Change, ChangedPoint, ChangedRow, Condition, NearRows, Rule
from edcap_dist.store.findings import MOST_EXAMPLES, Details

_MOST_LABELS = 12
# Changed cells for the rules, cells that size a rule's purity, and points between rows.
_ENOUGH_HITS, _PURITY_DRAWS, _NEAR_POINTS, _FIRST_DRAWS = 1 << 12, 1 << 12, 1 << 14, 1 << 14
# A label with fewer hits than this is looked for in the shards, at so many places in all.
_FEW_HITS, _LOCATED = 16, 32
_NEAR_ROWS, _NEIGHBOURS, _COMPARED_ROWS, _DRAWN_ROWS = 1024, 4, 1 << 13, 256
_LEAST_PURITY = 0.02
_SLICES, _SLICED, _SOME_FEATURES = 4, 1 << 15, 8

# Gives so many cells of each of these labels, from an exact scan's shards.
Locate = Callable[[Mapping[int, int]], Mapping[int, np.ndarray]]
LabelCells = Callable[[np.ndarray], np.ndarray]
Samples = dict[int, np.ndarray]


@dataclass(frozen=True)
class CellLabeller(RankLabeller):
    """Every point stands for its cell, on equal axes too."""

    label_cells: LabelCells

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


class ChangeFinder:
    """The details of one diff. `counts` has the cells of each label that is a change, and 0 for the others."""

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
        ranked = RankLabeller.of(by_value)
        self._labeller = CellLabeller(ranked.space, ranked.own, by_value, label_cells)
        self._label_cells, self._is_change, self._counts = label_cells, is_change, counts
        self._grid, self._metric = by_value.space.grid, DistanceMetric(ranked.space)
        inside = (rows >= 0).all(axis=1)
        self._rows, self._row_labels = rows[inside], row_labels[inside]
        self._row_points = self._labeller.points(spread(self._rows, _COMPARED_ROWS))
        self._random = np.random.default_rng(0)

    def details(self, most_draws: int, locate: Locate | None, changed_rows: list[ChangedRow]) -> Details:
        between = self._between_rows(0)
        near = self._by_label(between, self._label_cells(between))
        found = self._regions(most_draws, locate, near)
        far = {label: self._labeller.cells(each.points) for label, each in found.items()}
        total = sum(self._counts)
        # A list of all the changed cells is no sample, so it counts as many.
        copies = _ENOUGH_HITS // _LOCATED if locate and total <= _LOCATED else 1
        changes = {
            label: rules.Changed(
                cells.repeat(copies, axis=0), count / total, math.log(count) - math.log(self._grid.cells)
            )
            for label, cells in far.items()
            if (count := self._counts[label])
        }
        # One of several cells is an example, and no rule.
        found_rules = rules.cover(self._grid.axes, changes, None)
        overall = [
            self._on_the_grid(each) for each in found_rules if total == 1 or each.share > 3 / (2 * total)
        ]
        near_rows = self._near_rows(between, near, found) if len(self._rows) else None
        change = Change(_worth_telling(overall), near_rows, self._examples(near, far), changed_rows)
        return self._with_pictures(change, found, near)

    def _regions(self, most_draws: int, locate: Locate | None, near: Samples) -> dict[int, Region]:
        """An even sample of each of the commonest changes, over the grid and near the rows."""
        by_size = sorted(np.flatnonzero(self._is_change).tolist(), key=lambda label: -self._counts[label])
        commonest = [label for label in by_size[:_MOST_LABELS] if self._counts[label]]
        labels = list(
            dict.fromkeys(filter(lambda each: each is not None, chain(*zip_longest(commonest, near))))
        )
        none = self._rows[:0]
        hits = dict.fromkeys(labels[:_MOST_LABELS], none)
        hits |= {
            label: cells
            for label, cells in self._hits(most_draws, locate is not None).items()
            if label in hits
        }
        seeds = {label: near.get(label, none)[:_DRAWN_ROWS] for label in hits}
        if locate and (
            rare := [label for label in hits if len(hits[label]) < _FEW_HITS and self._counts[label]]
        ):
            most = max(self._counts[label] for label in rare)
            # A change that is a trifle beside the others needs only an example.
            wanted = {
                label: max(1, _LOCATED * self._counts[label] // max(most, sum(self._counts)))
                for label in rare
            }
            wanted |= {label: _LOCATED for label in rare if sum(self._counts) <= _LOCATED}
            hits, seeds = hits | dict(locate(wanted)), seeds | dict.fromkeys(rare, none)
        points, seed_points = (
            {label: self._labeller.points(own[label]) for label in hits} for own in (hits, seeds)
        )
        # Walks are worth their time only for a change that rules could tell of, and that is not listed whole.
        wide = [label for label in hits if 50 * self._counts[label] >= sum(self._counts) > _LOCATED]
        walked = regions(
            self._labeller,
            self._metric,
            {label: points[label] for label in wide},
            seed_points,
            spread(self._row_points, _NEAR_ROWS),
            _ENOUGH_HITS,
            self._random,
        )
        plain = {label: each if len(each) else seed_points[label] for label, each in points.items()}
        found = {label: Region(each, each[:0], False, np.empty(0)) for label, each in plain.items()} | walked
        return {label: each for label, each in found.items() if len(each.points)}

    def _hits(self, most_draws: int, can_locate: bool) -> Samples:
        """The changed cells among uniform draws. None are drawn in vain."""
        total, cells, shape = sum(self._counts), self._grid.cells, self._grid.shape
        if (
            total * most_draws < (_FEW_HITS * cells if can_locate else cells // _FEW_HITS + 1)
            or total <= _LOCATED * can_locate
        ):
            return {}
        draws, size = (
            min(most_draws, max(_FIRST_DRAWS, _ENOUGH_HITS * cells // total)),
            1 + BATCH_VALUES // len(shape),
        )
        found = []
        for start in range(0, draws, size):
            drawn = self._random.integers(shape, size=(min(size, draws - start), len(shape)))
            labels = self._label_cells(drawn)
            found.append((drawn[self._is_change[labels]], labels[self._is_change[labels]]))
        return self._by_label(*map(np.concatenate, zip(*found, strict=True)))

    def _by_label(self, cells: np.ndarray, labels: np.ndarray) -> Samples:
        """The cells of each change, the commonest first."""
        counts = np.bincount(labels, minlength=len(self._is_change)) * self._is_change
        order = np.argsort(-counts, kind="stable")[: min(_MOST_LABELS, np.count_nonzero(counts))]
        return {label: cells[labels == label] for label in order.tolist()}

    def _between_rows(self, turn: int) -> np.ndarray:
        """Cells that have each column from a row, from one of its neighbours, or from between the two."""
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
        axes = self._grid.axes
        is_gradual = [axis.is_ordered for axis in axes] & (
            np.maximum(first, second) < [a.present_cells for a in axes]
        )
        between = random.integers(np.minimum(first, second), np.maximum(first, second), endpoint=True)
        return np.where(is_gradual, between, np.where(random.random(first.shape) < 0.5, first, second))

    def _some(self, points: int) -> int:
        """Wide rows are fewer."""
        return min(points, max(256, 4 * BATCH_VALUES // len(self._grid.axes)))

    def _on_the_grid(self, found: rules.Found) -> Rule:
        cells = self._random.integers(
            self._grid.shape, size=(self._some(_PURITY_DRAWS), len(self._grid.axes))
        )
        for axis, mask in found.region.items():
            cells[:, axis] = self._random.choice(np.flatnonzero(mask), len(cells))
        return self._rule(found, float(np.mean(self._label_cells(cells) == found.label)))

    def _rule(self, found: rules.Found, purity: float) -> Rule:
        rows = np.count_nonzero(rules.inside(found.region, self._rows[self._row_labels == found.label]))
        conditions = [Condition.of(axis, mask) for axis, mask in found.region.items()]
        return Rule(found.label, conditions, min(1.0, found.share), purity, int(rows))

    def _near_rows(self, between: np.ndarray, near: Samples, found: Mapping[int, Region]) -> NearRows:
        """The rules are found on one sample, and measured on another."""
        fresh, told, total = self._between_rows(1), [], sum(map(len, near.values()))
        labels = self._label_cells(fresh)
        changed, untold = self._is_change[labels], np.ones(len(fresh), bool)
        changes = {
            label: rules.Changed(cells, len(cells) / total, math.log(len(cells) / len(between)))
            for label, cells in near.items()
        }
        for each in rules.cover(self._grid.axes, changes, between):
            inside = rules.inside(each.region, fresh)
            if (hits := inside & (labels == each.label)).any():
                share = float((hits & untold).sum() / changed.sum())
                told.append(self._rule(each._replace(share=share), float(hits.sum() / inside.sum())))
                untold &= ~hits
        reach = spacing(self._metric, self._row_points)
        weights = {label: self._counts[label] / sum(self._counts) for label in found if self._counts[label]}
        distances = (
            self._metric.nearest(found[label].points[:_DRAWN_ROWS], self._row_points)[1] for label in weights
        )
        close = [np.mean(each <= reach) for each in distances]
        of_cells = float(np.average(close, weights=list(weights.values()))) if sum(weights.values()) else None
        share = (total + int(changed.sum())) / (len(between) + len(fresh))
        return NearRows(share, _worth_telling(told), reach, of_cells)

    def _examples(self, near: Samples, far: Samples) -> list[ChangedPoint]:
        """The kinds of change take turns, near the rows and anywhere. Both models are asked about each point."""
        queues = [
            [(label, tuple(cell)) for cell in cells[:_ENOUGH_HITS].tolist()]
            for label, cells in chain(*map(dict.items, (near, far)))
        ]
        queues = [list(dict.fromkeys(queue))[:MOST_EXAMPLES] for queue in queues]
        chosen = list(dict.fromkeys(filter(None, chain(*zip_longest(*queues)))))[:MOST_EXAMPLES]
        if not chosen:
            return []
        labels, cells = map(np.array, zip(*chosen, strict=True))
        points, by_value = self._labeller.points(cells), self._labeller.by_value
        values = self._labeller.values(points)
        distances = self._metric.nearest(points, self._row_points)[1].round(4).tolist()
        return [
            ChangedPoint(label, row, distance if len(self._rows) else None)
            for label, row, distance, own in zip(
                labels.tolist(),
                by_value.space.json_rows(values),
                distances,
                by_value.labels(values),
                strict=True,
            )
            if own == label
        ]

    def _with_pictures(self, change: Change, found: Mapping[int, Region], near: Samples) -> Details:
        """Slices go through a changed cell of each of the first rules, along the features that the rules name."""
        labeller, axes, drawn = self._labeller, self._grid.axes, list(found)
        told = [*(change.near.rules[:2] if change.near else ()), *change.rules]
        anchors = []
        for rule, samples in zip(
            told, chain([near] * (len(told) - len(change.rules)), [{}] * len(told)), strict=False
        ):
            if rule.label in found:
                cells = samples.get(rule.label, labeller.cells(found[rule.label].points))
                region = {each.axis: each.mask(axes[each.axis]) for each in rule.conditions}
                points = labeller.points(cells[rules.inside(region, cells)][:_DRAWN_ROWS])
                anchors.append(
                    (points[self._metric.between(points, points).sum(axis=1).argmin()], rule.label)
                )
        anchors = (
            anchors
            or [(labeller.points(labeller.cells(found[label].points[:1]))[0], label) for label in drawn]
        )[:_SLICES]
        if not anchors:
            return Details([], [], [], [], [], [], None, None, change=change)
        named = [each.axis for rule in told for each in rule.conditions]
        features = [each for each in dict.fromkeys([*named, *range(len(axes))]) if axes[each].cells > 1]
        pictures = Pictures.of(labeller, features[:_SOME_FEATURES], self._some(_SLICED) // len(anchors))
        rows = {label: spread(self._rows[self._row_labels == label], _DRAWN_ROWS) for label in drawn}
        volumes = [pictures.volume(label, found[label], labeller.points(rows[label])) for label in drawn]
        slices = [pictures.slices(drawn, *anchor) for anchor in anchors]
        return Details(pictures.features, pictures.steps, volumes, slices, [], [], None, None, change=change)


def _worth_telling(found: list[Rule]) -> list[Rule]:
    return [rule for rule in found if rule.purity >= _LEAST_PURITY and rule.share >= rules.LEAST_SHARE / 2]
