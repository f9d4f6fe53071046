"""A table, its columns while it is read, and the rule on unusable rows that every source shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import counted, listed, quoted
from edcap_dist.files.tables.cells import MISSING, MISSING_NUMBER, among

Kind = Literal["number", "boolean", "text", "time", "empty", "other"]
# Names a row, given its position in the table, in the terms of its source: "line 12".
RowNamer = Callable[[int], str]


@dataclass(frozen=True, eq=False)
class Table:
    """The features and labels of a table, with an account of how they were read.

    Attributes
    ----------
    X : DataFrame
        The features. A missing value is NaN.
    y : Series or None
        The labels, if the table has any.
    named : bool
        False where the table has no header, so that the column names are made up.
    notes : tuple of str
        What was read, and what was left out and why.
    dropped : int
        How many rows `drop_missing` left out.
    """

    X: pd.DataFrame
    y: pd.Series | None
    named: bool
    notes: tuple[str, ...] = ()
    dropped: int = 0


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, with its kind, its values and the rows in which it has none."""

    # Unique within the table; made up where there is no title.
    name: str
    # What the header says, which may be nothing.
    title: str
    # Counted from 1.
    position: int
    kind: Kind
    # One a row: an array of numbers or booleans, or a Categorical. Arbitrary where `unusable`.
    values: Any
    # The rows whose value is missing or `unreadable`.
    unusable: np.ndarray
    # The cells as they were written, where they came as text.
    cells: pa.Array | None = None
    # The row of a number such as 1,400 whose decimal mark nothing settles.
    ambiguous_row: int | None = None
    # Whether a source that has types holds nothing but strings here.
    is_stored_as_text: bool = False
    # What messages call the column, if not by its name or position.
    called: str = ""
    # Whether only empty columns without a name come before it.
    follows_blanks: bool = False
    # "category" or "object", where a model needs its text as that.
    dtype: str = ""

    @property
    def is_first(self) -> bool:
        return self.position == 1 or self.follows_blanks

    @property
    def present(self) -> Any:
        return self.values[~self.unusable] if self.unusable.any() else self.values

    @property
    def unreadable(self) -> np.ndarray:
        """The rows that hold something, such as a word or infinity, in place of a number."""
        if self.kind != "number" or not self.unusable.any():
            return np.zeros_like(self.unusable)
        if self.cells is None:
            return self.unusable & np.isinf(self.values)
        return self.unusable & ~among(self.cells, MISSING_NUMBER)

    def at(self, rows: np.ndarray | slice) -> Any:
        """The values in these rows, with NaN for a missing one. As in pandas, booleans then become objects."""
        missing = self.unusable[rows]
        if self.kind == "empty":
            return np.full(len(missing), np.nan)
        if self.kind == "text" or not missing.any():
            return self.values[rows]
        as_objects = self.kind == "boolean" and self.cells is not None
        return np.where(
            missing, np.nan, self.values[rows].astype(object) if as_objects else self.values[rows]
        )

    @cached_property
    def levels(self) -> np.ndarray:
        return np.asarray(pd.unique(self.present))

    @property
    def summary(self) -> str:
        if len(self.levels) > 6:
            return f"{len(self.levels):,} different values, such as {quoted(self.levels[0])}"
        return f"the value{'s' * (len(self.levels) > 1)} {listed(map(quoted, self.levels))}"

    @property
    def mention(self) -> str:
        return self.called or f"column {quoted(self.name) if self.title else self.position}"

    def written(self, row: int) -> str:
        if self.cells is not None:
            return self.cells[row].as_py()
        return str(self.values[row]) if self.kind == "number" and np.isinf(self.values[row]) else ""


@dataclass(frozen=True)
class ParsedTable:
    """Typed columns, before any is chosen as a feature or as the target."""

    columns: list[Column]
    named: bool
    row_name: RowNamer
    notes: list[str]
    # Where the format itself says which column holds the labels. All the others are then features.
    label: Column | None = None
    # For the first note: "iris.csv (separated by commas)".
    origin: str = ""
    # The rows that a stray separator seems to have shifted, each with its fault: "has 6 values where ...".
    shifted: dict[int, str] = field(default_factory=dict)


def index_namer(index: pd.Index) -> RowNamer:
    return lambda row: f"the row with index {quoted(index[row])}"


def widened(values: np.ndarray) -> np.ndarray:
    """Numbers as int64 or float64."""
    if values.dtype.kind not in "iuf":
        return values
    fits = values.dtype.kind == "i" or (values.dtype.kind == "u" and values.max(initial=0) < 2**63)
    return values.astype(np.int64 if fits else np.float64)


def usable_rows(
    features: Sequence[Column], label: Column | None, row_name: RowNamer, drop_missing: bool
) -> tuple[np.ndarray | slice, list[str]]:
    """An index of the rows to keep, and a note on the others. A missing feature is no fault, unless dropped."""
    faults = {
        column: column.unusable if drop_missing and column.kind != "empty" else column.unreadable
        for column in features
    }
    if label is not None:
        faults[label] = label.unusable
    faults = {column: rows for column, rows in faults.items() if rows.any()}
    if not faults:
        return slice(None), []
    unusable = np.logical_or.reduce(list(faults.values()))
    rows = np.flatnonzero(unusable)
    if len(rows) == len(unusable):
        worst = max(faults, key=lambda column: faults[column].sum())
        fault = _fault(worst, int(faults[worst].argmax()), row_name)
        raise InputError(f"{fault}, and no row is complete. Correct the column, or leave it out")
    counts = listed(f"{faulty.sum():,} in {column.mention}" for column, faulty in faults.items())
    if not drop_missing:
        first = next(column for column in faults if faults[column][rows[0]])
        extent = f" {len(rows):,} of {len(unusable):,} rows have such a value ({counts})." * (len(rows) > 1)
        raise InputError(
            f"{_fault(first, int(rows[0]), row_name)}.{extent} "
            "Correct it, or drop such rows with --drop-missing (drop_missing=True)"
        )
    where = listed(map(row_name, rows[:6].tolist()), total=len(rows))
    note = f"Dropped {counted(len(rows), 'row')} with missing or unusable values ({counts}): {where}."
    return ~unusable, [note]


def _fault(column: Column, row: int, row_name: RowNamer) -> str:
    written = column.written(row)
    if not written:
        problem = "the value is missing"
    elif column.kind == "number" and written not in MISSING:
        problem = f"{quoted(written)} is not a {'finite ' * ('inf' in written.lower())}number"
    else:
        problem = f"the value is missing ({quoted(written)})"
    return f"{row_name(row)}, {column.mention}: {problem}"
