"""Lowers a model of any kind, and checks the graph against the model before it is trusted."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Axis, Grid
from edcap_dist.engines.compiled.engine import obstacle
from edcap_dist.graph import nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering import guarded, networks
from edcap_dist.lowering.checks import check_graph, is_near_a_flip
from edcap_dist.lowering.columns import AxisTracer, Columns, as_node
from edcap_dist.lowering.confidence import doubt, probabilities_of
from edcap_dist.lowering.heads import affine, rewired
from edcap_dist.lowering.inputs import Feed
from edcap_dist.lowering.labellers import ModelLabeller, graph_labeller, graph_scores, one_at_a_time
from edcap_dist.lowering.precision import float64_suffices
from edcap_dist.lowering.protocol import GraphClassifier, NotLowered
from edcap_dist.lowering.scikit.estimators import heads_of
from edcap_dist.lowering.scikit.library import library_name, stages
from edcap_dist.lowering.scikit.transformers import transformed

# Past this share of cells left to a network's runtime, a kernel saves no time.
_MOST_REFERRED_SHARE = 0.3


@dataclass(frozen=True)
class Lowered:
    graph: nodes.Graph
    features: Features


def lower(model: Any, own: ModelLabeller, grid: Grid, cells: np.ndarray) -> tuple[Lowered, ModelLabeller]:
    """The graph, checked at these cells, and the labeller that settles its near-ties. `own` calls the model."""
    if isinstance(model, networks.Network):
        return _network(model, own, grid, cells)
    if not hasattr(model, "predict"):
        raise NotLowered("it is a function")
    if guarded.is_guarded(model):
        return _guarded(model, own, grid, cells)
    *steps, estimator = stages(model)
    ours = isinstance(estimator, GraphClassifier) and library_name(estimator, "edcap_dist")
    if ours and not steps:
        levels = {own.feed.order[column]: known for column, known in estimator.feature_levels_.items()}
        feed, features = _numeric(grid, own.feed.order, levels)
        graph = _own_graph(estimator, nodes.Input(len(grid.axes)), own.decoder.confidence)
        labeller = graph_labeller(graph, feed)
    else:
        survey, labeller = AxisTracer(grid), own
        x = Columns(own.feed.at(survey.cells), survey)
        if ours and not estimator.feature_levels_:
            graph = _own_graph(estimator, as_node(transformed(x, steps)), own.decoder.confidence)
        else:
            graph = _estimator_graph(model, x, own)
        graph, features = survey.joined(graph)
    lowered = _compilable(graph, features)
    check_graph(graph, features, own, cells)
    return lowered, labeller


def reading(graph: nodes.Graph, x: nodes.Node) -> nodes.Graph:
    """The graph with `x` in place of its input."""
    return rewired(graph, {node: x for node in graph.nodes if isinstance(node, nodes.Input)})


def _guarded(model: Any, own: ModelLabeller, grid: Grid, cells: np.ndarray) -> tuple[Lowered, ModelLabeller]:
    behind, its_own = guarded.behind_gates(model, own)
    inner, labeller = lower(behind, its_own, grid, cells)
    survey = AxisTracer(grid)
    gate, point = guarded.gate_of(model, own, survey), survey.input_for(inner.features.at(survey.cells))
    graph = reading(inner.graph, point)
    if graph.gate is not None:
        gate = affine(nodes.Step(nodes.Concat((gate, graph.gate))), [[1], [1]], -0.5)
    lowered = _compilable(*survey.joined(replace(graph, gate=gate)))
    labeller = guarded.gated_labeller(model, own, labeller)
    # Where a network's weights in float64 stand for it, its runtime may differ near a tie.
    check_graph(
        lowered.graph, lowered.features, labeller if isinstance(behind, networks.Network) else own, cells
    )
    return lowered, labeller


def _network(
    network: networks.Network, own: ModelLabeller, grid: Grid, cells: np.ndarray
) -> tuple[Lowered, ModelLabeller]:
    if network.bits < 32:
        raise NotLowered(f"it rounds to {network.bits} bits, which can change the label of any cell")
    feed, features = _numeric(grid, own.feed.order, {})
    traced, confidence = network.trace(feed.at(cells)), own.decoder.confidence
    if confidence is not None and (scoring := network.scoring()) is not network:
        traced = scoring.trace(feed.at(cells))
    scores = networks.ranking(traced)
    decoder = own.decoder if scores is traced else replace(own.decoder, logits=True)
    decoder.check_width(scores.width)
    graph = decoder.graph(scores)
    if confidence is not None:
        graph = replace(graph, gate=doubt(probabilities_of(scores, decoder.logits), confidence))
    lowered = _compilable(graph, features)
    # Whole regions of a forest tie, and how the runtime rounds decides them.
    if any(isinstance(node, Forest) for node in graph.nodes):
        return lowered, own
    if network.bits == 64 or float64_suffices(graph, features, own, cells):
        return lowered, ModelLabeller(partial(graph_scores, scores), feed, decoder, thread_safe=True)
    lowered = _compilable(replace(graph, in_float32=True), features)
    if is_near_a_flip(lowered.graph, features, features.at(cells)).mean() > _MOST_REFERRED_SHARE:
        raise NotLowered("its own rounding to float32 could decide the labels of many cells")
    check_graph(lowered.graph, features, own, cells)
    return lowered, one_at_a_time(own)


def _estimator_graph(model: Any, x: Columns, own: ModelLabeller) -> nodes.Graph:
    try:
        heads = heads_of(model, x)
    except AttributeError as error:
        # The rules read private attributes, which another version of a library may not have.
        raise NotLowered(f"it is not laid out as expected ({error})") from error
    # An outlier detector has a second score, for "reject".
    if own.decoder.threshold is None and heads.scores.width != max(2, len(own.decoder.outputs)):
        raise NotLowered("it does not have a score for each class")
    graph, confidence = own.decoder.graph(heads.scores), own.decoder.confidence
    if confidence is None:
        return graph
    return replace(graph, gate=doubt(heads.method("predict_proba"), heads.cut(confidence)))


def _own_graph(estimator: GraphClassifier, x: nodes.Node, confidence: float | None) -> nodes.Graph:
    graph = estimator.to_graph()
    if graph is None:
        raise NotLowered("its members are not dense networks")
    graph = reading(graph, x)
    # Only `MLP` has probabilities, and its scores are their logits.
    return (
        graph if confidence is None else replace(graph, gate=doubt(nodes.Softmax(graph.scores), confidence))
    )


def _compilable(graph: nodes.Graph, features: Features) -> Lowered:
    if reason := obstacle(graph, features):
        raise NotLowered(reason)
    if graph.in_float32 and rounding.model_bounds(graph, *features.hull) is None:
        raise NotLowered("its values could overflow in float32")
    return Lowered(graph, features)


def _numeric(grid: Grid, order: list[int], levels: dict[int, list[Any]]) -> tuple[Feed, Features]:
    """The axes as numbers, in the model's order. `levels` has, by axis, the text that it reads as an index."""
    centres = [_numbers(axis, levels.get(position)) for position, axis in enumerate(grid.axes)]
    return Feed(centres, order, None), Features(tuple(order), tuple(centres[axis] for axis in order))


def _numbers(axis: Axis, known_levels: list[Any] | None) -> np.ndarray:
    if known_levels is None:
        if axis.is_text:
            raise NotLowered(f"{axis.name} holds text")
        return axis.centres
    for level in axis.levels or axis.centres:
        if level not in known_levels:
            raise InputError(f"{axis.name} has the level {level!r}, which the model was not trained on.")
    return np.array([known_levels.index(level) for level in axis.levels or axis.centres], np.float64)
