"""A guard's model in ONNX.

The model is lowered on a grid of probes, which gives each of its features at those values alone. For any other value,
a feature is the formula that its steps are known to follow, or else is looked up by the value's piece.
"""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edcap_dist.classifiers.export.formulas import FormulaColumns, FormulaTracer
from edcap_dist.classifiers.export.probes import LARGEST, Probes
from edcap_dist.classifiers.export.rules import RULES, pieces, written
from edcap_dist.classifiers.export.tensors import Tensor, joined
from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import Network
from edcap_dist.lowering.calling.library import stages
from edcap_dist.lowering.lower import decoding, lower
from edcap_dist.lowering.protocol import GraphClassifier
from edcap_dist.lowering.scikit.estimators import heads_of
from edcap_dist.lowering.scikit.transformers import transformed

if TYPE_CHECKING:
    from edcap_dist.classifiers.guard import Guard

_CHECKED_CELLS = 256


class Answers(NamedTuple):
    """What the model gives every row, whatever the gates say."""

    indices: Tensor  # (rows,) of the labels; that after the classes' means "reject"
    scores: Tensor  # (scores, rows)
    probabilities: Tensor | None  # (classes, rows)
    hides_ties: bool  # whether a near tie within it may leave its scores far apart


def answers(guard: "Guard", names: list[str], probes: list[Probes], points: Tensor) -> Answers:
    """It raises `NotLowered` where the model has no ONNX form."""
    axes = [
        Axis.at(name, list(each.points if each.levels is None else each.values))
        for name, each in zip(names, probes, strict=True)
    ]
    model, own = guard.behind_gates(Feed([each.values for each in probes], list(range(len(names))), names))
    tracer = FormulaTracer(grid := Grid.from_axes(axes), probes)
    x, (*steps, last) = FormulaColumns(own.feed.at(tracer.cells), tracer), stages(model)
    if isinstance(last, GraphClassifier | Network) or not hasattr(last, "predict"):
        transformed(x, steps)
        lowered, _ = lower(model, own, grid, grid.sample(_CHECKED_CELLS))
        graph, features = lowered.graph, lowered.features
        # Of our own classifiers only `MLP` has probabilities, and its scores are their logits.
        shares: nodes.Node | None = None if isinstance(last, Network) else nodes.Softmax(graph.scores)
    else:
        heads = heads_of(model, x)
        both = nodes.Concat((decoding(own.decoder, heads.scores).scores, heads.probabilities or heads.scores))
        rewired, features = tracer.joined(nodes.Graph(both, 1))
        graph = nodes.Graph(rewired.scores.sources[0], len(guard.classes_))
        shares = heads.probabilities and rewired.scores.sources[1]
    is_usable = shares and shares.width == graph.classes and all(each in RULES for each in nodes.walk(shares))
    wanted = [shares] if shares and is_usable and hasattr(guard, "predict_proba") else []
    # A missing value stays one.
    points = points.op("IsNaN").choose(np.nan, points.op("Clip", -LARGEST, LARGEST))
    at = pieces(points, [each.cuts for each in probes], np.zeros(len(probes)))
    found = written(_features(features, tracer, names, probes, points, at), *wanted, *graph.roots)
    indices = found[-1].op("ArgMax", axis=0, keepdims=0)
    refusals = [(found[-2] > 0).units(0)] if graph.gate else []
    for column, each in enumerate(probes):
        if each.is_closed:
            refusals.append(at.units(column).look_up(~np.isin(np.arange(len(each.cuts) + 1), each.pieces)))
    for refused in refusals:
        indices = refused.op("Where", graph.classes, indices)
    hides_ties = any(isinstance(node, nodes.Step | nodes.Vote | nodes.Nearest) for node in graph.nodes)
    return Answers(indices, found[-1], found[0] if wanted else None, hides_ties or graph.gate is not None)


def _features(
    features: Features,
    tracer: FormulaTracer,
    names: list[str],
    probes: list[Probes],
    points: Tensor,
    at: Tensor,
) -> Tensor:
    """The graph's input. Features with the same operations are worked out together, and so are a column's tables."""
    computed: defaultdict[tuple[Any, ...], list[tuple[int, Any]]] = defaultdict(list)
    tabled: defaultdict[int, list[int]] = defaultdict(list)
    for feature, (axis, values) in enumerate(zip(features.axes, features.values, strict=True)):
        if (formula := tracer.formula(axis, values)) is None:
            tabled[axis].append(feature)
        else:
            computed[tuple(operation[0] for operation in formula)].append((feature, formula))
    parts, order = [], []
    for members in computed.values():
        own, formulas = zip(*members, strict=True)
        x = given = points.units([features.axes[feature] for feature in own])
        for operations in zip(*formulas, strict=True):
            x = operations[0][0](x, *np.array([each[1:] for each in operations], np.float64).T)
        # Where a column has no probe for a missing value, the gates reject one.
        parts.append(given.op("IsNaN").choose([features.values[feature][-1] for feature in own], x))
        order += own
    found = []
    for axis, group in tabled.items():
        rows = np.column_stack([features.values[feature] for feature in group])
        table = np.zeros((len(probes[axis].cuts) + 1, len(group)))
        table[probes[axis].pieces] = rows
        if not np.array_equal(table[probes[axis].pieces], rows):
            step = next(iter(tracer.without_formula), f"what it does to {names[axis]}")
            raise NotLowered(f"{step} has no ONNX form")
        found.append(at.units(axis).look_up(table))
        order += group
    whole = joined([*parts, joined(found, axis=1).transposed] if found else parts)
    return whole if order == sorted(order) else whole.units(np.argsort(order))
