"""The few values of a training column that are mistakes themselves, and must not widen what a gate accepts."""

import numpy as np

# A column of numbers with no more different values than this names groups.
MOST_GROUPS = 8
# Strays are at most this share of a column. They lie past a gap so many times as wide as the rest.
_STRAY_SHARE, _STRAY_GAP, _FEWEST_ROWS_FOR_STRAYS = 0.02, 2, 50


def without_strays(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Of a column's sorted different values: those that are kept, their counts, and whether all are whole."""
    fractional = values % 1 != 0
    whole = bool(counts[fractional].sum() <= _most_strays(counts))
    usual = ~(fractional & whole) & ~_wrong_sign(values, counts)
    values, counts = values[usual], counts[usual]
    usual = ~_far_off(values, counts)
    return values[usual], counts[usual], whole


def _most_strays(counts: np.ndarray) -> int:
    """In a column that is nearly all one value, the others are its data and not its strays."""
    rows = counts.sum()
    return int(min(_STRAY_SHARE * rows, (rows - counts.max()) / 4)) if rows >= _FEWEST_ROWS_FOR_STRAYS else 0


def _wrong_sign(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A few negative values, unless they merely continue the tail of the others."""
    negative = values < 0
    first, strays = int(negative.sum()), counts[negative].sum()
    if not 0 < strays <= _most_strays(counts):
        return negative & False
    tail = np.searchsorted(counts[first:].cumsum(), max(10, 3 * strays))
    return negative & (values[first] - values[first - 1] > values[first + tail] - values[first])


def _far_off(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The few values at either end that a wide gap parts from the rest, on the plain or the logarithmic scale."""
    first, last = np.searchsorted(
        counts.cumsum(), [_most_strays(counts) + 1, counts.sum() - _most_strays(counts)]
    )
    far = np.zeros(len(values), bool)
    # Beside a spike or a few groups, the span of the rest says nothing.
    if last - first < 2 or len(values) <= MOST_GROUPS:
        return far
    curved, at = np.arcsinh(values / knee_of(values[first:])), np.arange(len(values) - 1)
    # A heavy tail has wide gaps of its own, but on the logarithmic scale they are like those before them.
    before = (
        curved[at] - curved[np.maximum(at - 10, first)],
        curved[np.minimum(at + 11, last)] - curved[at + 1],
    )
    abrupt = [np.diff(curved) > _STRAY_GAP * each for each in before]
    # Only the plain scale can tell whether 0 is far.
    for gaps, scale in ((np.diff(values), values), (np.diff(curved) * (values[:-1] != 0), curved)):
        gaps /= _STRAY_GAP
        above = np.flatnonzero(abrupt[0][last:] & (gaps[last:] > scale[last:-1] - scale[first]))
        far[last + 1 + above.min(initial=len(values)) :] = True
        below = np.flatnonzero(abrupt[1][:first] & (gaps[:first] > scale[last] - scale[1 : first + 1]))
        far[: below.max(initial=-1) + 1] = True
    return far


def knee_of(values: np.ndarray) -> float:
    """Where the logarithm gives way to a straight line through 0. It is far below a column that never nears 0."""
    sizes = abs(values[values != 0])
    if not len(sizes):
        return 1.0
    small = np.partition(sizes, len(sizes) // 100)[len(sizes) // 100]
    return float(max(small, sizes.max() * 1e-12) * (0.01 if values[0] > 0 else 0.5))
