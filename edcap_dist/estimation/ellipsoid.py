"""A distribution that gives every cell of an ellipsoid at least a known probability, however coarse the grid.

Each axis in turn is drawn from a Gaussian, given those before it, and rounded to the nearest cell. A cell that lies
z deviations from the mean, and at least 2h from its neighbours, then has a chance of exp(-z^2 / 2) erf(h / sqrt 2)
or more. Over the axes of a cell in the ellipsoid, the squares of z have a known largest sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from edcap_dist.estimation.mixture import Uniform

# An axis whose table strays this little from a line, as a share of the radius, counts as one. The radius grows by it.
_STRAIGHT = 1e-6
# The squared radius grows by this share to take in the box, which closes an ellipsoid that is open in some direction.
_RIDGE = 0.01
# The squared radii to try, in deviations for each axis. 1 is best on a fine grid.
_SQUARED_RADII = (1, 0.8, 0.6, 0.4, 0.2)


@dataclass(frozen=True)
class Ellipsoid:
    """The cells where `|root @ (v - centre)| <= radius`. v has a cell's coordinate along each of `axes`."""

    axes: list[int]  # any other is drawn uniformly
    coordinates: list[np.ndarray]  # of the cells along each of those axes, all different
    root: np.ndarray  # upper triangular, with a positive diagonal
    centre: np.ndarray
    radius: float
    shape: np.ndarray

    @classmethod
    def around(cls, tables: Sequence[np.ndarray], offset: np.ndarray, radius: float) -> Self | None:
        """It holds each cell where `|offset + sum(tables[axis][cell[axis]])| <= radius`. None if no axis is a line."""
        axes, coordinates, directions, free = [], [], [], [np.zeros((len(offset), 1))]
        for axis, table in enumerate(tables):
            middle = table.mean(axis=0)
            offset, table = offset + middle, table - middle
            direction = table[np.square(table).sum(axis=1).argmax()]
            along = table @ direction / (direction @ direction or 1)
            stray = np.linalg.norm(table - np.outer(along, direction), axis=1).max()
            if stray <= _STRAIGHT * radius and len(np.unique(along)) == len(along) > 1:
                radius += stray
                axes.append(axis)
                coordinates.append(along)
                directions.append(direction)
            else:
                free.append(table.T)
        if not axes:
            return None
        # Whatever the other axes add lies in these directions, and leaving those out only shortens a vector.
        basis, lengths, _ = np.linalg.svd(np.hstack(free), full_matrices=False)
        basis = basis[:, lengths > _STRAIGHT * radius]
        radius += _STRAIGHT * radius * len(tables)
        system = np.column_stack([*directions, offset])
        # Coordinates lie between -1 and 1, so these rows add no more than the squared radius gains.
        ridge = radius * math.sqrt(_RIDGE / len(axes)) * np.eye(len(axes), len(axes) + 1)
        upper = np.linalg.qr(np.vstack([system - basis @ (basis.T @ system), ridge])).R
        root, centre = upper[:-1, :-1], -np.linalg.solve(upper[:-1, :-1], upper[:-1, -1])
        left = math.sqrt(max((1 + _RIDGE) * radius**2 - upper[-1, -1] ** 2, _RIDGE * radius**2))
        root, shape = root * np.sign(root.diagonal())[:, None], np.array([[len(t)] for t in tables], float)
        reaches = (math.sqrt(square * len(axes)) for square in _SQUARED_RADII)
        tried = (cls(axes, coordinates, root * reach / left, centre, reach, shape) for reach in reaches)
        return min(tried, key=lambda each: each.log_cells)

    @cached_property
    def log_cells(self) -> float:
        """No cell of the ellipsoid is less likely than 1 in so many, so it has no more cells than that."""
        from scipy.special import erf

        inverse, slopes, total = np.linalg.inv(self.root), [], self._others.log_cells + self.radius**2 / 2
        reaches = self.radius * np.linalg.norm(inverse, axis=1)
        for k, along in enumerate(self.coordinates):
            along = np.sort(along) - self.centre[k]
            gaps = np.diff(along, prepend=-np.inf, append=np.inf)
            costs = -np.log(erf(np.minimum(gaps[:-1], gaps[1:]) * self.root[k, k] / math.sqrt(8)))
            near = abs(along) <= max(reaches[k], abs(along).min())
            # Cells crowd where an axis is bent. A line above their costs has a known peak in the ellipsoid.
            slopes.append(np.polyfit(along[near], costs[near], 1)[0] if near.sum() > 2 else 0.0)
            total += (costs - slopes[-1] * along)[near].max()
        return float(total + self.radius * np.linalg.norm(slopes @ inverse))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        cells, offsets = self._others.draw(count, rng), np.zeros((len(self.axes), count))
        for k, (order, borders) in reversed(list(enumerate(self._borders))):
            drawn = (rng.standard_normal(count) - self.root[k] @ offsets) / self.root[k, k]
            cells[self.axes[k]] = chosen = order[np.searchsorted(borders[1:-1], drawn)]
            offsets[k] = self.coordinates[k][chosen] - self.centre[k]
        return cells

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        indices, logs = cells[self.axes].astype(np.intp), self._others.log_probability(cells)
        offsets = np.array([*map(np.take, self.coordinates, indices)]) - self.centre[:, None]
        shifts = np.triu(self.root, 1) @ offsets
        for k, (order, borders) in enumerate(self._borders):
            places = np.argsort(order)[indices[k]]
            low, high = (borders[places + end] * self.root[k, k] + shifts[k] for end in (0, 1))
            # The lower tail is the precise one.
            side = np.where(low > 0, -1, 1)
            logs += np.log(np.maximum(abs(ndtr(side * high) - ndtr(side * low)), np.finfo(float).tiny))
        return logs

    @cached_property
    def _others(self) -> Uniform:
        shape = self.shape.copy()
        shape[self.axes] = 1
        return Uniform(shape)

    @cached_property
    def _borders(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each axis, its cells in rising order, and the points around them, measured from the centre."""
        rising = (
            np.sort(along) - middle for along, middle in zip(self.coordinates, self.centre, strict=True)
        )
        borders = (np.concatenate([[-np.inf], (each[:-1] + each[1:]) / 2, [np.inf]]) for each in rising)
        return list(zip(map(np.argsort, self.coordinates), borders, strict=True))
