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
    label_cells: LabelCells  # the same model's labels from a scan's engine

    @classmethod
    def of(cls, labeller: PointLabeller, label_cells: LabelCells) -> Self:
        space = labeller.space
        axes = [
            Axis(axis.name, axis.cells, 0.0, 1.0, missing=axis.missing) if axis.edges else axis
            for axis in space.grid.axes
        ]
        return cls(Space(Grid.from_axes(axes), None), labeller.own, labeller, label_cells)

    def ranks(self, points: np.ndarray) -> np.ndarray:
        space = self.by_value.space
        return np.where(space.ranked, space.unit(points), points) if space.ranked.any() else points

    def values(self, points: np.ndarray) -> np.ndarray:
        space = self.by_value.space
        return np.where(space.ranked, space.at(points), points) if space.ranked.any() else points

    def labels(self, points: np.ndarray) -> np.ndarray:
        space = self.by_value.space
        if np.array_equal(space.free, space.ranked):
            # Every point is a cell's, so the scan's kernels can label it.
            return self.label_cells(space.cells_at(points))
        return self.by_value.labels(self.values(points))
