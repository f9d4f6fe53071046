"""The ensemble of auto-encoders of Gurina and Eliseev."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags

from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.gates.coordinates import identity_transform
from edcap_dist.classifiers.gates.fitted import Gate, Gates
from edcap_dist.classifiers.gates.referee import Referee, fit_referee
from edcap_dist.classifiers.gates.synthesis import Autoencoders, Synthesis, check_gate_type, gate_type
from edcap_dist.classifiers.members.checkpoints import Progress
from edcap_dist.classifiers.members.plan import (
    ActivationName,
    Architecture,
    FittedMember,
    Member,
    rows_by_class,
)
from edcap_dist.classifiers.parameters import Count, GateName, OutlierDetector, Widths, checked, plain
from edcap_dist.classifiers.rows import reject_label_for, unit_inputs, unit_map
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import checks_constructor
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import NotLowered, affine, scaled
from edcap_dist.lowering.protocol import GraphClassifier
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location

_PLAIN_STEPS, _PLAIN_LEARNING_RATE = 6000, 0.01
# A plain member's worst training row lies on its threshold, and must stay inside however sums are rounded.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-9, 1e-12


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class EnAE(GatedClassifier, TrainingSettings, GraphClassifier):
    """An ensemble of one-class members: a common one for all rows, and then one for each class.

    A row is rejected if the common member rejects it or no class accepts it. Otherwise it gets the class to
    which it is least strange or, where the classes overlap, the one that a logistic regression chooses.

    Parameters
    ----------
    synthesis : bool, default True
        Chooses each member among several starts, and calibrates them to `recall`. Without it, each is the
        paper's plain auto-encoder, which accepts errors up to its worst in training.
    member : {"autoencoder", "gaussian", "svm"} or an outlier detector, default "autoencoder"
    starts : int, optional
        The auto-encoders to choose each member from; by default four, and fewer for many classes.
    layers : tuple, optional
        The hidden widths, or a tuple of them for each member: the common one, then the sorted classes.
    recall, log_scale, reject_label
        As for `Guard`.
    activation, epochs, batch_size, learning_rate, decay, validation_fraction, device, random_state
        As for `MLP`, but by default with "tanh", batches of 256, and 200 steps at a learning rate of 0.03
        (6,000 at 0.01 without synthesis).

    Attributes
    ----------
    members_ : list
        The members that are networks.
    thresholds_ : ndarray
        The largest error that each member accepts.
    gates_ : Gates
        The fitted one-class models, and the held-out scores that calibrate them.
    referee_ : Referee or None
        The regression that chooses among overlapping classes, if the members alone made many mistakes.
    reject_label_, classes_, feature_levels_, n_features_in_, feature_names_in_
        As for `RMAggNet`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ed.EnAE(member="gaussian").fit(X, y).predict([[5.0, 3.4, 1.5, 0.2], [4.4, 4.1, 6.8, 0.2]])
    array([ 0, -1])
    """

    synthesis: bool = True
    member: GateName | OutlierDetector = "autoencoder"
    starts: Count | None = None
    layers: tuple[Count | Widths, ...] | None = None
    activation: ActivationName = "tanh"
    batch_size: Count | None = 256

    kind: ClassVar[str] = "enae"
    referee_: ClassVar[Referee | None] = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        cluster: Cluster | None = None,
        checkpoints: str | Path | Location | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Fit the estimator, with the options of `MLP.fit`. Without `y`, all rows have the class 1."""
        y = np.ones(np.shape(X)[:1], int) if y is None else y
        return super().fit(X, y, cluster=cluster, checkpoints=checkpoints, progress=progress)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row of `X`, which is `reject_label_` for a rejected one."""
        points, level, start = self._points(X), self.level, 0
        indices = np.full(len(points), len(self.classes_))
        for values in self._strangeness(points):
            accepted = np.flatnonzero(np.maximum(values[:, 0], values[:, 1:].min(axis=1)) <= level)
            indices[start + accepted] = self._winners(points[start + accepted], values[accepted, 1:])
            start += len(values)
        return self._labels()[indices]

    def to_graph(self) -> nodes.Graph | None:
        level = self.level
        try:
            inputs = self.gates_.bend.node(self._unit_node())
            common, *scores = self.gates_.score_nodes(inputs, -1, bent=True)
        except NotLowered:
            return None
        assert isinstance(common, nodes.Affine)
        gate = nodes.Affine(common.source, -common.weights, np.array([-level]))
        if self.referee_ is None:
            return nodes.Graph(nodes.Concat((*scores, nodes.Constant(np.array([-level])))), len(scores), gate)
        strangeness = scaled(nodes.Concat(tuple(scores)), -1)
        # The classes' scores lie between -1 and 1. That of "reject" is 2 if every member rejects, and else below -1.
        by_class = nodes.Activation(self.referee_.node(inputs, strangeness), "softsign")
        closed = nodes.Step(scaled(strangeness, 1, level))
        reject = affine(closed, np.full((len(scores), 1), 4), 2 - 4 * len(scores))
        return nodes.Graph(nodes.Concat((by_class, reject)), len(scores), gate)

    def margins(self, unit: nodes.Node) -> nodes.Node:
        """With a referee, its logits follow the gates' units."""
        margins = super().margins(unit)
        if self.referee_ is None:
            return margins
        strangeness = scaled(nodes.Slice(margins, 1, margins.width), -1, self.level)
        return nodes.Concat((margins, self.referee_.node(self.gates_.bend.node(unit), strangeness)))

    @property
    def members_(self) -> list[FittedMember]:
        return [gate.body for gate in self.gates_.each if isinstance(gate.body, FittedMember)]

    @property
    def thresholds_(self) -> np.ndarray:
        return np.array([gate.spread for gate in self.gates_.each]) * self.level

    @classmethod
    def from_weights(
        cls,
        members: Sequence[Sequence[tuple[Any, Any]]],
        thresholds: Sequence[float],
        bounds: Sequence[tuple[float, float]],
        classes: Sequence[Any],
        activation: ActivationName = "tanh",
    ) -> Self:
        """A fitted plain EnAE from auto-encoders that were trained elsewhere.

        Parameters
        ----------
        members : sequence
            The common member, then one for each class. Each is the `(weights, bias)` of every layer
            `h @ weights + bias`, of which the last is linear.
        thresholds : sequence of float
            The largest error that each member accepts.
        bounds : sequence
            Each feature's (low, high), which the members see as 0 and 1.
        classes : sequence
        activation : str, default "tanh"

        Returns
        -------
        EnAE
        """
        if not len(members) == len(thresholds) == len(classes) + 1 or not np.all(np.array(thresholds) > 0):
            raise InputError(
                "There must be a member and a positive threshold for all rows, then for each class."
            )
        layers = tuple(tuple(len(bias) for _, bias in member[:-1]) for member in members)
        model, width = cls(synthesis=False, layers=layers, activation=activation), len(bounds)
        model.classes_ = np.array(classes)
        model.reject_label_ = reject_label_for(model.classes_, None)
        model.shift_, model.scale_ = unit_map(np.array(bounds, np.float64).T, pixels=False)
        model.n_features_in_, model.input_shape_, model.feature_levels_ = width, (width,), {}
        model.check_parameters()
        gates = []
        for index, (member, network) in enumerate(zip(members, model._plain_networks(), strict=True)):
            arrays = {}
            for depth, (weights, bias) in enumerate(member):
                arrays[f"weights{depth}"] = np.array(weights, np.float64).T
                arrays[f"bias{depth}"] = np.array(bias, np.float64)[:, None]
            if {name: array.shape for name, array in arrays.items()} != network.weight_shapes:
                raise InputError(
                    f"The layers of member {index} do not lead from {width} features back to {width}."
                )
            gates.append(Gate(None, FittedMember(network, arrays, 0, 0.0), float(thresholds[index])))
        model.gates_ = Gates(identity_transform(width), tuple(gates))
        return model

    def check_parameters(self) -> None:
        super().check_parameters()
        check_gate_type("member", self.member)
        if self.member != "autoencoder" and (not self.synthesis or self.layers or self.starts):
            raise InputError(
                "synthesis=False, layers and starts are for auto-encoders; leave them out with member."
            )
        if not self.synthesis and (self.starts or self.recall != EnAE.recall):
            raise InputError(
                "recall and starts need synthesis. The plain form's thresholds are fixed by its rows."
            )

    def check_fitted_parts(self) -> None:
        super().check_fitted_parts()
        if len(self.gates_.each) != len(self.classes_) + 1:
            raise InputError("its members do not fit its classes")
        classes, referee = len(self.classes_), self.referee_
        shapes = (self._unit_node().width + classes, classes), (classes,)
        if referee and (referee.weights.shape, referee.bias.shape) != shapes:
            raise InputError("its referee does not fit its classes")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _fit(self, X: Any, y: Any, context: FitContext) -> None:
        points, labels = self._read_training_rows(X, y)
        if (infinite := np.isinf(points).any(axis=1)).any():
            points, labels = points[~infinite], labels[~infinite]
            for lost in self.classes_[np.setdiff1d(np.arange(len(self.classes_)), labels)].tolist():
                raise InputError(f"Every row of the class {lost!r} has an infinite value.")
        points = self._filled(points)
        if not self.synthesis:
            self.gates_ = self._plain_gates(points, labels, context)
            return
        autoencoders = Autoencoders(self, context, self._layers(self.layers), self.activation, self.starts)
        wanted_type = gate_type(self.member, autoencoders)
        synthesis = Synthesis(wanted_type, float(self.recall), True, bool(self.log_scale), context.seed)
        self.gates_, held_out = synthesis.run(points, labels, self._unit_node())
        if referee := fit_referee(held_out, np.bincount(labels)):
            self.__dict__["referee_"] = referee

    def _winners(self, points: np.ndarray, strangeness: np.ndarray) -> np.ndarray:
        """The class of each accepted point, given its strangeness to each."""
        if self.referee_ is None:
            return strangeness.argmin(axis=1)
        both = nodes.Input(points.shape[1] + strangeness.shape[1])
        inputs = self.gates_.bend.node(self._unit_node(nodes.Slice(both, 0, points.shape[1])))
        logits = self.referee_.node(inputs, nodes.Slice(both, points.shape[1], both.width))
        return reference.evaluate(np.hstack([self._filled(points), strangeness]), logits)[0].argmax(axis=1)

    def _plain_gates(self, points: np.ndarray, labels: np.ndarray, context: FitContext) -> Gates:
        unit, classes = self._unit_node(), [None, *range(len(self.classes_))]
        networks = self._plain_networks()
        members = [Member(network, None, only) for network, only in zip(networks, classes, strict=True)]
        inputs = unit_inputs(points, unit)
        training = self.plan(
            inputs, labels, members, "reconstruction", context.seed, _PLAIN_STEPS, _PLAIN_LEARNING_RATE
        )
        identity, gates = identity_transform(unit.width), []
        seen = [np.arange(len(points)), *rows_by_class(labels)]
        for member, rows in zip(context.train(training, self.device), seen, strict=True):
            gate = Gate(None, member)
            worst = max(errors.max() for errors in Gates(identity, (gate,)).strangeness(points[rows], unit))
            gates.append(replace(gate, spread=float(worst) * (1 + _RELATIVE_MARGIN) + _ABSOLUTE_MARGIN))
        return Gates(identity, tuple(gates))

    def _plain_networks(self) -> list[Architecture]:
        width = self._unit_node().width
        layers = self._layers(_narrowing(width) if self.layers is None else self.layers)
        return [Architecture("dense", (width,), width, hidden, self.activation) for hidden in layers]

    def _layers(self, given: Any) -> list[Widths]:
        """The hidden widths of each member; none if none are given."""
        layers, members = plain(given), len(self.classes_) + 1
        if layers is None:
            return []
        if not any(isinstance(each, list) for each in layers):
            layers = [layers] * members
        elif len(layers) != members:
            raise InputError(
                f"layers describes {len(layers)} members, and there are {members}:"
                " the common one, then one for each class."
            )
        return checked("layers", layers, list[Widths])


def _narrowing(features: int) -> tuple[int, ...]:
    """For four features, the paper's Iris network. A one-unit neck would cut through other classes."""
    wide, narrow = min(max(features, 4), 128), min(max(features // 2, 2), features, 32)
    middle = (wide + narrow + 1) // 2
    return wide, middle, narrow, middle, wide
