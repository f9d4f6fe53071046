"""What all the classifiers share as scikit-learn estimators: their rows, labels and parameters."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from edcap_dist.classifiers.parameters import Label, Whole, check_parameters, checked, plain
from edcap_dist.classifiers.rows import (
    as_input_errors,
    check_finite,
    check_labels,
    find_levels,
    index_levels,
    reject_label_for,
    unit_map,
    unit_node,
    with_reject_label,
)
from edcap_dist.classifiers.training import FitContext
from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference
from edcap_dist.store.locations import Location, store_path

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.connection import Cluster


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
        self.feature_levels_ = find_levels(X)
        with as_input_errors():
            rows, y = validate_data(self, index_levels(X, self.feature_levels_), y, **_ROWS)
            check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < self._fewest_classes:
            raise InputError(
                f"{type(self).__name__} needs two classes or more, and y has one class. EnAE takes one."
            )
        points = rows.reshape(len(rows), -1)
        check_finite(points, getattr(self, "feature_names_in_", None))
        self.input_shape_ = self._input_shape(rows.shape[1:])
        self.n_features_in_ = points.shape[1]
        self.shift_, self.scale_ = unit_map(points, pixels=len(self.input_shape_) > 1)
        return points, labels

    def _input_shape(self, row_shape: tuple[int, ...]) -> tuple[int, ...]:
        """A grey image gets its axis of channels."""
        return (1, *row_shape) if len(row_shape) == 2 else row_shape

    def _points(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with as_input_errors():
            if len(self.input_shape_) > 1 and np.ndim(X) > 2:
                if np.shape(X)[1:] not in (self.input_shape_, self.input_shape_[1:]):
                    raise InputError(
                        f"The images have shape {np.shape(X)[1:]}; the model takes {self.input_shape_}."
                    )
                X = np.asarray(X).reshape(len(X), -1)
            if self.feature_levels_ and isinstance(X, pd.DataFrame):
                # The names are checked first, since levels go by position.
                validate_data(self, X, reset=False, skip_check_array=True)
            X = index_levels(X, self.feature_levels_, self._refuses_unseen_levels)
            points = validate_data(self, X, reset=False, **_ROWS | {"allow_nd": False})
        check_finite(points, getattr(self, "feature_names_in_", None))
        return points

    def _unit_node(self, point: nodes.Node | None = None) -> nodes.Node:
        point = point or nodes.Input(len(self.shift_))
        return unit_node(point, self.shift_, self.scale_, self.feature_levels_)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, RowReader, ABC):
    random_state: Any = 0

    # The name in recipes and model files.
    kind: ClassVar[str]

    @abstractmethod
    def _fit(self, X: Any, y: Any, context: FitContext) -> None: ...

    @abstractmethod
    def check_fitted_parts(self) -> None:
        """Raises if the fitted attributes, read from a file, do not make one classifier."""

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
        """A fit that fails leaves the estimator as it was.

        cluster: trains the networks with Ray Train instead of in this process.
        checkpoints: a folder or s3:// URL from which the same call continues after an interruption.
        progress: called with the epochs done and the epochs in all, summed over the networks.
        """
        self.check_parameters()
        draft = type(self)(**self.get_params(deep=False))
        draft._fit(X, y, FitContext(self._seed(checkpoints), cluster, checkpoints, progress))
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(draft))
        return self

    def _labels(self) -> np.ndarray:
        """The user's label for each index that the decision gives."""
        return self.classes_

    def _seed(self, checkpoints: str | Path | Location | None) -> int:
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(self.random_state.bytes(4))
        if self.random_state is None and checkpoints is not None:
            # A fresh seed would never find its checkpoints again.
            return zlib.crc32(os.fsencode(str(store_path(checkpoints))))
        return int(np.random.SeedSequence(self.random_state).generate_state(1)[0])


@dataclass(kw_only=True, eq=False, repr=False)
class RejectingClassifier(Classifier):
    """reject_label: what `predict` gives for a rejected row; by default -1, or "rejected" among text."""

    reject_label: Label | None = None

    def _read_training_rows(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        points, labels = super()._read_training_rows(X, y)
        self.reject_label_ = reject_label_for(self.classes_, plain(self.reject_label))
        return points, labels

    def _labels(self) -> np.ndarray:
        return with_reject_label(self.classes_, self.reject_label_)
