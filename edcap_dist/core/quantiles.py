"""Cells that follow a column's values: cut at quantiles, with a cell of its own for each spike."""

import numpy as np


def quantile_cells(values: np.ndarray, counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The edges of at most so many cells, and the median row of each. `values` are distinct and rising."""
    starts = np.arange(len(values)) if len(values) <= most else _starts(counts, most)
    before = np.append(0, np.cumsum(counts))
    middles = (before[starts] + before[np.append(starts[1:], len(values))] - 1) // 2
    return np.append(values[starts], values[-1]), values[np.searchsorted(before, middles, side="right") - 1]


def _starts(counts: np.ndarray, most: int) -> np.ndarray:
    """The first value of each cell."""
    spikes = _spikes(counts, most)
    borders = np.setdiff1d(np.append(spikes, spikes + 1), [0, len(counts)])
    # The other rows share the cells that are left, so a column that is mostly zeros keeps its detail.
    others = counts.copy()
    others[spikes] = 0
    quantile = (np.cumsum(others) - others) * (most - len(borders)) // others.sum()
    cuts = np.flatnonzero(np.diff(np.minimum(quantile, most - len(borders) - 1))) + 1
    return np.union1d(np.append(0, borders), cuts).astype(np.int64)


def _spikes(counts: np.ndarray, most: int) -> np.ndarray:
    """The values that have more rows than a cell should, most frequent first, as many as there is room for."""
    order = np.argsort(-counts, kind="stable")[: most - 1]
    rows_left = counts.sum() - np.cumsum(counts[order]) + counts[order]
    spikes = order[np.logical_and.accumulate(counts[order] * (most - np.arange(len(order))) >= rows_left)]
    while len(np.setdiff1d(np.append(spikes, spikes + 1), [0, len(counts)])) >= most:
        spikes = spikes[:-1]
    return spikes
