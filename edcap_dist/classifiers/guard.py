"""A reject option for any classifier."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.explaining import class_gate_reasons, reason_table
from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.gates import table_graph, table_kernel
from edcap_dist.classifiers.gates.coordinates import MOST_FULL_FEATURES
from edcap_dist.classifiers.gates.pieces import expects_new_levels
from edcap_dist.classifiers.gates.reasons import TableReasons
from edcap_dist.classifiers.gates.synthesis import Autoencoders, Synthesis, check_gate_type, gate_type
from edcap_dist.classifiers.gates.table_fitting import fit_table_gate
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.classifiers.parameters import GuardGateName, OutlierDetector, plain
from edcap_dist.classifiers.reading import UNSEEN
from edcap_dist.classifiers.rows import (
    MOST_LEVELS,
    as_input_errors,
    check_labels,
    reject_label_for,
)
from edcap_dist.classifiers.training import FitContext, TrainingSettings
from edcap_dist.classifiers.wording import Reason, Wording
from edcap_dist.core.axis import Axis
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions, checks_constructor
from edcap_dist.core.values import unused_label
from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import NotLowered, affine, scaled
from edcap_dist.lowering.calling.adapters import own_labeller
from edcap_dist.lowering.calling.inputs import Feed, feed_for, fitted_on, used_columns
from edcap_dist.lowering.calling.labellers import ModelLabeller, call
from edcap_dist.lowering.lower import wrapped
from edcap_dist.lowering.protocol import Guarded

if TYPE_CHECKING:
    from edcap_dist.classifiers.export.writing import Export

_TRIED_ROWS = 16
_FEWEST_TABLE_ROWS, _MOST_TABLE_COLUMNS = 250, 256
# Many features are an embedding if none has so many times the usual spread.
_ALIKE_SPREADS = 8


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class Guard(GatedClassifier, Guarded):
    """Any classifier behind a gate that knows what the training rows are like.

    A row that the gate accepts gets the model's own answer, and any other is rejected.

    Parameters
    ----------
    estimator : object
        Any model that a scan takes. An unfitted scikit-learn estimator is cloned and fitted.
    recall : float, default 0.97
        The share of new rows, like the training rows, that the gates accept. It needs no refit.
    gate : {"auto", "table", "gaussian", "autoencoder", "svm"} or an outlier detector, default "auto"
        The table gate predicts each column from the others. Any other type makes a gate for each class, of which
        the Gaussian limits the Mahalanobis distance. "auto" is "gaussian" for images, embeddings and small
        tables of numbers, and otherwise "table". A detector is one of scikit-learn or PyOD.
    log_scale : bool, default True
        Whether the classes' gates may put features that are never negative on a logarithmic scale.
    threshold : float, optional
        A model's single output means its last class above this.
    reject_label : str, int or float, optional
        What `predict` gives for a rejected row; by default the model's own, or else -1 or "rejected".
    random_state : int, RandomState, Generator or None, default 0

    Attributes
    ----------
    estimator_ : object
        The fitted model.
    gates_ : TableGate or Gates
        The fitted gate or one-class models, and the held-out scores that calibrate them.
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
    gate: GuardGateName | OutlierDetector = "auto"
    threshold: float | None = None

    kind: ClassVar[str] = "guard"
    # Whether the model is a function that needs named columns.
    takes_frame_: ClassVar[bool] = False

    def check_parameters(self) -> None:
        super().check_parameters()
        check_gate_type("gate", self.gate, GuardGateName)

    def accepts(self, X: Any) -> np.ndarray:
        """Whether each row passes the gates. The model is not called."""
        return self._accepts(self._points(X))

    def predict(self, X: Any) -> np.ndarray:
        """The model's label for each row of `X` that a gate accepts, and `reject_label_` for any other."""
        points = self._points(X)
        return self._answers(X, points, self._accepts(points))

    @available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """The model's own `(rows, classes)` probabilities, with NaN in each rejected row."""
        points = self._points(X)
        accepted, found = self._accepts(points), np.full((len(points), len(self.classes_)), np.nan)
        if accepted.any():
            found[accepted] = self._probabilities(self._given(X, points, accepted))
        return found

    def score_samples(self, X: Any) -> np.ndarray:
        """A score for each row that is higher for a more usual one. A row is accepted from `-level` upwards."""
        return -self._least_strangeness(self._points(X))

    def explain(self, X: Any) -> pd.DataFrame:
        """Why each rejected row is rejected.

        Parameters
        ----------
        X : DataFrame or array

        Returns
        -------
        DataFrame
            A line for each row, under the index of `X`: whether it is `accepted`, and if not, the `column` to
            blame, its `value`, what was `expected` there, and the `reason` as a sentence.

        Examples
        --------
        >>> import edcap_dist as ed
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> guard = ed.Guard(DecisionTreeClassifier()).fit(X, y)
        >>> guard.explain(X[:1] * [100, 1, 1, 1]).reason[0]
        'sepal length (cm) is 510; the data has 4.3 to 7.9'
        """
        points, X = self._points(X), self._table(X)
        accepted, wording = self._accepts(points), Wording(self._names, self.feature_levels_)
        rejected = points[~accepted]
        if isinstance(self.gates_, TableGate):
            reasons: Iterator[Reason] = (own[0] for own in TableReasons(self.gates_, wording).of(rejected))
        else:
            ranges, barred = np.array([self.shift_, self.shift_ + 1 / self.scale_]), self._forbidden(rejected)
            reasons = class_gate_reasons(rejected, barred, ranges, self._least_strangeness, wording)
        table = reason_table(X, wording, np.flatnonzero(~accepted), reasons).reindex(range(len(points)))
        table.insert(0, "accepted", accepted)
        return table.set_axis(X.index) if isinstance(X, pd.DataFrame) else table

    def to_onnx(self, path: str | Path, X: Any = None) -> "Export":
        """Write the guard as one ONNX file, which needs only onnxruntime and takes the columns by name.

        The file holds the gates, and the model too where that has an ONNX form. It is run and compared with the
        guard before it is written.

        Parameters
        ----------
        path : str or Path
            A file or an s3:// URL. Only an earlier export is replaced.
        X : DataFrame or array, optional
            Rows of your own to compare on, beside the made-up ones.

        Returns
        -------
        Export
            It has the names of the `inputs` and `outputs`, `has_model`, and the `reason` if that is false.

        Examples
        --------
        >>> import edcap_dist as ed
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> guard = ed.Guard(DecisionTreeClassifier()).fit(*load_iris(return_X_y=True))
        >>> guard.to_onnx("guard.onnx").outputs
        ('label', 'accepted', 'score', 'probabilities')
        """
        check_is_fitted(self)
        from edcap_dist.classifiers.export.writing import export

        if X is None:
            return export(self, path, None)
        points = self._points(X)
        return export(self, path, self._given(X, points, np.full(len(points), True)))

    def answers(self, X: Any) -> np.ndarray:
        points = self._points(X)
        return self._answers(X, points, np.full(len(points), True))

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The label that each of the model's scores stands for."""
        return self._labeller.decoder.outputs

    def gate_inputs(self, X: Any) -> np.ndarray:
        if isinstance(self.gates_, TableGate):
            return table_graph.features(self.gates_, self._points(X))
        return self._filled(self._points(X))

    def gate_inputs_node(self, point: nodes.Node) -> nodes.Node:
        if isinstance(self.gates_, TableGate):
            raise NotLowered("a step before its table gate mixes the columns")
        return point

    def forbidden(self, X: Any) -> np.ndarray:
        # The table gate's own score covers such values.
        return self._forbidden(self._points(X)) & (not isinstance(self.gates_, TableGate))

    def member_inputs(self, X: Any) -> np.ndarray:
        return self.gate_inputs(X) if isinstance(self.gates_, TableGate) else super().member_inputs(X)

    def member_inputs_node(self, point: nodes.Node) -> nodes.Node:
        inputs = self.gate_inputs_node(point)
        return inputs if isinstance(self.gates_, TableGate) else self._unit_node(inputs)

    def margins(self, unit: nodes.Node) -> nodes.Node:
        if isinstance(self.gates_, TableGate):
            return scaled(table_graph.strangeness_node(self.gates_, unit), -1, self.level)
        return super().margins(unit)

    def gate_node(self, inputs: nodes.Node) -> nodes.Node:
        if isinstance(self.gates_, TableGate):
            return scaled(table_graph.strangeness_node(self.gates_, inputs), 1, self.level)
        closed = nodes.Step(scaled(self.margins(self._unit_node(inputs)), -1))
        return affine(closed, np.ones((closed.width, 1)), 0.5 - closed.width)

    def check_fitted_parts(self) -> None:
        if isinstance(self.gates_, TableGate):
            self.check_parameters()
            self.gates_.check(len(self.shift_))
        else:
            super().check_fitted_parts()

    def behind_gates(self, feed: Feed) -> tuple[Any, ModelLabeller]:
        inner = self._labeller.feed
        # The model need not take a missing value that the gates reject.
        barred = {axis for column, axis in enumerate(feed.order) if column not in self.fills_}
        values = [_without_missing(each) if axis in barred else each for axis, each in enumerate(feed.values)]
        values = values if inner.names is not None else [_plain_values(each) for each in values]
        order = [feed.order[column] for column in inner.order]
        own = Feed(values, order, inner.names, in_polars=inner.in_polars)
        return self._runnable, self._labeller_on(own, self.outputs)

    def connect(self, model: Any, row_shape: tuple[int, ...], outputs: Any, rows: Any = None) -> None:
        """Joins a fitted model to the rows' columns. `outputs` are its labels, unless it states them.

        Training `rows` show whether a function needs a DataFrame.
        """
        self.estimator_, self.row_shape_ = model, row_shape
        names = self._names
        levels = [self.feature_levels_.get(column, [])[:1] or [low] for column, low in enumerate(self.shift_)]
        grid = Grid.from_axes([Axis.at(name, each) for name, each in zip(names, levels, strict=True)])
        header = pd.DataFrame(columns=names) if hasattr(self, "feature_names_in_") else None
        try:
            self._runnable = wrapped(self.estimator_, self._row_shape)
            feed = feed_for(self._runnable, grid, header)
            if feed.names is None and header is not None and rows is not None:
                self.__dict__["takes_frame_"] = feed_for(self._runnable, grid, rows).names is not None
            self._labeller = self._labeller_on(
                replace(feed, names=names) if self.takes_frame_ else feed, outputs
            )
        except RunError as error:
            raise InputError(f"{error} (given {self.n_features_in_} features)") from error.__cause__

    def __getstate__(self) -> dict[str, Any]:
        """TorchScript and exported programs do not pickle, so our own copy of one stands in."""
        state, torch = super().__getstate__(), sys.modules.get("torch")
        model = state.get("estimator_")
        if torch and isinstance(model, torch.jit.ScriptModule | torch.export.ExportedProgram):
            return state | {"estimator": self._runnable, "estimator_": self._runnable}
        return state

    def _fit(self, X: Any, y: Any, context: FitContext) -> None:
        check_labels(y)
        with as_input_errors():
            model = clone(self.estimator).fit(X, y) if _is_unfitted(self.estimator) else self.estimator
        X = _without_dropped_columns(X, model)
        points, labels = self._read_training_rows(X, y)
        self.connect(model, np.shape(X)[1:] if len(self.input_shape_) > 1 else (), self.classes_, X)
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
        points = points if real.all() else points[real]
        wanted = self._suited_gate(points) if self.gate == "auto" else self.gate
        if wanted == "table":
            closed = self._closed_columns(X, points, real)
            self.gates_ = fit_table_gate(points, self.feature_levels_, context.seed, closed)  # type: ignore[assignment]
            return
        wanted_type = gate_type(wanted, Autoencoders(TrainingSettings(batch_size=256), context))
        synthesis = Synthesis(wanted_type, float(self.recall), False, bool(self.log_scale), context.seed)
        groups = np.unique(labels[real], return_inverse=True)[1]
        self.gates_, _ = synthesis.run(self._filled(points), groups, self._unit_node())

    def _suited_gate(self, points: np.ndarray) -> str:
        """A class's ellipsoid is the better gate where all features are alike, or rows too few to show more."""
        rows, columns = points.shape
        if self.feature_levels_ or self.fills_:
            return "table"
        if len(self.input_shape_) > 1 or rows < _FEWEST_TABLE_ROWS or columns > _MOST_TABLE_COLUMNS:
            return "gaussian"
        if columns <= MOST_FULL_FEATURES:
            return "table"
        spreads = points[:_FEWEST_TABLE_ROWS].std(axis=0)
        return "gaussian" if spreads.max() <= _ALIKE_SPREADS * np.median(spreads) else "table"

    def _closed_columns(self, X: Any, points: np.ndarray, real: np.ndarray) -> list[int]:
        """The text columns in which new levels are usual, but the model raises on one."""
        closed = []
        for column, known in self.feature_levels_.items():
            if expects_new_levels(np.unique(points[:, column], return_counts=True, equal_nan=True)[1]):
                row = X.iloc[[real.argmax()]].copy()
                row.isetitem(
                    column, pd.Series([unused_label(known)], row.index, _open_type(row.dtypes.iloc[column]))
                )
                try:
                    self._labeller.label_rows(row)
                except RunError:
                    closed.append(column)
        return closed

    @property
    def _row_shape(self) -> list[int] | None:
        return list(self.row_shape_) or None

    def _labeller_on(self, feed: Feed, outputs: Any) -> ModelLabeller:
        options = ScanOptions(threshold=self.threshold, input_shape=self._row_shape, classes=plain(outputs))
        # The model is tried on no cell, since only the user's own rows have the types that it may insist on.
        return own_labeller(self._runnable, feed, np.zeros((0, len(feed.values)), int), None, options)

    def _accepts(self, points: np.ndarray) -> np.ndarray:
        return self._least_strangeness(points) <= self.level

    def _least_strangeness(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate([each.min(axis=1) for each in self._strangeness(points)])

    def _most_levels(self, X: Any) -> int:
        """The table gate pools rare levels, so it refuses only what must be an ID."""
        has_room = self.gate in ("auto", "table") and isinstance(X, pd.DataFrame)
        return max(MOST_LEVELS, len(X) // 2) if has_room else MOST_LEVELS

    def _table(self, X: Any) -> Any:
        X = super()._table(X)
        is_ready = not isinstance(X, pd.DataFrame) or X.shape[1] == self.n_features_in_
        return X if is_ready else _without_dropped_columns(X, self.estimator_)

    def _strangeness(self, points: np.ndarray) -> Iterator[np.ndarray]:
        if isinstance(self.gates_, TableGate):
            yield table_kernel.strangeness(self.gates_, points)[:, None]
        else:
            yield from super()._strangeness(points)

    def _answers(self, X: Any, points: np.ndarray, asked: np.ndarray) -> np.ndarray:
        indices = np.full(len(points), len(self.classes_))
        indices[asked] = self._labeller.label_rows(self._given(X, points, asked))
        return self._labels()[indices]

    def _probabilities(self, given: pd.DataFrame) -> np.ndarray:
        # The model's own label for "no class" has no column.
        kept = self._labeller.decoder.score_labels < len(self.classes_)
        return np.asarray(call(self.estimator_.predict_proba, self._labeller.feed.rows(given)))[:, kept]

    def _given(self, X: Any, points: np.ndarray, asked: np.ndarray) -> pd.DataFrame:
        """The model gets the rows as the user gave them, since encoders go by their columns' types."""
        if not isinstance(X := self._table(X), pd.DataFrame):
            X = pd.DataFrame(np.asarray(X, object) if self.feature_levels_ else points, copy=False)
        rows = X[asked]
        for position, kind in enumerate(rows.dtypes):
            # One text among numbers makes their whole column text.
            if kind.kind not in "biuf" and position not in self.feature_levels_:
                rows.isetitem(position, points[asked, position])
            elif isinstance(kind, pd.CategoricalDtype) and (new := points[:, position] == UNSEEN).any():
                # XGBoost raises on a category that it does not know, even if only a rejected row had it.
                column = rows.iloc[:, position]
                gone = set(X.iloc[:, position][new]) - set(column[new[asked]])
                rows.isetitem(position, column.cat.remove_categories(list(gone)))
        return rows


def _without_dropped_columns(X: Any, model: Any) -> Any:
    """The table without the columns, such as IDs and dates, that the model was fitted on and drops."""
    if not isinstance(X, pd.DataFrame) or (used := used_columns(model)) is None:
        return X
    return X.drop(columns=[*set(fitted_on(model)[0] or ()) - set(used)], errors="ignore")


def _without_missing(values: Any) -> Any:
    """An axis's values, with its first in place of a missing one."""
    missing = np.asarray(pd.isna(values))
    return values.take(np.where(missing, 0, np.arange(len(values)))) if missing.any() else values


def _open_type(kind: Any) -> Any:
    """The column's type, with room for any level."""
    return "category" if isinstance(kind, pd.CategoricalDtype) else kind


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
