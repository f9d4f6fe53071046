"""Models whose regions can be counted exactly by other means, however large the grid.

Each has the grid [0, cells] on every axis, so that a point's cell is its whole part.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import edcap_dist as ed

REJECTED = -1


@dataclass
class Region:
    """One class, 0, with `size` cells. `holds` takes (n, axes) cell indices."""

    holds: Callable[[np.ndarray], np.ndarray]
    size: int
    rows: np.ndarray
    cells: int

    @property
    def grid(self):
        return ed.Grid([(0, self.cells)] * self.rows.shape[1], self.cells)

    def predict(self, points):
        return np.where(self.holds(points.astype(np.int64)), 0, REJECTED)

    def estimate(self, **options):
        X, y = self.rows + 0.5, np.zeros(len(self.rows), int)
        return ed.estimate(self.predict, X, y, grid=self.grid, reject_label=REJECTED, **options)


def lattice_points(axes, square):
    """The whole-number points at most sqrt(square) from the origin, counted one axis at a time."""
    counts = np.zeros(square + 1, object)
    counts[0], reach = 1, math.isqrt(square)
    for _ in range(axes):
        counts = sum(
            np.append(np.zeros(k * k, object), counts)[: square + 1] for k in range(-reach, reach + 1)
        )
    return int(counts.sum())


def within_ball(rng, count, axes, square):
    points = rng.normal(size=(20 * count, axes))
    points = np.rint(points * math.sqrt(square / (axes + 2))).astype(np.int64)
    return points[(points**2).sum(axis=1) <= square][:count]


def ball(axes=13, cells=100, square=414):
    size, rows = lattice_points(axes, square), within_ball(np.random.default_rng(0), 150, axes, square // 2)
    centre = cells // 2
    return Region(lambda x: ((x - centre) ** 2).sum(axis=1) <= square, size, rows + centre, cells)


def cube(axes=13, cells=100, side=20):
    rows = np.random.default_rng(0).integers(side, size=(150, axes))
    return Region(lambda x: (x < side).all(axis=1), side**axes, rows, cells)


def sheet(axes=13, cells=100, thin=4, reach=24, thickness=3, bend=0.0):
    """The last `thin` axes lie within a few cells of dense functions of the others, which fill a ball."""
    rng, wide, centre = np.random.default_rng(0), axes - thin, cells // 2
    slopes = np.linalg.qr(rng.normal(size=(wide, thin)))[0]
    curves = bend * np.linalg.qr(rng.normal(size=(wide, thin)))[0]
    assert reach * (1 + bend) + thickness < centre

    def height(x):
        return np.floor(x @ slopes + np.square(x @ curves) / (reach * bend or 1) + 0.123).astype(np.int64)

    def holds(x):
        x = x - centre
        off = x[:, wide:] - height(x[:, :wide])
        return ((off >= 0) & (off < thickness)).all(axis=1) & ((x[:, :wide] ** 2).sum(axis=1) <= reach**2)

    base = within_ball(rng, 150, wide, reach**2 // 2)
    rows = np.hstack([base, height(base) + rng.integers(thickness, size=(len(base), thin))]) + centre
    return Region(holds, lattice_points(wide, reach**2) * thickness**thin, rows, cells)


def corner(axes=13, cells=100, total=108):
    """The cells whose indices sum to at most `total`."""
    size = sum(
        (-1) ** k * math.comb(axes, k) * math.comb(total - k * cells + axes, axes)
        for k in range(min(axes, total // cells) + 1)
    )
    rows = np.random.default_rng(0).integers(max(2, total // axes), size=(150, axes))
    return Region(lambda x: x.sum(axis=1) <= total, size, rows, cells)


def scattered(axes=13, cells=100, count=100, square=200):
    """A ball around each row, none touching another."""
    reach = math.isqrt(square)
    rows = np.random.default_rng(1).integers(reach, cells - reach, size=(count, axes))
    assert np.sort(((rows[:, None] - rows) ** 2).sum(axis=2), axis=1)[:, 1].min() > 4 * square
    lengths = (rows**2).sum(axis=1)

    def holds(x):
        return (lengths - 2.0 * x @ rows.T).min(axis=1) + (x**2).sum(axis=1) <= square

    return Region(holds, count * lattice_points(axes, square), rows, cells)


def shell(axes=11, cells=100, inner=330, outer=400):
    """A hollow ball."""
    points = np.random.default_rng(0).normal(size=(400, axes))
    points = np.rint(points / np.linalg.norm(points, axis=1)[:, None] * math.sqrt((inner + outer) / 2))

    def holds(x):
        squares = ((x - cells // 2) ** 2).sum(axis=1)
        return (inner < squares) & (squares <= outer)

    rows, size = (
        points.astype(np.int64) + cells // 2,
        lattice_points(axes, outer) - lattice_points(axes, inner),
    )
    return Region(holds, size, rows[holds(rows)][:150], cells)


def staircase(axes=10, cells=100):
    """The cells whose indices never fall from one axis to the next."""
    rows = np.sort(np.random.default_rng(0).integers(cells, size=(150, axes)))
    return Region(lambda x: (np.diff(x) >= 0).all(axis=1), math.comb(cells + axes - 1, axes), rows, cells)


def product(one, other):
    """The first axes lie in one region, and the rest in the other."""
    axes, count = one.rows.shape[1], min(len(one.rows), len(other.rows))
    rows = np.hstack([one.rows[:count], other.rows[:count]])
    return Region(
        lambda x: one.holds(x[:, :axes]) & other.holds(x[:, axes:]), one.size * other.size, rows, one.cells
    )


def with_island(region, sides):
    """Adds a box in the far corner of the first axes, where there is no row."""
    first = region.cells - np.array(sides)
    island = math.prod(sides) * region.cells ** (region.rows.shape[1] - len(sides))

    def holds(x):
        return region.holds(x) | (x[:, : len(sides)] >= first).all(axis=1)

    return Region(holds, region.size + island, region.rows, region.cells)


def boxes(*spans, cells=20):
    """A union of boxes, each a (first, stop) for every axis. The rows lie in the first."""
    spans = np.array(spans)
    size = sum(
        (-1) ** (count + 1) * math.prod(np.maximum(some[..., 1].min(0) - some[..., 0].max(0), 0).tolist())
        for count in range(1, len(spans) + 1)
        for some in map(np.array, itertools.combinations(spans, count))
    )
    rows = np.random.default_rng(0).integers(*spans[0].T, size=(150, spans.shape[1]))

    def holds(x):
        return np.any(
            [((x >= low) & (x < stop)).all(axis=1) for low, stop in spans.transpose(0, 2, 1)], axis=0
        )

    return Region(holds, size, rows, cells)


def ball_with_slab(axes=9, cells=30, square=10, free=4):
    """The slab runs through the ball's centre."""
    core = ball(axes, cells, square)

    def holds(x):
        return core.holds(x) | (x[:, free:] == cells // 2).all(axis=1)

    return Region(holds, core.size + cells**free - lattice_points(free, square), core.rows, cells)


def cube_with_tilted_slab(axes=8, cells=40, side=5):
    """The slab leaves a corner cube along a diagonal of each pair of axes, and is two cells thick across it."""

    def holds(x):
        across = x[:, ::2] - x[:, 1::2]
        return (x < side).all(axis=1) | ((across == 0) | (across == 1)).all(axis=1)

    size = side**axes + (2 * cells - 1) ** (axes // 2) - (2 * side - 1) ** (axes // 2)
    return Region(holds, size, cube(axes, cells, side).rows, cells)
