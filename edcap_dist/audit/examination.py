"""Checks a model against the rows and the grid, and gathers all that its report needs but the counts of cells."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from edcap_dist.audit.diagnostics import bad_inputs, checks, rejections
from edcap_dist.audit.diagnostics.details import details
from edcap_dist.audit.diagnostics.points import PointLabeller, Rows
from edcap_dist.audit.request import ScanRequest, on_axes
from edcap_dist.core import criterion
from edcap_dist.core.corruptions import Corruptions
from edcap_dist.core.errors import InputError
from edcap_dist.core.shards import FinishedShard
from edcap_dist.core.space import Space
from edcap_dist.core.values import in_order
from edcap_dist.estimation.ahead import compiling_ahead
from edcap_dist.files.tables import ImageTable, Table
from edcap_dist.lowering.calling.adapters import is_outlier_detector, stated_classes
from edcap_dist.lowering.calling.missing import labels_of_rows
from edcap_dist.lowering.prepared import PreparedModel, prepare
from edcap_dist.report.formatting import named
from edcap_dist.runtime.backend import Backend
from edcap_dist.store.findings import Checks, Details, Outlier, RecallCurve
from edcap_dist.store.inputs import HeldOut, ReportInputs, data_fingerprint, training_cells
from edcap_dist.store.results import ScanResult


class Examination:
    """Checks each model of a request. What depends on the rows alone is worked out once for all of them."""

    def __init__(
        self, request: ScanRequest, curve_of: Callable[[Any], RecallCurve | None], models: Collection[Any]
    ) -> None:
        self._curve_of, self._several = curve_of, len(models) > 1
        self._stated_classes = {label for model in models for label in stated_classes(model) or ()}
        self.table, self.test, self.grid = request.table, request.test, request.grid
        self._options, self._notes, self._given_outliers = request.options, request.notes, request.outliers
        self._corruptions: dict[bytes, Corruptions] = {}  # by which rows are of some class
        # Once the call has returned, its models are the user's to change.
        self.has_returned = False

    @cached_property
    def X(self) -> pd.DataFrame | None:
        return None if self.table is None else on_axes(self.table, self.grid, "X")

    @cached_property
    def located(self) -> np.ndarray | None:
        return None if self.X is None else self.grid.locate(self.X)

    def of(self, model: Any) -> tuple[PreparedModel, ReportInputs]:
        """The model, ready to scan, and what its report needs besides the counts of cells."""
        with compiling_ahead(model, self.grid.cells, self._options) as compile_for:
            prepared, labeller = self._prepared(model)
            compile_for(prepared)
            return prepared, self._inputs(model, prepared, labeller)

    def _inputs(self, model: Any, prepared: PreparedModel, labeller: PointLabeller) -> ReportInputs:
        notes = self._notes_on_rows()
        rows = self._rows(self.table, "y", model, labeller, notes)
        test = self._rows(self.test, "the test labels", model, labeller, [])
        if self.test and not test:
            raise InputError("The test rows need labels, since the model has several classes.")
        found, training = Checks(), None
        if rows is not None and self.located is not None:
            used = _usable(self.located, rows.owners < labeller.classes, notes)
            training = training_cells(prepared, self.located, rows.owners, used)
            found = checks.check_rows(labeller, rows, self.located, used, training)
        elif self.X is not None and self.located is not None:
            found = checks.check_unlabelled_rows(labeller, self.X, self.located)
        found = structs.replace(
            found, outliers=self._outliers, **self._on_bad_inputs(model, labeller, test or rows)
        )
        return ReportInputs(
            prepared.grid,
            labeller.own.decoder.classes,
            labeller.own.decoder.reject_label,
            training,
            None if test is None else self._held_out(test, rows, labeller),
            (*notes, *prepared.notes),
            found,
            self._fingerprint,
            LazyDetails(partial(self._details, model, prepared, labeller, rows)),
        )

    def scanned(self, result: ScanResult, shards: Sequence[FinishedShard], backend: Backend) -> None:
        """Told of each model's result, before its store asks for the details."""

    def _notes_on_rows(self) -> list[str]:
        notes = [*(() if self.table is None else self.table.notes), *self._notes]
        if self.test and (dropped := self.test.dropped):
            given = dropped + len(self.test.X)
            notes.append(f"{dropped:,} of {given:,} test rows were dropped for missing or unusable values.")
        return notes

    @cached_property
    def _fingerprint(self) -> str | None:
        return None if self.table is None else data_fingerprint(self.table.X, self.table.y)

    @cached_property
    def _outliers(self) -> tuple[Outlier, ...]:
        is_table = self.X is not None and not isinstance(self.table, ImageTable)
        return checks.outliers(self.X, self.grid) if is_table else ()

    def _on_bad_inputs(self, model: Any, labeller: PointLabeller, rows: Rows | None) -> dict[str, Any]:
        """The fields of `Checks` that say how the model answers what it should not."""
        counts = checks.off_centre(labeller)
        found: dict[str, Any] = {"off_centre": counts}
        if counts is None or not counts[-1]:
            found["confidence"] = bad_inputs.confidence(model, labeller, self.X)
        if made := self._corrupted(rows, labeller.classes):
            found["corruptions"] = bad_inputs.corrupted_rows(labeller.own, made, counts is not None)
        if (X := self._given_outliers) is not None:
            found["given_outliers"] = bad_inputs.given_outliers(labeller.own, X, self.X)
            found["outliers_fingerprint"] = data_fingerprint(X, None)
        return found

    def _corrupted(self, rows: Rows | None, classes: int) -> Corruptions | None:
        """Copies of those rows that have a class. The mistakes are a table's, so images get none."""
        X = self.X if rows is None else rows.X
        if X is None or isinstance(self.table or self.test, ImageTable):
            return None
        real = np.full(len(X), True) if rows is None else rows.owners < classes
        if (key := real.tobytes()) not in self._corruptions and real.any():
            self._corruptions[key] = Corruptions(X if real.all() else X[real], self.test and self.X)
        return self._corruptions.get(key)

    def _prepared(self, model: Any, own_rounding: bool = False) -> tuple[PreparedModel, PointLabeller]:
        grid, options = self.grid, self._options
        tables = [table for table in (self.table, self.test) if table is not None]
        if options.input_shape is None and tables and isinstance(tables[0], ImageTable):
            options = structs.replace(options, input_shape=list(tables[0].shape))
        y = next((table.y for table in tables if table.y is not None), None)
        prepared, own = prepare(model, grid, self.X, y, options, self._several, own_rounding)
        return prepared, PointLabeller(Space(grid, self.X), own)

    def _rows(
        self, table: Table | None, what: str, model: Any, labeller: PointLabeller, notes: list[str]
    ) -> Rows | None:
        if table is None:
            return None
        X, one_class = on_axes(table, self.grid, "The table"), np.zeros(len(table.X), np.int64)
        if table.y is None:
            if labeller.classes == 1:
                return Rows(X, one_class)
            notes.append("The rows have no labels, so they only set the box.")
            return None
        decoder = labeller.own.decoder
        if is_outlier_detector(model) and not set(in_order(table.y)) <= set(decoder.index_of):
            notes.append("The model has one class, so all rows count as that class whatever their labels.")
            return Rows(X, one_class)
        others = [
            label
            for label in in_order(table.y)
            if label in self._stated_classes and label not in decoder.index_of_row
        ]
        if others:
            notes.append(
                f"The model lacks {named(others)}, which another has, so it should reject those rows."
            )
        y, owners = np.asarray(table.y), np.full(len(X), labeller.classes)
        own = ~table.y.isin(others).to_numpy()
        owners[own] = decoder.index(y[own], f"There is a row in {what} with the label")
        return Rows(X, owners)

    def _held_out(self, test: Rows, rows: Rows | None, labeller: PointLabeller) -> HeldOut:
        labels, classes = labels_of_rows(labeller.own, test.X), labeller.classes
        counts = criterion.count_test_rows(test.owners, labels, classes)
        if self.X is None:
            copies = None
        elif rows is None:
            copies = checks.copied_rows(self.X, np.zeros(len(self.X), int), test.X, 0 * test.owners)
        else:
            copies = checks.copied_rows(self.X, rows.owners, test.X, test.owners)
        located, fingerprint = self._located_and_fingerprint
        outside, real, rejected = (
            int((located < 0).any(axis=1).sum()),
            test.owners < classes,
            labels == classes,
        )
        accepted = np.bincount(test.owners[real & ~rejected], minlength=classes).tolist()
        is_table = not isinstance(self.test, ImageTable)
        groups = tuple(rejections.groups(self.grid, located[real], rejected[real])) if is_table else ()
        return HeldOut(counts, len(test.X), outside, fingerprint, copies, accepted, groups)

    @cached_property
    def _located_and_fingerprint(self) -> tuple[np.ndarray, str]:
        """Of the test rows."""
        assert self.test is not None
        X = on_axes(self.test, self.grid, "The table")
        return self.grid.locate(X), data_fingerprint(X, self.test.y)

    def require_unchanged(self, model: Any, fingerprint: str) -> PointLabeller | None:
        """Once the call has returned, a new labeller, of a model that must still be the one that was scanned."""
        if not self.has_returned:
            return None
        prepared, labeller = self._prepared(model)
        if prepared.fingerprint != fingerprint:
            raise InputError("The model has changed since it was scanned. Scan it again.")
        return labeller

    def _details(
        self, model: Any, prepared: PreparedModel, labeller: PointLabeller, rows: Rows | None
    ) -> Details:
        labeller = self.require_unchanged(model, prepared.fingerprint) or labeller
        points = np.empty((0, len(labeller.space.low))) if self.X is None else labeller.space.points(self.X)
        owners = np.full(len(points), labeller.classes) if rows is None else rows.owners
        shape = list(self.table.shape) if isinstance(self.table, ImageTable) else None
        found = details(labeller, points, owners, shape, prepared.label_cells)
        return structs.replace(found, curve=self._curve_of(model))


@dataclass
class LazyDetails:
    """Details that are found on first use, since they cost more than a small scan. A pickle omits the model."""

    find: Callable[[], Details] | None
    found: Details | None = None

    def __call__(self) -> Details | None:
        if self.find is not None:
            self.found, self.find = self.find(), None
        return self.found

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, find=None))


def _usable(located: np.ndarray, owned: np.ndarray, notes: list[str]) -> np.ndarray:
    inside = (located >= 0).all(axis=1)
    if not (inside & owned).any():
        raise InputError("No row of any class lies inside the grid.")
    if not inside.all():
        notes.append(f"{np.sum(~inside):,} of {len(located):,} rows lie outside the grid and are left out.")
    return np.flatnonzero(inside & owned)
