"""What the package's own classifiers give the scan."""

from abc import ABC, abstractmethod
from typing import Any

from edcap_dist.graph.nodes import Graph


class GraphClassifier(ABC):
    """A fitted classifier whose `predict` is the float64 evaluation of its graph.

    It also has scikit-learn's `classes_` and `n_features_in_`, and `reject_label_` if it can reject.
    """

    # For each text feature, by position, its known levels. The graph's input is the index of the level.
    feature_levels_: dict[int, list[Any]]

    @abstractmethod
    def to_graph(self) -> Graph | None:
        """The graph at the current thresholds, or None where the members are not dense networks."""


class NotLowered(Exception):
    """Why a model has no graph. The message completes "runs as a black box, because ..."."""
