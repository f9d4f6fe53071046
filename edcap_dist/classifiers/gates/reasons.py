"""Why the table gate finds a row strange: which column is to blame, what was expected there, and in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edcap_dist.classifiers.gates.pieces import BROKEN
from edcap_dist.classifiers.gates.predictors import PRECISION_LIMIT
from edcap_dist.classifiers.gates.table_gate import Surprises, TableGate
from edcap_dist.classifiers.gates.tables import Encoded
from edcap_dist.classifiers.wording import Reason, Wording, between, number

# A logistic distribution has 95% within so many spreads.
_LIKELY_SPREADS = 3.7
# In choosing the column, a value that is odd by itself counts for more than one that only disagrees with others.
_WEIGHT_OF_RARITY, _MOST_COUNTED_MISFIT, _WEIGHT_OUTSIDE = 2, 60, 4
_BATCH_ROWS = 2048


@dataclass(frozen=True, eq=False)
class TableReasons:
    gate: TableGate
    wording: Wording

    def of(self, points: np.ndarray, most: int = 1) -> Iterator[list[Reason]]:
        """For each point, the reasons for its strangest columns, the strangest first."""
        for start in range(0, len(points), _BATCH_ROWS):
            batch = points[start : start + _BATCH_ROWS]
            rows = self.gate.tables.encode(batch)
            surprises = self.gate.surprises(rows)
            ranked = np.argsort(-self._blame(rows, surprises), axis=0, kind="stable")[:most]
            for row, point in enumerate(batch):
                own = Surprises(*(each[:, row] for each in surprises))
                found = Encoded(*(each[:, row] for each in rows))
                yield [self._reason(column, point, found, own) for column in ranked[:, row].tolist()]

    def _blame(self, rows: Encoded, surprises: Surprises) -> np.ndarray:
        misfit = np.minimum(surprises.misfit, _MOST_COUNTED_MISFIT)
        return misfit + _WEIGHT_OF_RARITY * rows.rarity + self.gate.order_shares @ surprises.disorder

    def _reason(self, column: int, point: np.ndarray, row: Encoded, surprises: Surprises) -> Reason:
        wording, tables, x = self.wording, self.gate.tables, float(point[column])
        if row.rarity[column] >= BROKEN / 2 and (unreadable := wording.unreadable(column, x)):
            return unreadable
        said, (low, high) = wording.said(column, x), tables.ranges[:, column]
        if column not in wording.levels and not np.isnan(x):
            if not low <= x <= high and row.rarity[column] > 1:
                return wording.outside(column, x, low, high)
            if tables.whole[column] and x % 1:
                return Reason(column, "a whole number", f"{said}; the data has whole numbers")
        for first, second in self.gate.orders[surprises.disorder > 0.5].tolist():
            if column in (first, second):
                other, limit, side = (
                    (second, "most", "above") if column == first else (first, "least", "below")
                )
                bound = f"{side} {wording.names[other]}, which is {number(point[other])}"
                text = f"{said}, {bound}; in the data it is hardly ever {side} it"
                return Reason(column, f"at {limit} {number(point[other])}", text)
        expected = self._expected(column, row, surprises)
        if row.rarity[column] > surprises.misfit[column]:
            return Reason(column, expected, f"{said}, a value that the data has seldom or never")
        if partner := self._partner(column, row):
            other, rows = partner
            occurs = "hardly ever occurs" if rows else "does not occur"
            return Reason(
                column, expected, f"{said}, which {occurs} with {wording.having(other, point[other])}"
            )
        return Reason(column, expected, f"{said}; the other columns suggest {expected}")

    def _expected(self, column: int, row: Encoded, surprises: Surprises) -> str:
        """The likeliest state, or else the likely numbers."""
        tables = self.gate.tables
        if not len(states := np.flatnonzero(tables.state_owners == column)):
            return self._likely_numbers(column, row, surprises)
        state = states[surprises.outputs[states].argmax()]
        pieces = np.flatnonzero(tables.states == state)
        is_ordinal, own = self.gate.weights[column] < 1, tables.states[row.pieces[column]]
        if tables.measured[pieces[0]] and (not is_ordinal or state == own):
            return self._likely_numbers(column, row, surprises)
        if pieces[0] == tables.starts[column + 1] - 1:
            return "a missing value"
        return self.wording.value(column, tables.state_values[state])

    def _likely_numbers(self, column: int, row: Encoded, surprises: Surprises) -> str:
        tables, fitted, states = self.gate.tables, self.gate.predictors, len(self.gate.tables.state_owners)
        if column not in tables.numeric:
            return self.wording.value(column, tables.ranges[0, column])
        at, count = tables.numeric.searchsorted(column), len(tables.numeric)
        centre, precision = surprises.outputs[[states + at, states + count + at]]
        reach = _LIKELY_SPREADS / np.exp(np.clip(precision, -PRECISION_LIMIT, PRECISION_LIMIT))
        target = fitted.targets[at]
        shifts = (centre - surprises.residuals[at] + np.array([-reach, reach])) / fitted.linear[
            at, states + target
        ]
        ends = np.interp(row.values[target] + shifts, *self._curves[at])
        low, high = ends.round() if tables.whole[column] else ends
        return between(low, high, digits=4)

    @cached_property
    def _curves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each numeric column, values on the scale that it is predicted on, and in the user's units."""
        return [self.gate.tables.curve(target) for target in self.gate.predictors.targets]

    def _partner(self, column: int, row: Encoded) -> tuple[int, int] | None:
        """The column whose state this one's most avoids, and the rows that have both."""
        tables, pairs = self.gate.tables, self.gate.rare_pairs
        states = tables.states[row.pieces]
        for first, second, rows in pairs[(pairs[:, :2] == states[column]).any(axis=1)].tolist():
            other = first + second - states[column]
            if states[tables.state_owners[other]] == other:
                return int(tables.state_owners[other]), rows
        return None
