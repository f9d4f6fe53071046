"""Polars and Arrow data as pandas, in which the package works. Polars is never imported here."""

import sys
from typing import Any

import pandas as pd


def is_polars(data: Any) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(data, polars.DataFrame | polars.LazyFrame | polars.Series)


def as_pandas(data: Any) -> Any:
    """A frame or series of another library as one of pandas, and anything else as it is."""
    if not is_polars(data):
        return data.to_pandas() if callable(getattr(data, "to_pandas", None)) else data
    converted = (data.collect() if hasattr(data, "collect") else data).to_pandas()
    if isinstance(converted, pd.Series):
        return _with_none(converted)
    for name in converted.columns:
        converted[name] = _with_none(converted[name])
    return converted


def _with_none(column: pd.Series) -> pd.Series:
    """Polars gives None for missing text, which scikit-learn's encoders tell from NaN."""
    if isinstance(column.dtype, pd.StringDtype) and column.hasnans:
        return column.astype(object).where(column.notna(), None)
    return column
