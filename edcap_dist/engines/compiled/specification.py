"""The specification of a kernel: what it computes at one precision, and when it may trust its comparisons."""

from dataclasses import dataclass

import numpy as np

from edcap_dist.engines.forests.indexing import Piece, error_of, pieces_of
from edcap_dist.graph import nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import fold, is_first_layer, is_painted, is_sum_over_axes
from edcap_dist.graph.forests import Forest
from edcap_dist.graph.quantising import Quantised

# Tables of more distances than this would take longer to build than they save.
_MOST_TABLED_DISTANCES = 8192
# A float64 kernel for lists takes a forest's sums in up to so many pieces, of about 16 bits each.
_FLOAT64_PIECES = 3


@dataclass(frozen=True)
class KernelSpec:
    graph: nodes.Graph  # folded, over `point - origin`
    features: Features
    precision: rounding.Precision
    # The nodes that are worked out for a whole box beforehand: sums over axes, and painted forests.
    tabled: frozenset[nodes.Node]
    pieces: dict[Forest, list[Piece]]  # of those forests' sums
    listed: bool  # whether its cells come one by one
    # For each node, the most that each unit can differ between the kernel and the reference.
    deviation: dict[nodes.Node, np.ndarray]
    # The part of that deviation which is the reference's own.
    reference_error: dict[nodes.Node, np.ndarray]
    sizes: dict[nodes.Node, np.ndarray]
    grains: dict[nodes.Node, float]  # that divides every value of a node that has no deviation; else 0
    quantised: dict[nodes.Node, Quantised]  # the layers that work in 16-bit whole numbers

    @property
    def scattered(self) -> bool:
        """Whether a vector's cells may lie anywhere, so that no unit is 0 in all. Near ties mostly come in runs."""
        return self.listed and self.precision is rounding.FLOAT32

    def margin(self, node: nodes.Node) -> np.ndarray:
        """The lead, `(1,)`, that makes the largest unit of this node the reference's largest too."""
        most = 2 * self.deviation[node].max(keepdims=True)
        # A model that takes a softmax first cannot tell scores apart that are closer than a roundoff.
        return most + rounding.FLOAT64.roundoff if most else most

    def reach(self, node: nodes.Node) -> np.ndarray:
        """Each unit, less and plus this in the kernel's own arithmetic, brackets the reference's."""
        return self.deviation[node] + 2 * self.precision.roundoff * self.sizes[node]


def specify(
    graph: nodes.Graph,
    features: Features,
    precision: rounding.Precision,
    tables: bool,
    quantise: bool = False,
    listed: bool = False,
) -> KernelSpec | None:
    """The specification over these features, or None where the precision is not enough."""
    (low, high), origin = features.hull, features.origin
    with np.errstate(all="ignore"):
        folded, standing_for = fold(graph, origin, paint=tables or listed, stack=listed)
    kept = (node for node in graph.nodes if standing_for[node] is node and isinstance(node, Forest))
    tabled = frozenset(_tabled(folded, features) if tables else kept)
    # A circuit's time goes by the bit, so it starts with few, unless a gate could magnify their error.
    halves = folded.scores.graphs if isinstance(folded.scores, nodes.Pair) else [folded]
    in_gate = set(nodes.walk(*(each.gate for each in halves if each.gate)))
    most = _FLOAT64_PIECES if listed and precision is rounding.FLOAT64 else 1
    pieces = {n: pieces_of(n, listed and n not in in_gate, most) for n in tabled if isinstance(n, Forest)}
    input_error = features.line_error + 8 * precision.roundoff * (high - origin)
    arithmetic = rounding.KernelArithmetic(
        input_error=np.zeros(len(origin)) if tables else input_error,
        tabled=tabled,
        painting_errors={forest: error_of(own) for forest, own in pieces.items()},
        quantises=quantise,
    )
    in_reference = rounding.model_bounds(graph, low, high)
    in_kernel = rounding.bounds(folded, low - origin, high - origin, precision, arithmetic)
    if in_reference is None or in_kernel is None:
        return None
    reference_error = {node: np.zeros(node.width) for node in in_kernel}
    for original, node in standing_for.items():
        if node in reference_error:
            reference_error[node] = reference_error[node] + in_reference[original].error
    deviation = {node: bound.error + reference_error[node] for node, bound in in_kernel.items()}
    sizes = {node: bound.size for node, bound in in_kernel.items()}
    grains = {node: 0.0 if deviation[node].any() else bound.grain for node, bound in in_kernel.items()}
    quantised = {node: bound.quantised for node, bound in in_kernel.items() if bound.quantised}
    return KernelSpec(
        folded,
        features,
        precision,
        tabled,
        pieces,
        listed,
        deviation,
        reference_error,
        sizes,
        grains,
        quantised,
    )


def _tabled(graph: nodes.Graph, features: Features) -> list[nodes.Node]:
    searched = {node.source for node in graph.nodes if isinstance(node, nodes.Nearest)}
    distances = [n for n in graph.nodes if isinstance(n, nodes.Distances) and n not in searched]
    distances = [node for node in distances if is_sum_over_axes(node, features.axes)]
    few = sum(node.width for node in distances) <= _MOST_TABLED_DISTANCES
    return [node for node in graph.nodes if is_first_layer(node) or is_painted(node)] + distances * few
