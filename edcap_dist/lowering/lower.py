"""Lowers a model of any kind, and checks the graph against the model before it is trusted."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edcap_dist.core.axis import Axis
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.engines.compiled.engine import obstacle
from edcap_dist.graph import nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering import guarded
from edcap_dist.lowering.blocks import basics
from edcap_dist.lowering.blocks.basics import NotLowered, affine, confidence_gate, with_input
from edcap_dist.lowering.blocks.columns import AxisTracer, Columns, as_node
from edcap_dist.lowering.calling import labellers
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network
from edcap_dist.lowering.calling.library import library_name, stages
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.checks import check_graph, float64_suffices, is_near_a_tie
from edcap_dist.lowering.protocol import GraphClassifier
from edcap_dist.lowering.scikit.estimators import heads_of
from edcap_dist.lowering.scikit.transformers import transformed

# Past this share of cells left to a network's runtime, a kernel saves no time.
_MOST_REFERRED_SHARE = 0.3


@dataclass(frozen=True)
class Lowered:
    """A model's graph, and the features that its input stands for."""

    graph: nodes.Graph
    features: Features


def wrapped(model: Any, input_shape: Sequence[int] | None = None) -> Any:
    """A torch or ONNX model as a `Network`, and any other as it is. A module gets rows of that shape."""
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from edcap_dist.lowering.pytorch.network import TorchNetwork

        if hasattr(model, "predict"):
            raise InputError(
                "The module has a predict of its own, which need not follow its scores. "
                "Give a function that calls it, or torch.nn.Sequential(module) to use the scores."
            )
        return TorchNetwork(model, input_shape)
    if onnx and isinstance(model, onnx.ModelProto):
        from edcap_dist.lowering.onnx.network import OnnxNetwork

        return OnnxNetwork(model)
    return model


def lower(
    model: Any, own: ModelLabeller, grid: Grid, cells: np.ndarray, own_rounding: bool = False
) -> tuple[Lowered, ModelLabeller]:
    """The graph, checked at these cells, and the labeller that settles its near-ties. `own` calls the model.

    With `own_rounding`, a float32 network is always defined by its runtime, and never by its weights in float64.
    """
    if isinstance(model, Network):
        return _network(model, own, grid, cells, own_rounding)
    if not hasattr(model, "predict"):
        raise NotLowered("it is a function")
    if guarded.is_guarded(model):
        return _guarded(model, own, grid, cells, own_rounding)
    *steps, estimator = stages(model)
    ours = isinstance(estimator, GraphClassifier) and library_name(estimator, "edcap_dist")
    if ours and not steps:
        levels = {own.feed.order[column]: known for column, known in estimator.feature_levels_.items()}
        fills = {own.feed.order[column]: fill for column, fill in getattr(estimator, "fills_", {}).items()}
        feed, features = _numeric(grid, own.feed.order, levels, fills)
        basics.refuse_stand_ins(features.with_stand_ins()[1])
        graph = _own_graph(estimator, nodes.Input(len(features.axes)), own.decoder.confidence)
        labeller = labellers.graph_labeller(graph, feed)
    else:
        tracer, labeller = AxisTracer(grid), own
        x = Columns(own.feed.at(tracer.cells), tracer)
        if ours and not estimator.feature_levels_:
            graph = _own_graph(estimator, as_node(transformed(x, steps)), own.decoder.confidence)
        else:
            graph = _estimator_graph(model, x, own)
        graph, features = tracer.joined(graph)
    lowered = _compilable(graph, features)
    check_graph(graph, features, own, cells)
    return lowered, labeller


def _guarded(
    model: Any, own: ModelLabeller, grid: Grid, cells: np.ndarray, own_rounding: bool
) -> tuple[Lowered, ModelLabeller]:
    behind, its_own = guarded.behind_gates(model, own)
    inner, labeller = lower(behind, its_own, grid, cells, own_rounding)
    tracer = AxisTracer(grid)
    gate, point = guarded.gate_of(model, own, tracer), tracer.input_for(inner.features)
    graph = with_input(inner.graph, point)
    if graph.gate is not None:
        gate = affine(nodes.Step(nodes.Concat((gate, graph.gate))), [[1], [1]], -0.5)
    lowered = _compilable(*tracer.joined(replace(graph, gate=gate)))
    labeller = guarded.gated_labeller(model, own, labeller)
    # Where a network's weights in float64 stand for it, its runtime may differ near a tie.
    expected = labeller if isinstance(behind, Network) else own
    check_graph(lowered.graph, lowered.features, expected, cells)
    return lowered, labeller


def _network(
    network: Network, own: ModelLabeller, grid: Grid, cells: np.ndarray, own_rounding: bool
) -> tuple[Lowered, ModelLabeller]:
    if network.bits < 32:
        raise NotLowered(f"it rounds to {network.bits} bits, which can change the label of any cell")
    feed, features = _numeric(grid, own.feed.order, {}, {})
    features, limits = features.with_stand_ins()
    traced, confidence = network.trace(features.at(cells), limits), own.decoder.confidence
    if confidence is not None and (scoring := network.scoring()) is not network:
        traced = scoring.trace(features.at(cells), limits)
    scores = ranking(traced)
    decoder = own.decoder if scores is traced else replace(own.decoder, logits=True)
    decoder.check_width(scores.width)
    graph = decoding(decoder, scores)
    if confidence is not None:
        graph = replace(graph, gate=confidence_gate(_probabilities(scores, decoder.logits), confidence))
    lowered = _compilable(graph, features)
    # Whole regions of a forest tie, and how the runtime rounds decides them.
    if any(isinstance(node, Forest) for node in graph.nodes):
        return lowered, own
    if network.bits == 64 or (not own_rounding and float64_suffices(graph, features, own, cells)):
        return lowered, labellers.scores_labeller(scores, feed, decoder)
    lowered = _compilable(replace(graph, in_float32=True), features)
    if is_near_a_tie(lowered.graph, features, features.at(cells)).mean() > _MOST_REFERRED_SHARE:
        raise NotLowered("its own rounding to float32 could decide the labels of many cells")
    check_graph(lowered.graph, features, own, cells)
    return lowered, labellers.with_lock(own)


def ranking(scores: nodes.Node) -> nodes.Node:
    """The scores without a last softmax, which never changes which is largest."""
    return scores.source if isinstance(scores, nodes.Softmax) and scores.width > 1 else scores


def _probabilities(scores: nodes.Node, logits: bool) -> nodes.Node:
    """Each class's probability. A single score stands for the second of two classes."""
    if scores.width == 1:
        return nodes.Softmax(basics.against_zero(scores)) if logits else basics.with_complement(scores)
    return nodes.Softmax(scores) if logits else scores


def _estimator_graph(model: Any, x: Columns, own: ModelLabeller) -> nodes.Graph:
    try:
        heads = heads_of(model, x)
    except AttributeError as error:
        # The rules read private attributes, which another version of a library may not have.
        raise NotLowered(f"it is not laid out as expected ({error})") from error
    # An outlier detector has a second score, for "reject".
    if own.decoder.threshold is None and heads.scores.width != max(2, len(own.decoder.outputs)):
        raise NotLowered("it does not have a score for each class")
    graph, confidence = decoding(own.decoder, heads.scores), own.decoder.confidence
    if confidence is None:
        return graph
    return replace(graph, gate=confidence_gate(heads.method("predict_proba"), heads.cut(confidence)))


def _own_graph(estimator: GraphClassifier, x: nodes.Node, confidence: float | None) -> nodes.Graph:
    graph = estimator.to_graph()
    if graph is None:
        raise NotLowered("its members are not dense networks")
    graph = with_input(graph, x)
    if confidence is None:
        return graph
    # Only `MLP` has probabilities, and its scores are their logits.
    return replace(graph, gate=confidence_gate(nodes.Softmax(graph.scores), confidence))


def decoding(decoder: Decoder, scores: nodes.Node) -> nodes.Graph:
    """The graph that picks among these scores as the decoder does."""
    if decoder.threshold is not None:
        scores = nodes.Concat((nodes.Constant(np.array([decoder.threshold], np.float64)), scores))
    if np.any(np.diff(decoder.score_labels) < 0):
        # Choosing before "reject" moves last leaves exact ties as the model breaks them.
        scores = affine(nodes.Vote(scores), np.eye(scores.width)[decoder.score_labels])
    return nodes.Graph(scores, len(decoder.classes))


def _compilable(graph: nodes.Graph, features: Features) -> Lowered:
    if reason := obstacle(graph, features):
        raise NotLowered(reason)
    if graph.in_float32 and rounding.model_bounds(graph, *features.hull) is None:
        raise NotLowered("its values could overflow in float32")
    return Lowered(graph, features)


def _numeric(
    grid: Grid, order: list[int], levels: dict[int, list[Any]], fills: dict[int, float]
) -> tuple[Feed, Features]:
    """The axes as numbers, in the model's order.

    By axis, `levels` has the text that the model reads as an index, and `fills` its number for a missing value.
    """
    centres = [np.zeros(axis.cells) for axis in grid.axes]
    for position in order:
        axis = grid.axes[position]
        if axis.missing and position in fills:
            present = _numbers(axis.with_missing(False), levels.get(position))
            centres[position] = np.append(present, fills[position])
        else:
            centres[position] = _numbers(axis, levels.get(position))
    return Feed(centres, order, None), Features(tuple(order), tuple(centres[axis] for axis in order))


def _numbers(axis: Axis, known_levels: list[Any] | None) -> np.ndarray:
    if known_levels is None:
        if axis.is_text:
            raise NotLowered(f"{axis.name} holds text")
        return axis.centres
    if axis.missing:
        raise NotLowered(f"{axis.name} has missing values")
    for level in axis.levels or axis.centres:
        if level not in known_levels:
            raise InputError(f"{axis.name} has the level {level!r}, which the model was not trained on.")
    return np.array([known_levels.index(level) for level in axis.levels or axis.centres], np.float64)
