"""Finds the rows that a command names: a table file, or one of the tables that scikit-learn ships."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import TableOptions
from edcap_dist.files.contents import naming
from edcap_dist.files.tables.columns import is_sparse_feature
from edcap_dist.files.tables.levels import KnownLevels
from edcap_dist.files.tables.opening import open_table
from edcap_dist.files.tables.reading import table_from
from edcap_dist.files.tables.table import ParsedTable, Table
from edcap_dist.lowering.calling.adapters import class_names, stated_classes
from edcap_dist.lowering.calling.inputs import as_named_in, categorical_columns, fitted_on, ignored_among

BUILT_IN = "sklearn:"
_BUILT_IN_NAMES = ("iris", "wine", "breast_cancer", "digits")


def load_table(
    source: str,
    options: TableOptions,
    models: Sequence[Any] = (),
    classes: list[Any] | None = None,
    needed: set[str] | None = None,
) -> Table:
    """The table that a command names, with the columns, classes and levels that the models were trained on.

    `classes` are the user's names for numbered classes. Of a model's columns, only the `needed` ones are read.
    """
    stated = _joined(map(stated_classes, models))
    named = _joined(class_names(model, classes) or stated_classes(model) for model in models)
    names = _joined(fitted_on(model)[0] for model in models)
    count = next(filter(None, (fitted_on(model)[1] for model in models)), None)
    levels, is_built_in = KnownLevels(models), source.startswith(BUILT_IN)

    def read(chosen: Sequence[str] | None) -> Table:
        with_classes = partial(table_from, parsed, options.target, chosen, options.drop_missing)
        try:
            return with_classes(named, not options.unlabelled, levels)
        except InputError:
            with suppress(InputError):
                if named != stated:  # The table may have the numbers.
                    return with_classes(stated, not options.unlabelled, levels)
            raise

    with nullcontext() if is_built_in else naming(source):
        parsed = open_table(_built_in(source) if is_built_in else Path(source), options.sheet, count)
        parsed = replace(parsed, origin=source) if is_built_in else parsed
        if options.features is not None:
            return with_categories(_positional(read(options.features)), models)
        if names is not None:
            columns = [column.name for column in parsed.columns]
            ignored = ignored_among(list(names), needed)
            wanted = as_named_in(columns, [name for name in names if name not in ignored])
            if parsed.named or set(wanted) <= set(columns):
                return with_categories(_positional(read(wanted)), models)
        table = read(None)
        if count is not None and (chosen := _by_count(parsed, table, count)):
            table = read(chosen)
        return with_categories(_positional(table), models)


def with_categories(table: Table, models: Iterable[Any]) -> Table:
    """The table with the type "category" where a model reads whole numbers as such, so that they get no range."""
    for model in models:
        names, count = fitted_on(model)
        columns = names if names and table.named else list(table.X) if count == table.X.shape[1] else []
        read = (columns[position] for position in categorical_columns(model) if columns)
        for name in (name for name in read if name in table.X and table.X[name].dtype.kind in "iuf"):
            column = table.X[name]
            if (column % 1 == 0).all():
                table = replace(table, X=table.X.astype({name: np.int64}).astype({name: "category"}))
    return table


def _joined(lists: Iterable[Any]) -> list[Any] | None:
    """What any of the models has, in order."""
    return list(dict.fromkeys(item for each in lists if each is not None for item in each)) or None


def with_names_of(models: Sequence[Any], table: Table) -> Table:
    """A table without a header under the names that the models give its columns, if they agree on them."""
    names = {tuple(own) for each in models if (own := fitted_on(each)[0])}
    if table.named or len(names) != 1 or len(agreed := names.pop()) != table.X.shape[1]:
        return table
    return replace(table, X=table.X.set_axis(list(agreed), axis=1), named=True)


def _by_count(parsed: ParsedTable, table: Table, count: int) -> list[str] | None:
    """Other features than the table's, if a model that names none takes as many with or without the empty ones."""
    kept = [column for column in parsed.columns if column.name in table.X]
    choices = (
        [column for column in kept if column.kind != "empty"],
        [column for column in kept if not is_sparse_feature(column) or column.unusable.mean() <= 0.5],
        [column for column in parsed.columns if column.name in table.X or column.kind == "empty"],
    )
    fitting = (choice for choice in choices if len(choice) == count != len(kept))
    return [column.name for column in next(fitting, ())]


def _positional(table: Table) -> Table:
    """The table with its columns numbered if it has no header, so that made-up names cannot clash with a model's."""
    return table if table.named else replace(table, X=table.X.set_axis(range(table.X.shape[1]), axis=1))


def _built_in(source: str) -> pd.DataFrame:
    from sklearn import datasets

    name = source.removeprefix(BUILT_IN)
    if name not in _BUILT_IN_NAMES:
        raise InputError(f"There is no {source}. The built-in tables are {', '.join(_BUILT_IN_NAMES)}.")
    return getattr(datasets, f"load_{name}")(as_frame=True).frame
