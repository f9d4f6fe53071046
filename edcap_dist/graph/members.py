"""Finds the members of an ensemble: subgraphs that differ only in their weights."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from edcap_dist.graph import nodes


def lookalikes(parts: Sequence[nodes.Node]) -> list[tuple[nodes.Node, ...]]:
    """The parts, in order, in runs of one structure."""
    if len(parts) == 1:
        return [tuple(parts)]
    return [tuple(run) for _, run in itertools.groupby(parts, key=_structure)]


def work(*roots: nodes.Node) -> int:
    """Roughly the arithmetic operations that the roots cost a cell."""
    return sum(
        node.weights.size if isinstance(node, nodes.Affine) else 3 * node.width for node in nodes.walk(*roots)
    )


def working_units(graph: nodes.Graph) -> int:
    """The units that are computed when look-alike members take turns in the same memory."""
    needed = {graph.scores, graph.gate}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(run[0] for run in lookalikes(node.sources))
    return sum(node.width for node in graph.nodes if node in needed)


def _structure(root: nodes.Node) -> Hashable:
    position = {node: index for index, node in enumerate(nodes.walk(root))}
    return tuple(
        (
            type(node),
            *(position[source] for source in node.sources),
            *(value.shape if isinstance(value, np.ndarray) else value for value in node.parameters()),
        )
        for node in position
    )
