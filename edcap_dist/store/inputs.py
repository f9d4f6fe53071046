"""What a report needs besides the counts of regions, so that it can be made without the model or the table."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
import pandas as pd

from edcap_dist.core import criterion
from edcap_dist.core.box import Box
from edcap_dist.core.criterion import TrainingCells
from edcap_dist.core.errors import EdcapError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.shards import FinishedShard, Reducer
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store.findings import Checks, Details

if TYPE_CHECKING:
    pass


class HeldOut(msgspec.Struct, frozen=True):
    counts: dict[str, list[int]]
    rows: int
    outside: int  # rows that lie outside the grid
    fingerprint: str
    # Test rows that repeat training rows, if they are more than chance explains; else 0. None if never checked.
    copies: int | None = None


class _Context(msgspec.Struct):
    held_out: HeldOut | None
    notes: tuple[str, ...]
    checks: Checks


@dataclass(frozen=True)
class ReportInputs:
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

    def context(self) -> dict[str, Any]:
        """The small part that is not a store's identity, as JSON."""
        return msgspec.to_builtins(_Context(self.held_out, self.notes, self.checks))

    def with_context(self, stored: dict[str, Any]) -> Self:
        return replace(self, **msgspec.structs.asdict(msgspec.convert(stored, _Context)))

    def without_rows(self) -> Self:
        """The same figures, with nothing that says where a row lies."""
        return replace(self, training=self.training and _unplaced(self.training), details=None)

    def details_to_store(self) -> dict[str, Any] | None:
        """As JSON. A model that fails away from the cells' centres must not cost a finished scan its report."""
        try:
            return msgspec.to_builtins(self.details and self.details())
        except EdcapError as error:
            logging.getLogger(__name__).warning("The store gets no counter-examples or pictures. %s", error)
            return None


def training_cells(
    prepared: PreparedModel, located: np.ndarray, owners: np.ndarray, chosen: np.ndarray
) -> TrainingCells:
    """Those of the chosen rows."""
    pairs = np.column_stack([located, owners])[chosen]
    pairs = pairs[criterion.distinct_rows(pairs)[0]]
    return TrainingCells(pairs[:, :-1], pairs[:, -1], prepared.label_cells(pairs[:, :-1]))


def have_same_labels(stored: TrainingCells | None, found: TrainingCells | None) -> bool:
    """Whether two models agree at the cells of the same rows. The stored cells may have lost their places."""
    if stored is None or found is None:
        return True
    forms = (found, _unplaced(found))
    return any(all(map(np.array_equal, astuple(stored), astuple(form))) for form in forms)


def _unplaced(training: TrainingCells) -> TrainingCells:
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


@dataclass(frozen=True)
class ScanResult:
    inputs: ReportInputs
    done: Reducer
    seconds: float | None = None  # that this run's shards took
    compile_seconds: float | None = None
    running: bool = False  # a driver is writing to the store
    damaged: tuple[Box, ...] | None = None  # shards whose labels failed verification; None if not verified

    def __post_init__(self) -> None:
        training, counts = self.inputs.training, self.done.counts
        if training is None or not self.done.finished:
            return
        known = np.bincount(training.labels[training.distinct[0]], minlength=len(counts)).tolist()
        for name, found, least in zip((*self.inputs.classes, "rejected"), counts, known, strict=True):
            if found < least:
                raise RunError(
                    f"The scan's totals are impossible: {found:,} cells have the label {name!r}, but so have "
                    f"{least:,} of the cells that hold a row. Scan again, into a new store if there was one."
                )


def reduced(inputs: ReportInputs, shards: Sequence[FinishedShard]) -> Reducer:
    done = Reducer(inputs.grid.shape, len(inputs.classes))
    for shard in shards:
        done.add(shard)
    return done
