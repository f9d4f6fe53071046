"""The bases of the classifiers whose members are neural networks: MLP, RMAggNet, Ensemble and CCAT."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.members.plan import (
    ActivationName,
    Architecture,
    LossName,
    Member,
    NetworkName,
    Training,
)
from edcap_dist.classifiers.parameters import Label, ShareBelowOne, Widths, checked
from edcap_dist.classifiers.rows import unit_inputs
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.protocol import GraphClassifier

_USUAL_STEPS = 2000


@dataclass(kw_only=True, eq=False, repr=False)
class MemberClassifier(Classifier, TrainingSettings, GraphClassifier):
    """Networks, the members, that are trained apart, and a rule that turns their outputs into a label."""

    layers: Widths | None = None
    activation: ActivationName = "relu"
    dropout: ShareBelowOne = 0.0

    # The fitted arrays that a model file holds beside the weights and the features' ranges.
    fitted_arrays: ClassVar[tuple[str, ...]] = ()
    _loss: ClassVar[LossName] = "cross_entropy"

    @abstractmethod
    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        """The decision at the current thresholds, given each member's outputs."""

    def _fit(self, X: Any, y: Any, context: FitContext) -> None:
        points, labels = self._read_training_rows(X, y)
        self.members_ = context.train(self._plan_training(points, labels, context.seed), self.device)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row of `X`, which is `reject_label_` for a rejected one."""
        graph = self.to_graph()
        if graph is None:
            outputs = self.member_outputs(X)
            return self._labels()[
                reference.labels(self._rule_over(outputs), outputs.reshape(len(outputs), -1))
            ]
        return self._labels()[reference.labels(graph, self._points(X))]

    @property
    def finds_own_gpu(self) -> bool:
        """Whether its members run on a GPU where there is one, so that its Ray workers should each have one."""
        return self.device != "cpu" and not self.members_[0].network.is_dense

    def member_outputs(self, X: Any) -> np.ndarray:
        """The `(rows, members, outputs)` logits that the rule starts from."""
        return self._outputs_at(self._points(X))

    def _outputs_at(self, points: np.ndarray) -> np.ndarray:
        if self.members_[0].network.is_dense:
            return np.stack(reference.evaluate(points, *self._member_nodes()), 1)
        from edcap_dist.classifiers.members.networks import module_outputs

        return module_outputs(self.members_, unit_inputs(points, self._unit_node()), self.device)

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
        return [member.node(unit) for member in self.members_]

    def _rule_over(self, outputs: np.ndarray) -> nodes.Graph:
        """The rule alone, with the members' outputs side by side as its input."""
        _, members, width = outputs.shape
        joined = nodes.Input(members * width)
        parts = [nodes.Slice(joined, start, start + width) for start in range(0, joined.width, width)]
        return self._rule(parts)

    def _default_layers(self) -> tuple[int, ...]:
        return (max(8, 2 * len(self.classes_)),)

    def _network(self, outputs: int) -> Architecture:
        hidden = self._default_layers() if self.layers is None else tuple(map(int, self.layers))
        shape = (self._unit_node().width,)
        return Architecture("dense", shape, outputs, hidden, self.activation, float(self.dropout))

    def _plan_members(self, seed: int) -> list[Member]:
        """By default one member, which tells all classes apart."""
        classes = len(self.classes_)
        return [Member(self._network(classes), tuple(range(classes)))]

    def _plan_training(self, points: np.ndarray, labels: np.ndarray, seed: int) -> Training:
        members = self._plan_members(seed)
        network = members[0].network
        inputs = unit_inputs(points, self._unit_node()).reshape(-1, *network.input_shape)
        rate = 0.01 if network.is_dense else 0.001
        return self.plan(inputs, labels, members, self._loss, seed, _USUAL_STEPS, rate)


@dataclass(kw_only=True, eq=False, repr=False)
class ThresholdedClassifier(MemberClassifier):
    """A classifier with any network as its members, which rejects by a threshold that needs no refit."""

    reject_label: Label | None = None
    network: NetworkName | Callable[..., Any] = "dense"
    input_shape: Widths | None = None
    augment: bool = False

    # The parameter that `sweep` varies.
    threshold_name: ClassVar[str]

    @abstractmethod
    def _thresholds(self) -> Sequence[float]:
        """The values to sweep, from the strictest to the most permissive."""

    @abstractmethod
    def _class_scores(self, outputs: Sequence[nodes.Node]) -> nodes.Node:
        """A score for each class, which does not depend on the threshold."""

    @abstractmethod
    def _reject_score(self) -> float:
        """The score that the best class must reach at the current threshold."""

    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        limit = nodes.Constant(np.array([self._reject_score()]))
        return nodes.Graph(nodes.Concat((self._class_scores(outputs), limit)), len(self.classes_))

    def sweep(self, X: Any, y: Any = None, thresholds: Iterable[float] | None = None) -> pd.DataFrame:
        """The shares of correct, rejected and incorrect rows at each threshold. The members run once.

        Parameters
        ----------
        X : DataFrame or array
        y : array-like, optional
            The rows' labels. Without them the rows belong to no class, so any answer is incorrect.
        thresholds : iterable of float, optional
            Values of `correct`, `agreement` or `confidence`; by default all, the strictest first.

        Returns
        -------
        DataFrame
            A row for each threshold, with the columns `correct`, `rejected` and `incorrect`.
        """
        thresholds = self.swept(thresholds)
        by_threshold = self.answers(X, thresholds)
        rows = by_threshold.shape[1]
        truth = np.full(rows, -1) if y is None else self._class_indices(y, rows)
        shares = {}
        for threshold, answers in zip(thresholds, by_threshold, strict=True):
            correct, rejected = answers == truth, answers == len(self.classes_)
            shares[threshold] = correct.mean(), rejected.mean(), (~correct & ~rejected).mean()
        index = pd.Index(list(shares), name="threshold")
        return pd.DataFrame(list(shares.values()), index, columns=["correct", "rejected", "incorrect"])

    def at(self, threshold: float) -> Self:
        """A copy with the same members and another threshold."""
        model = self._unchecked_at(threshold)
        model.check_parameters()
        return model

    def _unchecked_at(self, threshold: float) -> Self:
        model = copy.copy(self)
        setattr(model, self.threshold_name, threshold)
        return model

    def swept(self, thresholds: Iterable[float] | None) -> list[float]:
        """These thresholds, checked and with whole numbers as integers; by default, all that are worth a sweep."""
        if thresholds is None:
            return list(self._thresholds())
        values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in thresholds]
        return [getattr(self.at(each), self.threshold_name) for each in values]

    def answers(self, X: Any, thresholds: Sequence[float]) -> np.ndarray:
        """`(thresholds, rows)` class indices at `swept` thresholds. The number of classes means "rejected"."""
        outputs = self.member_outputs(X)
        rule, flat = self._rule_over(outputs), outputs.reshape(len(outputs), -1)
        by_class = rule.scores.sources[0]
        winners = reference.labels(nodes.Graph(by_class, rule.classes), flat)
        limits = np.array([self._unchecked_at(threshold)._reject_score() for threshold in thresholds])
        best_scores = reference.evaluate(flat, by_class)[0].max(axis=1)
        return np.where(best_scores >= limits[:, None], winners, rule.classes)

    def check_parameters(self) -> None:
        super().check_parameters()
        if not callable(self.network):
            checked("network", self.network, NetworkName)
        if self.network != "dense" and (self.layers is not None or self.dropout or self.activation != "relu"):
            raise InputError(
                "layers, activation and dropout describe dense members; leave them out with network."
            )

    def _class_indices(self, y: Any, rows: int) -> np.ndarray:
        labels = np.asarray(y).ravel()
        if len(labels) != rows:
            raise InputError(f"There are {rows} rows and {len(labels)} labels.")
        indices = pd.Index(self.classes_.tolist()).get_indexer(labels.tolist())
        if (indices < 0).all():
            raise InputError(
                f"No label, such as {labels.tolist()[0]!r}, is one of the classes {self.classes_.tolist()}."
                " Leave y out for rows that belong to no class."
            )
        return indices

    def _input_shape(self, row_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.input_shape is None:
            return super()._input_shape(row_shape)
        shape = super()._input_shape(tuple(map(int, self.input_shape)))
        other_images = len(row_shape) > 1 and shape != super()._input_shape(row_shape)
        if prod(shape) != prod(row_shape) or other_images:
            raise InputError(f"input_shape is {shape}, and the rows have shape {row_shape}.")
        return shape

    def _network(self, outputs: int) -> Architecture:
        if self.network == "dense":
            return super()._network(outputs)
        if isinstance(self.network, str) and (len(self.input_shape_) != 3 or min(self.input_shape_[1:]) < 8):
            raise InputError(
                f"network {self.network!r} takes images (channels, height, width) of at least 8 by 8, and the"
                f" rows have shape {self.input_shape_}. Flat rows need input_shape."
            )
        shape = self.input_shape_ if len(self.input_shape_) > 1 else (self._unit_node().width,)
        return Architecture(self.network, shape, outputs)

    def _plan_training(self, points: np.ndarray, labels: np.ndarray, seed: int) -> Training:
        training = super()._plan_training(points, labels, seed)
        if self.augment and training.inputs.ndim != 4:
            raise InputError("augment needs images and a network that is not dense.")
        return replace(training, augment=bool(self.augment))
