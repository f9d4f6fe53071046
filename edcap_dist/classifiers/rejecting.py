"""Classifiers that may answer "no class"."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edcap_dist.classifiers.base import MemberClassifier
from edcap_dist.classifiers.labels import reject_label_for, with_reject_label
from edcap_dist.classifiers.parameters import Label, plain


@dataclass(kw_only=True, eq=False, repr=False)
class RejectingClassifier(MemberClassifier):
    """reject_label: what `predict` gives for a rejected row; by default -1, or "rejected" among text."""

    reject_label: Label | None = None

    def _read_training_rows(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        points, labels = super()._read_training_rows(X, y)
        self.reject_label_ = reject_label_for(self.classes_, plain(self.reject_label))
        return points, labels

    def _labels(self) -> np.ndarray:
        return with_reject_label(self.classes_, self.reject_label_)
