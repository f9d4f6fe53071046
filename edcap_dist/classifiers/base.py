"""What all the classifiers share: training members and predicting through the graph."""

import os
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers import features
from edcap_dist.classifiers.labels import stratified_holdout
from edcap_dist.classifiers.parameters import Count, Positive, ShareBelowOne, Whole, check_parameters, checked
from edcap_dist.classifiers.rows import RowReader
from edcap_dist.durable import Location, store_path
from edcap_dist.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.members.plan import (
    ACTIVATION_ARGUMENTS,
    Decay,
    Device,
    FittedMember,
    LossName,
    Member,
    Training,
)

if TYPE_CHECKING:
    from edcap_dist.cluster.connection import Cluster

_FEWEST_DEFAULT_EPOCHS = 10


@dataclass(kw_only=True, eq=False, repr=False)
class MemberClassifier(ClassifierMixin, RowReader):
    """Networks trained apart, and a rule that turns their outputs into a label.

    epochs: by default, as many as give the classifier's usual number of steps.
    batch_size: None takes all rows at once.
    learning_rate: Adam's; by default 0.01 for dense members and 0.001 for others.
    decay: "cosine" lowers the rate to zero over the epochs.
    validation_fraction: the share of rows held out to choose each member's best checkpoint.
    """

    epochs: Count | None = None
    batch_size: Count | None = 64
    learning_rate: Positive | None = None
    decay: Decay = "cosine"
    validation_fraction: ShareBelowOne = 0.0
    random_state: Any = 0
    device: Device = "auto"

    # The name in recipes and model files, and the fitted arrays that a model file holds beside the weights.
    kind: ClassVar[str]
    fitted_arrays: ClassVar[tuple[str, ...]] = ("shift_", "scale_")
    _loss: ClassVar[LossName]
    _default_steps: ClassVar[int] = 2000

    @abstractmethod
    def _plan_members(self, seed: int) -> Sequence[Member]: ...

    @abstractmethod
    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        """The decision at the current thresholds, given each member's outputs."""

    def check_parameters(self) -> None:
        """Refuses whatever is wrong with the parameters whatever the data."""
        check_parameters(type(self), self.get_params(deep=False))
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            checked("random_state", self.random_state, Whole | None)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        cluster: "Cluster | None" = None,
        checkpoints: str | Path | Location | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Self:
        """Trains the members. A fit that fails leaves the estimator as it was.

        cluster: trains them with Ray Train instead of in this process.
        checkpoints: a folder or s3:// URL from which the same call continues after an interruption.
        progress: called with the epochs done and the epochs in all, summed over the members.
        """
        from edcap_dist.cluster.training import fit_members

        self.check_parameters()
        draft = type(self)(**self.get_params(deep=False))
        points, labels = draft._read_training_rows(X, y)
        training = draft._plan_training(points, labels, self._seed(checkpoints))
        draft.members_ = fit_members(training, self.device, cluster, checkpoints, progress)
        draft._calibrate(points, labels)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(draft))
        return self

    def predict(self, X: Any) -> np.ndarray:
        graph = self.to_graph()
        if graph is None:
            return self._labels()[self._decide(self.member_outputs(X))]
        return self._labels()[reference.labels(graph, self._points(X))]

    def member_inputs(self, X: Any) -> np.ndarray:
        """The `(rows, inputs)` values that the members see."""
        return reference.evaluate(self._points(X), self._unit_node())[0]

    def member_outputs(self, X: Any) -> np.ndarray:
        """The `(rows, members, outputs)` values that the rule starts from: logits, or EnAE's errors."""
        return self._outputs_at(self._points(X))

    def _outputs_at(self, points: np.ndarray) -> np.ndarray:
        if self.members_[0].network.is_dense:
            return np.stack(reference.evaluate(points, *self._member_nodes()), 1)
        from edcap_dist.members.inference import module_outputs

        return module_outputs(self.members_, features.unit_inputs(points, self._unit_node()), self.device)

    def to_graph(self) -> nodes.Graph | None:
        check_is_fitted(self)
        self.check_parameters()
        return self._rule(self._member_nodes()) if self.members_[0].network.is_dense else None

    def check_fitted_parts(self) -> None:
        """Raises if the fitted attributes, read from a file, do not make one classifier."""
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

    def _labels(self) -> np.ndarray:
        """The user's label for each index that the graph gives."""
        return self.classes_

    def _calibrate(self, points: np.ndarray, labels: np.ndarray) -> None:
        """Sets whatever depends on the trained members."""

    def _seed(self, checkpoints: str | Path | Location | None) -> int:
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(self.random_state.bytes(4))
        if self.random_state is None and checkpoints is not None:
            # A fresh seed would never find its checkpoints again.
            return zlib.crc32(os.fsencode(str(store_path(checkpoints))))
        return int(np.random.SeedSequence(self.random_state).generate_state(1)[0])

    def _plan_training(self, points: np.ndarray, labels: np.ndarray, seed: int) -> Training:
        members = tuple(self._plan_members(seed))
        network = members[0].network
        held_out = stratified_holdout(labels, self.validation_fraction, seed)
        rows = int(np.count_nonzero(~held_out))
        batch_size = min(int(self.batch_size or rows), rows)
        default_epochs = max(_FEWEST_DEFAULT_EPOCHS, ceil(self._default_steps / ceil(rows / batch_size)))
        return Training(
            inputs=features.unit_inputs(points, self._unit_node()).reshape(-1, *network.input_shape),
            labels=labels,
            held_out=held_out,
            members=members,
            loss=self._loss,
            epochs=int(self.epochs or default_epochs),
            batch_size=batch_size,
            learning_rate=float(self.learning_rate or (0.01 if network.is_dense else 0.001)),
            decay=self.decay,
            seed=seed,
        )


def dense_node(member: FittedMember, unit: nodes.Node) -> nodes.Node:
    node, activation = unit, member.network.activation
    for depth in range(len(member.network.layer_shapes)):
        if depth:
            node = nodes.Activation(node, activation, ACTIVATION_ARGUMENTS.get(activation, ()))
        weights, bias = member.weights[f"weights{depth}"], member.weights[f"bias{depth}"]
        node = nodes.Affine(node, np.ascontiguousarray(weights.T, np.float64), bias[:, 0].astype(np.float64))
    return node
