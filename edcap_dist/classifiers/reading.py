"""Reading rows whatever their values, so that a bad value concerns its own row alone.

A point has a number for each column: the value, or the index of its level. A missing value is NaN, a level that
was not seen in training is `UNSEEN`, and anything else that is not a finite number is infinite.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.classifiers.rows import Levels

UNSEEN = -1
_FEW_ROWS = 8


def read_points(table: pd.DataFrame | np.ndarray, levels: Levels) -> np.ndarray:
    """The `(rows, columns)` points."""
    if isinstance(table, np.ndarray) and table.dtype.kind in "biuf" and not levels:
        return table if table.dtype == np.float32 else table.astype(np.float64, copy=False)
    if len(table) <= _FEW_ROWS:
        # Taking each column out of a DataFrame costs more than reading a few rows value by value.
        readers = [
            partial(_index, index_of=_positions(levels[at])) if at in levels else _number
            for at in range(table.shape[1])
        ]
        rows = (table if isinstance(table, np.ndarray) else table.to_numpy(object)).tolist()
        points = np.array(
            [[read(value) for read, value in zip(readers, row, strict=True)] for row in rows], float
        )
        return points.reshape(table.shape)
    columns = table.T if isinstance(table, np.ndarray) else (column for _, column in table.items())
    points = np.empty(table.shape[::-1])
    for position, column in enumerate(columns):
        points[position] = _indices(column, levels[position]) if position in levels else _numbers(column)
    return points.T


def _numbers(column: Any) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return np.asarray(column, np.float64)
    return np.array([_number(value) for value in column.tolist()])


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan if pd.isna(value) is True else np.inf


def _indices(column: Any, known: list[Any]) -> np.ndarray:
    index_of = _positions(known)
    try:
        codes, values = pd.factorize(column)
    except TypeError:  # A list, say, cannot be hashed.
        codes, values = np.arange(len(column)), column
    return np.array([*(_index(value, index_of) for value in values.tolist()), np.nan])[codes]


def _positions(known: list[Any]) -> dict[Any, int]:
    return dict(zip(known, range(len(known)), strict=True))


def _index(value: Any, index_of: dict[Any, int]) -> float:
    try:
        return np.nan if pd.isna(value) is True else index_of.get(value, UNSEEN)
    except TypeError:
        return np.inf


def usual_values(points: np.ndarray, levels: Levels) -> np.ndarray:
    """What stands in for a missing value: a column's median, or one more level."""
    present = (column[np.isfinite(column)] for column in points.T)
    usual = np.array([np.median(values) if len(values) else 0.0 for values in present], np.float64)
    usual[list(levels)] = [len(known) for known in levels.values()]
    return usual
