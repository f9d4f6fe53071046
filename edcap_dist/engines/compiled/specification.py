"""What a kernel computes at one precision, and when it may trust its own comparisons."""

from dataclasses import dataclass

import numpy as np

from edcap_dist.graph import nodes, rounding
from edcap_dist.graph.folding import fold


@dataclass(frozen=True)
class Specification:
    graph: nodes.Graph  # folded, over `point - origin`
    origin: np.ndarray
    precision: rounding.Precision
    # For each node, the most that each unit can differ between the kernel and the reference.
    drift: dict[nodes.Node, np.ndarray]
    sizes: dict[nodes.Node, np.ndarray]

    def margin(self, node: nodes.Node) -> np.ndarray:
        """The lead, `(1,)`, that makes the largest unit of this node the reference's largest too."""
        most = 2 * self.drift[node].max(keepdims=True)
        # A model that takes a softmax first cannot tell scores apart that are closer than a roundoff.
        return most + rounding.FLOAT64.roundoff if most else most


def specify(
    graph: nodes.Graph, low: np.ndarray, high: np.ndarray, precision: rounding.Precision
) -> Specification | None:
    """The specification over this box of points, or None where the precision could overflow."""
    origin = low + (high - low) / 2
    with np.errstate(all="ignore"):
        folded, standing_for = fold(graph, origin)
    in_reference = rounding.bounds(graph, low, high, rounding.FLOAT64)
    in_kernel = rounding.bounds(folded, low - origin, high - origin, precision)
    if in_reference is None or in_kernel is None:
        return None
    drift = {node: bound.error for node, bound in in_kernel.items()}
    for original, node in standing_for.items():
        if node in drift:
            drift[node] = drift[node] + in_reference[original].error
    return Specification(
        folded, origin, precision, drift, {node: bound.size for node, bound in in_kernel.items()}
    )
