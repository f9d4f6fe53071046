"""Reasons for rejections as tables: for a guard of any gate type, and for rows that have no guard."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.classifiers.gates.reasons import TableReasons
from edcap_dist.classifiers.gates.table_fitting import fit_table_gate
from edcap_dist.classifiers.reading import read_points
from edcap_dist.classifiers.rows import find_levels
from edcap_dist.classifiers.wording import GIVEN, Reason, Wording, number

_LONGEST_VALUE = 60
# With more columns, as in an image, trying other values in each would be slow and say little.
_MOST_REPAIRED_COLUMNS, _TRIED_VALUES, _ROUNDS = 64, 9, 3


def explain_against(
    rows: pd.DataFrame, new: pd.DataFrame, most: int = 1, recall: float = 0.97
) -> pd.DataFrame:
    """The `most` strangest values of each new row, by a table gate that is fitted to `rows`.

    The columns are those of `Guard.explain`, with reasons for accepted rows too. The index is the new row's
    position, which repeats for its further reasons.
    """
    levels = find_levels(rows, most=None)
    gate, points = fit_table_gate(read_points(rows, levels), levels), read_points(new, levels)
    wording, level = Wording(rows.columns.tolist(), levels), gate.level(recall)
    found = [
        (at, each) for at, own in enumerate(TableReasons(gate, wording).of(points, most)) for each in own
    ]
    positions = np.array([at for at, _ in found], int)
    accepted = gate.strangeness(points) <= level
    table = reason_table(new, wording, positions, (reason for _, reason in found))
    table.insert(0, "accepted", accepted[positions])
    return table


def reason_table(
    given: Any, wording: Wording, positions: np.ndarray, reasons: Iterable[Reason]
) -> pd.DataFrame:
    """A line for each reason, which is about the row of `given` at its position."""
    table, cells = given if isinstance(given, pd.DataFrame) else pd.DataFrame(np.asarray(given, object)), {}
    lines = []
    for row, (column, expected, text) in enumerate(reasons):
        if column not in cells:
            cells[column] = table.iloc[positions, column].tolist()
        value = cells[column][row]
        shown = str(value)[:_LONGEST_VALUE] if GIVEN in text else ""
        lines.append((wording.names[column], value, expected, text.replace(GIVEN, shown)))
    return pd.DataFrame(lines, positions, ["column", "value", "expected", "reason"], dtype=object)


def class_gate_reasons(
    points: np.ndarray,
    forbidden: np.ndarray,
    ranges: np.ndarray,
    strangeness: Callable[[np.ndarray], np.ndarray],
    wording: Wording,
) -> Iterator[Reason]:
    """Gates for classes know no columns, so the blame goes to the one value whose change helps a row most."""
    low, high = ranges
    for point, barred in zip(points, forbidden, strict=True):
        with np.errstate(all="ignore"):
            beyond = np.nan_to_num(np.maximum(low - point, point - high) / (high - low), nan=-1)
        beyond[list(wording.levels)] = -1
        if barred.any():
            yield wording.unreadable(column := int(barred.argmax()), point[column])  # type: ignore[misc]
            continue
        column, better = int(beyond.argmax()), None
        if beyond[column] < 0.5 and len(point) <= _MOST_REPAIRED_COLUMNS:
            column, better = _best_repair(point, ranges, strangeness, wording)
        said = wording.said(column, point[column])
        if beyond[column] > 0:
            yield wording.outside(column, point[column], low[column], high[column])
        elif better is None:
            yield Reason(
                column, "", f"the row is far from every class; {said}, the nearest to an end of its range"
            )
        else:
            expected = (
                wording.value(column, better) if column in wording.levels else f"about {number(better, 3)}"
            )
            yield Reason(column, expected, f"{said}; the other columns suggest {expected}")


def _best_repair(
    point: np.ndarray, ranges: np.ndarray, strangeness: Callable[[np.ndarray], np.ndarray], wording: Wording
) -> tuple[int, float]:
    """Searches each column's levels, or its range ever more finely."""
    columns, (low, high) = np.arange(len(point)), ranges
    for _ in range(_ROUNDS):
        tried = [
            np.arange(len(wording.levels[at]))
            if at in wording.levels
            else np.linspace(low[at], high[at], _TRIED_VALUES)
            for at in columns.tolist()
        ]
        owners = columns.repeat([*map(len, tried)])
        changed = np.tile(point.astype(np.float64), (len(owners), 1))
        changed[np.arange(len(owners)), owners] = np.concatenate(tried)
        scores = strangeness(changed)
        best = np.array([values[scores[owners == at].argmin()] for at, values in enumerate(tried)])
        reach = (high - low) / (_TRIED_VALUES - 1)
        low, high = np.maximum(best - reach, ranges[0]), np.minimum(best + reach, ranges[1])
    column = int(owners[scores.argmin()])
    return column, float(best[column])
