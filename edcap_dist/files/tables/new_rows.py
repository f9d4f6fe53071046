"""New rows for a fitted classifier. It says what each column holds, so no value can change how the others are read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import counted, listed, quoted
from edcap_dist.files.contents import naming
from edcap_dist.files.tables.cells import (
    MISSING_NUMBER,
    PLAIN_NUMBER,
    among,
    cell_text,
    decimal_marks,
    find_by_name,
    folded,
    matches,
    parse_numbers,
    tidy,
)
from edcap_dist.files.tables.columns import why_not_a_feature
from edcap_dist.files.tables.levels import level_reader
from edcap_dist.files.tables.opening import open_table
from edcap_dist.files.tables.table import Column, ParsedTable
from edcap_dist.lowering.calling.inputs import as_named_in

_TRUTH = {"true": "1", "false": "0"}


class Unreadable(str):
    """Text in place of a number. Python would read some such text, as it does 1_000 and 1.400."""

    def __float__(self) -> float:
        return math.inf


@dataclass(frozen=True)
class NewRows:
    X: pd.DataFrame  # the classifier's columns, with a row for each of the file's
    source: ParsedTable
    columns: list[Column]  # the file's column behind each
    notes: list[str]

    def as_written(self, rows: np.ndarray) -> pd.DataFrame:
        """All of the file's columns in these rows. A signed number is no text, lest it be escaped as a formula."""
        table = {}
        for column in self.source.columns:
            cells = _cells(column).take(rows)
            table[column.name] = values = cells.to_numpy(zero_copy_only=False)
            signed = matches(cells, "^[-+]") & matches(cells, PLAIN_NUMBER) & ~matches(cells, "[eE].{5}")
            values[signed] = list(map(Decimal, values[signed]))
        return pd.DataFrame(table, dtype=object)


def read_new_rows(
    path: Path,
    names: Sequence[str] | None,
    count: int,
    levels: Mapping[int, list[Any]],
    features: Sequence[str] | None = None,
    sheet: str | None = None,
) -> NewRows:
    """The classifier takes `count` columns, of which those with `levels` are categories."""
    with naming(path):
        table = open_table(path, sheet, count, keep_shifted=True)
        columns, notes = _chosen(table, names, count, features)
        for column in columns:
            if column.cells is None and column.kind in ("time", "other"):
                raise InputError(f"{column.mention} holds neither numbers nor text")
    texts = (column.cells for column in columns if column.cells is not None)
    marks = decimal_marks(cell for cells in islice(texts, 200) for cell in cells[:200].to_pylist())
    values = {}
    for position, column in enumerate(columns):
        if any(isinstance(level, str) for level in levels.get(position, ())):
            read = _levels(column, levels[position])
        else:
            read = _numbers(column, marks, notes)
        values[position if names is None else names[position]] = pd.Series(read, dtype=read.dtype)
    X = pd.DataFrame(values, copy=False)
    summary = f"Read {counted(len(X), 'row')} from {table.origin}."
    return NewRows(X, table, columns, [summary, *table.notes, *notes])


def _chosen(
    table: ParsedTable, names: Sequence[str] | None, count: int, features: Sequence[str] | None
) -> tuple[list[Column], list[str]]:
    """The columns by name where both sides have names, and else by position; and a note on that."""
    own = [column.name for column in table.columns]
    if features is None and names is not None and (table.named or set(names) <= set(own)):
        features, spellings = as_named_in(own, list(names)), set(map(folded, own))
        if absent := [quoted(name) for name in features if folded(name) not in spellings]:
            raise InputError(
                f"it lacks the guard's {listed(absent)}. Its columns are {listed(map(quoted, own), most=30)}"
            )
    if features is not None:
        if len(features) != count:
            raise InputError(
                f"--features lists {counted(len(features), 'column')}, and the guard takes {count}"
            )
        return [table.columns[find_by_name(name, own, "column")] for name in features], []
    present = [column for column in table.columns if column.title or column.kind != "empty"]
    likely = [column for column in table.columns if not why_not_a_feature(column, table.named)]
    # As in training, IDs and notes are no features, and labels come last.
    for choice in (table.columns, present, likely, likely[:-1], present[:-1]):
        if len(choice) == count:
            taken = listed([str(column.position) for column in choice], most=30)
            return choice, [f"Took the columns {taken} by position; --features can choose others."]
    raise InputError(
        f"the guard takes {count} columns by position, and there are {len(own)}. List its columns with --features"
    )


def _cells(column: Column) -> pa.Array:
    """The cells as text, even where the file has types."""
    if column.cells is not None:
        return column.cells
    if column.kind in ("time", "other", "empty"):
        return pa.repeat("", len(column.unusable))
    values = pd.Series(column.values).astype(object).where(~column.unusable | column.unreadable, None)
    return pa.array(map(cell_text, values), pa.string())


def _levels(column: Column, known: list[Any]) -> np.ndarray:
    spelt = {cell_text(level): level for level in known}
    level, encoded = level_reader(list(spelt)), _cells(column).dictionary_encode()
    found = (level(tidy(word)) for word in encoded.dictionary.to_pylist())
    levels: list[Any] = [None if each is None else spelt.get(each, each) for each in found]
    return np.fromiter(levels, object, len(levels)).take(encoded.indices.to_numpy())


def _numbers(column: Column, marks: str, notes: list[str]) -> np.ndarray:
    """Floats with NaN for a missing value, or else objects among which some are `Unreadable`."""
    if column.kind in ("number", "boolean") and column.ambiguous_row is None:
        values, unreadable = np.where(column.unusable, np.nan, column.values), column.unreadable
    else:
        values, unreadable = _parsed(column, marks, notes)
    if not unreadable.any():
        return values
    values = values.astype(object)
    values[unreadable] = np.fromiter(map(Unreadable, _cells(column).filter(unreadable).to_pylist()), object)
    return values


def _parsed(column: Column, marks: str, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a column that looks like text, or whose decimal mark is in doubt, and its other cells."""
    written = cells = _cells(column)
    for word, number in _TRUTH.items():
        cells = pc.if_else(pc.equal(pc.utf8_lower(cells), word), number, cells)
    if column.ambiguous_row is not None:
        # A few cells with the other decimal mark must not put the rest in doubt.
        only = {
            mark: matches(cells, f"^[^.,]*([{mark}]([0-9]{{1,2}}|[0-9]{{4,}})|\\b0[{mark}][0-9]+)$")
            for mark in ".,"
        }
        rarer, marks = sorted(only, key=lambda mark: (only[mark].sum(), mark == "."))
        cells, marks = pc.if_else(only[rarer], "", cells), marks * bool(only[marks].any())
    numbers = parse_numbers(cells, marks)
    valid = numbers.valid
    if numbers.ambiguous_row is not None:
        example = written[numbers.ambiguous_row].as_py()
        valid = valid & ~matches(cells, f"^[^0.,][^.,]{{0,3}}[{example[-4]}][0-9]{{3}}$")
        notes.append(
            f"In {column.mention}, {example!r} could be a fraction or a whole number, so such rows are rejected. "
            "Save the table without thousands marks."
        )
    return np.where(valid, numbers.values, np.nan), ~valid & ~among(written, MISSING_NUMBER)
