"""A correlated distribution on the grid, for one patch of a region: a blob, or a piece of a thin tilted sheet.

Each axis in turn is a rounded linear function of the earlier ones, plus an independent whole number. That shear
maps cells to cells one to one, so a cell's probability is that of its remainders, with nothing to integrate.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from edcap_dist.estimation.marginals import Bells, Marginals
from edcap_dist.estimation.mixture import effective_size, slices

# With more axes, a pilot has too few hits to tell correlations from noise.
MOST_CORRELATED_AXES = 100
# The variance of a point within its cell, which keeps a covariance invertible.
CELL_VARIANCE = 1 / 12
# Slopes are multiples of this, so their sums are exact and round alike when drawing and when weighing.
_SLOPE_UNIT = 2.0**-22


@dataclass(frozen=True)
class Shear:
    axes: np.ndarray  # those that depend on others, each after all that it depends on
    slopes: np.ndarray  # (len(axes), all axes)
    offsets: np.ndarray  # (len(axes), 1)

    @classmethod
    def none(cls, axes: int) -> Self:
        return cls(np.empty(0, np.intp), np.empty((0, axes)), np.empty((0, 1)))

    @classmethod
    def fit(cls, cells: np.ndarray, weights: np.ndarray) -> Self:
        """Regress each axis on the wider ones, and keep the regressions that gain more than chance would."""
        if len(cells) > MOST_CORRELATED_AXES:
            return cls.none(len(cells))
        mean, covariance = moments(cells, weights)
        order, slopes = _regressions(covariance)
        slopes = np.round(slopes / _SLOPE_UNIT) * _SLOPE_UNIT
        shear = cls(order, slopes, np.round((0.5 - slopes @ mean) / _SLOPE_UNIT) * _SLOPE_UNIT)
        left = np.diag(moments(shear.remainders(cells), weights)[1])
        size, terms = effective_size(weights), np.arange(len(cells))
        gain = (size - terms - 1) * np.log(np.diag(covariance) / left)[order]
        kept = (size > terms + 3) & (gain > 2 * terms + 4)
        return cls(order[kept], slopes[kept], shear.offsets[kept])

    def remainders(self, cells: np.ndarray) -> np.ndarray:
        if not len(self.axes):
            return cells
        shifts, remainders = self.slopes @ cells, cells.copy()
        shifts += self.offsets
        remainders[self.axes] -= np.floor(shifts, out=shifts)
        return remainders

    def cells(self, remainders: np.ndarray) -> np.ndarray:
        """The inverse of `remainders`, in place."""
        for axis, slopes, offset in zip(self.axes, self.slopes, self.offsets, strict=True):
            remainders[axis] += np.floor(slopes @ remainders + offset)
        return remainders


@dataclass(frozen=True)
class Patch:
    shear: Shear
    bells: Bells
    marginals: Marginals

    @classmethod
    def fit(cls, cells: np.ndarray, weights: np.ndarray, shape: np.ndarray) -> Self:
        shear = Shear.fit(cells, weights)
        lowest, highest = np.zeros_like(shape), shape - 1
        lowest[shear.axes], highest[shear.axes] = -np.inf, np.inf
        return cls(shear, *Bells.fit(shear.remainders(cells), weights, lowest, highest))

    def flattened(self, power: float) -> Self:
        return replace(self, marginals=self.bells.flattened(power))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.shear.cells(self.marginals.draw(count, rng))

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        logs = np.empty(cells.shape[1])
        for batch in slices(len(logs), len(cells)):
            logs[batch] = self.marginals.log_probability(self.shear.remainders(cells[:, batch]))
        return logs


def moments(cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `(axes, 1)` mean and the covariance of points that are spread within these cells."""
    weights = weights / weights.sum()
    mean = (cells @ weights)[:, None]
    centred = cells - mean
    return mean, (centred * weights) @ centred.T + CELL_VARIANCE * np.eye(len(cells))


def _regressions(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes, always the one with most unexplained variance next, and each one's slopes on those before it."""
    left, slopes = covariance.copy(), np.zeros_like(covariance)
    order, rows = np.empty(len(left), np.intp), np.empty_like(slopes)
    for position in range(len(left)):
        axis = order[position] = left.diagonal().argmax()
        rows[position], along = slopes[axis], left[axis] / left[axis, axis]
        innovation = -rows[position]
        innovation[axis] = 1
        slopes += along[:, None] * innovation
        left -= along[:, None] * left[axis]
    return order, rows
