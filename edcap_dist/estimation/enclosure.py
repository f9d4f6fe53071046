"""Enclosures: ellipsoids outside which a model's graph provably accepts nothing, as with Gaussian gates."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from edcap_dist.estimation.proposals import Mixture, Uniform, log_sum, relative
from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.features import Features
from edcap_dist.lowering.guarded import GatedLabeller
from edcap_dist.lowering.prepared import PreparedModel

# An axis whose table strays this little from a line, as a share of the radius, counts as one. The radius grows by it.
_STRAIGHT = 1e-6
# The squared radius grows by this share to take in the box, which closes an ellipsoid that is open in some direction.
_RIDGE = 0.01
# The squared radii to try, in deviations for each axis. 1 is best on a fine grid.
_SQUARED_RADII = (1, 0.8, 0.6, 0.4, 0.2)

# Far more than float64 rounds a norm by.
_MARGIN = 1e-6
_MOST_TABLE_VALUES = 1 << 24

Balls = list[tuple[nodes.Node, float]]  # where any of these vectors is no longer than its radius


@dataclass(frozen=True)
class Ellipsoid:
    """A proposal that gives every cell of an ellipsoid at least a known probability, however coarse the grid.

    The ellipsoid has the cells where `|root @ (v - centre)| <= radius`, v being a cell's coordinates along `axes`.
    Each axis in turn is drawn from a Gaussian, given those before it, and rounded to the nearest cell. A cell that
    lies z deviations from the mean, and at least 2h from its neighbours, then has a chance of
    exp(-z^2 / 2) erf(h / sqrt 2) or more. Over the axes of a cell in the ellipsoid, the squares of z have a known
    largest sum.
    """

    axes: list[int]  # any other is drawn uniformly
    coordinates: list[np.ndarray]  # of the cells along each of those axes, all different
    root: np.ndarray  # upper triangular, with a positive diagonal
    centre: np.ndarray
    radius: float
    shape: np.ndarray

    @classmethod
    def around(cls, tables: Sequence[np.ndarray], offset: np.ndarray, radius: float) -> Self | None:
        """One around the cells where `|offset + sum(tables[axis][cell[axis]])| <= radius`, if any axis is a line."""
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
            # Cells that coincide, as one for missing values does with its stand-in, cannot be told apart.
            if not gaps.all():
                return math.inf
            costs = -np.log(erf(np.minimum(gaps[:-1], gaps[1:]) * self.root[k, k] / math.sqrt(8)))
            near = abs(along) <= max(reaches[k], abs(along).min())
            # Cells crowd where an axis is bent. A line above their costs has a known peak in the ellipsoid.
            slopes.append(np.polyfit(along[near], costs[near], 1)[0] if near.sum() > 2 else 0.0)
            total += (costs - slopes[-1] * along)[near].max()
        return float(total + self.radius * np.linalg.norm(slopes @ inverse))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        cells = rng.integers(self._others.shape.astype(int), size=(len(self.shape), count))
        offsets = np.zeros((len(self.axes), count))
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


@dataclass(frozen=True)
class Enclosure:
    """A proposal that draws each accepted cell with a chance of at least 1 in `exp(log_cells)`."""

    proposal: Mixture
    log_cells: float
    ellipsoids: int


def enclosure_of(prepared: PreparedModel) -> Enclosure | None:
    """The smallest enclosure that the graph shows, if any."""
    if prepared.lowered is not None:
        graph, features = prepared.lowered.graph, prepared.lowered.features
    elif isinstance(prepared.labeller, GatedLabeller) and prepared.labeller.compiled:
        graph, features = prepared.labeller.compiled
    else:
        return None
    found, shape = [], prepared.grid.shape
    for balls in filter(None, _accepting(graph, features)):
        if sum(shape) * sum(vector.width + len(shape) for vector, _ in balls) > _MOST_TABLE_VALUES:
            continue
        parts = [part for ball in balls if (part := _ellipsoid(*ball, features, shape))]
        sizes = np.array([part.log_cells for part in parts])
        if len(parts) == len(balls) and np.isfinite(sizes).all():
            proposal = Mixture(zip(relative(sizes, sizes.max()), parts, strict=True))
            found.append(Enclosure(proposal, float(log_sum(sizes)), len(parts)))
    return min(found, key=lambda each: each.log_cells, default=None)


def _accepting(graph: nodes.Graph, features: Features) -> Iterator[Balls | None]:
    """An accepted cell passes the gate, and has a class that scores as much as "reject"."""
    if graph.gate is not None:
        yield _at_most(graph.gate, np.ones(1), 0, features)
    if graph.scores.width > graph.classes:
        units = np.eye(graph.scores.width)
        yield _union(_at_most(graph.scores, units[-1] - unit, 0, features) for unit in units[:-1])


def _at_most(node: nodes.Node, weights: np.ndarray, limit: float, features: Features) -> Balls | None:
    """Balls that hold every cell where `node @ weights <= limit`; None if none can be shown to."""
    used = np.flatnonzero(weights)
    match node:
        case nodes.Norm(vector) if weights[0] > 0:
            return [(vector, max(limit / weights[0], 0) * (1 + _MARGIN) + _MARGIN**2)]
        case nodes.Affine(source, matrix, bias):
            return _at_most(source, matrix @ weights, limit - bias @ weights, features)
        case nodes.Rescale(source, shift, scale):
            return _at_most(source, scale * weights, limit + (shift * scale) @ weights, features)
        case nodes.Activation(source, "relu") if weights.min() >= 0:
            return _at_most(source, weights, limit, features)
        case nodes.Step(source) if weights.min() >= 0 and limit < weights.sum():
            off = (_at_most(source, unit, 0, features) for unit in np.eye(node.width)[used])
            # Either every step is 0, or some step is.
            return next(filter(None, off), None) if np.all(weights[used] > limit) else _union(off)
        case nodes.Sum(parts) | nodes.Concat(parts):
            stops = np.cumsum([part.width for part in parts])[:-1]
            shares = np.split(weights, stops) if isinstance(node, nodes.Concat) else [weights] * len(parts)
            terms = [term for term in zip(parts, shares, strict=True) if term[1].any()]
            for term in terms:
                if len(terms) == 1:
                    return _at_most(*term, limit, features)
                if any(isinstance(each, nodes.Norm) for each in nodes.walk(term[0])):
                    others = sum(_least(*other, features) for other in terms if other is not term)
                    if np.isfinite(others) and (balls := _at_most(*term, limit - others, features)):
                        return balls
    return None


def _union(each: Iterable[Balls | None]) -> Balls | None:
    union: Balls = []
    for balls in each:
        if balls is None:
            return None
        union += balls
    return union


def _least(node: nodes.Node, weights: np.ndarray, features: Features) -> float:
    if (found := rounding.bounds(nodes.Graph(node, 1), *features.hull, rounding.FLOAT64)) is None:
        return -np.inf
    bound = found[node]
    return float(np.where(weights > 0, bound.low, bound.high) @ weights - bound.error @ abs(weights))


def _ellipsoid(
    vector: nodes.Node, radius: float, features: Features, shape: tuple[int, ...]
) -> Ellipsoid | None:
    if not _is_sum_over_axes(vector, features):
        return None
    # Each axis runs through its cells while the others stay at their first.
    cells = np.zeros((sum(shape), len(shape)), np.intp)
    moving = np.arange(len(shape)).repeat(shape)
    cells[np.arange(len(cells)), moving] = np.concatenate([*map(np.arange, shape)])
    [values] = reference.evaluate(features.at(cells), vector)
    if not abs(values).max() < radius / _MARGIN**1.5:
        return None  # Their differences would round by more than the margin.
    return Ellipsoid.around(np.split(values - values[0], np.cumsum(shape)[:-1]), values[0], radius)


def _is_sum_over_axes(vector: nodes.Node, features: Features) -> bool:
    """Whether it is linear in units that each follow one axis."""
    follows: dict[nodes.Node, np.ndarray] = {}  # (width, axes)
    units = np.eye(max(features.axes) + 1, dtype=bool)[list(features.axes)]
    for node in nodes.walk(vector):
        match node, [follows[source] for source in node.sources]:
            case nodes.Input(), _:
                follows[node] = units
            case nodes.Rescale(), [source]:
                follows[node] = source
            case nodes.Activation() | nodes.Step(), [source] if source.sum(axis=1).max() <= 1:
                follows[node] = source
            case nodes.Slice(_, start, stop), [source]:
                follows[node] = source[start:stop]
            case nodes.Affine(_, weights), [source]:
                follows[node] = abs(weights.T) @ source > 0
            case nodes.Sum(), sources:
                follows[node] = np.any(sources, axis=0)
            case nodes.Concat(), sources:
                follows[node] = np.vstack(sources)
            case _:
                return False
    return True
