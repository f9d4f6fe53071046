"""The float64 evaluator. It defines what a graph means; every other engine must agree with it."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.graph import coupling, nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.forests import Forest

# BLAS rounds a row differently in batches of different sizes, which would decide exact ties by
# chance. Layers up to this many weights do without it.
_ORDERED_WEIGHTS = 1024
_BATCH_VALUES = 1 << 21


def evaluate(points: np.ndarray, *roots: nodes.Node) -> list[np.ndarray]:
    """The `(n, width)` value of each root at the `(n, features)` points."""
    order = list(nodes.walk(*roots))
    points = np.asarray(points, np.float64)
    rows = max(256, _BATCH_VALUES // sum(node.width for node in order))
    results = [np.empty((len(points), root.width)) for root in roots]
    for start in range(0, len(points), rows):
        values: dict[nodes.Node, np.ndarray] = {}
        batch = points[start : start + rows]
        for node in order:
            values[node] = apply(node, [values[source] for source in node.sources], batch)
        for result, root in zip(results, roots, strict=True):
            result[start : start + rows] = values[root]
    return results


def labels(graph: nodes.Graph, points: np.ndarray) -> np.ndarray:
    """The `(n,)` class indices at the `(n, features)` points; `graph.classes` means "reject"."""
    with np.errstate(over="ignore", invalid="ignore"):
        *gate, scores = evaluate(points, *graph.roots)
    undefined = np.isnan(np.hstack([scores, *gate])).any(axis=1)
    if undefined.any():
        raise InputError(f"The model's scores are NaN at {np.asarray(points)[undefined][0].tolist()}.")
    winners = scores.argmax(axis=1)
    return np.where(gate[0][:, 0] > 0, graph.classes, winners) if gate else winners


def apply(node: nodes.Node, sources: list[np.ndarray], points: np.ndarray) -> np.ndarray:
    """One node's `(n, width)` value, given those of its sources."""
    return RULES[node](node, *(sources or [points]))


def _affine(node: nodes.Affine, x: np.ndarray) -> np.ndarray:
    if node.weights.size > _ORDERED_WEIGHTS:
        return x @ node.weights + node.bias
    total = np.zeros((node.width, len(x)))
    for column, weights in zip(np.ascontiguousarray(x.T), node.weights, strict=True):
        total += weights[:, None] * column
    return total.T + node.bias


def _vote(node: nodes.Vote, x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), np.nan, np.arange(node.width) == x.argmax(axis=1)[:, None])


def _softmax(node: nodes.Softmax, x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / _total(powers)


def _distances(node: nodes.Distances, x: np.ndarray) -> np.ndarray:
    total = np.zeros((len(x), node.width))
    for column, coordinates in zip(x.T, node.points.T, strict=True):
        total += abs(column[:, None] - coordinates) ** node.power
    return total


def _nearest(node: nodes.Nearest, distances: np.ndarray) -> np.ndarray:
    """Of points equally far, the first is the nearer. Those at distance 0 take all the weight."""
    # Sorting is quick where all but a few are equal.
    kth = np.partition(distances, node.k - 1, axis=1)[:, [node.k - 1]]
    chosen = np.argsort(np.where(distances <= kth, distances, np.inf), axis=1, kind="stable")[:, : node.k]
    weights = np.ones(chosen.shape)
    if node.by_distance:
        assert isinstance(node.source, nodes.Distances)
        near = np.take_along_axis(distances, chosen, axis=1) ** (1 / node.source.power)
        # The reciprocal of a smaller distance would overflow.
        weights = np.where(near[:, :1] == 0, near == 0, 1 / near.clip(min=1e-300))
        weights /= _total(weights)
    votes = np.zeros((len(chosen), node.classes))
    for owners, weight in zip(node.owners[chosen].T, weights.T, strict=True):
        votes[np.arange(len(votes)), owners] += weight
    return votes


def _coupling(node: nodes.Coupling, pairs: np.ndarray) -> np.ndarray:
    classes = node.classes
    q, shares = coupling.matrix(list(pairs.T), classes), np.full((classes, len(pairs)), 1 / classes)
    for _ in range(coupling.MOST_SWEEPS):
        qp, pqp = coupling.slopes(q, list(shares))
        going = abs(np.array(qp) - pqp).max(axis=0) >= coupling.tolerance(classes)
        if not going.any():
            break
        shares = np.where(going, coupling.sweep(q, list(shares), qp, pqp), shares)
    return shares.T


def _pair(node: nodes.Pair, *parts: np.ndarray) -> np.ndarray:
    old, new = (
        np.where(gate[0][:, 0] > 0 if gate else False, rejected, vote.argmax(axis=1))
        for (*gate, vote), rejected in zip(node.halved(parts), node.classes, strict=True)
    )
    chosen = np.arange(node.width) == (old * node.sizes[1] + new)[:, None]
    return np.where(np.isnan(np.hstack(parts)).any(axis=1, keepdims=True), np.nan, chosen)


def _total(x: np.ndarray) -> np.ndarray:
    """Each row's sum, `(n, 1)`, added in an order that does not depend on the array's layout."""
    return reduce(np.add, x.T)[:, None]


# A rule takes the node and its sources' values. A node without sources is given the points.
RULES = nodes.RuleTable[Callable[..., np.ndarray]](
    {
        nodes.Input: lambda _, points: points,
        nodes.Constant: lambda node, points: np.broadcast_to(node.values, (len(points), node.width)),
        nodes.Slice: lambda node, x: x[:, node.start : node.stop],
        nodes.Rescale: lambda node, x: (x - node.shift) * node.scale,
        nodes.Affine: _affine,
        nodes.Activation: lambda node, x: ACTIVATIONS[node.function].exact(x, *node.arguments),
        nodes.Decay: lambda node, x: np.exp(-node.rate * x),
        nodes.Step: lambda _, x: np.heaviside(x, 0.0),
        nodes.Vote: _vote,
        nodes.Softmax: _softmax,
        nodes.Norm: lambda _, x: np.sqrt(_total(np.square(x))),
        nodes.Normalise: lambda node, x: x / np.sqrt(_total(np.square(x)) + node.epsilon),
        nodes.Distances: _distances,
        nodes.Nearest: _nearest,
        nodes.Coupling: _coupling,
        Forest: Forest.evaluate,
        nodes.Product: lambda _, *parts: reduce(np.multiply, parts),
        nodes.Sum: lambda _, *parts: reduce(np.add, parts),
        nodes.Concat: lambda _, *parts: np.hstack(parts),
        nodes.Pair: _pair,
    }
)
