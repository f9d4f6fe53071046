"""What all the classifiers share as scikit-learn estimators."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin

from edcap_dist.classifiers.labels import reject_label_for, with_reject_label
from edcap_dist.classifiers.parameters import Label, Whole, check_parameters, checked, plain
from edcap_dist.classifiers.rows import RowReader
from edcap_dist.classifiers.schedule import Venue
from edcap_dist.store.locations import Location, store_path

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.connection import Cluster


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, RowReader, ABC):
    random_state: Any = 0

    # The name in recipes and model files.
    kind: ClassVar[str]

    @abstractmethod
    def _fit(self, X: Any, y: Any, venue: Venue) -> None: ...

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
        draft._fit(X, y, Venue(self._seed(checkpoints), cluster, checkpoints, progress))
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
