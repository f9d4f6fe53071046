"""What a report needs besides the counts of regions, so that it can be made without the model or the table."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist import criterion
from edcap_dist.criterion import TrainingCells
from edcap_dist.errors import InputError
from edcap_dist.grid import Grid
from edcap_dist.lowering.labellers import ModelLabeller
from edcap_dist.lowering.subject import Subject


@dataclass(frozen=True)
class Rows:
    X: pd.DataFrame  # a column for each axis
    owners: np.ndarray  # each row's class; the number of classes for a row that should be rejected


@dataclass(frozen=True)
class Evidence:
    grid: Grid
    classes: tuple[Any, ...]
    reject_label: Any
    training: TrainingCells | None
    test_counts: dict[str, list[int]] | None
    notes: tuple[str, ...]


def gather(
    subject: Subject,
    own: ModelLabeller,
    located: np.ndarray | None,
    rows: Rows | None,
    test: Rows | None,
    notes: list[str],
) -> Evidence:
    """`own` is the labeller that takes the user's rows, and `located` has the cell of each of `rows`."""
    classes, training, test_counts = own.decoder.classes, None, None
    if rows is not None and located is not None:
        inside, owned = (located >= 0).all(axis=1), rows.owners < len(classes)
        if not (inside & owned).any():
            raise InputError("No row of any class lies inside the grid.")
        if not inside.all():
            notes = [
                *notes,
                f"{np.sum(~inside):,} of {len(located):,} rows lie outside the grid and are left out.",
            ]
        training = training_cells(subject, located, rows.owners, inside & owned)
    if test is not None:
        test_counts = criterion.count_test_rows(test.owners, own.label_rows(test.X), len(classes))
    return Evidence(
        subject.grid, classes, own.decoder.reject_label, training, test_counts, (*notes, *subject.notes)
    )


def training_cells(
    subject: Subject, located: np.ndarray, owners: np.ndarray, chosen: np.ndarray
) -> TrainingCells:
    """Those of the chosen rows."""
    pairs = np.column_stack([located, owners])[chosen]
    pairs = pairs[criterion.distinct_rows(pairs)[0]]
    return TrainingCells(pairs[:, :-1], pairs[:, -1], subject.labeller.label_cells(pairs[:, :-1]))


def data_fingerprint(X: pd.DataFrame | None, y: pd.Series | None) -> str | None:
    """A hash of the values alone, which is the same for a table and for its array."""
    if X is None:
        return None
    digest = hashlib.sha256()
    for column in [*(column for _, column in X.items()), *([] if y is None else [y])]:
        values = np.asarray(column)
        numeric = values.dtype.kind in "biuf"
        digest.update(
            values.astype("<f8").tobytes() if numeric else json.dumps(values.tolist(), default=str).encode()
        )
    return digest.hexdigest()
