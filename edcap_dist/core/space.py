"""The whole of a grid's box, and not only its cells. A point is float64 in the user's units, a level its index."""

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
        self._types = [None] * len(axes) if like is None else list(like.dtypes)
        self.low = np.array([axis.low or 0.0 for axis in axes])
        self.high = np.array(
            [axis.cells - 1 if axis.high is None else axis.high for axis in axes], np.float64
        )
        self.free = np.array([axis.levels is None for axis in axes])
        self.span = np.where(self.free, self.high - self.low, 1)

    def points(self, table: pd.DataFrame) -> np.ndarray:
        """A value that is none of its axis's levels becomes -1."""
        points = np.empty(table.shape)
        points[:, self.free] = (table if self.free.all() else table.loc[:, self.free]).to_numpy(np.float64)
        for column in np.flatnonzero(~self.free):
            points[:, column] = self.grid.axes[column].locate(np.asarray(table.iloc[:, column]))
        return points

    def table(self, points: np.ndarray) -> pd.DataFrame:
        """The rows as a model takes them."""
        table = pd.DataFrame(points, columns=self._columns, copy=True)
        for column, levels in self._levels.items():
            table.isetitem(column, levels.take(points[:, column].astype(np.int64)))
        return table

    def unit(self, points: np.ndarray) -> np.ndarray:
        """Each free feature from 0 to 1. A level's index stays."""
        return (points - self.low) / self.span

    def outside(self, points: np.ndarray) -> np.ndarray:
        return (points < self.low) | (points > self.high)

    def draw(self, random: np.random.Generator, rows: int) -> np.ndarray:
        """Points spread evenly over the box and the levels."""
        points = random.random((rows, len(self.low)))
        points *= np.where(self.free, self.span, self.high + 1)
        points[:, ~self.free] = np.floor(points[:, ~self.free])
        return np.add(points, self.low, out=points)

    @cached_property
    def _levels(self) -> dict[int, Any]:
        return {
            column: typed_values(self.grid.axes[column], self._types[column])
            for column in np.flatnonzero(~self.free).tolist()
        }


def typed_values(axis: Axis, kind: Any) -> Any:
    """The value at each cell. Levels keep their column's type: encoders tell 1 from 1.0, and know categories."""
    if axis.levels is None:
        return axis.centres
    categorical = isinstance(kind, pd.CategoricalDtype) and set(axis.levels) <= set(kind.categories)
    levels = pd.Series(axis.levels, dtype=kind if categorical else None)
    return levels.to_numpy() if isinstance(levels.dtype, np.dtype) else levels.array
