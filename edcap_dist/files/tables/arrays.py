"""Arrays, DataFrames and images in memory as a table, checked but changed as little as possible."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.values import counted, quoted
from edcap_dist.files.limits import check_pixels, check_shape
from edcap_dist.files.tables.cells import are_whole
from edcap_dist.files.tables.columns import (
    FEW_LEVELS,
    from_series,
    is_sparse_feature,
    why_maybe_an_id,
    why_not_a_feature,
    why_unscannable,
)
from edcap_dist.files.tables.table import Column, RowNamer, Table, index_namer, usable_rows, widened
from edcap_dist.files.tables.target import refuse_measurements


def as_table(X: Any, y: Any = None, *, drop_missing: bool = False) -> Table:
    """The data as a table, with no column dropped, moved or renamed. Rows of `X` and `y` pair up by position."""
    frame, is_frame = _as_frame(X)
    named = is_frame and all(isinstance(label, str) for label in frame.columns)
    row_name = index_namer(frame.index) if is_frame else _array_row
    columns = [
        _feature(series, number, is_frame, drop_missing)
        for number, (_, series) in enumerate(frame.items(), 1)
    ]
    notes = []
    if all(column.kind == "empty" for column in columns):
        raise InputError("X has no values: all are missing")
    for column in columns:
        if column.kind == "empty":
            continue
        if reason := why_unscannable(column):
            raise InputError(
                f"{column.mention} cannot be scanned: {reason}. Give the model numbers or categories"
            )
        if column.ambiguous_row is not None:
            written = column.written(column.ambiguous_row)
            raise InputError(
                f"{row_name(column.ambiguous_row)}, {column.mention}: {written!r} is text, not a number"
            )
        reason = why_not_a_feature(column, in_named_table=False) or why_maybe_an_id(column)
        if reason and not is_sparse_feature(column):
            notes.append(f"The model takes {column.mention}, so it is scanned, although {reason}.")
    labels = None if y is None else _as_series(y, len(frame))
    label = None if labels is None else _label_column(labels, row_name)
    rows, dropped = usable_rows(columns, label, row_name, drop_missing)

    given = len(frame)
    frame = (frame.iloc[rows] if dropped else frame).reset_index(drop=True)
    if dropped and labels is not None:
        labels = labels.iloc[rows].reset_index(drop=True)
    for index, (column, dtype) in enumerate(zip(columns, frame.dtypes, strict=True)):
        if _needs_converting(column, dtype, rows):
            frame.isetitem(index, column.at(rows))
            if column.is_stored_as_text:
                notes.append(f"The text in {column.mention} is read as numbers.")
    if labels is not None and labels.dtype == object:
        labels = labels.infer_objects()
    return Table(frame, labels, named, (*notes, *dropped), given - len(frame))


def _needs_converting(column: Column, dtype: Any, rows: np.ndarray | slice) -> bool:
    """Whether the column holds numbers as text or objects, or holds pandas' NA where NaN is needed."""
    if column.kind == "text":
        return False
    is_nullable = not isinstance(dtype, np.dtype) and dtype.kind in "iufb"
    return column.cells is not None or (is_nullable and bool(column.unusable[rows].any()))


def _array_row(row: int) -> str:
    return f"row {row} (counting from 0)"


def _as_frame(X: Any) -> tuple[pd.DataFrame, bool]:
    """`X` as a DataFrame, and whether it was one already, with the user's own column names and index."""
    X = as_pandas(X)
    if isinstance(X, pd.Series):
        X = X.to_frame()
    values = X if isinstance(X, pd.DataFrame) else _as_array(X, "X")
    if values.shape[:1] == (0,):
        raise InputError("X has no rows")
    if values.ndim != 2:
        advice = "X.reshape(len(X), -1) flattens each row"
        if values.ndim == 1:
            advice = "X.reshape(-1, 1) is one feature"
        raise InputError(f"X must have the shape (rows, features), not {values.shape}; {advice}")
    if not values.shape[1]:
        raise InputError("X has no columns")
    check_shape(*values.shape)
    if isinstance(values, pd.DataFrame):
        return values, True
    frame = pd.DataFrame(widened(values), columns=[f"x{n + 1}" for n in range(values.shape[1])], copy=False)
    if values.dtype == object:
        frame = frame.infer_objects()
        # Text with None stays as it is, since an encoder tells that from NaN.
        for position in np.flatnonzero((frame.dtypes == "str") & frame.isna().any()):
            frame.isetitem(position, pd.Series(values[:, position], dtype=object))
    return frame, False


def _as_array(data: Any, name: str) -> np.ndarray:
    if callable(getattr(data, "toarray", None)):  # SciPy's sparse matrices
        check_shape(data.shape[0], data.shape[-1])
        data = data.toarray()
    elif callable(getattr(data, "detach", None)):  # torch
        data = data.detach().cpu()
    elif np.ma.is_masked(data):
        data = np.where(data.mask, None, data.data)
    try:
        array = np.asarray(data)
    except (ValueError, TypeError) as error:
        lengths = [np.size(np.asarray(row, object)) for row in data] if isinstance(data, list | tuple) else []
        uneven = next((row for row, length in enumerate(lengths) if length != lengths[0]), None)
        if uneven is None:
            raise InputError(f"{name} cannot be made into an array: {error}") from None
        raise InputError(
            f"{_array_row(uneven)} of {name} has {counted(lengths[uneven], 'value')}, "
            f"but the first has {lengths[0]}"
        ) from None
    if array.ndim == 0 or array.dtype.names:
        raise InputError(f"{name} must be a plain array, a list or a DataFrame, not {quoted(data)}")
    if array.dtype.kind == "U" and not isinstance(data, np.ndarray):
        return np.asarray(data, object)  # numpy would turn the numbers beside a string into strings.
    return array


def _as_series(y: Any, rows: int) -> pd.Series:
    y = as_pandas(y)
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    if not isinstance(y, pd.Series):
        values = _as_array(y, "y")
        if values.size != len(values):
            raise InputError(
                f"y must hold one label a row, not have the shape {values.shape}; "
                "y.argmax(1) undoes a one-hot code"
            )
        y = pd.Series(widened(values.ravel()))
    if len(y) != rows:
        raise InputError(f"X has {counted(rows, 'row')} but y has {counted(len(y), 'label')}")
    return y.reset_index(drop=True)


def _feature(series: pd.Series, position: int, is_frame: bool, drop_missing: bool) -> Column:
    title = str(series.name) if is_frame else ""
    column = from_series(series, title, title, position)
    if not is_frame:
        column = replace(column, called=f"column {position - 1} (counting from 0)")
    if not column.is_stored_as_text:
        return column
    text = _verbatim(column, series)
    few_levels = len(text.values.categories) <= FEW_LEVELS
    if column.kind == "number" and not column.unusable.all():
        # A frame's "1", "2" and "3" are categories to the model; "5.1" is a number that was never converted.
        # A "?" among them is one more category, unless such rows are to be dropped.
        strays = column.unusable & ~text.unusable if drop_missing else column.unreadable
        all_whole = are_whole(column.values) and not strays.any()
        return text if is_frame and few_levels and all_whole else column
    is_date = column.kind == "time" and not (few_levels and 2 * len(text.values.categories) <= len(series))
    return column if is_date else text


def _verbatim(column: Column, series: pd.Series) -> Column:
    """Text as the model saw it, for which "NA" may be a category."""
    values = pd.Categorical.from_codes(*pd.factorize(series))
    return replace(column, kind="text", values=values, unusable=values.codes < 0, ambiguous_row=None)


def _label_column(labels: pd.Series, row_name: RowNamer) -> Column:
    if pd.api.types.infer_dtype(labels) == "string":
        missing = labels.isna().to_numpy()
        return Column("y", "y", 0, "text", labels, missing, called="y")
    column = replace(from_series(labels, "y", "y", 0), called="y")
    if reason := why_unscannable(column):
        raise InputError(f"y cannot be used as labels: {reason}")
    if column.cells is not None:
        # Numbers mixed with strings, which cannot be sorted into classes: the rarer type is the fault.
        is_text, missing = np.array([isinstance(label, str) for label in labels]), labels.isna().to_numpy()
        if 2 * is_text.sum() <= (~missing).sum():
            return replace(column, kind="number", unusable=is_text | missing)
        row = int((~is_text & ~missing).argmax())
        raise InputError(f"{row_name(row)}, y: {quoted(labels[row])} is not text, as the other labels are")
    refuse_measurements(column)
    return column


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageTable(Table):
    """Images as a table with a column for each pixel."""

    shape: tuple[int, ...]  # of one image


def are_images(X: Any) -> bool:
    return len(getattr(X, "shape", ())) > 2


def image_table(images: Any, labels: Any = None) -> ImageTable:
    """An array or tensor of shape (n, ...) as a table. The pixels are not copied."""
    images = np.asarray(images.detach().cpu() if hasattr(images, "detach") else images)
    if images.dtype.kind not in "biuf" or not images.size:
        raise InputError(f"X holds no images: it has the shape {images.shape} and the type {images.dtype}.")
    check_pixels(images.size)
    check_shape(1, images[0].size)
    pixels = images.reshape(len(images), -1)
    if not (finite := np.isfinite(pixels).all(axis=1)).all():
        raise InputError(f"Image {finite.argmin()} (counting from 0) has a missing or infinite pixel.")
    y = as_table(pixels[:, :1], labels).y
    return ImageTable(pd.DataFrame(pixels, copy=False), y, named=False, shape=images.shape[1:])
