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
from edcap_dist.core.values import json_value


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
        if not self._levels:
            return pd.DataFrame(points, columns=self._columns, copy=True)
        columns = dict(enumerate(points.T.copy()))
        for column, levels in self._levels.items():
            columns[column] = as_column(levels.take(points[:, column].astype(np.int64)))
        return pd.DataFrame(columns, copy=False).set_axis(self._columns, axis=1)

    def json_rows(self, points: np.ndarray) -> list[list[Any]]:
        """The rows as strict JSON, in which a missing value is None."""
        return [
            list(map(json_value, row)) for row in self.table(points).to_numpy(object, na_value=None).tolist()
        ]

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
        if self._ranks:
            values, starts = self._own_values
            np.copyto(points, values.take(self.cells_at(unit) + starts, mode="clip"), where=self.ranked)
        return points

    def cells_at(self, unit: np.ndarray) -> np.ndarray:
        """The cells at these positions within the box."""
        cells = np.minimum(
            unit * np.where(self.free, self._present_cells, 1), self._present_cells - self.free
        )
        np.copyto(cells, self._present_cells, where=np.isnan(cells))
        return cells.astype(np.int64)

    def outside(self, points: np.ndarray) -> np.ndarray:
        """By value. A missing one is outside unless its axis has a cell for it."""
        return (points < self.low) | (points > self.high) | (np.isnan(points) & ~self.missing)

    def draw(self, random: np.random.Generator, rows: int) -> np.ndarray:
        """Points spread evenly: each cell is as likely as any other."""
        return self.at(self.spread_over(random.random((rows, len(self.low))), slice(None)))

    def spread_over(self, shares: np.ndarray, axes: Any) -> np.ndarray:
        """The positions, as `unit` gives them, at these shares of all the cells of these axes."""
        free, present = self.free[axes], self._present_cells[axes]
        unit = shares * ((present + self.missing[axes]) / np.where(free, present, 1))
        if self.missing.any():
            unit[free & (unit >= 1)] = np.nan
        return np.floor(unit, out=unit, where=~free)

    @cached_property
    def _present_cells(self) -> np.ndarray:
        return np.array(self.grid.shape) - self.missing

    @cached_property
    def _own_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of the axes with edges end to end, and where each axis starts."""
        cells = np.array(self.grid.shape) * self.ranked
        return np.concatenate([self.grid.axes[each].centres for each in self._ranks]), cells.cumsum() - cells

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


def cells_at_steps(axis: Axis, steps: int) -> np.ndarray:
    """So many cells from all along an axis, to show in a picture. That for missing values is the last."""
    present = steps - axis.missing
    return np.minimum((2 * np.arange(steps) + 1) * axis.present_cells // (2 * present), axis.present_cells)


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
