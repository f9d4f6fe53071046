"""The walk that writes a graph's nodes as ONNX operations."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul

import numpy as np

from edcap_dist.classifiers.export.tensors import ML, Tensor, joined
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import NotLowered

# Shorter than the traced forms. onnxruntime's own Softplus has no float64.
_SHORTER: dict[str, Callable[..., Tensor]] = {
    "clip": lambda x, low, high: x.op("Clip", float(low), float(high)),
    "relu": lambda x: x.op("Relu"),
    "softplus": lambda x: x.op("Relu") + ((abs(x) * -1).op("Exp") + 1).op("Log"),
}


def written(point: Tensor, *roots: nodes.Node) -> list[Tensor]:
    """The value of each root, where `point` is the input."""
    values: dict[nodes.Node, Tensor] = {}
    for node in nodes.walk(*roots):
        if node not in RULES:
            raise NotLowered(f"its {type(node).__name__} node has no ONNX form")
        values[node] = RULES[node](node, *([values[source] for source in node.sources] or [point]))
    return [values[root] for root in roots]


def pieces(x: Tensor, cuts: Sequence[np.ndarray], starts: np.ndarray) -> Tensor:
    """For each unit, its start plus the number of its cuts that lie below it. NaN comes after them all.

    A tree for each unit is a binary search in one operation.
    """
    sizes = np.array([len(each) for each in cuts])
    firsts = np.append(0, sizes.cumsum())
    children, units = np.empty((firsts[-1], 2), np.int64), np.arange(len(cuts))

    def tree(low: int, high: int, unit: int) -> int:
        if low == high:
            return ~(low + unit)
        middle = (low + high) // 2
        children[middle] = tree(low, middle, unit), tree(middle + 1, high, unit)
        return middle

    search = Forest(
        nodes.Input(len(cuts)),
        roots=np.array([tree(int(firsts[unit]), int(firsts[unit + 1]), unit) for unit in units.tolist()]),
        units=units,
        leaf_starts=firsts + np.arange(len(firsts)),
        features=units.repeat(sizes),
        children=children,
        cut_starts=np.arange(firsts[-1] + 1),
        cuts=np.concatenate(cuts),
        values=np.concatenate([start + np.arange(n + 1.0) for start, n in zip(starts, sizes, strict=False)])[
            :, None
        ],
        bias=np.zeros(len(cuts)),
    )
    return _tree_sums(search, x).cast(np.int64)


def _tree_sums(forest: Forest, x: Tensor) -> Tensor:
    """The sums without the bias. They are compared and added in float64, and then rounded to float32.

    A split with several cuts becomes a chain of nodes, which share its two children.
    """
    cuts, leaves = len(forest.cuts), len(forest.values)
    counts = np.diff(forest.cut_starts)
    splits = np.arange(len(counts)).repeat(counts)
    place = np.arange(cuts) - forest.cut_starts[splits]

    def numbers(children: np.ndarray) -> np.ndarray:
        return np.where(children < 0, cuts + ~children, forest.cut_starts[children.clip(min=0)])

    below = numbers(forest.children[splits, place % 2])
    above = numbers(forest.children[splits, (place + 1) % 2])
    above = np.where(place + 1 < counts[splits], np.arange(cuts) + 1, above)
    # Each tree's nodes must come together, with its root first.
    trees, depths = np.full(cuts + leaves, -1), np.zeros(cuts + leaves, np.int64)
    level, owners, depth = numbers(forest.roots), np.arange(len(forest.roots)), 0
    while len(level):
        trees[level], depths[level], depth = owners, depth, depth + 1
        level, owners = level[level < cuts], owners[level < cuts]
        level, first = np.unique(np.append(below[level], above[level]), return_index=True)
        owners = np.tile(owners, 2)[first]
    order = np.lexsort((depths, trees))[(trees < 0).sum() :]

    def by_node(of_cuts: np.ndarray) -> np.ndarray:
        return np.append(of_cuts, np.zeros(leaves, of_cuts.dtype))[order]

    has_term = (forest.values != 0) | (forest.values.shape[1] == 1)
    leaf, offset = np.nonzero(has_term & (trees[cuts:, None] >= 0))
    return x.transposed.op(
        "TreeEnsembleRegressor",
        domain=ML,
        n_targets=forest.width,
        nodes_treeids=trees[order],
        nodes_nodeids=order,
        nodes_modes=np.where(order < cuts, "BRANCH_LEQ", "LEAF").tolist(),
        nodes_featureids=by_node(forest.features[splits]),
        nodes_values_as_tensor=by_node(forest.cuts),
        nodes_truenodeids=by_node(below),
        nodes_falsenodeids=by_node(above),
        target_treeids=trees[cuts + leaf],
        target_nodeids=cuts + leaf,
        target_ids=forest.units[trees[cuts + leaf]] + offset,
        target_weights_as_tensor=forest.values[leaf, offset],
    ).transposed


def _constant(node: nodes.Constant, point: Tensor) -> Tensor:
    shape = joined([point.builder.op("Identity", [node.width]), point.op("Shape", start=1)])
    return point.builder.op("Expand", node.values.astype(np.float64)[:, None], shape)


def _affine(node: nodes.Affine, x: Tensor) -> Tensor:
    is_selection = np.isin(node.weights, (0, 1)).all() and (node.weights.sum(axis=0) == 1).all()
    return (x.units(node.weights.argmax(axis=0)) if is_selection else x.mapped(node.weights.T)) + node.bias


def _activation(node: nodes.Activation, x: Tensor) -> Tensor:
    return _SHORTER.get(node.function, ACTIVATIONS[node.function].traced)(x, *node.arguments)


def _vote(node: nodes.Vote, x: Tensor) -> Tensor:
    return x.op("ArgMax", axis=0).op("Equal", np.arange(node.width)[:, None]).cast()


def _distances(node: nodes.Distances, x: Tensor) -> Tensor:
    if node.expanded:
        squares = x.mapped(-2 * node.points) + (x * x).reduce("Sum") + np.square(node.points).sum(axis=1)
        return squares.op("Relu")
    gaps = (
        x.units([at]).op("Sub", each[:, None].astype(np.float64)) for at, each in enumerate(node.points.T)
    )
    return reduce(add, (abs(gap) if node.power == 1 else gap * gap for gap in gaps))


def _nearest(node: nodes.Nearest, distances: Tensor) -> Tensor:
    chosen = distances.op("TopK", [node.k], axis=0, largest=0, output=1)
    votes = chosen.look_up(np.eye(node.classes)[node.owners])  # (k, rows, classes)
    if node.by_distance:
        assert isinstance(node.source, nodes.Distances)
        near = distances.op("GatherElements", chosen)
        near = near if node.source.power == 1 else near.op("Sqrt")
        weights = near.units([0]).equals(0).choose(near.equals(0).cast(), near.maximum(1e-300).reciprocal())
        votes *= (weights / weights.reduce("Sum")).op("Unsqueeze", [2])
    return votes.reduce("Sum", keep=False).transposed


def _softmax(_: nodes.Softmax, x: Tensor) -> Tensor:
    powers = (x - x.reduce("Max")).op("Exp")
    return powers / powers.reduce("Sum")


RULES = nodes.RuleTable[Callable[..., Tensor]](
    {
        nodes.Input: lambda _, point: point,
        nodes.Constant: _constant,
        nodes.Slice: lambda node, x: x.op("Slice", [node.start], [node.stop]),
        nodes.Rescale: lambda node, x: (x - node.shift) * node.scale,
        nodes.Affine: _affine,
        nodes.Activation: _activation,
        nodes.Decay: lambda node, x: (x * -node.rate).op("Exp"),
        nodes.Step: lambda _, x: (x > 0).cast(),
        nodes.Vote: _vote,
        nodes.Softmax: _softmax,
        nodes.Norm: lambda _, x: (x * x).reduce("Sum").op("Sqrt"),
        nodes.Normalise: lambda node, x: x / ((x * x).reduce("Sum") + node.epsilon).op("Sqrt"),
        nodes.Distances: _distances,
        nodes.Nearest: _nearest,
        Forest: lambda node, x: _tree_sums(node, x).cast() + node.bias,
        nodes.Product: lambda _, *parts: reduce(mul, parts),
        nodes.Sum: lambda _, *parts: reduce(add, parts),
        nodes.Concat: lambda _, *parts: joined(list(parts)),
    },
    lacks={nodes.Coupling: "it loops until it converges", nodes.Pair: "a diff is not exported"},
)
