"""The ensemble of auto-encoders of Gurina and Eliseev."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags

from edcap_dist.classifiers.base import MemberClassifier, dense_node
from edcap_dist.classifiers.estimator import RejectingClassifier
from edcap_dist.classifiers.features import unit_map
from edcap_dist.classifiers.labels import reject_label_for
from edcap_dist.classifiers.parameters import Count, Widths, checked, plain
from edcap_dist.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.members.plan import ActivationName, FittedMember, LossName, Member, Network

# A member's worst training row lies on its threshold, and must stay inside however sums are rounded.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-9, 1e-12


@dataclass(kw_only=True, eq=False, repr=False)
class EnAE(RejectingClassifier, MemberClassifier):
    """One auto-encoder for all rows and one for each class; each accepts errors up to its worst in training.

    A row is rejected if the common member rejects it or no class accepts it. Otherwise it gets the
    class with the lowest error over threshold. `members_` and `thresholds_` start with the common member.

    layers: the hidden widths, or a list of them for each member: the common one, then the sorted classes.
        By default they narrow to half the number of features.
    """

    layers: tuple[Count | Widths, ...] | None = None
    activation: ActivationName = "tanh"
    batch_size: Count | None = 256

    kind: ClassVar[str] = "enae"
    fitted_arrays: ClassVar[tuple[str, ...]] = ("thresholds_",)
    _loss: ClassVar[LossName] = "reconstruction"
    _default_steps: ClassVar[int] = 6000
    _fewest_classes: ClassVar[int] = 1

    def fit(self, X: Any, y: Any = None, **options: Any) -> Self:
        """Without `y`, all rows have the class 1. See `MemberClassifier.fit` for the options."""
        return super().fit(X, np.ones(np.shape(X)[:1], int) if y is None else y, **options)

    @classmethod
    def from_weights(
        cls,
        members: Sequence[Sequence[tuple[Any, Any]]],
        thresholds: Sequence[float],
        bounds: Sequence[tuple[float, float]],
        classes: Sequence[Any],
        activation: ActivationName = "tanh",
    ) -> Self:
        """A fitted EnAE from auto-encoders trained elsewhere: the common one, then one for each class.

        members: for each, the `(weights, bias)` of every layer `h @ weights + bias`; the last is linear.
        bounds: each feature's (low, high), which the members see as 0 and 1.
        """
        if not len(members) == len(thresholds) == len(classes) + 1 or not np.all(np.array(thresholds) > 0):
            raise InputError(
                "There must be a member and a positive threshold for all rows, then for each class."
            )
        layers = tuple(tuple(len(bias) for _, bias in member[:-1]) for member in members)
        model, width = cls(layers=layers, activation=activation), len(bounds)
        model.classes_, model.thresholds_ = np.array(classes), np.array(thresholds, np.float64)
        model.reject_label_ = reject_label_for(model.classes_, None)
        model.shift_, model.scale_ = unit_map(np.array(bounds, np.float64).T, pixels=False)
        model.n_features_in_, model.input_shape_, model.feature_levels_ = width, (width,), {}
        model.check_parameters()
        model.members_ = []
        for index, (member, planned) in enumerate(zip(members, model._plan_members(0), strict=True)):
            arrays = {}
            for depth, (weights, bias) in enumerate(member):
                arrays[f"weights{depth}"] = np.array(weights, np.float64).T
                arrays[f"bias{depth}"] = np.array(bias, np.float64)[:, None]
            if {name: array.shape for name, array in arrays.items()} != planned.network.weight_shapes:
                raise InputError(
                    f"The layers of member {index} do not lead from {width} features back to {width}."
                )
            model.members_.append(FittedMember(planned.network, arrays, epoch=0, loss=0.0))
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _plan_members(self, seed: int) -> Sequence[Member]:
        width, classes = self._unit_node().width, len(self.classes_)
        layers = plain(_default_layers(width) if self.layers is None else self.layers)
        if not any(isinstance(each, list) for each in layers):
            layers = [layers] * (classes + 1)
        elif len(layers) != classes + 1:
            raise InputError(
                f"layers describes {len(layers)} members, and there are {classes + 1}:"
                " the common one, then one for each class."
            )
        return [
            Member(Network("dense", (width,), width, hidden, self.activation), (0,) * classes, only_class)
            for hidden, only_class in zip(
                checked("layers", layers, list[Widths]), [None, *range(classes)], strict=True
            )
        ]

    def _calibrate(self, points: np.ndarray, labels: np.ndarray) -> None:
        errors = self._member_nodes()
        seen = [points, *(points[labels == index] for index in range(len(self.classes_)))]
        worst = [reference.evaluate(rows, error)[0].max() for rows, error in zip(seen, errors, strict=True)]
        self.thresholds_ = np.array(worst) * (1 + _RELATIVE_MARGIN) + _ABSOLUTE_MARGIN

    def _member_nodes(self) -> list[nodes.Node]:
        """A member's one output is its reconstruction error."""
        unit = self._unit_node()
        negated = nodes.Rescale(unit, np.zeros(unit.width), -np.ones(unit.width))
        return [nodes.Norm(nodes.Sum((dense_node(member, unit), negated))) for member in self.members_]

    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        common, *by_class = outputs
        gate = nodes.Affine(common, np.array([[1 / self.thresholds_[0]]]), np.array([-1.0]))
        scores = [
            nodes.Affine(error, np.array([[-1 / threshold]]), np.zeros(1))
            for error, threshold in zip(by_class, self.thresholds_[1:], strict=True)
        ]
        return nodes.Graph(nodes.Concat((*scores, nodes.Constant(np.array([-1.0])))), len(scores), gate)


def _default_layers(features: int) -> tuple[int, ...]:
    """For four features, the paper's Iris network. A one-unit neck would cut through other classes."""
    wide, narrow = min(max(features, 4), 128), min(max(features // 2, 2), features, 32)
    middle = (wide + narrow + 1) // 2
    return wide, middle, narrow, middle, wide
