"""The box with ranks in place of values on each axis with edges, so that a search can treat all axes as even."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from edcap_dist.audit.diagnostics.points import PointLabeller
from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid
from edcap_dist.core.space import Space

LabelCells = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class RankLabeller(PointLabeller):
    """Its `space` runs from 0 to 1 along each axis with edges. A point there stands for its cell's value."""

    by_value: PointLabeller
    label_cells: LabelCells | None  # the model's labels from a scan's engine, if every point is a cell's

    @classmethod
    def of(cls, labeller: PointLabeller, label_cells: LabelCells) -> Self:
        space = labeller.space
        axes = [
            Axis(axis.name, axis.cells, 0.0, 1.0, missing=axis.missing) if axis.edges else axis
            for axis in space.grid.axes
        ]
        only_cells = np.array_equal(space.free, space.ranked)
        return cls(
            Space(Grid.from_axes(axes), None), labeller.own, labeller, label_cells if only_cells else None
        )

    def ranks(self, points: np.ndarray) -> np.ndarray:
        space = self.by_value.space
        return np.where(space.ranked, space.unit(points), points) if space.ranked.any() else points

    def values(self, points: np.ndarray) -> np.ndarray:
        space = self.by_value.space
        return np.where(space.ranked, space.at(points), points) if space.ranked.any() else points

    def labels(self, points: np.ndarray) -> np.ndarray:
        if self.label_cells is None:
            return self.by_value.labels(self.values(points))
        return self.label_cells(self.by_value.space.cells_at(points))
