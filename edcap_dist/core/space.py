"""The whole of a grid's box, and not only its cells.

A point is float64 in the user's units, and a level is its cell's index. A missing value is NaN, or on an axis of
levels the index of its cell.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid


class Space:
    """`like` is a table with a column for each axis, whose names and types the model expects."""

    def __init__(self, grid: Grid, like: pd.DataFrame | None) -> None:
        self.grid, axes = grid, grid.axes
        self._columns = pd.RangeIndex(len(axes)) if like is None else like.columns
        self._like = like
        self.low = np.array([axis.low or 0.0 for axis in axes])
        self.high = np.array(
            [axis.cells - 1 if axis.high is None else axis.high for axis in axes], np.float64
        )
        self.free = np.array([axis.levels is None for axis in axes])
        self.span = np.where(self.free & (self.high > self.low), self.high - self.low, 1)
        self.missing = np.array([axis.missing for axis in axes])
        # The axes with edges, along which a position is a rank.
        self.ranked = np.array([axis.edges is not None for axis in axes])

    def points(self, table: pd.DataFrame) -> np.ndarray:
        """A value that is none of its axis's levels becomes -1."""
        points = np.empty(table.shape)
        numbers = table if self.free.all() else table.loc[:, self.free]
        if any(map(pd.api.types.is_object_dtype, numbers.dtypes)):
            numbers = numbers.mask(numbers.isna(), np.nan)
        points[:, self.free] = numbers.to_numpy(np.float64)
        for column in np.flatnonzero(~self.free):
            points[:, column] = self.grid.axes[column].locate(np.asarray(table.iloc[:, column]))
        return points

    def table(self, points: np.ndarray) -> pd.DataFrame:
        """The rows as a model takes them."""
        table = pd.DataFrame(points, columns=self._columns, copy=True)
        for column, levels in self._levels.items():
            table.isetitem(column, as_column(levels.take(points[:, column].astype(np.int64))))
        return table

    def unit(self, points: np.ndarray) -> np.ndarray:
        """Each free feature from 0 to 1, by rank where it has edges. NaN and a level's index stay."""
        unit = (points - self.low) / self.span
        for column, (values, ranks) in self._ranks.items():
            beyond = unit[:, column] - unit[:, column].clip(0, 1)
            unit[:, column] = np.interp(points[:, column], values, ranks) + beyond
        return unit

    def at(self, unit: np.ndarray) -> np.ndarray:
        """The points at these positions, as `unit` gives them. An axis with edges has its cells' own values."""
        points = unit * self.span + self.low
        for column in self._ranks:
            axis, ranks = self.grid.axes[column], unit[:, column]
            cells = (ranks * axis.present_cells).clip(0, axis.present_cells - 1)
            values = axis.centres.take(np.nan_to_num(cells).astype(np.int64))
            points[:, column] = np.where(np.isnan(ranks), np.nan, values)
        return points

    def outside(self, points: np.ndarray) -> np.ndarray:
        """By value. A missing one is outside unless its axis has a cell for it."""
        return (points < self.low) | (points > self.high) | (np.isnan(points) & ~self.missing)

    def draw(self, random: np.random.Generator, rows: int) -> np.ndarray:
        """Points spread evenly: each cell is as likely as any other."""
        return self.at(self.spread_over(random.random((rows, len(self.low))), slice(None)))

    def spread_over(self, shares: np.ndarray, axes: Any) -> np.ndarray:
        """The positions, as `unit` gives them, at these shares of all the cells of these axes."""
        unit, free = shares * self.extent[axes], self.free[axes]
        if self.missing.any():
            unit[free & (unit >= 1)] = np.nan
        return np.floor(unit, out=unit, where=~free)

    @cached_property
    def extent(self) -> np.ndarray:
        """Each axis's length in the measure of `unit`, with its cell for missing values."""
        axes = self.grid.axes
        return np.array([axis.cells / (axis.present_cells if axis.levels is None else 1) for axis in axes])

    @cached_property
    def _ranks(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        return {column: _knots(axis) for column, axis in enumerate(self.grid.axes) if axis.edges}

    @cached_property
    def _levels(self) -> dict[int, Any]:
        return {
            column: typed_values(
                self.grid.axes[column], None if self._like is None else self._like.iloc[:, column]
            )
            for column in np.flatnonzero(~self.free).tolist()
        }


def _knots(axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Rising values and their ranks. A cell's own value is at its middle, even if it is also its edge."""
    cells = axis.present_cells
    ranks = np.append(np.arange(cells) + 0.5, np.arange(cells + 1)) / cells
    values, first = np.unique(np.append(axis.centres[:cells], np.array(axis.edges)), return_index=True)
    return values, ranks[first]


def typed_values(axis: Axis, column: pd.Series | None) -> Any:
    """The value at each cell. Levels keep their column's type: encoders tell 1 from 1.0, and know categories."""
    if axis.levels is None:
        return axis.centres
    kind = None if column is None else column.dtype
    categorical = isinstance(kind, pd.CategoricalDtype) and set(axis.levels) <= set(kind.categories)
    gaps = [missing_mark(column)] if axis.missing else []
    # Left to choose the type, pandas would turn any mark into NaN.
    keeps_type = categorical or (axis.missing and not isinstance(gaps[0], float))
    levels = pd.Series([*axis.levels, *gaps], dtype=kind if keeps_type else None)
    return levels.to_numpy() if isinstance(levels.dtype, np.dtype) else levels.array


def as_column(values: Any) -> Any:
    """The values in a form that a DataFrame leaves as it is. Among texts, it would turn None into NaN."""
    return pd.Series(values, dtype=object, copy=False) if values.dtype == object else values


def missing_mark(column: pd.Series | None) -> Any:
    """What the column has for a missing text. Encoders and imputers tell None and pandas' NA from NaN."""
    if column is None or not (column.dtype == object or isinstance(column.dtype, pd.StringDtype)):
        return np.nan
    return next(iter(column[column.isna()]), np.nan)
