"""Finds the rows that a command names: a table file, or one of the tables that scikit-learn ships."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import TableOptions
from edcap_dist.files.tables import Table, read_table
from edcap_dist.lowering.calling.inputs import as_named_in

BUILT_IN = "sklearn:"
_BUILT_IN_NAMES = ("iris", "wine", "breast_cancer", "digits")


def load_table(
    source: str,
    options: TableOptions,
    classes: Sequence[Any] | None = None,
    features: Iterable[str] | None = None,
) -> Table:
    """The table that a command names. A model's `classes` and `features` choose columns where the user has not."""

    def read(chosen: Sequence[str] | None) -> Table:
        table = read_table(
            _built_in(source) if source.startswith(BUILT_IN) else source,
            target=options.target,
            features=chosen,
            drop_missing=options.drop_missing,
            sheet=options.sheet,
            classes=classes,
            labelled=not options.unlabelled,
        )
        notes = tuple(note.replace("from a DataFrame", f"from {source}") for note in table.notes)
        return replace(table, notes=notes)

    if options.features is not None or features is None:
        return _positional(read(options.features))
    try:
        return _positional(read(list(features)))
    except InputError as by_name:
        try:
            table = read(None)
        except InputError:
            raise by_name from None
        if table.named:
            return read(as_named_in(list(table.X), list(features)))
        return _positional(table)


def _positional(table: Table) -> Table:
    """The table with its columns numbered if it has no header, so that made-up names cannot clash with a model's."""
    return table if table.named else replace(table, X=table.X.set_axis(range(table.X.shape[1]), axis=1))


def _built_in(source: str) -> pd.DataFrame:
    from sklearn import datasets

    name = source.removeprefix(BUILT_IN)
    if name not in _BUILT_IN_NAMES:
        raise InputError(f"There is no {source}. The built-in tables are {', '.join(_BUILT_IN_NAMES)}.")
    return getattr(datasets, f"load_{name}")(as_frame=True).frame
