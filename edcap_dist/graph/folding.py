"""Rewrites a graph into an equal one that is cheaper to run."""

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS


def fold(graph: nodes.Graph, origin: np.ndarray) -> tuple[nodes.Graph, dict[nodes.Node, nodes.Node]]:
    """The graph as a function of `point - origin`, and the node that stands for each old one.

    Neighbouring linear nodes merge, in float64. The result has no `Slice`, and only `Affine`
    nodes read its `Input`. Measuring from a nearby origin keeps features near 1e9 precise.
    """
    point = nodes.Affine(nodes.Input(len(origin)), np.eye(len(origin)), origin)
    folded: dict[nodes.Node, nodes.Node] = {}
    for node in graph.nodes:
        rebuilt = node.with_sources([folded[source] for source in node.sources])
        folded[node] = point if isinstance(node, nodes.Input) else _simplified(rebuilt)
    gate = None if graph.gate is None else folded[graph.gate]
    return nodes.Graph(folded[graph.scores], graph.classes, gate), folded


def reads_input(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Affine) and isinstance(node.source, nodes.Input)


def _simplified(node: nodes.Node) -> nodes.Node:
    match node:
        case nodes.Slice(source, start, stop):
            selection = np.eye(source.width, stop - start, -start)
            return _simplified(nodes.Affine(source, selection, np.zeros(stop - start)))
        case nodes.Rescale(nodes.Affine(source, weights, bias), shift, scale):
            return nodes.Affine(source, weights * scale, (bias - shift) * scale)
        case nodes.Affine(nodes.Rescale(source, shift, scale), weights, bias):
            return _simplified(
                nodes.Affine(source, scale[:, None] * weights, bias - (shift * scale) @ weights)
            )
        case nodes.Affine(nodes.Affine(source, inner, inner_bias) as first, weights, bias):
            # Merging across a bottleneck would add work.
            if reads_input(first) or source.width * node.width <= inner.size + weights.size:
                return nodes.Affine(source, inner @ weights, inner_bias @ weights + bias)
        case nodes.Activation(source, function) if factors := ACTIVATIONS[function].as_logistic2:
            inward, outward, offset = (np.full(node.width, float(factor)) for factor in factors)
            scaled = _simplified(nodes.Rescale(source, np.zeros(node.width), inward))
            return nodes.Rescale(nodes.Activation(scaled, "logistic2"), -offset / outward, outward)
    return node
