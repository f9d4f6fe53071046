"""Proves from a model's graph that it accepts nothing outside some ellipsoids, as Gaussian gates do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edcap_dist.estimation.ellipsoid import Ellipsoid
from edcap_dist.estimation.mixture import Mixture, log_sum, relative
from edcap_dist.estimation.probing import DrawLabeller
from edcap_dist.estimation.tasks import Sampling
from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.features import Features
from edcap_dist.lowering.guarded import GatedLabeller
from edcap_dist.lowering.prepared import PreparedModel

# Far more than float64 rounds a norm by.
_MARGIN = 1e-6
_MOST_TABLE_VALUES = 1 << 24

Balls = list[tuple[nodes.Node, float]]  # where any of these vectors is no longer than its radius


@dataclass(frozen=True)
class Enclosure:
    """The proposal draws each accepted cell with a chance of at least 1 in `exp(log_cells)`."""

    proposal: Mixture
    log_cells: float
    ellipsoids: int


@dataclass(frozen=True)
class EnclosedDraws(Sampling):
    """The answer has an unbiased size for each class, in units of the most that a hit can weigh."""

    classes: int
    enclosure: Enclosure

    def answer(self, probe: DrawLabeller) -> np.ndarray:
        sizes, proposal = np.zeros(self.classes), self.enclosure.proposal
        for cells, labels in probe.draw(proposal, self.draws):
            accepted = labels < self.classes
            logs = proposal.log_probability(cells[:, accepted]) + self.enclosure.log_cells
            sizes += np.bincount(labels[accepted], np.exp(-logs), self.classes)
        return sizes


def enclosure_of(prepared: PreparedModel) -> Enclosure | None:
    """The smallest that the graph shows."""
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
        if len(parts) == len(balls):
            sizes = np.array([part.log_cells for part in parts])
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
    cells[np.arange(len(cells)), np.arange(len(shape)).repeat(shape)] = np.concatenate(
        [*map(np.arange, shape)]
    )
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
