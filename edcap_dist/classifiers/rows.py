"""The part of a classifier that knows the user's rows: their columns, shape, range and classes."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from edcap_dist.classifiers import features
from edcap_dist.classifiers.labels import check_labels
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference

_ROWS: dict[str, Any] = {"dtype": (np.float64, np.float32), "allow_nd": True, "ensure_all_finite": False}


class RowReader(BaseEstimator):
    """Turns tables and images into `(rows, features)` points, the input of the graph."""

    _fewest_classes: ClassVar[int] = 2
    # Otherwise such a level has the index -1.
    _refuses_unseen_levels: ClassVar[bool] = True

    def member_inputs(self, X: Any) -> np.ndarray:
        """The `(rows, inputs)` values that the members see."""
        return reference.evaluate(self._points(X), self._unit_node())[0]

    def _read_training_rows(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        check_labels(y)
        self.feature_levels_ = features.find_levels(X)
        with features.as_input_errors():
            rows, y = validate_data(self, features.index_levels(X, self.feature_levels_), y, **_ROWS)
            check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < self._fewest_classes:
            raise InputError(
                f"{type(self).__name__} needs two classes or more, and y has one class. EnAE takes one."
            )
        points = rows.reshape(len(rows), -1)
        features.check_finite(points, getattr(self, "feature_names_in_", None))
        self.input_shape_ = self._input_shape(rows.shape[1:])
        self.n_features_in_ = points.shape[1]
        self.shift_, self.scale_ = features.unit_map(points, pixels=len(self.input_shape_) > 1)
        return points, labels

    def _input_shape(self, row_shape: tuple[int, ...]) -> tuple[int, ...]:
        """A grey image gets its axis of channels."""
        return (1, *row_shape) if len(row_shape) == 2 else row_shape

    def _points(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with features.as_input_errors():
            if len(self.input_shape_) > 1 and np.ndim(X) > 2:
                if np.shape(X)[1:] not in (self.input_shape_, self.input_shape_[1:]):
                    raise InputError(
                        f"The images have shape {np.shape(X)[1:]}; the model takes {self.input_shape_}."
                    )
                X = np.asarray(X).reshape(len(X), -1)
            if self.feature_levels_ and isinstance(X, pd.DataFrame):
                # The names are checked first, since levels go by position.
                validate_data(self, X, reset=False, skip_check_array=True)
            X = features.index_levels(X, self.feature_levels_, self._refuses_unseen_levels)
            points = validate_data(self, X, reset=False, **_ROWS | {"allow_nd": False})
        features.check_finite(points, getattr(self, "feature_names_in_", None))
        return points

    def _unit_node(self, point: nodes.Node | None = None) -> nodes.Node:
        point = point or nodes.Input(len(self.shift_))
        return features.unit_node(point, self.shift_, self.scale_, self.feature_levels_)
