"""What every front end builds with: an estimator's heads, and short ways to make and rewire nodes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edcap_dist.graph import nodes


class NotLowered(Exception):
    """Why a model has no graph. The message completes "runs as a black box, because ..."."""


def refuse_stand_ins(limits: np.ndarray | float) -> None:
    """Only trees can tell a number that stands for a missing value from any other."""
    if not np.all(limits == np.inf):
        raise NotLowered("a step other than trees is given NaN")


@dataclass(frozen=True)
class Heads:
    """An estimator's `predict`, `predict_proba` and `decision_function`, as nodes.

    Each is in the order of `classes_`, and None where the model lacks it or it has no compiled form.
    """

    scores: nodes.Node  # the first largest wins; an outlier detector has inliers first, then outliers
    probabilities: nodes.Node | None = None
    decision: nodes.Node | None = None  # `decision_function`, which has one unit for two classes
    denominator: int | None = None  # if each probability is a whole number divided by this

    def method(self, name: str) -> nodes.Node:
        node = {"predict_proba": self.probabilities, "decision_function": self.decision}.get(name)
        if node is None:
            raise NotLowered(f"a {name} that it needs has no compiled form")
        return node

    def cut(self, probability: float) -> float:
        """A number that splits the probabilities as `>= probability` does, and equals none of them if it can."""
        if self.denominator is None:
            return probability
        near = math.floor(probability * self.denominator)
        least = next(n for n in range(near - 1, near + 3) if n / self.denominator >= probability)
        return (least - 0.5) / self.denominator


def counted(votes: nodes.Node, total: int) -> Heads:
    """The heads of a model that counts whole votes. Comparing them undivided keeps their ties exact."""
    return Heads(votes, scaled(votes, 1 / total), denominator=total)


def floats(values: Any) -> np.ndarray:
    return np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)


def affine(x: nodes.Node, weights: Any, bias: Any = 0.0) -> nodes.Node:
    weights = floats(weights)
    return nodes.Affine(x, weights, floats(bias) + np.zeros(weights.shape[1]))


def scaled(x: nodes.Node, scale: Any, shift: Any = 0.0) -> nodes.Node:
    """`(x - shift) * scale`, for numbers or a number for each unit."""
    return nodes.Rescale(x, floats(shift) + np.zeros(x.width), floats(scale) + np.zeros(x.width))


def picked(x: nodes.Node, units: Any) -> nodes.Node:
    return affine(x, np.eye(x.width)[:, units])


def against_zero(lead: nodes.Node, first: bool = False) -> nodes.Node:
    """Two scores, of which the second (or the `first`) wins where the one unit is above 0."""
    zero = nodes.Constant(np.zeros(1))
    return nodes.Concat((lead, zero) if first else (zero, lead))


def with_complement(probability: nodes.Node) -> nodes.Node:
    """Both classes' probabilities, from the second's."""
    return affine(probability, [[-1, 1]], [1, 0])


def rewired(graph: nodes.Graph, inputs: dict[nodes.Node, nodes.Node]) -> nodes.Graph:
    """The graph with some of its nodes replaced, and those that read them rebuilt."""
    copies = dict(inputs)
    for node in graph.nodes:
        if node not in copies:
            copies[node] = node.with_sources([copies[source] for source in node.sources])
    return replace(graph, scores=copies[graph.scores], gate=graph.gate and copies[graph.gate])


def with_input(graph: nodes.Graph, x: nodes.Node) -> nodes.Graph:
    """The graph with `x` in place of its input."""
    return rewired(graph, {node: x for node in graph.nodes if isinstance(node, nodes.Input)})


def confidence_gate(probabilities: nodes.Node, confidence: float) -> nodes.Node:
    """A gate that is above 0 where every probability is below the confidence."""
    below = nodes.Step(scaled(probabilities, -1, confidence))
    return affine(below, np.ones((below.width, 1)), 0.5 - below.width)
