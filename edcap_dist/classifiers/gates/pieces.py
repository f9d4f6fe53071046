"""What one column says about a value, whatever the others hold.

Cuts divide the column's line into pieces: one for each level or repeated value, others for the gaps between
them, a few past either end of the range, and a last one for a missing value. A piece's rarity is the logarithm
of how much likelier a wrong value is to land there than a real one.
"""

from dataclasses import dataclass
from math import log

import numpy as np

from edcap_dist.classifiers.gates.strays import MOST_GROUPS, knee_of, without_strays

# The rarity of a value that breaks a rule of its column. No recall opens a gate so far.
BROKEN = 1000.0
NO_STATE = -1
_LARGEST, _TINY = float(np.finfo(np.float64).max), float(np.finfo(np.float64).tiny)

# A column of numbers with so few different values has a state for each.
_MOST_ORDINALS = 20
# Groups that all have so many rows are codes, and any other value is an unseen level.
_ROWS_OF_A_CODE = 8
_MOST_LEVEL_STATES, _MOST_REPEATED_VALUES = 128, 200
# A spike holds this share of the rows, and so many times as many as either neighbouring value.
_SPIKE_SHARE, _SPIKE_HEIGHT = 0.05, 4
# New levels are usual where this share of the rows has a level of its own, which is Good and Turing's estimate.
_USUAL_NEW_LEVELS, _FEWEST_NEW_LEVELS = 0.005, 5
# Where the pieces outside the range end, in lengths of the column's tail.
_TAIL_LENGTHS = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_SMOOTHINGS = np.geomspace(1, 1e8, 20)[:, None]


@dataclass(frozen=True, eq=False)
class Pieces:
    """One column. Piece i reaches up to and includes `cuts[i]`, and the arrays have an entry for each piece."""

    cuts: np.ndarray
    rarity: np.ndarray
    # For a training row, had it been left out of the counts.
    held_out_rarity: np.ndarray
    # What is predicted as a class: a level, a spike, one of a few values, "any other value" or "missing".
    states: np.ndarray
    # Whether the value is predicted as a number too.
    measured: np.ndarray
    # The range of the data without its strays, and the step of its values.
    low: float = 0.0
    high: float = 0.0
    step: float = 0.0
    whole: bool = False
    knee: float = 1.0  # the logarithmic scale is asinh(x / knee)
    is_ordinal: bool = False


def level_pieces(column: np.ndarray, levels: int, fewest_rows: float, closed: bool) -> Pieces:
    """A text column's pieces: an unseen level, and then each known one. No level is rare by itself.

    Levels with under `fewest_rows` share a state, which an unseen level has too unless the column is `closed`.
    """
    missing = np.isnan(column)
    counts = np.r_[0, np.bincount(column[~missing].astype(np.intp), minlength=levels), missing.sum()]
    common = np.argsort(-counts, kind="stable")[:_MOST_LEVEL_STATES]
    common = np.union1d(common[counts[common] >= fewest_rows], np.flatnonzero(counts[-1:]) + levels + 1)
    states = np.full(len(counts), len(common) if counts.sum() > counts[common].sum() else 0)
    states[common] = np.arange(len(common))
    rarity = np.where(counts > 0, 0, BROKEN)
    alone = np.where(counts > 1, 0, BROKEN)
    if not closed and expects_new_levels(counts[:-1]):
        rarity[:-1] = alone[:-1] = 0
    cuts = np.r_[np.arange(levels) - 0.5, _LARGEST]
    return Pieces(cuts, rarity, alone, states, np.zeros(len(counts), bool))


def expects_new_levels(counts: np.ndarray) -> bool:
    """Whether new levels are usual in a column whose levels have these counts."""
    return bool(np.sum(counts == 1) >= max(_FEWEST_NEW_LEVELS, _USUAL_NEW_LEVELS * counts.sum()))


def number_pieces(column: np.ndarray, fewest_rows: float) -> Pieces:
    """The pieces of a column of numbers, where NaN is a missing value."""
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    missing = int(np.isnan(column).sum())
    if not len(values):
        rarity = np.array([BROKEN, 0])
        return Pieces(np.array([_LARGEST]), rarity, rarity, np.zeros(2, int), np.zeros(2, bool))
    line = _Line(*without_strays(values, counts))

    below, above = line.outside(0), line.outside(-1)
    rarity, held_out = (np.r_[below[1][::-1], each, above[1]] for each in line.rarities())
    held_out[[len(below[0]), -len(above[0]) - 1]] += line.held_out_ends()
    cuts = np.r_[below[0][::-1], line.cuts, above[0], _LARGEST]
    states = np.pad(line.states(fewest_rows), (len(below[0]) + 1, len(above[0]) + 1), "edge")
    measured = np.pad(~line.spike_pieces, (len(below[0]) + 1, len(above[0]) + 1), "edge")
    if len(line.values) <= MOST_GROUPS and line.counts.min() >= _ROWS_OF_A_CODE:
        unseen = ~np.isin(np.arange(len(rarity)), cuts.searchsorted(line.values) - 1)
        rarity[unseen] = BROKEN
    return Pieces(
        cuts,
        np.r_[BROKEN, rarity, BROKEN, BROKEN * (missing < 1)],
        np.r_[BROKEN, held_out, BROKEN, BROKEN * (missing < 2)],
        np.r_[states, states.max() + 1 if missing else states[0]],
        np.r_[measured, measured[0] and not missing] & (len(line.values) > 2),
        line.values[0],
        line.values[-1],
        line.step,
        line.whole,
        line.knee,
        len(line.values) <= _MOST_ORDINALS,
    )


class _Line:
    """A column's different values, with the cuts between its lowest and its highest."""

    def __init__(self, values: np.ndarray, counts: np.ndarray, whole: bool) -> None:
        self.values, self.counts, self.whole, self.knee = values, counts, whole, knee_of(values)
        gaps = np.diff(values) if len(values) > 1 else np.array([1.0 if whole else abs(values[0]) * 1e-3])
        self.step = np.partition(gaps, len(gaps) // 10)[len(gaps) // 10]
        neighbours = np.maximum(np.r_[0, counts[:-1]], np.r_[counts[1:], 0])
        spikes = (counts >= max(5, _SPIKE_SHARE * counts.sum())) & (counts > _SPIKE_HEIGHT * neighbours)
        # A value stands for half a step either way, and a spike for itself as float32 holds it.
        around = np.r_[self.step, gaps[: len(values) - 1], self.step]
        reach = np.minimum(np.minimum(around[:-1], around[1:]), 1 if whole else self.step) / 2
        if not whole:
            reach = np.where(spikes, np.minimum(reach, np.maximum(reach / 1000, abs(values) * 2e-7)), reach)
        self._starts = np.minimum(values - reach, np.nextafter(values, -np.inf))
        self._ends = values + reach
        if values[0] >= 0 and not whole:
            self._starts[0] = max(self._starts[0], -_TINY)
        self._knots, self._shares = self._distribution(np.where(spikes, np.maximum(neighbours, 1), counts))
        self.cuts = self._cut(spikes)
        self._piece_of = np.searchsorted(self.cuts, values) - 1
        self._rows = np.bincount(self._piece_of, counts, len(self.cuts) - 1)
        self.spike_pieces = np.isin(np.arange(len(self._rows)), self._piece_of[spikes])

    def curved(self, x: np.ndarray) -> np.ndarray:
        return np.arcsinh(x / self.knee)

    def rarities(self) -> list[np.ndarray]:
        """Each inner piece's rarity, and that for one of its own rows."""
        smooth = np.diff(np.interp(self.curved(self.cuts), self.curved(self._knots), self._shares))
        smooth = smooth * ~self.spike_pieces + 1e-15
        smooth /= smooth.sum()
        rows, widths = self._rows * ~self.spike_pieces, [np.diff(self.cuts), np.diff(self.curved(self.cuts))]
        total, others = max(rows.sum(), 1), np.maximum(rows - 1, 0)
        # A Dirichlet prior on the smooth density, with the weight that best predicts a row from the others.
        fits = np.log((others + _SMOOTHINGS * smooth) / (total - 1 + _SMOOTHINGS)) @ rows
        weight = _SMOOTHINGS[fits.argmax(), 0]
        # A wrong value may be any in the range, or any of its orders of magnitude.
        wrong = sum(each / max(each.sum(), 1e-300) for each in widths) / 2
        found = []
        for seen in (rows, others):
            real = np.where(
                self.spike_pieces, self._rows, (seen + weight * smooth) * total / (total + weight)
            )
            odds = wrong * self.counts.sum() / real
            if len(self.values) <= MOST_GROUPS:
                odds[seen > 0] = 1
            found.append(np.log((1 + odds) / 2).clip(0))
        for rarity in found:
            self._empty_decades(rarity)
        return found

    def outside(self, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Going outwards from the lowest (0) or highest (-1) value: cuts, and the rarity up to each."""
        edge, outwards = self.cuts[end], 1 if end else -1
        curved = self.curved(edge) + outwards * self._tail(end) * _TAIL_LENGTHS
        cuts = self.knee * np.sinh(curved.clip(-300, 300))
        rarity = self._first_outside(end) + _TAIL_LENGTHS
        span = self.values[-1] - self.values[0]
        # The sign is a rule, and so is a distance of many ranges.
        limit = edge + outwards * 4 * span
        if outwards * self.values[end] <= 0:
            limit = outwards * min(outwards * limit, 0 if self.values[end] else outwards * edge)
        cuts = outwards * np.minimum(outwards * cuts, outwards * limit)
        if limit == 0 and not end:
            # On the logarithmic scale 0 is endlessly far, so it is placed by the plain one.
            tenth = self.values[self._tenth(0)] - edge
            to_zero = rarity[0] + min(3 * edge / tenth, _TAIL_LENGTHS[-1])
            cuts, rarity = np.r_[cuts.clip(_TINY), _TINY, -_TINY], np.r_[rarity, rarity[-1], to_zero]
        kept = outwards * np.diff(np.r_[edge, cuts]) > 0
        return cuts[kept], rarity[kept]

    def held_out_ends(self) -> list[float]:
        """What the lowest and the highest row would add to their pieces' rarity, as the first to lie so far out."""
        if len(self.values) < 3:
            return [0.0, 0.0]
        beyond = abs(self.curved(self.values[[0, -1]]) - self.curved(self.values[[1, -2]]))
        return [
            (self._rows[end] == 1) * max(0, self._first_outside(end) + beyond[end] / self._tail(end) - 2)
            for end in (0, -1)
        ]

    def states(self, fewest_rows: float) -> np.ndarray:
        """Each inner piece's state. One of a few values lends its state to the rare values nearest to it."""
        states = np.zeros(len(self._rows), int)
        own = self._piece_of[(self.counts >= fewest_rows) & ~self.spike_pieces[self._piece_of]]
        if len(self.values) <= _MOST_ORDINALS and len(own):
            states = abs(self.cuts[1:, None] - self.cuts[own + 1]).argmin(axis=1)
        states[self.spike_pieces] = states.max() + 1 + np.arange(self.spike_pieces.sum())
        return np.unique(states, return_inverse=True)[1]

    def _distribution(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Knots of a smooth distribution function, which lie closer in rank in the tails."""
        ranks = counts.cumsum()
        rows = ranks[-1]
        wanted = np.r_[
            3, 10, np.linspace(0, rows, int(np.clip(rows**0.5 / 2, 4, 32)))[1:], rows - 10, rows - 3
        ]
        at = np.unique(np.searchsorted(ranks, wanted.clip(min(3, rows), rows)))
        return np.r_[self._starts[0], self._ends[at]], np.r_[0, ranks[at] / rows]

    def _cut(self, spikes: np.ndarray) -> np.ndarray:
        values, (low, high) = self.values, self._knots[[0, -1]]
        all_repeat = len(values) <= min(_MOST_REPEATED_VALUES, max(_MOST_ORDINALS, self.counts.sum() / 2))
        own = np.flatnonzero(self.counts >= (1 if all_repeat else 3))
        own = own[np.argsort(-self.counts[own], kind="stable")[:_MOST_REPEATED_VALUES]]
        own = np.union1d(own, np.r_[np.flatnonzero(spikes), 0, len(values) - 1])
        even = self.knee * np.sinh(np.linspace(self.curved(low), self.curved(high), 48))
        free = np.r_[even[1:-1], np.linspace(low, high, 24)[1:-1]]
        if self.whole:
            free = np.floor(free) + 0.5
        elif values[0] == 0 and spikes[0]:
            free = np.r_[free, self._starts[min(1, len(values) - 1)] / 2.0 ** np.arange(1, 6)]
        inside = np.searchsorted(self._starts[own], free) > np.searchsorted(self._ends[own], free)
        free = free[~inside & (low < free) & (free < high)]
        cuts = np.unique(np.r_[self._knots, free, self._starts[own], self._ends[own]])
        # One value's end is the next one's start, but for rounding.
        return cuts[np.r_[True, np.diff(cuts) > 1e-6 * (self._ends - self._starts).min()]]

    def _empty_decades(self, rarity: np.ndarray) -> None:
        """Between a spike at 0 and the smallest other value, the column has another end."""
        if self.values[0] == 0 and self.spike_pieces[0] and len(self.values) > 2:
            gap = slice(1, self._piece_of[1])
            below = np.log(self.values[1] / self.cuts[1:][gap]).clip(0)
            rarity[gap] = np.maximum(rarity[gap], (self._first_outside(1) + 4 * below) * (below > 0.1))

    def _tail(self, end: int) -> float:
        """On the logarithmic scale, the length over which the density falls by a factor e at this end."""
        ends = self.curved(self.values[[self._tenth(end), end, ~end]])
        return max(abs(ends[1] - ends[0]) / 3, abs(ends[1] - ends[2]) / 100, 1e-9)

    def _tenth(self, end: int) -> int:
        """Which value has ten rows beyond it at this end."""
        inwards = min(
            int(self.counts[:: -1 if end else 1][:11].cumsum().searchsorted(11)), len(self.values) - 1
        )
        return ~inwards if end else inwards

    def _first_outside(self, end: int) -> float:
        """The rarity just past the range, where one row in n lands, and fewer if rows pile up at its end."""
        return max(1.0, log(self.counts.sum() / 40) + log(min(self.counts[end], 20)))
