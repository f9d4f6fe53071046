"""Where two models differ: rules over the grid and near the rows, examples, and pictures. All are of cells' points."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest

import numpy as np

from edcap_dist.audit.diagnostics import rules
from edcap_dist.audit.diagnostics.changed_cells import (
    ENOUGH_HITS,
    LISTED_CELLS,
    ChangeSampler,
    Locate,
    Samples,
)
from edcap_dist.audit.diagnostics.examples import spacing
from edcap_dist.audit.diagnostics.pictures import Pictures
from edcap_dist.audit.diagnostics.points import spread
from edcap_dist.audit.diagnostics.regions import Region
from edcap_dist.store.changes import Change, ChangedPoint, ChangedRow, Condition, NearRows, Rule
from edcap_dist.store.findings import MOST_EXAMPLES, Details

_PURITY_DRAWS, _LEAST_PURITY = 1 << 12, 0.02
_DRAWN_ROWS = 256
_SLICES, _SLICED, _SOME_FEATURES = 4, 1 << 15, 8


class ChangeFinder(ChangeSampler):
    """The details of one diff."""

    def details(self, most_draws: int, locate: Locate | None, changed_rows: list[ChangedRow]) -> Details:
        between = self._between_rows(0)
        near = self._by_label(between, self._label_cells(between))
        found = self._regions(most_draws, locate, near)
        far = {label: self._labeller.cells(each.points) for label, each in found.items()}
        overall = self._over_the_grid(far, is_listed=locate is not None and self._total <= LISTED_CELLS)
        near_rows = self._near_rows(between, near, found) if len(self._rows) else None
        change = Change(overall, near_rows, self._examples(near, far), changed_rows)
        return self._with_pictures(change, found, list(self._anchors(change, near, far))[:_SLICES])

    def _over_the_grid(self, far: Samples, is_listed: bool) -> list[Rule]:
        # A list of all the changed cells is no sample, so it counts as many.
        copies, total = ENOUGH_HITS // LISTED_CELLS if is_listed else 1, self._total
        changes = {
            label: rules.Changed(
                cells.repeat(copies, axis=0), count / total, math.log(count) - math.log(self._grid.cells)
            )
            for label, cells in far.items()
            if (count := self._counts[label])
        }
        found = rules.cover(self._grid.axes, changes, None)
        # One of several cells is an example, and no rule.
        return _worth_telling(
            [self._on_the_grid(each) for each in found if total == 1 or each.share > 3 / (2 * total)]
        )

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
        weights = {label: self._counts[label] / self._total for label in found if self._counts[label]}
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
            [(label, tuple(cell)) for cell in cells[:ENOUGH_HITS].tolist()]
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

    def _anchors(self, change: Change, near: Samples, far: Samples) -> Iterator[tuple[np.ndarray, int]]:
        """A central changed point of each rule, or any point of each change where there is no rule."""
        told = [(rule, near) for rule in (change.near.rules[:2] if change.near else ()) if rule.label in far]
        told += [(rule, far) for rule in change.rules]
        for rule, samples in told:
            region = {each.axis: each.mask(self._grid.axes[each.axis]) for each in rule.conditions}
            cells = samples[rule.label]
            points = self._labeller.points(cells[rules.inside(region, cells)][:_DRAWN_ROWS])
            yield points[self._metric.between(points, points).sum(axis=1).argmin()], rule.label
        if not told:
            yield from ((self._labeller.points(cells[:1])[0], label) for label, cells in far.items())

    def _with_pictures(
        self, change: Change, found: Mapping[int, Region], anchors: list[tuple[np.ndarray, int]]
    ) -> Details:
        """Slices go through the anchors, along the features that the rules name."""
        if not anchors:
            return Details([], [], [], [], [], [], None, None, change=change)
        labeller, axes, drawn = self._labeller, self._grid.axes, list(found)
        told = [*(change.near.rules[:2] if change.near else ()), *change.rules]
        named = [each.axis for rule in told for each in rule.conditions]
        features = [each for each in dict.fromkeys([*named, *range(len(axes))]) if axes[each].cells > 1]
        pictures = Pictures.of(labeller, features[:_SOME_FEATURES], self._some(_SLICED) // len(anchors))
        rows = {label: spread(self._rows[self._row_labels == label], _DRAWN_ROWS) for label in drawn}
        volumes = [pictures.volume(label, found[label], labeller.points(rows[label])) for label in drawn]
        slices = [pictures.slices(drawn, *anchor) for anchor in anchors]
        return Details(pictures.features, pictures.steps, volumes, slices, [], [], None, None, change=change)


def _worth_telling(found: list[Rule]) -> list[Rule]:
    return [rule for rule in found if rule.purity >= _LEAST_PURITY and rule.share >= rules.LEAST_SHARE / 2]
