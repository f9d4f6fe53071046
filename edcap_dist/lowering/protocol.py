"""The interfaces through which the package's own classifiers hand over their graphs."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from edcap_dist.graph.nodes import Graph, Node

if TYPE_CHECKING:
    from edcap_dist.lowering.calling.inputs import Feed
    from edcap_dist.lowering.calling.labellers import ModelLabeller


class GraphClassifier(ABC):
    """A fitted classifier whose `predict` is the float64 evaluation of its graph.

    It also has scikit-learn's `classes_` and `n_features_in_`, and `reject_label_` if it can reject.
    """

    # For each text feature, by position, its known levels. The graph's input is the index of the level.
    feature_levels_: dict[int, list[Any]]

    @abstractmethod
    def to_graph(self) -> Graph | None:
        """The graph at the current thresholds, or None where the members are not dense networks."""


class Guarded(ABC):
    """Any model behind gates that may reject a row before the model is asked."""

    estimator_: Any
    feature_levels_: dict[int, list[Any]]

    @abstractmethod
    def accepts(self, X: Any) -> np.ndarray: ...

    @abstractmethod
    def answers(self, X: Any) -> np.ndarray:
        """The model's own labels, as if there were no gates."""

    @abstractmethod
    def gate_inputs(self, X: Any) -> np.ndarray:
        """The rows as finite numbers, each of which follows from one column."""

    @abstractmethod
    def gate_inputs_node(self, point: Node) -> Node:
        """`gate_inputs` of rows that a graph has worked out. It raises `NotLowered` where there is no such node."""

    @abstractmethod
    def forbidden(self, X: Any) -> np.ndarray:
        """`(rows, columns)`: the values that reject their row, whatever `gate_node` says."""

    @abstractmethod
    def gate_node(self, inputs: Node) -> Node:
        """From `gate_inputs` to one unit, which is above 0 where every gate rejects."""

    @abstractmethod
    def behind_gates(self, feed: "Feed") -> tuple[Any, "ModelLabeller"]:
        """The model, and a labeller that calls it on the cells that this feed gives the guard."""

    @property
    @abstractmethod
    def level(self) -> float:
        """How far the gates are open."""
