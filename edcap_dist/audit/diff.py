"""Runs the diff of two models, as the scan or estimate of one classifier whose labels are pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.audit.diagnostics import checks
from edcap_dist.audit.diagnostics.changes import ChangeFinder
from edcap_dist.audit.diagnostics.points import PointLabeller
from edcap_dist.audit.examination import Examination, LazyDetails
from edcap_dist.audit.request import ScanRequest, on_axes, on_better_grid
from edcap_dist.audit.run import run_examined
from edcap_dist.core import hardware
from edcap_dist.core.errors import EdcapError, InputError, blaming
from edcap_dist.core.shards import FinishedShard
from edcap_dist.core.values import json_value, listed, plain
from edcap_dist.files.tables import Table
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.pairs import PairCoding, PairLabeller, PreparedPair, pair_of
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.diffs.figures import sizes_of
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.locating import locate
from edcap_dist.scanning.worker import labelling
from edcap_dist.store.changes import ChangedRow, PairRecord, Part, RowChanges, changed_labels
from edcap_dist.store.findings import Checks, Details
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.results import ScanResult

_MOST_QUOTED_VALUES = 500_000
# Uniform draws in search of changed cells, for a kernel and for a black box.
_MOST_DRAWS = {True: 1 << 20, False: 1 << 17}


def run_diff(request: ScanRequest, names: tuple[str, str], models: Sequence[Any]) -> Diff | None:
    """None for a dry run."""
    examination = _PairExamination(request, names if names[0] != names[1] else ("old", "new"), models)
    with hardware.asked_for(request.options.device):
        prepared, inputs = examination.examined()
        if better := on_better_grid(request, inputs.checks):
            return run_diff(better, names, models)
        examined = {" to ".join(examination.names): (prepared, inputs)}
        found = run_examined(request, examination, examined, subgroups=False)
    return None if request.dry_run else found[0]


@dataclass(frozen=True)
class _AnsweredRows:
    """One table's rows, with the label of the pair at each."""

    X: pd.DataFrame
    y: pd.Series | None
    labels: np.ndarray
    part: Part


class _PairExamination(Examination):
    def __init__(self, request: ScanRequest, names: tuple[str, str], models: Sequence[Any]) -> None:
        super().__init__(request, lambda _: None, models)
        self.names, self._models, self._cluster = names, models, request.cluster
        self._result: ScanResult | None = None
        self._shards: Sequence[FinishedShard] = ()
        self._backend = Backend(None)

    def examined(self) -> tuple[PreparedPair, ReportInputs]:
        prepared, labeller = self._pair()
        own, notes = labeller.own, self._notes_on_rows()
        assert isinstance(own, PairLabeller)
        for name, each in zip(self.names, prepared.models, strict=True):
            notes += [f"{name}: {note}" for note in each.notes]
        answered = list(self._answered(own, notes))
        changes = {rows.part: _row_changes(rows, own) for rows in answered}
        found = Checks()
        if self.X is not None and self.located is not None:
            found = checks.check_unlabelled_rows(labeller, self.X, self.located)
        return prepared, ReportInputs(
            prepared.grid,
            own.decoder.classes,
            own.decoder.reject_label,
            training=None,
            held_out=None,
            notes=tuple(notes),
            checks=found,
            data_fingerprint=self._fingerprint,
            details=LazyDetails(partial(self._changes, prepared, labeller, answered)),
            may_quote_rows=self._options.details,
            pair=PairRecord(self.names, changes),
        )

    def scanned(self, result: ScanResult, shards: Sequence[FinishedShard], backend: Backend) -> None:
        """A cluster's shards can be far too large for this process, so it searches them while it is connected."""
        self._result, self._shards = result, shards
        if self._cluster is not None and self._options.details and result.inputs.details:
            self._backend = backend
            result.inputs.details()

    def _pair(self) -> tuple[PreparedPair, PointLabeller]:
        both = []
        for name, model in zip(self.names, self._models, strict=True):
            with blaming(name):
                both.append(self._prepared(model, own_rounding=True))
        models, (old, new) = zip(*both, strict=True)
        classes = [each.own.decoder.classes for each in (old, new)]
        if set(classes[0]).isdisjoint(classes[1]):
            shown = "; ".join(
                f"{name} has {listed(map(repr, own))}" for name, own in zip(self.names, classes, strict=True)
            )
            raise InputError(
                f"The models have no class in common: {shown}. Name numbered classes with classes."
            )
        coding = PairCoding.of(old.own.decoder, new.own.decoder)
        return pair_of(models, coding), replace(old, own=PairLabeller(coding, old.own, new.own))

    def _answered(self, own: PairLabeller, notes: list[str]) -> Iterator[_AnsweredRows]:
        tables: dict[Part, Table | None] = {"training": self.table, "test": self.test}
        parts = {
            part: (on_axes(each, self.grid, "The table"), each.y) for part, each in tables.items() if each
        }
        if self._given_outliers is not None:
            parts["outliers"] = self._given_outliers, None
        for part, (X, y) in parts.items():
            try:
                yield _AnsweredRows(X, y, own.label_rows(X), part)
            except EdcapError as error:
                notes.append(f"The {part} rows were not compared. {error}")

    def _changes(
        self, prepared: PreparedPair, labeller: PointLabeller, answered: list[_AnsweredRows]
    ) -> Details:
        assert self._result is not None
        if self.has_returned:
            fingerprint, (prepared, labeller) = prepared.fingerprint, self._pair()
            if prepared.fingerprint != fingerprint:
                raise InputError("A model has changed since the diff was made. Make it again.")
        is_change, axes = changed_labels(self._result.inputs.classes), len(self.grid.axes)
        counts = [
            size.value * bool(each) for size, each in zip(sizes_of(self._result), is_change, strict=True)
        ]
        real = [rows for rows in answered if rows.part != "outliers"]
        cells = np.vstack([np.empty((0, axes), np.int64), *(self.grid.locate(rows.X) for rows in real)])
        labels = np.concatenate([np.empty(0, np.int64), *(rows.labels for rows in real)])
        finder = ChangeFinder(labeller, prepared.label_cells, is_change, counts, cells, labels)
        most = _MOST_QUOTED_VALUES // axes // max(1, len(answered))
        quoted = [row for rows in answered for row in _changed_rows(rows, is_change, most)]
        search = partial(self._locate, prepared) if self._result.done.finished else None
        return finder.details(_MOST_DRAWS[prepared.lowered is not None], search, quoted)

    def _locate(self, prepared: PreparedPair, wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        with self._backend.executor(labelling(prepared, self._options, self.grid.cells)) as executor:
            return locate(executor, self._shards, wanted)


def _row_changes(rows: _AnsweredRows, own: PairLabeller) -> RowChanges:
    changed = changed_labels(own.decoder.classes)[rows.labels]
    if rows.y is None and rows.part != "outliers":
        return RowChanges(len(changed), int(changed.sum()))
    answers = np.divmod(rows.labels[changed], len(own.coding.new))
    old, new = (
        each == (model.classes if rows.y is None else _truths(rows.y[changed], model.decoder))
        for each, model in zip(answers, own.models, strict=True)
    )
    return RowChanges(len(changed), int(changed.sum()), int((new & ~old).sum()), int((old & ~new).sum()))


def _truths(y: pd.Series, decoder: Decoder) -> np.ndarray:
    """The model's index for each label, or -1 for one that it can never give."""
    codes, labels = pd.factorize(y)
    return np.array([decoder.index_of_row.get(plain(label), -1) for label in labels], np.int64)[codes]


def _changed_rows(rows: _AnsweredRows, is_change: np.ndarray, most: int) -> Iterator[ChangedRow]:
    positions = np.flatnonzero(is_change[rows.labels])[:most]
    values = rows.X.iloc[positions].astype(object)
    for position, row in zip(
        positions.tolist(), values.where(values.notna(), None).to_numpy().tolist(), strict=True
    ):
        truth = None if rows.y is None else json_value(plain(rows.y.iloc[position]))
        label = int(rows.labels[position])
        yield ChangedRow(label, [json_value(plain(each)) for each in row], position, rows.part, truth)
