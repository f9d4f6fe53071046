"""Rows of no class that the user brings, in the form of the table that they are set against."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.audit.request import ScanRequest, on_axes
from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.options import TableOptions
from edcap_dist.files.datasets import load_table
from edcap_dist.files.tables import ImageTable, Table, are_images, as_table, image_table


def columns_like(table: Table | None) -> TableOptions:
    """How to read a file of such rows: the table's features, by name or as its first columns, and no labels."""
    if table is None or isinstance(table, ImageTable):
        return TableOptions(unlabelled=True)
    columns = [str(name if table.named else position) for position, name in enumerate(table.X, 1)]
    return TableOptions(features=columns, unlabelled=True)


def with_outliers(request: ScanRequest, given: Any) -> ScanRequest:
    """The request with these rows, if there are any. Columns that do not fit its grid are refused now."""
    if given is None:
        return request
    table = _outlier_table(as_pandas(given), request.table or request.test)
    return replace(request, outliers=on_axes(table, request.grid, "outliers"))


def _outlier_table(given: Any, like: Table | None) -> Table:
    """The rows of a table, an array, a frame or a file. In memory they may hold anything, even infinity."""
    try:
        if isinstance(given, str | os.PathLike):
            table = load_table(os.fspath(given), columns_like(like))
        elif isinstance(given, Table):
            table = given
        elif are_images(given):
            return image_table(given)
        elif isinstance(given, pd.DataFrame | np.ndarray) and given.ndim == 2 and given.size:
            frame = pd.DataFrame(given).infer_objects()
            table = Table(frame, None, all(isinstance(name, str) for name in frame.columns))
        else:
            table = as_table(given)
    except InputError as error:
        raise InputError(f"outliers: {error}") from error.__cause__
    has_more = like is not None and like.named and table.named and set(like.X) < set(table.X)
    return replace(table, X=table.X[like.X.columns]) if like and has_more else table
