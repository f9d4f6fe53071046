"""Constant folding: rewrites a graph into an equal one that is cheaper to run."""

from collections.abc import Sequence

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.forests import Forest

# Of an exact sum that another forest reads.
_MOST_STEPS = 1 << 12


def fold(
    graph: nodes.Graph, origin: np.ndarray, paint: bool, stack: bool = False
) -> tuple[nodes.Graph, dict[nodes.Node, nodes.Node]]:
    """The graph as a function of `point - origin`, and the node that stands for each old one.

    Neighbouring linear nodes merge, in float64. The result has no `Slice`, and only `Affine`
    nodes read its `Input`. To `paint`, forests that read the input stay as they are, over the point itself.
    To `stack`, so do those that also read such forests' whole sums.
    """
    point = nodes.Affine(nodes.Input(len(origin)), np.eye(len(origin)), origin)
    folded: dict[nodes.Node, nodes.Node] = {}
    for node in graph.nodes:
        if (paint and is_painted(node)) or (stack and stacked_on(node)):
            folded[node] = node
            continue
        rebuilt = node.with_sources([folded[source] for source in node.sources])
        folded[node] = point if isinstance(node, nodes.Input) else _simplified(rebuilt)
    gate = None if graph.gate is None else folded[graph.gate]
    return nodes.Graph(folded[graph.scores], graph.classes, gate), folded


def is_first_layer(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Affine) and isinstance(node.source, nodes.Input)


def is_painted(node: nodes.Node) -> bool:
    """Whether the node is a forest whose leaves are boxes of the grid."""
    match node:
        case Forest(nodes.Input() | nodes.Slice(nodes.Input())):
            return True
    return False


def stacked_on(node: nodes.Node) -> list[Forest]:
    """If the node is a forest that reads only the input and painted forests' few exact sums, those forests."""
    parts = node.source.parts if isinstance(node, Forest) and isinstance(node.source, nodes.Concat) else ()
    forests = []
    for part in parts:
        match part:
            case Forest() if is_painted(part) and np.max(part.high - part.low) < _MOST_STEPS * part.grain:
                forests.append(part)
            case nodes.Input() | nodes.Slice(nodes.Input()):
                continue
            case _:
                return []
    return [] if any(forest.blur for forest in forests) else forests


def is_sum_over_axes(node: nodes.Distances, axes: Sequence[int]) -> bool:
    """Whether each coordinate follows one axis, given the axis of each feature."""
    layer = node.source
    if not (isinstance(layer, nodes.Affine) and is_first_layer(layer)):
        return False
    return all(len({axes[f] for f in np.flatnonzero(column).tolist()}) <= 1 for column in layer.weights.T)


def _simplified(node: nodes.Node) -> nodes.Node:
    match node:
        case nodes.Slice(source, start, stop):
            selection = np.eye(source.width, stop - start, -start)
            return _simplified(nodes.Affine(source, selection, np.zeros(stop - start)))
        case nodes.Rescale(nodes.Affine(source, weights, bias), shift, scale):
            return nodes.Affine(source, weights * scale, (bias - shift) * scale)
        case nodes.Affine(nodes.Rescale(source, shift, scale), weights, bias):
            merged = nodes.Affine(source, scale[:, None] * weights, bias - (shift * scale) @ weights)
            return _simplified(merged)
        case nodes.Affine(nodes.Affine(source, inner, inner_bias) as first, weights, bias):
            # Merging across a bottleneck would add work.
            if is_first_layer(first) or source.width * node.width <= inner.size + weights.size:
                return nodes.Affine(source, inner @ weights, inner_bias @ weights + bias)
        case nodes.Distances(nodes.Affine(source, weights, bias), points, power):
            return nodes.Distances(nodes.Affine(source, weights, 0 * bias), points - bias, power)
        case nodes.Activation(source, function) if factors := ACTIVATIONS[function].as_logistic2:
            inward, outward, offset = (np.full(node.width, float(factor)) for factor in factors)
            scaled = _simplified(nodes.Rescale(source, np.zeros(node.width), inward))
            return nodes.Rescale(nodes.Activation(scaled, "logistic2"), -offset / outward, outward)
    return node
