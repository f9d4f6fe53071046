"""The checks that the loaders of model files share: trust, sizes and the indices of trees."""

from pathlib import Path

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.engines.base import MOST_CLASSES
from edcap_dist.files.limits import MOST_COLUMNS

UNCHECKED = "has {}, whose indices are not checked"


def require_trust(path: Path, trust: bool, reason: str) -> None:
    if not trust:
        raise InputError(
            f"{path} {reason}, so loading it can run any code."
            " If you trust its source, pass --trust (trust=True)."
        )


def require_valid_indices(path: Path, are_valid: bool) -> None:
    if not are_valid:
        raise InputError(f"{path} is damaged: an index in it points outside its nodes, features or rows.")


def require_size(path: Path, features: int, classes: int) -> None:
    for count, most, noun in ((features, MOST_COLUMNS, "features"), (classes, MOST_CLASSES, "classes")):
        if count > most:
            raise InputError(f"{path} has {count:,} {noun}; the limit is {most:,}.")


def within(indices: np.ndarray, stop: int, start: np.ndarray | int = 0) -> bool:
    return bool(((indices >= start) & (indices < stop)).all())


def is_tree(
    inner: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, features: int
) -> bool:
    """Whether the arrays, one entry a node, form a tree whose root is node 0 and whose `inner` nodes split."""
    children = np.concatenate([left[inner], right[inner]])
    # Where the root has no parent and no node has two, no path from the root goes round in a circle.
    branches = within(children, len(inner), 1) and len(np.unique(children)) == len(children)
    return len(inner) > 0 and branches and within(feature[inner], features)
