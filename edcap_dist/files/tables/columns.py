"""What each column holds, its conversion, and whether it is an ID, a timestamp or a note."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.values import LARGEST_EXACT_FLOAT, listed, quoted
from edcap_dist.files.tables.cells import (
    DECORATED,
    ID_TITLE,
    LIKELY_ID_TITLE,
    MISSING,
    MISSING_NUMBER,
    NOTE_TITLE,
    TIME,
    TIME_TITLE,
    ParsedNumbers,
    among,
    are_whole,
    cell_text,
    folded,
    is_titled,
    matches,
    parse_numbers,
    tidy,
)
from edcap_dist.files.tables.table import Column, Kind

# The most distinct values of a column that mixes numbers and words on purpose, such as 2, 3, 4 and "5more".
FEW_LEVELS = 40
_RECURRING = 3
_KINDS: dict[str, Kind] = {"i": "number", "u": "number", "f": "number", "b": "boolean"}
_INFERRED_KINDS: dict[str, Kind] = {"date": "time", "datetime": "time", "time": "time", "bytes": "other"}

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


def unique_names(titles: Sequence[str]) -> list[str]:
    """A name for each column. Repeats are numbered as in pandas, since a model may have been fitted on those."""
    taken, names = set(titles), []
    seen: Counter[str] = Counter()
    for position, title in enumerate(titles, 1):
        name = stem = title or f"x{position}"
        if not title or seen[stem]:
            while name in taken:
                name = f"{stem}.{max(seen[stem], 1)}"
                seen[stem] += name in taken
        seen[stem] += 1
        taken.add(name)
        names.append(name)
    return names


def from_cells(cells: pa.Array, name: str, title: str, position: int, decimal_marks: str) -> Column:
    """A column of the kind that its cells suggest. They are trimmed strings, never null."""
    numbers = parse_numbers(cells, decimal_marks)
    valid = numbers.valid
    column = Column(name, title, position, "number", numbers.values, ~valid, cells, numbers.ambiguous_row)
    if valid.all():
        return column
    words = cells.filter(~valid & ~among(cells, MISSING_NUMBER))
    if len(words) and matches(words.slice(0, 1000), TIME).mean() * len(words) > valid.sum() + len(words) / 2:
        return replace(column, kind="time")
    if _meant_as_numbers(numbers, words):
        return column
    column = as_text(column)
    levels = [level.lower() for level in column.values.categories[:20]]
    if not levels:
        return replace(column, kind="empty")
    if set(levels) <= {"true", "false"}:
        return replace(column, kind="boolean", values=(np.array(levels) == "true")[column.values.codes])
    return column


def from_numbers(values: np.ndarray, name: str, title: str, position: int) -> Column:
    """A column of floats that were written as text, so that whole ones are integers."""
    unusable = ~np.isfinite(values)
    if not unusable.any() and are_whole(values) and np.abs(values).max() < LARGEST_EXACT_FLOAT:
        values = values.astype(np.int64)
    return Column(name, title, position, "empty" if np.isnan(values).all() else "number", values, unusable)


def _meant_as_numbers(numbers: ParsedNumbers, words: pa.Array) -> bool:
    """Whether the words are faults in a column of numbers, rather than categories."""
    rows = int(numbers.valid.sum())
    if not len(words):
        return rows > 0
    levels = len(pd.unique(numbers.values[numbers.valid]))
    spellings, counts = pc.value_counts(words).flatten()
    counts = counts.to_numpy()
    decorated = matches(spellings, DECORATED)
    measured = numbers.values.dtype.kind == "f" or (decorated & matches(spellings, "[0-9][.,][0-9]")).any()
    recurring = counts.min() >= _RECURRING and 4 * len(words) >= rows
    if not rows and recurring and len(counts) <= 12:
        return False  # Sizes such as "1.5L" and "2.0L".
    if not measured and levels + len(counts) <= FEW_LEVELS and (recurring or not rows):
        return False
    by_rows = rows + counts[decorated].sum() >= counts[~decorated].sum()
    return bool(by_rows or levels + decorated.sum() > (~decorated).sum())


def as_text(column: Column, missing: frozenset[str] = MISSING) -> Column:
    assert column.cells is not None
    encoded = column.cells.dictionary_encode()
    spellings = encoded.dictionary.to_numpy(zero_copy_only=False)
    for index in np.flatnonzero(matches(encoded.dictionary, "[^ -~]|  ")):
        spellings[index] = tidy(spellings[index])
    spellings[pd.Series(spellings, dtype=object).isin(missing).to_numpy()] = None
    codes, levels = pd.factorize(spellings)
    values = pd.Categorical.from_codes(codes[encoded.indices.to_numpy()], pd.Index(levels, dtype=object))
    return replace(column, kind="text", values=values, unusable=values.codes < 0, ambiguous_row=None)


def as_labels(column: Column) -> Column:
    """The column as it is best read for a target."""
    if column.is_stored_as_text:
        return as_text(column)
    if column.kind != "number" or not column.unusable.any() or not are_whole(column.present):
        return column
    if column.cells is not None:
        words = column.cells.filter(column.unreadable)
        # A class such as "other" may stand beside numbered ones, however small it is.
        if len(words) and pc.min(pc.value_counts(words).field("counts")).as_py() >= _RECURRING:
            return as_text(column)
    # A gap turns a frame's ints into floats.
    return replace(column, values=np.where(column.unusable, 0, column.values).astype(np.int64))


def from_series(series: pd.Series, name: str, title: str, position: int) -> Column:
    """A Series as a column. Numbers, booleans, times and categories keep their kind; the rest is read as text is."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iufb":
        # pandas cannot hash big-endian numbers, such as those of FITS files.
        values = series.to_numpy(series.dtype.newbyteorder("="))
        kind, missing = _KINDS[values.dtype.kind], ~np.isfinite(values)
        return Column(name, title, position, "empty" if series.isna().all() else kind, values, missing)
    missing = series.isna().to_numpy()
    column = Column(name, title, position, "other", missing, missing)
    if missing.all():
        return replace(column, kind="empty")
    if isinstance(series.dtype, pd.CategoricalDtype):
        return replace(column, kind="text", values=series.array)
    first = series.iloc[missing.argmin()]
    if series.dtype.kind in "iufb":
        values = series.to_numpy(dtype=np.asarray(first).dtype, na_value=first)
        kind = _KINDS[series.dtype.kind]
        return replace(column, kind=kind, values=values, unusable=missing | ~np.isfinite(values))
    inferred = pd.api.types.infer_dtype(series, skipna=True)
    if series.dtype.kind in "Mm" or inferred == "period" or inferred in _INFERRED_KINDS:
        return replace(column, kind=_INFERRED_KINDS.get(inferred, "time"))
    if inferred == "complex" or not pd.api.types.is_scalar(first):
        return column
    try:
        cells = _cells(series, missing, inferred == "string")
    except ValueError:  # Half of a surrogate pair, or a number of thousands of digits.
        return column
    column = from_cells(pc.utf8_trim_whitespace(cells), name, title, position, decimal_marks="")
    return replace(column, is_stored_as_text=inferred == "string")


def _cells(series: pd.Series, missing: np.ndarray, is_text: bool) -> pa.Array:
    if is_text:
        return pa.table({"cells": series})[0].cast(pa.string()).combine_chunks().fill_null("")
    return pc.if_else(missing, "", pa.array(map(cell_text, series.to_numpy(dtype=object)), pa.string()))


def with_one_spelling(column: Column) -> tuple[Column, list[str]]:
    """The column with "Setosa" and "setosa." read as the commoner "setosa", and a note on that."""
    if column.kind != "text" or column.cells is None:
        return column, []
    levels, codes = column.values.categories, column.values.codes
    counts = np.bincount(codes[codes >= 0], minlength=len(levels))
    commonest: dict[str, int] = {}
    merged = np.arange(len(levels))
    for level in np.argsort(-counts, kind="stable").tolist():
        word = folded(levels[level])
        # Case tells short codes apart: the letters a and A, the genotypes AA and Aa.
        if len(word) > 2 or word == "no":
            merged[level] = commonest.setdefault(word, level)
    changed = np.flatnonzero(merged != np.arange(len(levels)))
    if not len(changed):
        return column, []
    values = pd.Categorical.from_codes(np.where(codes < 0, -1, merged[codes]), levels)
    changes = listed(f"{quoted(levels[level])} as {quoted(levels[merged[level]])}" for level in changed)
    note = f"In {column.mention}, read {changes}."
    return replace(column, values=values.remove_unused_categories()), [note]


def why_unscannable(column: Column) -> str | None:
    return _UNSCANNABLE.get(column.kind)


def why_not_a_feature(column: Column, in_named_table: bool) -> str | None:
    """The reason to leave a column out, where the evidence is strong. `why_maybe_an_id` covers the weaker cases."""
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


def is_sparse_feature(column: Column) -> bool:
    """Whether a column is a feature although it is mostly or wholly empty: it has a name, and its values recur."""
    if (
        not column.title
        or column.title.startswith("Unnamed: ")
        or is_titled(column.title, NOTE_TITLE, ID_TITLE)
    ):
        return False
    if column.kind != "text":
        return column.kind == "empty"
    return len(column.present) >= _MANY_ROWS and _distinct_share(column.present) <= 0.5


def why_maybe_an_id(column: Column) -> str | None:
    """Why a column that is scanned may yet be an ID."""
    if is_titled(column.title, ID_TITLE):
        return "its name suggests an ID"
    values = column.present
    if column.kind != "number" or len(values) < _FEW_ROWS or not are_whole(values):
        return None
    if _is_counter(values):
        return "it counts the rows, as an ID does"
    suspect = column.is_first or (column.title and is_titled(column.title, LIKELY_ID_TITLE))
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
        if not column.is_first:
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
