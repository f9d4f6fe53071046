"""Checks of a graph against its model, which decide whether the graph may stand for the model.

A float32 network and its weights in float64 differ in a thin layer along each boundary, whose volume is
measured, and wherever a whole region ties in float32. No sample could rule that out, so the graph is read for it.
"""

from math import ceil

import numpy as np

from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import NotLowered, rewired
from edcap_dist.lowering.calling.labellers import ModelLabeller

# The reference is slow, so a graph with very many units or trees is checked at fewer cells.
_CHECKED_VALUES, _FEWEST_CELLS, _TREE_WORK_A_VALUE = 1 << 20, 16, 12
_ROUNDOFF = rounding.FLOAT32.roundoff
# Errors so many times float32's change so many times as many labels, which a small sample can count.
_MAGNIFICATION, _MOST_CHANGED_SHARE = 1000, 3e-5
# A curve is saturated where it is this flat, or this near its limit.
_SATURATED = 1e-3
# The most that rounding may be of the spread of a linear function of the features.
_COARSEST = 1e-5
_SAMPLED_CELLS = 512


def check_graph(graph: nodes.Graph, features: Features, own: ModelLabeller, cells: np.ndarray) -> None:
    """The graph must give the model's label at each cell that a kernel would not hand to the model anyway."""
    walks = sum(node.work for node in graph.nodes if isinstance(node, Forest)) // _TREE_WORK_A_VALUE
    affordable = max(_FEWEST_CELLS, _CHECKED_VALUES // (walks + sum(node.width for node in graph.nodes)))
    cells = cells[:: ceil(len(cells) / affordable)]
    points = features.at(cells)
    differing = reference.labels(graph, points) != own.label_cells(cells)
    if differing.any():
        for cell in cells[differing][~is_near_a_tie(graph, features, points[differing])]:
            raise NotLowered(f"its graph disagreed with it at the cell {cell.tolist()}")


def is_near_a_tie(graph: nodes.Graph, features: Features, points: np.ndarray) -> np.ndarray:
    """At which points the model's own rounding could change the label."""
    bounds = rounding.model_bounds(graph, *features.hull)
    assert bounds is not None, "lowering lets no such graph through"
    signs = [node.source for node in graph.nodes if isinstance(node, nodes.Step)]
    signs += [] if graph.gate is None else [graph.gate]
    # Each with the place in sorted order where the winners end.
    rankings = [(graph.scores, -1)]
    rankings += [(node.source, -1) for node in graph.nodes if isinstance(node, nodes.Vote)]
    rankings += [(node.source, node.k) for node in graph.nodes if isinstance(node, nodes.Nearest)]
    values = reference.evaluate(points, *signs, *(node for node, _ in rankings))
    near = np.zeros(len(points), bool)
    for node, value in zip(signs, values, strict=False):
        near |= (abs(value) < 2 * bounds[node].error).any(axis=1)
    for (node, place), value in zip(rankings, values[len(signs) :], strict=True):
        if abs(place) < node.width:
            ordered = np.sort(value, axis=1)
            near |= ordered[:, place] - ordered[:, place - 1] < 4 * bounds[node].error.max()
    return near


def float64_suffices(graph: nodes.Graph, features: Features, own: ModelLabeller, cells: np.ndarray) -> bool:
    """Whether the graph has the labels of `own`, which works in float32, at all but 1 cell in 10,000."""
    # Logits become probabilities in float64, but a network's own probabilities saturate.
    if not own.decoder.logits and (own.decoder.confidence or 0) > 1 - _SATURATED:
        return False
    if _may_tie_over_a_region(graph, features):
        return False
    cells = cells[:: ceil(len(cells) / _SAMPLED_CELLS)]
    points, labels = features.at(cells), own.label_cells(cells)
    with np.errstate(all="ignore"):
        perturbed = _perturbed_labels(graph, points)
    if perturbed is None:
        return False
    changed = perturbed != labels
    are_few = changed.mean() <= _MAGNIFICATION * _MOST_CHANGED_SHARE
    return are_few and np.array_equal(reference.labels(graph, points[changed]), labels[changed])


def _perturbed_labels(graph: nodes.Graph, points: np.ndarray) -> np.ndarray | None:
    """The labels under magnified rounding errors; None where float32 is too coarse for the features."""
    random, linear, scoring = np.random.default_rng(0), set[nodes.Node](), set(nodes.walk(graph.scores))
    values: dict[nodes.Node, np.ndarray] = {}
    for node in graph.nodes:
        sources = [values[source] for source in node.sources]
        value = values[node] = reference.apply(node, sources, points)
        if isinstance(node, nodes.Input | nodes.Affine | nodes.Rescale | nodes.Sum | nodes.Concat):
            linear.update([node] * linear.issuperset(node.sources))
        if node not in scoring or (size := _rounded_size(node, sources, value)) is None:
            continue
        if node in linear and _ROUNDOFF * np.linalg.norm(size) > _COARSEST * np.linalg.norm(value.std(0)):
            return None
        noise = random.random(value.shape, np.float32) - 0.5
        values[node] = value + noise * (2 * _MAGNIFICATION * _ROUNDOFF * size)
    winners = values[graph.scores].argmax(axis=1)
    return winners if graph.gate is None else np.where(values[graph.gate][:, 0] > 0, graph.classes, winners)


def _rounded_size(node: nodes.Node, sources: list[np.ndarray], value: np.ndarray) -> np.ndarray | None:
    """For each unit, the typical size of the numbers that are rounded in computing it, if any are."""
    match node:
        case nodes.Affine():
            return abs(sources[0]).mean(axis=0) @ abs(node.weights) + abs(node.bias)
        case nodes.Rescale():
            return (abs(sources[0]).mean(axis=0) + abs(node.shift)) * abs(node.scale)
        case nodes.Constant() | nodes.Concat() | nodes.Step() | nodes.Vote():
            return None
        case nodes.Activation() if not _is_curved(node):
            return None
    return abs(value).mean(axis=0)


def _may_tie_over_a_region(graph: nodes.Graph, features: Features) -> bool:
    """Whether a whole region could tie: scores may saturate, or round weights put a boundary on many centres."""
    causes: dict[nodes.Node, set[nodes.Node]] = {}
    for node in graph.nodes:
        inherited = [causes[source] for source in node.sources]
        match node:
            case nodes.Affine() if _is_fitted(node.weights):
                causes[node] = {node} if _has_like_columns(node.weights) else set()
            case nodes.Step() | nodes.Vote() | nodes.Constant():
                causes[node] = set()
            case nodes.Input() | nodes.Softmax() | nodes.Decay():
                causes[node] = {node}
            case nodes.Activation() if _is_curved(node):
                causes[node] = {node} | inherited[0]
            case nodes.Sum() if not all(inherited):
                causes[node] = set()
            case _:
                causes[node] = set().union(*inherited)
    choosing = nodes.walk(graph.scores)
    compared = [graph.scores, *(n.source for n in choosing if isinstance(n, nodes.Step | nodes.Vote))]
    return not all(
        isinstance(cause, nodes.Activation) and _saturates_harmlessly(cause, graph, features)
        for cause in set().union(*(causes[node] for node in compared))
    )


def _is_curved(node: nodes.Activation) -> bool:
    return ACTIVATIONS[node.function].curvature(*node.arguments) > 0


def _is_fitted(weights: np.ndarray) -> bool:
    """Whether each unit has weights of several sizes that are not round numbers, in binary or in decimal."""
    sizes = abs(weights[:: ceil(len(weights) / 64)])
    with np.errstate(all="ignore"):
        digits = sizes / 10 ** np.floor(np.log10(sizes) - 2)
        odd = (abs(digits - digits.round()) > 1e-3) & (np.frexp(sizes)[0] * 256 % 1 > 0)
    largest, least = sizes.max(axis=0, where=odd, initial=0), sizes.min(axis=0, where=odd, initial=np.inf)
    return bool(odd.all() if len(weights) == 1 else (largest > least).all())


def _has_like_columns(weights: np.ndarray) -> bool:
    ordered = weights[:, np.argsort(weights.sum(axis=0))]
    return bool((abs(np.diff(ordered)) <= _SATURATED * abs(ordered[:, 1:]).max(axis=0)).all(axis=0).any())


def _saturates_harmlessly(curve: nodes.Activation, graph: nodes.Graph, features: Features) -> bool:
    """Whether it is a lone output that is cut well away from its limits, or never saturates within the box."""

    def function(x: np.ndarray) -> np.ndarray:
        return ACTIVATIONS[curve.function].exact(x, *curve.arguments)

    alone = rewired(graph, {curve: nodes.Input(1)})
    if curve.width == 1 and sum(isinstance(node, nodes.Input) for node in alone.nodes) == 1:
        around = function(np.array([[-1e3], [1e3]])) + np.array([-0.999, 0.999]) * _SATURATED
        below, above = reference.labels(alone, around.reshape(-1, 1)).reshape(2, 2).T
        if np.array_equal(below, above):
            return True
    bounds = rounding.bounds(nodes.Graph(curve.source, 0), *features.hull, rounding.FLOAT64)
    assert bounds is not None, "`obstacle` lets no such graph through"
    ends = np.array([bounds[curve.source].low, bounds[curve.source].high])
    return bool((abs(function(ends + 0.5) - function(ends - 0.5)) > _SATURATED).all())
