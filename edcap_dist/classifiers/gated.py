"""The base of Guard and EnAE."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.gates.fitted import Gates
from edcap_dist.classifiers.parameters import Label, OpenShare
from edcap_dist.classifiers.reading import UNSEEN, read_points, usual_values
from edcap_dist.classifiers.rows import as_input_errors, unit_node
from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.grid import default_names
from edcap_dist.graph import nodes, reference


@dataclass(kw_only=True, eq=False, repr=False)
class GatedClassifier(Classifier):
    """A classifier that rejects by one-class gates, at a recall that needs no refit. A bad value rejects its row."""

    reject_label: Label | None = None
    recall: OpenShare = 0.97
    log_scale: bool = True

    if TYPE_CHECKING:  # Not a parameter, so the dataclass must not see it.
        gates_: Gates = field(init=False)

    # The columns that had missing values in training, and what the gates see in their place.
    fills_: ClassVar[dict[int, float]] = {}
    _fewest_classes: ClassVar[int] = 1

    def at(self, recall: float) -> Self:
        """A copy with the same gates and another recall."""
        model = copy.copy(self)
        model.recall = recall
        model.check_parameters()
        return model

    def strangeness(self, X: Any) -> np.ndarray:
        """The `(rows, gates)` outlier scores, about 1 for a usual row. A gate accepts a row up to `level`."""
        return np.vstack([*self._strangeness(self._points(X))])

    @property
    def level(self) -> float:
        """The conformal threshold on strangeness that gives the recall."""
        check_is_fitted(self)
        self.check_parameters()
        return self.gates_.level(float(self.recall))

    @property
    def is_calibrated(self) -> bool:
        """Whether it is fitted, and `recall` has an effect."""
        return hasattr(self, "gates_") and len(self.gates_.held_out) > 1

    def member_inputs(self, X: Any) -> np.ndarray:
        return reference.evaluate(self._filled(self._points(X)), self._unit_node())[0]

    def margins(self, unit: nodes.Node) -> nodes.Node:
        """A node from `member_inputs` to a unit for each gate, which is above 0 where the gate accepts."""
        return nodes.Concat(tuple(self.gates_.score_nodes(unit, -1, self.level)))

    def check_fitted_parts(self) -> None:
        self.check_parameters()
        width = self._unit_node().width
        if self.scale_.shape != self.shift_.shape or self.gates_.bend.zeros.shape != (width,):
            raise InputError("its gates do not fit its features")
        if not np.isfinite([*self._strangeness(self.shift_[None])]).all():
            raise InputError("its gates give no numbers")
        if any(gate.is_inverted for gate in self.gates_.each):
            raise InputError("its gates read their detector's scores the wrong way round. Fit it again")
        if len(set(self._labels().tolist())) != len(self.classes_) + 1:
            raise InputError("its labels repeat")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", default_names(self.n_features_in_)))

    def _finite(self, points: np.ndarray) -> np.ndarray:
        if np.isfinite(points).all():
            return points
        usual = usual_values(points, self.feature_levels_)
        gaps = np.flatnonzero(np.isnan(points).any(axis=0)).tolist()
        self.__dict__["fills_"] = {column: float(usual[column]) for column in gaps}
        return np.where(np.isfinite(points), points, usual)

    def _has_own_columns(self, X: pd.DataFrame) -> bool:
        return hasattr(self, "feature_names_in_") and X.columns.tolist() == self._names

    def _points(self, X: Any) -> np.ndarray:
        X = self._table(X)
        with as_input_errors():
            if isinstance(X, pd.DataFrame) and len(X):
                if not self._has_own_columns(X):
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

    def _unit_node(self, point: nodes.Node | None = None) -> nodes.Node:
        levels = {at: known + [None] * (at in self.fills_) for at, known in self.feature_levels_.items()}
        return unit_node(point or nodes.Input(len(self.shift_)), self.shift_, self.scale_, levels)

    def _table(self, X: Any) -> Any:
        """The rows as a flat table of the gates' columns."""
        if not hasattr(self, "input_shape_"):
            check_is_fitted(self)
        return self._flat(as_pandas(X))

    def _strangeness(self, points: np.ndarray) -> Iterator[np.ndarray]:
        forbidden, start = np.any(self._forbidden(points), axis=1), 0
        for values in self.gates_.strangeness(self._filled(points), self._unit_node()):
            values[forbidden[start : start + len(values)]] = np.inf
            start += len(values)
            yield values
