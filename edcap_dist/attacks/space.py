"""Where rows may move."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core import space
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import FEW_VALUES, Axis, Grid, default_names

# Gradients through a pipeline's column-by-column steps follow them in so many straight pieces.
_CELLS = 32


class AttackSpace(space.Space):
    """Text, categories and features with a few whole values have levels, as in a scan, and stay as they are.

    bounds: (low, high) for all features or for each, in place of their ranges. All numbers then move.
    pixels: all features share one range.
    """

    def __init__(self, table: pd.DataFrame, bounds: Sequence[Any] | None, pixels: bool) -> None:
        # Whether values outside the box are impossible, and not just unseen.
        self.is_closed = pixels or bounds is not None
        if pixels and bounds is None:
            bounds = [table.to_numpy().min(), table.to_numpy().max()]
        super().__init__(Grid.from_axes(_axes(table, bounds)), table)

    def points(self, table: pd.DataFrame) -> np.ndarray:
        points = super().points(table)
        for row, column in np.argwhere(self.outside(points))[:1]:
            name, value = self.grid.names[column], table.iloc[row, column]
            raise InputError(
                f"Row {row} (counting from 0) has {name} = {value}, which is outside the bounds."
            )
        return points

    def moved(self, points: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """The points after changes in shares of each range, kept in the box."""
        return (points + changes * (self.span * self.free)).clip(self.low, self.high)

    def changes(self, points: np.ndarray, moved: np.ndarray) -> np.ndarray:
        return (moved - points) / self.span

    @property
    def rounding(self) -> np.ndarray:
        """`(1, features)`: how far float64 can put a moved point from where it was meant to be."""
        return 2 * np.spacing(np.maximum(abs(self.low), abs(self.high)))[None] / self.span


def _axes(table: pd.DataFrame, bounds: Sequence[Any] | None) -> list[Axis]:
    if bounds is None:
        axes = Grid.from_data(table, FEW_VALUES).axes
        return [
            axis if axis.levels else Axis.between(axis.name, (axis.low, axis.high), _CELLS) for axis in axes
        ]
    pairs = list(bounds) if all(map(np.ndim, bounds)) else [bounds] * table.shape[1]
    if len(pairs) != table.shape[1]:
        raise InputError(f"bounds has {len(pairs)} pairs, but there are {table.shape[1]} features.")
    named = all(isinstance(name, str) for name in table.columns)
    names = list(table.columns) if named else default_names(len(pairs))
    return [
        Axis.between(name, pair, _CELLS)
        if kind.kind in "iuf"
        else Axis.at(name, Grid.from_data(table.iloc[:, [column]], 1).axes[0].levels or ())
        for column, (name, pair, kind) in enumerate(zip(names, pairs, table.dtypes, strict=True))
    ]
