"""Recognise the columns that describe a row without being features: IDs, timestamps and notes."""

import numpy as np
import pandas as pd

from edcap_dist.files.tables.numbers import are_whole
from edcap_dist.files.tables.table import Column
from edcap_dist.files.tables.words import ID_TITLE, LIKELY_ID_TITLE, NOTE_TITLE, TIME_TITLE, is_titled

# Below this many rows, distinct or consecutive values are no evidence.
_FEW_ROWS = 5
_MANY_ROWS = 20
# Dates written as 20240131 and Unix times are above this; durations and years are not.
_EARLIEST_TIME = 19_000_000

_UNSCANNABLE = {
    "empty": "it has no values",
    "time": "it holds dates or times",
    "other": "it holds neither numbers nor text",
}


def why_unscannable(column: Column) -> str | None:
    return _UNSCANNABLE.get(column.kind)


def why_not_a_feature(column: Column, in_named_table: bool) -> str | None:
    """The reason to leave a column out, where the evidence is strong. `doubt` covers the weaker cases."""
    if column.kind in _UNSCANNABLE:
        return why_unscannable(column)
    mostly_empty = 2 * np.count_nonzero(column.unusable) > len(column.unusable)
    if column.kind == "text" and (mostly_empty or is_titled(column.title, NOTE_TITLE)):
        return "it looks like notes"
    if not column.title and mostly_empty and (in_named_table or column.unusable.mean() > 0.9):
        return "it has no name and few values"
    if _is_identifier(column, in_named_table):
        return "it looks like an ID"
    if column.kind == "text" and _is_free_text(column):
        return "it looks like an ID or free text, since its values hardly repeat"
    if column.kind == "number" and is_titled(column.title, TIME_TITLE) and _are_times(column.present):
        return "it looks like a timestamp"
    return None


def doubt(column: Column) -> str | None:
    """Why a column that is scanned may yet be an ID."""
    if is_titled(column.title, ID_TITLE):
        return "its name suggests an ID"
    values = column.present
    if column.kind != "number" or len(values) < _FEW_ROWS or not are_whole(values):
        return None
    if _is_counter(values):
        return "it counts the rows, as an ID does"
    suspect = column.position == 1 or (column.title and is_titled(column.title, LIKELY_ID_TITLE))
    if len(values) >= _MANY_ROWS and (_increases(values) or (suspect and _distinct_share(values) > 0.9)):
        return "its whole numbers hardly repeat, as with an ID or a timestamp"
    return None


def _is_identifier(column: Column, in_named_table: bool) -> bool:
    values = column.present
    is_number = column.kind == "number"
    if column.kind == "boolean" or not len(values) or (is_number and not are_whole(values)):
        return False
    if is_titled(column.title, ID_TITLE):
        # An ID may repeat, one subject having several rows; a few codes are a category.
        share = _distinct_share(values)
        return share > 0.5 or share * len(values) > _MANY_ROWS
    if not column.title:
        if column.position > 1:
            return False
        if in_named_table:
            return _distinct_share(values) > 0.9
        return is_number and len(values) >= _FEW_ROWS and values.min() in (0, 1) and _is_counter(values)
    if not is_number or not is_titled(column.title, LIKELY_ID_TITLE):
        return False
    # R calls row numbers X, but x and n are as often real.
    if column.title in ("x", "n"):
        return False
    return _is_counter(values) or (len(column.title) > 2 and len(values) >= _MANY_ROWS and _increases(values))


def _is_free_text(column: Column) -> bool:
    values = column.present
    share = _distinct_share(values)
    return (share == 1 and len(values) >= _FEW_ROWS) or (share > 0.5 and len(values) > 2 * _MANY_ROWS)


def _are_times(values: np.ndarray) -> bool:
    return len(values) > 0 and values.min() > _EARLIEST_TIME


def _is_counter(values: np.ndarray) -> bool:
    """Consecutive numbers, in order or, given enough of them to rule out chance, shuffled."""
    if float(values.max()) - float(values.min()) != len(values) - 1:
        return False
    return _increases(values) or (len(values) >= _MANY_ROWS and _distinct_share(values) == 1)


def _increases(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _distinct_share(values: np.ndarray | pd.Categorical) -> float:
    return len(pd.unique(values)) / len(values)
