"""Finds test rows that were copied from the training rows, beyond those that any split would repeat."""

import math

import numpy as np
import pandas as pd

# Copies count if a random split has less than this chance of so many, and they add this share to a class's rows.
_CHANCE, _SHARE = 1e-3, 0.05
_EXPONENTS = np.geomspace(0.02, 20, 24)[:, None]
# Values this near, as a share of their range, differ only by how they were written or parsed.
_GRAIN = 2.0**-30


def copied_rows(X: pd.DataFrame, owners: np.ndarray, test: pd.DataFrame, test_owners: np.ndarray) -> int:
    """The test rows that are training rows too, or 0 if the table's own repeats explain them."""
    classes = np.concatenate([owners, test_owners])
    keys = classes.astype(np.uint64)
    for (_, column), (_, other) in zip(X.items(), test.items(), strict=True):
        keys = pd.util.hash_array(keys) + _codes(np.asarray(column), np.asarray(other)).astype(np.uint64)
    rows, distinct = pd.factorize(keys)
    trained, tested = (np.bincount(part, minlength=len(distinct)) for part in np.split(rows, [len(X)]))
    copies = int(tested[trained > 0].sum())
    # An even split of very few distinct rows can give the same half twice.
    is_same = np.array_equal(trained, tested) and len(distinct) > 2 * (classes.max() + 1)
    if not copies or is_same or (copies == len(test) and trained.max() == 1):
        return copies
    owner = np.zeros(len(distinct), np.intp)
    owner[rows] = classes
    return copies if _are_too_many(trained, tested, owner) else 0


def _are_too_many(trained: np.ndarray, tested: np.ndarray, owner: np.ndarray) -> bool:
    """Given how often each distinct row is on each side, against dealing out each class's rows at random."""
    times, in_test = trained + tested, np.bincount(owner, tested > 0)
    to_test = np.bincount(owner, tested)[owner] / np.bincount(owner, times)[owner]
    # Too many rows are on both sides, or too many of those that occur once are on the training side.
    for seen, chances in (
        ((trained > 0) & (tested > 0), np.maximum(1 - to_test**times - (1 - to_test) ** times, 0)),
        ((times == 1) & (tested == 0), (times == 1) * (1 - to_test)),
    ):
        surplus = np.bincount(owner, seen - chances)[in_test > 0] / in_test[in_test > 0]
        # Chernoff's bound on the chance of so many.
        each, repeats = np.unique(chances, return_counts=True)
        logs = np.log1p(each * np.expm1(_EXPONENTS)) @ repeats - _EXPONENTS[:, 0] * seen.sum()
        if surplus.mean() > _SHARE and logs.min() < math.log(_CHANCE):
            return True
    return False


def _codes(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A whole number for each value of both columns, which is the same for a value in any type."""
    try:
        values = np.concatenate([one.astype(np.float64), other.astype(np.float64)])
    except (TypeError, ValueError):
        return pd.factorize(np.concatenate([one.astype(object), other.astype(object)]))[0]
    with np.errstate(all="ignore"):
        for narrow in (np.float32, np.float16):
            rounded = values.astype(narrow)
            kept = rounded == values
            if kept.all() or not (kept[: len(one)].all() or kept[len(one) :].all()):
                continue
            values = rounded.astype(np.float64) if np.isfinite(rounded).all() else values
        return pd.factorize(np.rint((values - values.min()) / (np.ptp(values) * _GRAIN or 1)))[0]
