"""The base of all our classifiers: what they share as scikit-learn estimators."""

import os
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from edcap_dist.classifiers.members.checkpoints import Progress
from edcap_dist.classifiers.parameters import RandomState, Whole, check_parameters, checked, plain
from edcap_dist.classifiers.rows import (
    MOST_LEVELS,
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
from edcap_dist.core.frames import as_pandas
from edcap_dist.graph import nodes, reference
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location, store_path

# scikit-learn ships no types, and mypy lets the constructor of a class with an untyped base take any keyword.
MYPY = False
if MYPY:

    class ClassifierMixin: ...

    class BaseEstimator:
        def __getattr__(self, name: str) -> Any: ...
        def __getstate__(self) -> Any: ...
        def __sklearn_tags__(self) -> Any: ...

else:
    from sklearn.base import BaseEstimator, ClassifierMixin

_ROWS: dict[str, Any] = {"dtype": (np.float64, np.float32), "allow_nd": True, "ensure_all_finite": False}


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, BaseEstimator, ABC):
    """An estimator whose fields are its parameters. It reads rows and labels, and a subclass fits and decides."""

    random_state: RandomState = 0

    # The name in recipes and model files.
    kind: ClassVar[str]
    _fewest_classes: ClassVar[int] = 2

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        cluster: Cluster | None = None,
        checkpoints: str | Path | Location | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Fit the estimator. A fit that fails leaves it as it was.

        Parameters
        ----------
        X : DataFrame or array
            The rows in your own units, or images of shape (n, channels, height, width) or (n, height, width).
        y : array-like
            The label of each row.
        cluster : Cluster, optional
            Trains the networks with Ray Train instead of in this process.
        checkpoints : str or Path, optional
            A folder or s3:// URL from which the same call continues after an interruption.
        progress : callable, optional
            Called with the epochs done and the epochs in all, summed over the networks.

        Returns
        -------
        self
        """
        self.check_parameters()
        draft = type(self)(**self.get_params(deep=False))
        draft._fit(
            as_pandas(X), as_pandas(y), FitContext(self._seed(checkpoints), cluster, checkpoints, progress)
        )
        # Some fits lack these, and must not keep an earlier fit's.
        for name in ("feature_names_in_", "fills_", "referee_", "takes_frame_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(vars(draft))
        return self

    def member_inputs(self, X: Any) -> np.ndarray:
        """The `(rows, inputs)` values that the members see."""
        return reference.evaluate(self._points(X), self._unit_node())[0]

    def member_inputs_node(self, point: nodes.Node) -> nodes.Node:
        """`member_inputs` of rows that a graph has worked out."""
        return self._unit_node(point)

    def check_parameters(self) -> None:
        """Raises for any parameter that is wrong whatever the data."""
        check_parameters(type(self), self.get_params(deep=False))
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            checked("random_state", self.random_state, Whole | None)

    @abstractmethod
    def check_fitted_parts(self) -> None:
        """Raises if the fitted attributes, read from a file, do not make one classifier."""

    @abstractmethod
    def _fit(self, X: Any, y: Any, context: FitContext) -> None: ...

    def _seed(self, checkpoints: str | Path | Location | None) -> int:
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            return int.from_bytes(self.random_state.bytes(4))
        if self.random_state is None and checkpoints is not None:
            # A fresh seed would never find its checkpoints again.
            return zlib.crc32(os.fsencode(str(store_path(checkpoints))))
        return int(np.random.SeedSequence(self.random_state).generate_state(1)[0])

    def _labels(self) -> np.ndarray:
        """The user's label for each index that the decision gives."""
        rejects = hasattr(self, "reject_label")
        return with_reject_label(self.classes_, self.reject_label_) if rejects else self.classes_

    def _read_training_rows(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Learns the classes and the features' ranges, and returns the points and their class indices."""
        check_labels(y)
        self.feature_levels_ = find_levels(X, self._most_levels(X))
        with as_input_errors():
            rows, y = validate_data(self, index_levels(X, self.feature_levels_), y, **_ROWS)
            check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < self._fewest_classes:
            raise InputError(
                f"{type(self).__name__} needs two classes or more, and y has one class. EnAE takes one."
            )
        if hasattr(self, "reject_label"):
            self.reject_label_ = reject_label_for(self.classes_, plain(self.reject_label))
        points = rows.reshape(len(rows), -1)
        self.input_shape_ = self._input_shape(rows.shape[1:])
        self.n_features_in_ = points.shape[1]
        self.shift_, self.scale_ = unit_map(self._finite(points), pixels=len(self.input_shape_) > 1)
        return points, labels

    def _most_levels(self, X: Any) -> int:
        return MOST_LEVELS

    def _finite(self, points: np.ndarray) -> np.ndarray:
        """The training points, with a number in every place."""
        check_finite(points, getattr(self, "feature_names_in_", None))
        return points

    def _input_shape(self, row_shape: tuple[int, ...]) -> tuple[int, ...]:
        """A grey image gets its axis of channels."""
        return (1, *row_shape) if len(row_shape) == 2 else row_shape

    def _points(self, X: Any) -> np.ndarray:
        """A table or images as `(rows, features)` numbers, which are the input of the graph."""
        check_is_fitted(self)
        with as_input_errors():
            X = self._flat(as_pandas(X))
            if self.feature_levels_ and isinstance(X, pd.DataFrame):
                # The names are checked first, since levels go by position.
                validate_data(self, X, reset=False, skip_check_array=True)
            X = index_levels(X, self.feature_levels_)
            points = validate_data(self, X, reset=False, **_ROWS | {"allow_nd": False})
        check_finite(points, getattr(self, "feature_names_in_", None))
        return points

    def _flat(self, X: Any) -> Any:
        """Images as rows of pixels, and a table as it is."""
        if len(self.input_shape_) == 1 or np.ndim(X) <= 2:
            return X
        if np.shape(X)[1:] not in (self.input_shape_, self.input_shape_[1:]):
            raise InputError(f"The images have shape {np.shape(X)[1:]}; the model takes {self.input_shape_}.")
        return np.asarray(X).reshape(len(X), -1)

    def _unit_node(self, point: nodes.Node | None = None) -> nodes.Node:
        point = point or nodes.Input(len(self.shift_))
        return unit_node(point, self.shift_, self.scale_, self.feature_levels_)
