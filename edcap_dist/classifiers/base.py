"""Classifiers whose members are networks: training them, and predicting through the graph."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers import features
from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.members.plan import ACTIVATION_ARGUMENTS, FittedMember, LossName, Member, Training
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.protocol import GraphClassifier

_USUAL_STEPS = 2000


@dataclass(kw_only=True, eq=False, repr=False)
class MemberClassifier(Classifier, TrainingSettings, GraphClassifier):
    """Networks trained apart, and a rule that turns their outputs into a label."""

    # The fitted arrays that a model file holds beside the weights and the features' ranges.
    fitted_arrays: ClassVar[tuple[str, ...]] = ()
    _loss: ClassVar[LossName]

    @abstractmethod
    def _plan_members(self, seed: int) -> Sequence[Member]: ...

    @abstractmethod
    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        """The decision at the current thresholds, given each member's outputs."""

    def _fit(self, X: Any, y: Any, context: FitContext) -> None:
        points, labels = self._read_training_rows(X, y)
        self.members_ = context.train(self._plan_training(points, labels, context.seed), self.device)

    def predict(self, X: Any) -> np.ndarray:
        graph = self.to_graph()
        if graph is None:
            return self._labels()[self._decide(self.member_outputs(X))]
        return self._labels()[reference.labels(graph, self._points(X))]

    def member_outputs(self, X: Any) -> np.ndarray:
        """The `(rows, members, outputs)` logits that the rule starts from."""
        return self._outputs_at(self._points(X))

    def _outputs_at(self, points: np.ndarray) -> np.ndarray:
        if self.members_[0].network.is_dense:
            return np.stack(reference.evaluate(points, *self._member_nodes()), 1)
        from edcap_dist.classifiers.members.inference import module_outputs

        return module_outputs(self.members_, features.unit_inputs(points, self._unit_node()), self.device)

    def to_graph(self) -> nodes.Graph | None:
        check_is_fitted(self)
        self.check_parameters()
        return self._rule(self._member_nodes()) if self.members_[0].network.is_dense else None

    def check_fitted_parts(self) -> None:
        unit, outputs = self._unit_node(), {member.network.outputs for member in self.members_}
        widths = {prod(member.network.input_shape) for member in self.members_}
        if self.scale_.shape != self.shift_.shape or widths != {unit.width} or len(outputs) != 1:
            raise InputError("its members do not fit its features")
        self.check_parameters()
        graph = self._rule_over(self._outputs_at(self.shift_[None]))
        if graph.classes != len(self.classes_) or graph.scores.width != len(set(self._labels().tolist())):
            raise InputError("its members do not fit its classes")

    def _member_nodes(self) -> list[nodes.Node]:
        unit = self._unit_node()
        return [dense_node(member, unit) for member in self.members_]

    def _decide(self, outputs: np.ndarray) -> np.ndarray:
        """Class indices from `member_outputs`."""
        return reference.labels(self._rule_over(outputs), outputs.reshape(len(outputs), -1))

    def _rule_over(self, outputs: np.ndarray) -> nodes.Graph:
        """The rule alone, with the members' outputs side by side as its input."""
        _, members, width = outputs.shape
        joined = nodes.Input(members * width)
        return self._rule(
            [nodes.Slice(joined, start, start + width) for start in range(0, joined.width, width)]
        )

    def _plan_training(self, points: np.ndarray, labels: np.ndarray, seed: int) -> Training:
        members = self._plan_members(seed)
        network = members[0].network
        inputs = features.unit_inputs(points, self._unit_node()).reshape(-1, *network.input_shape)
        rate = 0.01 if network.is_dense else 0.001
        return self.plan(inputs, labels, members, self._loss, seed, _USUAL_STEPS, rate)


def dense_node(member: FittedMember, unit: nodes.Node) -> nodes.Node:
    node, activation = unit, member.network.activation
    for depth in range(len(member.network.layer_shapes)):
        if depth:
            node = nodes.Activation(node, activation, ACTIVATION_ARGUMENTS.get(activation, ()))
        weights, bias = member.weights[f"weights{depth}"], member.weights[f"bias{depth}"]
        node = nodes.Affine(node, np.ascontiguousarray(weights.T, np.float64), bias[:, 0].astype(np.float64))
    return node
