"""A reject option for any classifier."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.gates.synthesis import Autoencoders, Synthesis, check_gate_type, gate_type
from edcap_dist.classifiers.parameters import GateName, OutlierDetector, plain
from edcap_dist.classifiers.reading import UNSEEN, read_points, usual_values
from edcap_dist.classifiers.rows import as_input_errors, reject_label_for, unit_node
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.core.axis import Axis
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.grid import Grid, default_names
from edcap_dist.core.options import ScanOptions, checks_constructor
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import affine, scaled
from edcap_dist.lowering.calling.adapters import own_labeller
from edcap_dist.lowering.calling.inputs import Feed, feed_for
from edcap_dist.lowering.calling.labellers import ModelLabeller
from edcap_dist.lowering.lower import wrapped
from edcap_dist.lowering.protocol import Guarded

_TRIED_ROWS = 16


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class Guard(GatedClassifier, Guarded):
    """Any classifier behind a one-class gate for each class.

    A row that some gate accepts gets the model's own answer, and any other is rejected.

    Parameters
    ----------
    estimator : object
        Any model that a scan takes. An unfitted scikit-learn estimator is cloned and fitted.
    recall : float, default 0.97
        The share of new rows, like the training rows, that the gates accept. It needs no refit.
    gate : {"gaussian", "autoencoder", "svm"} or an outlier detector of scikit-learn or PyOD, default "gaussian"
        A Gaussian gate limits the Mahalanobis distance from its class.
    log_scale : bool, default True
        Whether features that are never negative may go on a logarithmic scale, where that fits better.
    threshold : float, optional
        A model's single output means its last class above this.
    reject_label : str, int or float, optional
        What `predict` gives for a rejected row; by default the model's own, or else -1 or "rejected".
    random_state : int, RandomState, Generator or None, default 0

    Attributes
    ----------
    estimator_ : object
        The fitted model.
    gates_ : Gates
        The fitted one-class models, and the held-out scores that calibrate them.
    reject_label_, classes_, feature_levels_, n_features_in_, feature_names_in_
        As for `RMAggNet`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> guard = ed.Guard(DecisionTreeClassifier(random_state=0)).fit(X, y)
    >>> guard.predict([[5.0, 3.4, 1.5, 0.2], [4.4, 4.1, 6.8, 0.2]])
    array([ 0, -1])
    """

    estimator: Any = field(kw_only=False)
    gate: GateName | OutlierDetector = "gaussian"
    threshold: float | None = None

    kind: ClassVar[str] = "guard"
    # The columns that had missing values in training, and what the gates see in their place.
    fills_: ClassVar[dict[int, float]] = {}

    def check_parameters(self) -> None:
        super().check_parameters()
        check_gate_type("gate", self.gate)

    def accepts(self, X: Any) -> np.ndarray:
        """Whether each row passes the gates. The model is not called."""
        return self._accepts(self._points(X))

    def predict(self, X: Any) -> np.ndarray:
        """The model's label for each row of `X` that a gate accepts, and `reject_label_` for any other."""
        points = self._points(X)
        return self._answers(X, points, self._accepts(points))

    def answers(self, X: Any) -> np.ndarray:
        points = self._points(X)
        return self._answers(X, points, np.full(len(points), True))

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The label that each of the model's scores stands for."""
        return self._labeller.decoder.outputs

    def gate_inputs(self, X: Any) -> np.ndarray:
        return self._filled(self._points(X))

    def forbidden(self, X: Any) -> np.ndarray:
        return self._forbidden(self._points(X))

    def member_inputs(self, X: Any) -> np.ndarray:
        return reference.evaluate(self.gate_inputs(X), self._unit_node())[0]

    def gate_node(self, point: nodes.Node) -> nodes.Node:
        closed = nodes.Step(scaled(self.margins(self._unit_node(point)), -1))
        return affine(closed, np.ones((closed.width, 1)), 0.5 - closed.width)

    def behind_gates(self, feed: Feed) -> tuple[Any, ModelLabeller]:
        inner = self._labeller.feed
        values = feed.values if inner.names is not None else [_plain_values(each) for each in feed.values]
        own = Feed(values, [feed.order[column] for column in inner.order], inner.names)
        return self._runnable, self._labeller_on(own, self.outputs)

    def connect(self, model: Any, row_shape: tuple[int, ...], outputs: Any) -> None:
        """Joins a fitted model to the rows' columns. `outputs` are its labels, unless it states them."""
        self.estimator_, self.row_shape_ = model, row_shape
        names = list(getattr(self, "feature_names_in_", default_names(self.n_features_in_)))
        levels = [self.feature_levels_.get(column, [])[:1] or [low] for column, low in enumerate(self.shift_)]
        grid = Grid.from_axes([Axis.at(name, each) for name, each in zip(names, levels, strict=True)])
        header = pd.DataFrame(columns=names) if hasattr(self, "feature_names_in_") else None
        try:
            self._runnable = wrapped(self.estimator_, self._row_shape)
            self._labeller = self._labeller_on(feed_for(self._runnable, grid, header), outputs)
        except RunError as error:
            raise InputError(f"{error} (given {self.n_features_in_} features)") from error.__cause__

    def __getstate__(self) -> dict[str, Any]:
        """TorchScript and exported programs do not pickle, so our own copy of one stands in."""
        state, torch = super().__getstate__(), sys.modules.get("torch")
        model = state.get("estimator_")
        if torch and isinstance(model, torch.jit.ScriptModule | torch.export.ExportedProgram):
            return state | {"estimator": self._runnable, "estimator_": self._runnable}
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, y: Any, context: FitContext) -> None:
        points, labels = self._read_training_rows(X, y)
        with as_input_errors():
            model = clone(self.estimator).fit(X, y) if _is_unfitted(self.estimator) else self.estimator
        self.connect(model, np.shape(X)[1:] if len(self.input_shape_) > 1 else (), self.classes_)
        decoder, seen = self._labeller.decoder, self.classes_
        owners = decoder.index(seen, "y has the label")
        if len(owners) < len(decoder.classes) or (owners != np.arange(len(decoder.classes))).any():
            self.classes_ = np.array(decoder.classes, object if seen.dtype == object else None)
        wanted = decoder.reject_label if self.reject_label is None else plain(self.reject_label)
        self.reject_label_ = reject_label_for(self.classes_, wanted)
        readable = ~np.isinf(points).any(axis=1)
        try:
            self._answers(X, points, readable & (readable.cumsum() <= _TRIED_ROWS))
        except RunError as error:
            raise InputError(f"{error} (given the first rows of X)") from error.__cause__
        # Rows that have the model's own label for "no class" get no gate.
        real = readable & (owners[labels] < len(decoder.classes))
        if not real.any():
            raise InputError("Every row has an infinite value, or the label that means no class.")
        wanted_type = gate_type(self.gate, Autoencoders(TrainingSettings(batch_size=256), context))
        synthesis = Synthesis(wanted_type, float(self.recall), False, bool(self.log_scale), context.seed)
        groups = np.unique(labels[real], return_inverse=True)[1]
        self.gates_ = synthesis.run(
            self._filled(points if real.all() else points[real]), groups, self._unit_node()
        )

    @property
    def _row_shape(self) -> list[int] | None:
        return list(self.row_shape_) or None

    def _labeller_on(self, feed: Feed, outputs: Any) -> ModelLabeller:
        options = ScanOptions(threshold=self.threshold, input_shape=self._row_shape, classes=plain(outputs))
        # The model is tried on no cell, since only the user's own rows have the types that it may insist on.
        return own_labeller(self._runnable, feed, np.zeros((0, len(feed.values)), int), None, options)

    def _accepts(self, points: np.ndarray) -> np.ndarray:
        level = self.level
        return np.concatenate([each.min(axis=1) <= level for each in self._strangeness(points)])

    def _finite(self, points: np.ndarray) -> np.ndarray:
        if np.isfinite(points).all():
            return points
        usual = usual_values(points, self.feature_levels_)
        gaps = np.flatnonzero(np.isnan(points).any(axis=0)).tolist()
        self.__dict__["fills_"] = {column: float(usual[column]) for column in gaps}
        return np.where(np.isfinite(points), points, usual)

    def _points(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with as_input_errors():
            X = self._flat(as_pandas(X))
            if isinstance(X, pd.DataFrame) and len(X):
                validate_data(self, X, reset=False, skip_check_array=True)
            else:
                # Left to numpy, one text would turn the numbers of every row into text.
                kind = object if isinstance(X, list) else None
                X = validate_data(self, X, reset=False, dtype=kind, ensure_all_finite=False)
        return read_points(X, self.feature_levels_)

    def _forbidden(self, points: np.ndarray) -> np.ndarray:
        forbidden, texts, gaps = ~np.isfinite(points), list(self.feature_levels_), list(self.fills_)
        forbidden[:, gaps] = np.isinf(points[:, gaps])
        forbidden[:, texts] |= points[:, texts] == UNSEEN
        return forbidden

    def _filled(self, points: np.ndarray) -> np.ndarray:
        if np.isfinite(points).all():
            return points
        fills = self.shift_.copy()
        fills[list(self.fills_)] = list(self.fills_.values())
        return np.where(np.isfinite(points), points, fills)

    def _strangeness(self, points: np.ndarray) -> Iterator[np.ndarray]:
        values = np.vstack([*super()._strangeness(self._filled(points))])
        values[self._forbidden(points).any(axis=1)] = np.inf
        yield values

    def _unit_node(self, point: nodes.Node | None = None) -> nodes.Node:
        levels = {at: known + [None] * (at in self.fills_) for at, known in self.feature_levels_.items()}
        return unit_node(point or nodes.Input(len(self.shift_)), self.shift_, self.scale_, levels)

    def _answers(self, X: Any, points: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """The model gets the rows as the user gave them, since encoders go by their columns' types."""
        if not isinstance(X := as_pandas(X), pd.DataFrame):
            X = pd.DataFrame(np.asarray(X, object) if self.feature_levels_ else points, copy=False)
        rows, indices = X[asked], np.full(len(points), len(self.classes_))
        for position, kind in enumerate(rows.dtypes):
            # One text among numbers makes their whole column text.
            if kind.kind not in "biuf" and position not in self.feature_levels_:
                rows.isetitem(position, points[asked, position])
        indices[asked] = self._labeller.label_rows(rows)
        return self._labels()[indices]


def _is_unfitted(model: Any) -> bool:
    if isinstance(model, type) or not hasattr(model, "__sklearn_tags__"):
        return False
    try:
        check_is_fitted(model)
    except NotFittedError:
        return True
    return False


def _plain_values(values: Any) -> np.ndarray:
    """An axis's values for a model that takes an array."""
    array = np.asarray(values)
    return array.astype(np.float64 if array.dtype.kind in "biuf" else object)
