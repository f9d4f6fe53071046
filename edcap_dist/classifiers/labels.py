"""The user's labels, and one more that means "no class"."""

from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.classifiers.members.plan import rows_by_class
from edcap_dist.core.errors import InputError
from edcap_dist.core.values import unused_label


def check_labels(y: Any) -> None:
    """Refuses labels that cannot be sorted, which scikit-learn reports as a failed comparison."""
    labels = np.asarray(y)
    if labels.dtype == object and labels.ndim:
        for row in np.argwhere(pd.isna(labels))[:, 0]:
            raise InputError(f"The label of row {row} is missing.")
        if len({isinstance(label, str) for label in labels.flat}) > 1:
            raise InputError("The labels are a mix of text and other values.")


def reject_label_for(classes: np.ndarray, wanted: Any) -> Any:
    """The wanted label; by default -1 among numbers and "rejected" among text, or the like if taken."""
    taken = classes.tolist()
    if wanted is None:
        return unused_label(taken)
    if wanted in taken:
        raise InputError(f"reject_label {wanted!r} is one of the classes.")
    return wanted


def with_reject_label(classes: np.ndarray, reject_label: Any) -> np.ndarray:
    """The classes and then the reject label, in a type that holds them all unchanged."""
    labels = [*classes.tolist(), reject_label]
    if classes.dtype != object:
        narrowest = (
            np.min_scalar_type(reject_label)
            if isinstance(reject_label, int)
            else np.array(reject_label).dtype
        )
        if (narrowest.kind == "U") == (classes.dtype.kind == "U"):
            common = np.int64 if classes.dtype == np.uint64 and classes.max() < 1 << 63 else classes.dtype
            candidate = np.array(labels, np.result_type(common, narrowest))
            if candidate.tolist() == labels:
                return candidate
    return np.array(labels, object)


def stratified_holdout(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """True for about that share of each class's rows. Every class keeps a row to train on."""
    held_out = np.zeros(len(labels), bool)
    generator = np.random.default_rng(seed)
    for rows in map(generator.permutation, rows_by_class(labels) if share else ()):
        held_out[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    return held_out
