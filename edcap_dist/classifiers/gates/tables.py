"""The pieces of all columns as one set of tables, which turn rows into what the table gate reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edcap_dist.classifiers.gates.pieces import BROKEN, NO_STATE, Pieces


class Encoded(NamedTuple):
    """Rows after the tables. Each array has a column for each row."""

    pieces: np.ndarray  # (columns, rows)
    rarity: np.ndarray  # (columns, rows)
    values: (
        np.ndarray
    )  # (2 * numeric columns, rows): standardised on the plain and then the logarithmic scale

    def taking(self, rows: np.ndarray) -> "Encoded":
        return Encoded(*(each[:, rows] for each in self))


@dataclass(frozen=True, eq=False)
class ColumnTables:
    """Each column's pieces, one after another. States are numbered across all columns."""

    starts: np.ndarray  # (columns + 1,) the first piece of each column
    cuts: np.ndarray  # (pieces,) where each ends; a column's last piece, for a missing value, repeats a cut
    rarity: np.ndarray  # (pieces,)
    states: np.ndarray  # (pieces,) or NO_STATE, in a column that has only one
    measured: np.ndarray  # (pieces,) whether the value is predicted as a number
    lines: np.ndarray  # (4, pieces) a value on each scale is intercept + slope * (x - low), in this order
    ranges: np.ndarray  # (2, columns) the lowest and highest value of the data, without its strays
    whole: np.ndarray  # (columns,) whether a fraction breaks a rule
    numeric: np.ndarray  # the columns that have values
    state_values: np.ndarray  # (states,) a value that has each state

    @staticmethod
    def of(columns: list[Pieces], sample: np.ndarray) -> "ColumnTables":
        """The sample's `(rows, columns)` points set the mean and spread of the values."""
        counts = [each.states.max() + 1 if each.states.any() else 0 for each in columns]
        firsts = np.cumsum([0, *counts])
        states = [
            each.states + first if count else np.full_like(each.states, NO_STATE)
            for each, first, count in zip(columns, firsts, counts, strict=False)
        ]
        state_values = np.zeros(firsts[-1])
        for column, own, x in zip(columns, states, sample.T, strict=True):
            if own[0] != NO_STATE:
                # Of the values that share a state, the most frequent is written last.
                values, rows = np.unique(x[np.isfinite(x)], return_counts=True)
                values = values[rows.argsort(kind="stable")]
                state_values[own[column.cuts.searchsorted(values)]] = values
        return ColumnTables(
            np.cumsum([0, *(len(each.states) for each in columns)]),
            np.concatenate([np.r_[each.cuts, each.cuts[-1]] for each in columns]),
            np.concatenate([each.rarity for each in columns]),
            np.concatenate(states),
            np.concatenate([each.measured for each in columns]),
            np.hstack([_lines(each, x) for each, x in zip(columns, sample.T, strict=True)]),
            np.array([(each.low, each.high) for each in columns]).T.copy(),
            np.array([each.whole for each in columns]),
            np.flatnonzero([each.measured.any() for each in columns]),
            state_values,
        )

    @cached_property
    def owners(self) -> np.ndarray:
        """The column of each piece."""
        return np.arange(len(self.whole)).repeat(np.diff(self.starts))

    @cached_property
    def state_owners(self) -> np.ndarray:
        """The column of each state."""
        owners = np.zeros(self.states.max() + 1, np.intp)
        owners[self.states[self.states >= 0]] = self.owners[self.states >= 0]
        return owners

    @cached_property
    def stateful(self) -> np.ndarray:
        """The columns that have states."""
        return np.unique(self.state_owners)

    @cached_property
    def column_cuts(self) -> list[np.ndarray]:
        return [each[:-1] for each in np.split(self.cuts, self.starts[1:-1])]

    def encode(self, points: np.ndarray) -> Encoded:
        x, pieces = np.ascontiguousarray(points.T, np.float64), np.empty(points.shape[::-1], np.intp)
        for column, cuts in enumerate(self.column_cuts):
            pieces[column] = cuts.searchsorted(x[column])  # NaN comes after every cut.
        pieces += self.starts[:-1, None]
        rarity, whole = self.rarity.take(pieces), x[self.whole]
        rarity[self.whole] += BROKEN * (np.floor(whole) < whole)
        rarity[x == np.inf] = BROKEN
        low, high = self.ranges[:, self.numeric, None]
        offsets, at = np.fmin(np.fmax(x[self.numeric], low), high) - low, pieces[self.numeric]
        lines = self.lines.take(at, axis=1)
        return Encoded(pieces, rarity, (lines[::2] + lines[1::2] * offsets).reshape(2 * len(at), len(points)))

    def indicators(self, pieces: np.ndarray, real: type[np.floating]) -> np.ndarray:
        """`(states, rows)`: 1 for the state of each column."""
        found = np.zeros((len(self.state_owners), pieces.shape[1]), real)
        found.ravel()[self.state_places(pieces)] = 1
        return found

    def state_places(self, pieces: np.ndarray) -> np.ndarray:
        """Where each row's own states lie in a flat `(states, rows)` array."""
        return self.states.take(pieces[self.stateful]) * pieces.shape[1] + np.arange(pieces.shape[1])

    def curve(self, value: int) -> tuple[np.ndarray, np.ndarray]:
        """One of the values at the end of each of its measured pieces, and those ends."""
        scale, at = divmod(value, len(self.numeric))
        column = self.numeric[at]
        own = np.arange(self.starts[column], self.starts[column + 1] - 1)
        own, (low, high) = own[self.measured[own]], self.ranges[:, column]
        ends = self.cuts[own].clip(low, high)
        return self.lines[2 * scale, own] + self.lines[2 * scale + 1, own] * (ends - low), ends


def _lines(column: Pieces, sample: np.ndarray) -> np.ndarray:
    """The straight line of each piece on each scale. Outside the range a value stays at its end."""
    lines = np.zeros((4, len(column.states)))
    if not column.measured.any():
        return lines
    offsets = np.r_[column.low, column.cuts].clip(column.low, column.high) - column.low
    pieces = column.cuts.searchsorted(sample)
    usual = column.measured[pieces]
    seen = sample[usual].clip(column.low, column.high) - column.low
    for row, curved in enumerate((offsets, np.arcsinh((offsets + column.low) / column.knee))):
        values = np.interp(seen, offsets, curved) if len(seen) else curved
        scaled = (curved - values.mean()) / max(values.std(), np.ptp(curved) / 1000, 1e-300)
        slopes = np.diff(scaled) / np.where(np.diff(offsets) > 0, np.diff(offsets), 1)
        lines[2 * row : 2 * row + 2, :-1] = scaled[:-1] - slopes * offsets[:-1], slopes
    # A spike takes part in sums with its own value, and has no logarithm.
    lines[2:] *= column.measured
    return lines
