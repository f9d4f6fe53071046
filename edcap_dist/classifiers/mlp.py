"""A plain dense classifier, to compare the rejecting ones with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from edcap_dist.classifiers.base import MemberClassifier
from edcap_dist.classifiers.members.plan import ActivationName, Architecture, LossName, Member
from edcap_dist.classifiers.parameters import ShareBelowOne, Widths
from edcap_dist.graph import nodes


@dataclass(kw_only=True, eq=False, repr=False)
class DenseClassifier(MemberClassifier):
    """layers: a dense member's hidden widths; by default one layer of two units a class, and at least 8.

    dropout: the share of each hidden layer's units that a training step leaves out.
    """

    layers: Widths | None = None
    activation: ActivationName = "relu"
    dropout: ShareBelowOne = 0.0

    def _default_layers(self) -> tuple[int, ...]:
        return (max(8, 2 * len(self.classes_)),)

    def _network(self, outputs: int) -> Architecture:
        hidden = self._default_layers() if self.layers is None else tuple(map(int, self.layers))
        return Architecture(
            "dense", (self._unit_node().width,), outputs, hidden, self.activation, float(self.dropout)
        )

    def _full_classifier(self) -> Member:
        """A member that tells all classes apart."""
        classes = len(self.classes_)
        return Member(self._network(classes), tuple(range(classes)))


@dataclass(kw_only=True, eq=False, repr=False)
class MLP(DenseClassifier):
    """One dense network with an output for each class. It never rejects."""

    kind: ClassVar[str] = "mlp"
    _loss: ClassVar[LossName] = "cross_entropy"

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self.member_outputs(X)[:, 0], axis=1)

    def _plan_members(self, seed: int) -> Sequence[Member]:
        return [self._full_classifier()]

    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        return nodes.Graph(outputs[0], len(self.classes_))
