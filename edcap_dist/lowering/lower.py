"""Lowers a model of any kind, and checks the graph against the model before it is trusted."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.engines.compiled.engine import obstacle
from edcap_dist.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.features import Features
from edcap_dist.grid import Axis, Grid
from edcap_dist.lowering import scikit
from edcap_dist.lowering.fingerprint import is_torch_module
from edcap_dist.lowering.inputs import Feed
from edcap_dist.lowering.labellers import ModelLabeller, graph_labeller, graph_scores
from edcap_dist.lowering.protocol import GraphClassifier, NotLowered

_CHECKED_ROWS = 512
# Two float64 evaluations may order scores this close, relative to their size, either way.
_TIE = 1e-9


@dataclass(frozen=True)
class Lowered:
    graph: nodes.Graph
    features: Features


def lower(
    model: Any, own: ModelLabeller, grid: Grid, probes: np.ndarray, table: pd.DataFrame | None
) -> tuple[Lowered, ModelLabeller]:
    """The graph, and the labeller that settles its near-ties. `own` calls the model itself."""
    *transformers, estimator = scikit.stages(model)
    ours = isinstance(estimator, GraphClassifier) and scikit.library_name(estimator, "edcap_dist")
    levels = estimator.feature_levels_ if ours and not transformers else {}
    levels = {own.feed.order[column]: known for column, known in levels.items()}
    centres = [_numbers(axis, levels.get(position)) for position, axis in enumerate(grid.axes)]
    numeric = Feed(centres, list(range(len(centres))), None)
    points, rows = numeric.at(probes), None
    if table is not None and not levels and not any(axis.is_text for axis in grid.axes):
        rows = table.iloc[:: -(-len(table) // _CHECKED_ROWS)]
        points = np.vstack([points, rows.to_numpy(np.float64)])

    if is_torch_module(model):
        from edcap_dist.lowering.pytorch import trace

        scores, own_scores = trace(own.predict.module, points)  # type: ignore[attr-defined]
        own.decoder.check_width(scores.width)
        graph, expected = own.decoder.graph(scores), own.decoder.decode(own_scores, len(points))
        labeller = ModelLabeller(partial(graph_scores, scores), numeric, own.decoder, thread_safe=True)
    else:
        if not hasattr(model, "predict"):
            raise NotLowered("it is a function")
        x = _in_model_order(own.feed.order)
        for transformer in transformers:
            x = scikit.lower_stage(transformer, x)
        graph = (
            _reading(estimator.to_graph(), x) if ours else own.decoder.graph(scikit.lower_stage(estimator, x))
        )
        expected = np.concatenate([own.label_cells(probes), [] if rows is None else own.label_rows(rows)])
        labeller = graph_labeller(graph, numeric) if ours and not transformers else own
    if reason := obstacle(graph, features := Features.of(centres)):
        raise NotLowered(reason)
    _check(graph, points, expected)
    return Lowered(graph, features), labeller


def _numbers(axis: Axis, known_levels: list[Any] | None) -> np.ndarray:
    if known_levels is None:
        if axis.is_text:
            raise NotLowered(f"{axis.name} holds text")
        return axis.centres
    for level in axis.levels or axis.centres:
        if level not in known_levels:
            raise InputError(f"{axis.name} has the level {level!r}, which the model was not trained on.")
    return np.array([known_levels.index(level) for level in axis.levels or axis.centres], np.float64)


def _in_model_order(order: list[int]) -> nodes.Node:
    point = nodes.Input(len(order))
    return (
        point
        if order == sorted(order)
        else nodes.Affine(point, np.eye(len(order))[:, order], np.zeros(len(order)))
    )


def _reading(graph: nodes.Graph | None, x: nodes.Node) -> nodes.Graph:
    """The graph with `x` in place of its input."""
    if graph is None:
        raise NotLowered("its members are not dense networks")
    copies: dict[nodes.Node, nodes.Node] = {}
    for node in graph.nodes:
        copies[node] = (
            x if isinstance(node, nodes.Input) else node.with_sources([copies[s] for s in node.sources])
        )
    return replace(graph, scores=copies[graph.scores], gate=graph.gate and copies[graph.gate])


def _check(graph: nodes.Graph, points: np.ndarray, expected: np.ndarray) -> None:
    differing = reference.labels(graph, points) != expected
    if differing.any():
        scores = reference.evaluate(points[differing], graph.scores)[0]
        chosen = scores[
            np.arange(len(scores)), np.minimum(expected[differing], graph.scores.width - 1).astype(int)
        ]
        tied = scores.max(axis=1) - chosen <= _TIE * abs(scores).max(axis=1)
        if graph.gate is not None or not tied.all():
            raise NotLowered(f"its graph disagreed with it at {points[differing][0].tolist()}")
