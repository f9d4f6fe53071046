"""`read_table`: from a file or a DataFrame to features and labels, with an account of every choice."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.options import checks_keywords
from edcap_dist.core.values import counted, listed, quoted
from edcap_dist.files.contents import naming
from edcap_dist.files.tables.cells import find_by_name
from edcap_dist.files.tables.columns import (
    as_labels,
    is_sparse_feature,
    why_maybe_an_id,
    why_not_a_feature,
    why_unscannable,
    with_one_spelling,
)
from edcap_dist.files.tables.levels import KnownLevels
from edcap_dist.files.tables.opening import open_table
from edcap_dist.files.tables.table import (
    Column,
    ParsedTable,
    Table,
    usable_rows,
    widened,
)
from edcap_dist.files.tables.target import ClassMatcher, choose_target, refuse_measurements


@checks_keywords
def read_table(
    source: str | Path | pd.DataFrame,
    *,
    target: str | None = None,
    features: Sequence[str] | None = None,
    drop_missing: bool = False,
    sheet: str | None = None,
    classes: Sequence | None = None,
    labelled: bool = True,
) -> Table:
    r"""Read a table as features and labels, with notes on what was read and what was left out.

    Parameters
    ----------
    source : str, Path or DataFrame
        A file of delimited text, ARFF or LIBSVM, a workbook or a Parquet file, compressed or not; or a pandas
        or Polars frame.
    target : str, optional
        The label column, by name or by position from 1. By default it is the last that is no ID, time or note.
    features : sequence of str, optional
        The feature columns, by name or position. By default they are the others that are no IDs, times or notes.
    drop_missing : bool, default False
        Whether to drop the rows with a missing or unreadable value. Otherwise a missing feature is NaN, and
        a missing label or an unreadable value is an error.
    sheet : str, optional
        The worksheet, by name or position, where several hold a table.
    classes : sequence, optional
        The model's classes. They confirm the target, and set the spelling and type of the labels.
    labelled : bool, default True
        If false, there are no labels, and a `target` that is given is only kept out of the features.

    Returns
    -------
    Table
        It has the attributes `X`, `y`, `named`, `notes` and `dropped`.

    Examples
    --------
    >>> from pathlib import Path
    >>> import edcap_dist as ed
    >>> _ = Path("trees.csv").write_text("id;girth;kind\n1;0,75;oak\n2;1,5;elm\n3;0,9;oak\n")
    >>> table = ed.read_table("trees.csv")
    >>> table.X.to_dict("list"), table.y.tolist()
    ({'girth': [0.75, 1.5, 0.9]}, ['oak', 'elm', 'oak'])
    """
    source = as_pandas(source)
    if not isinstance(source, pd.DataFrame | str | PathLike):
        raise InputError(f"a table is a path or a DataFrame, not {type(source).__name__}")
    with nullcontext() if isinstance(source, pd.DataFrame) else naming(source):
        parsed = open_table(source if isinstance(source, pd.DataFrame) else Path(source), sheet)
        return table_from(parsed, target, features, drop_missing, classes, labelled)


def table_from(
    parsed: ParsedTable,
    target: str | None,
    features: Sequence[str] | None,
    drop_missing: bool,
    classes: Sequence | None,
    labelled: bool,
    levels: KnownLevels | None = None,
) -> Table:
    known = None if classes is None or not len(classes) else ClassMatcher(classes)
    label, chosen, notes = _choose_columns(parsed, target, features, known, labelled, drop_missing)
    table = _assemble(parsed, label, chosen, known, drop_missing, levels)
    summary = (
        f"Read {counted(len(table.X), 'row')} and {counted(len(chosen), 'feature')} from {parsed.origin}"
    )
    if label is not None and table.y is not None:
        count = table.y.nunique()
        summary += f"; the labels are in {label.mention} ({count:,} class{'es' * (count != 1)})"
    return replace(table, notes=(f"{summary}.", *parsed.notes, *notes, *table.notes))


def _choose_columns(
    sheet: ParsedTable,
    target: str | None,
    features: Sequence[str] | None,
    classes: ClassMatcher | None,
    labelled: bool,
    drop_missing: bool,
) -> tuple[Column | None, list[Column], list[str]]:
    """The target, the features, and notes on the other columns and on doubtful features."""
    names = [column.name for column in sheet.columns]
    wanted = [features] if isinstance(features, str) else features
    by_name = dict(zip(names, sheet.columns, strict=True))
    chosen = [
        by_name.get(name) or sheet.columns[find_by_name(name, names, "column")]
        for name in (() if wanted is None else wanted)
    ]
    label = sheet.label if target is None else sheet.columns[find_by_name(target, names, "column")]
    taken: set[Column] = set()
    for column in chosen if label is None else [*chosen, label]:
        if column in taken:
            role = "as the target and as a feature" if column is label else "twice as a feature"
            raise InputError(f"{column.mention} is given {role}")
        taken.add(column)
    if labelled and label is None:
        if len(names) == 1:
            raise InputError(
                "only one column was found, where features and labels are needed. "
                "Separate the columns with commas, semicolons, tabs or spaces"
            )
        label = choose_target([column for column in sheet.columns if column not in taken], sheet, classes)

    notes = []
    reasons = {
        # Dropping the rows that lack a sparse feature would leave few.
        column: None
        if sheet.label or (is_sparse_feature(column) and not drop_missing)
        else why_not_a_feature(column, sheet.named)
        for column in sheet.columns
        if column is not label
    }
    if wanted is None:
        chosen = [column for column, reason in reasons.items() if reason is None]
        notes += [f"Left out {column.mention}: {reason}." for column, reason in reasons.items() if reason]
    elif unused := [column.mention for column in reasons if column not in taken]:
        notes.append(f"Left out {listed(unused)}: not among the features asked for.")
    if not chosen:
        raise InputError(
            " ".join(["no feature column is left.", *notes[:6], "Name some with --features (features=)"])
        )
    for column in chosen:
        if reason := reasons[column] or (not sheet.label and why_maybe_an_id(column)):
            way_out = "; --features (features=) can leave it out" * (wanted is None)
            notes.append(f"Kept {column.mention} as a feature, although {reason}{way_out}.")
    if label is not None and not labelled:
        return None, chosen, [f"Left out {label.mention}: labels are not needed.", *notes]
    return label, chosen, notes


def _assemble(
    sheet: ParsedTable,
    label: Column | None,
    features: list[Column],
    classes: ClassMatcher | None,
    drop_missing: bool,
    levels: KnownLevels | None,
) -> Table:
    used, notes = [], []
    for column in features if label is None else [*features, label]:
        is_label = column is label
        if not is_label and levels and (known := levels.respelt(column)):
            used.append(known[0])
            notes += known[1]
            continue
        if is_label or column.kind != "empty":
            _check_usable(column, sheet)
        if is_label and classes is not None:
            used.append(classes.as_labels(column, sheet.row_name))
            continue
        column, respelled = with_one_spelling(as_labels(column) if is_label else column)
        if is_label:
            refuse_measurements(column)
        elif column.kind == "text":
            notes.append(f"Read {column.mention} as categories: it has {column.summary}.")
        notes += respelled + (_lone_values(column) if is_label or column.kind == "text" else [])
        used.append(column)
    label = None if label is None else used.pop()
    rows, dropped = usable_rows(used, label, sheet.row_name, drop_missing)
    X = pd.DataFrame({column.name: _final(column, rows) for column in used}, copy=False)
    y = None if label is None else pd.Series(np.asarray(_final(label, rows)), name=label.name)
    if gaps := [
        f"{count:,} in {column.mention}" for column in used if (count := column.unusable[rows].sum())
    ]:
        notes.append(f"Read as missing values: {listed(gaps)}.")
    return Table(X, y, sheet.named, (*notes, *dropped), len(used[0].unusable) - len(X))


def _lone_values(column: Column) -> list[str]:
    counts = pd.Series(column.present, copy=False).value_counts(sort=False)
    lone = counts.index[counts == 1]
    if not len(lone) or counts.sum() < 5 * len(counts):
        return []
    return [f"In {column.mention}, {listed(map(quoted, lone))} may be misspelt, being in one row only."]


def _check_usable(column: Column, sheet: ParsedTable) -> None:
    if reason := why_unscannable(column):
        raise InputError(f"{column.mention} cannot be used: {reason}")
    if column.ambiguous_row is not None:
        written = column.written(column.ambiguous_row)
        raise InputError(
            f"{sheet.row_name(column.ambiguous_row)}, {column.mention}: {written!r} could be "
            f"{written.replace(',', '.')} or {written.replace(',', '').replace('.', '')}, "
            "and the other numbers do not tell which. "
            "Save the table without thousands marks, or with another number of decimals"
        )


def _final(column: Column, rows: np.ndarray | slice) -> np.ndarray | pd.Categorical | pd.Series:
    values = column.at(rows)
    if column.kind != "text":
        return widened(values)
    if column.dtype == "object":
        return pd.Series(np.where(values.isna(), None, values.astype(object)), dtype=object)
    return values.copy() if column.cells is None or column.dtype == "category" else np.asarray(values)
