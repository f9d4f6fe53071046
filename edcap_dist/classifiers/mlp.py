"""A plain dense classifier, to compare the rejecting ones with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from edcap_dist.classifiers.members.plan import LossName, Member
from edcap_dist.classifiers.neural import DenseClassifier
from edcap_dist.graph import nodes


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
