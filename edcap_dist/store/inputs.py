"""Report inputs, with which a report can be made without the model or the table."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import msgspec
import numpy as np
import pandas as pd

from edcap_dist.core import criterion
from edcap_dist.core.criterion import TrainingCells
from edcap_dist.core.errors import EdcapError
from edcap_dist.core.grid import Grid
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store.changes import PairRecord
from edcap_dist.store.findings import Checks, Details, Group, require

_MOST_ROWS = 2**32
_TEST_COUNTS = {"test_rows", "predicted_rows", "correct_rows"}


class HeldOut(msgspec.Struct, frozen=True):
    """The model's results on the test rows."""

    counts: dict[str, list[int]]
    rows: int
    outside: int  # rows that lie outside the grid
    fingerprint: str
    # Test rows that repeat training rows, if they are more than chance explains; else 0. None if never checked.
    copies: int | None = None
    accepted: list[int] | None = None  # by class, its rows that get an answer
    groups: tuple[Group, ...] = ()


@dataclass(frozen=True)
class ReportInputs:
    """All that a report on one model needs besides the sizes of its regions."""

    grid: Grid
    classes: tuple[Any, ...]
    reject_label: Any
    training: TrainingCells | None
    held_out: HeldOut | None
    notes: tuple[str, ...]
    checks: Checks = field(default_factory=Checks)
    data_fingerprint: str | None = None
    # Finds or reads them. It gives None where there is neither a model nor a record.
    details: Callable[[], Details | None] | None = None
    may_quote_rows: bool = True  # in a store or on a page
    pair: PairRecord | None = None  # of a diff
    # While the model is at hand, it gives the report of an exact scan, or an estimate, on another grid.
    rescan: Callable[[Grid, bool], Any] | None = None

    def check(self) -> None:
        """Raises ValueError if stored inputs do not fit their grid and classes."""
        classes, checks = len(self.classes), self.checks
        if held_out := self.held_out:
            require(held_out.counts.keys() == _TEST_COUNTS)
            require(0 <= held_out.outside <= held_out.rows <= _MOST_ROWS)
            for counts in held_out.counts.values():
                require(len(counts) == classes and 0 <= min(counts) <= max(counts) <= held_out.rows)
            if held_out.accepted is not None:
                least, most = held_out.counts["correct_rows"], held_out.counts["test_rows"]
                require(all(a <= b <= c for a, b, c in zip(least, held_out.accepted, most, strict=True)))
        if checks.off_centre is not None:
            require(len(checks.off_centre) == classes + 1 and min(checks.off_centre) >= 0)
        if checks.deficit_causes:
            for counts in msgspec.structs.astuple(checks.deficit_causes):
                require(len(counts) == classes and 0 <= min(counts) <= max(counts) <= _MOST_ROWS)
        if training := self.training:
            require(training.indices.shape[1] in (1, len(self.grid.axes)))
            require(training.owners.max() < classes and training.labels.max() <= classes)

    def continuing(self, earlier: "ReportInputs") -> Self:
        """With what an earlier run of the same model found from test rows or outliers that this one lacks."""
        kept, held_out = [], self.held_out
        if self.checks.given_outliers is None:
            kept += ["given_outliers", "outliers_fingerprint"]
        if held_out is None and earlier.held_out is not None:
            kept, held_out = [*kept, "corruptions"], earlier.held_out
        checks = msgspec.structs.replace(
            self.checks, **{name: getattr(earlier.checks, name) for name in kept}
        )
        return replace(self, held_out=held_out, checks=checks)

    def without_rows(self) -> Self:
        """The same figures, with nothing that says where a row lies."""
        return replace(self, training=self.training and _anonymised(self.training), details=None)

    def details_to_store(self) -> dict[str, Any] | None:
        """The details as JSON. A model that fails off the cells' centres must not cost a finished scan its report."""
        try:
            return msgspec.to_builtins(self.details and self.details())
        except EdcapError as error:
            logging.getLogger(__name__).warning("The store gets no counter-examples or pictures. %s", error)
            return None


def training_cells(
    prepared: PreparedModel, located: np.ndarray, owners: np.ndarray, chosen: np.ndarray
) -> TrainingCells:
    """The cells of the chosen rows, with the model's labels."""
    pairs = np.column_stack([located, owners])[chosen]
    pairs = pairs[criterion.distinct_rows(pairs)[0]]
    return TrainingCells(pairs[:, :-1], pairs[:, -1], prepared.label_cells(pairs[:, :-1]))


def have_same_labels(stored: TrainingCells | None, found: TrainingCells | None) -> bool:
    """Whether two models agree at the cells of the same rows. The stored cells may have lost their places."""
    if stored is None or found is None:
        return True
    forms = (found, _anonymised(found))
    return any(all(map(np.array_equal, astuple(stored), astuple(form))) for form in forms)


def _anonymised(training: TrainingCells) -> TrainingCells:
    """Each cell has a number in place of its indices. The numbers follow only the labels and the classes."""
    first, cell, _ = training.distinct
    # A sum of random weights stands for each cell's set of classes.
    weights = np.random.RandomState(0).random_sample(int(training.owners.max()) + 1)
    order = np.lexsort((np.bincount(cell, weights[training.owners]), training.labels[first]))
    numbers = np.argsort(order)[cell]
    entries = np.lexsort((training.owners, numbers))
    return TrainingCells(numbers[entries, None], training.owners[entries], training.labels[entries])


def data_fingerprint(X: pd.DataFrame, y: pd.Series | None) -> str:
    """A hash of the values alone, which is the same for a table and for its array."""
    digest = hashlib.sha256()
    for column in [*(column for _, column in X.items()), *([] if y is None else [y])]:
        values = np.asarray(column)
        numeric = values.dtype.kind in "biuf"
        digest.update(
            values.astype("<f8").tobytes() if numeric else json.dumps(values.tolist(), default=str).encode()
        )
    return digest.hexdigest()
