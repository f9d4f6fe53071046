"""The members of an ensemble, which are subgraphs that differ only in their weights, and what nodes cost."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.forests import Forest


def lookalikes(parts: Sequence[nodes.Node]) -> list[tuple[nodes.Node, ...]]:
    """The parts, in order, in runs of one structure."""
    if len(parts) == 1:
        return [tuple(parts)]
    return [tuple(run) for _, run in itertools.groupby(parts, key=_structure)]


def work(*roots: nodes.Node) -> int:
    """Roughly the arithmetic operations that the roots cost a cell."""
    return sum(map(_work, nodes.walk(*roots)))


def streams(node: nodes.Node) -> bool:
    """Whether the node has a unit for each training row, which kernels use one by one and never keep."""
    return isinstance(node, nodes.Distances | nodes.Decay)


def working_units(graph: nodes.Graph) -> int:
    """The units that are computed when look-alike members take turns in the same memory."""
    if isinstance(graph.scores, nodes.Pair):
        return sum(map(working_units, graph.scores.graphs))
    needed = {graph.scores, graph.gate}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(run[0] for run in lookalikes(node.sources))
    return sum(node.width for node in graph.nodes if node in needed and not streams(node))


def _work(node: nodes.Node) -> int:
    match node:
        case nodes.Affine():
            return node.weights.size
        case nodes.Distances():
            return node.points.size
        case Forest():
            return node.work
        case nodes.Pair():
            return 1
    return 3 * node.width


def _structure(root: nodes.Node) -> Hashable:
    position = {node: index for index, node in enumerate(nodes.walk(root))}

    def signature(node: nodes.Node) -> Hashable:
        if isinstance(node, Forest | nodes.Distances | nodes.Nearest):
            return node
        shapes = (value.shape if isinstance(value, np.ndarray) else value for value in node.parameters())
        return type(node), *(position[source] for source in node.sources), *shapes

    return tuple(map(signature, position))
