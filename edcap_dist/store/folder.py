"""The files of one model's scan: making them, mending them and reading them back."""

import secrets
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.shards import FinishedShard
from edcap_dist.store import arrays, manifest
from edcap_dist.store.coding import codes_of, coding_of
from edcap_dist.store.findings import Details, checked_details
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.labels import RECORDS, Labels, damaged_shards, describe_damage
from edcap_dist.store.ledger import Ledger
from edcap_dist.store.locations import Location, lease
from edcap_dist.store.manifest import METADATA, Attributes
from edcap_dist.store.persistent import (
    ModelRecord,
    bare_inputs,
    context_of,
    noted_if_unverified,
    record_in,
    stored_inputs,
)
from edcap_dist.store.results import Outlook, ScanResult, reduced


class DamagedRecords(InputError):
    """A record that cannot be read, but that the next run writes again."""


class ScanFolder:
    """The Zarr group of one model's scan, with its labels, its ledger and its other records."""

    def __init__(self, path: Location, attributes: Attributes) -> None:
        self.path, self.attributes = path, attributes
        self.grid, self.chunk = Grid.from_records(attributes["grid"]), tuple(attributes["chunk"])
        self._classes = len(attributes["classes"])
        labels = Labels(path, self.chunk, len(coding_of(attributes)) - 1, codes=codes_of(attributes))
        self.labels = labels if attributes["has_labels"] else None
        self.ledger = Ledger(path / RECORDS / "ledger", attributes["id"], self.grid.shape, self._classes)
        self._training = path / RECORDS / "training_cells.parquet"
        self._context = path / RECORDS / "context.json"
        self._results = path / RECORDS / "results.parquet"
        self._outlook = path / RECORDS / "outlook.json"
        self._details = path / arrays.AUDIT / "details.json"

    @staticmethod
    def create(
        path: Location, attributes: Attributes, inputs: ReportInputs, model: ModelRecord
    ) -> "ScanFolder":
        folder = ScanFolder(path, attributes | {"id": secrets.token_hex(8)})
        files = folder._files(inputs)
        # The group's own metadata goes first, so that whatever a crash leaves is known to be ours.
        path.make_folder()
        if not (path / METADATA).create(files[METADATA]):
            raise RunError(f"Another scan has made a store at {path} meanwhile.")
        path.flush()
        folder._write(files, inputs, model)
        return folder

    def refresh(self, inputs: ReportInputs, model: ModelRecord | None) -> None:
        """Mend all but the labels, and take this run's test scores and notes."""
        self._write(self._files(inputs), inputs, model)

    def forget_rows(self) -> None:
        self.delete_details()
        try:
            self.refresh(self.inputs().without_rows(), self.model_record())
        except DamagedRecords:
            self._training.delete()

    def delete_details(self) -> None:
        self._details.delete()

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        """Make the scan an unfinished one, which has these shards still to do."""
        self._results.delete()
        if shards:
            self._outlook.delete()
            self.ledger.retract(shards)

    def write_outlook(self, outlook: Outlook) -> None:
        self._outlook.write(manifest.as_json(msgspec.to_builtins(outlook)))

    def outlook(self) -> Outlook | None:
        """None if it is missing or damaged. No figure but an unfinished scan's estimate rests on it."""
        with suppress(DamagedRecords), self._reading():
            outlook = msgspec.convert(manifest.from_json(self._outlook.read()), Outlook)
            outlook.check(self._classes, self.grid.cells)
            return outlook
        return None

    def write_results(self, columns: Mapping[str, Any]) -> None:
        self._results.update(_parquet(columns))
        self._outlook.delete()

    def keep_details(self, inputs: ReportInputs) -> None:
        """Write the details, unless they are here already and whole."""
        with suppress(DamagedRecords):
            if self.details() is not None:
                return
        if (details := inputs.details_to_store()) is not None:
            self._details.write(manifest.as_json(details))

    def details(self) -> Details | None:
        with self._reading():
            content = self._details.read()
            stored = None if content is None else manifest.from_json(content)
            return checked_details(stored, self.grid, self._classes)

    def model_record(self) -> ModelRecord | None:
        with self._reading():
            return record_in(manifest.from_json(self._context.read()))

    def inputs(self) -> ReportInputs:
        with self._reading():
            context, training = manifest.from_json(self._context.read()), None
            if context["training"] is not None:
                content = self._training.read() or b""
                if zlib.crc32(content) != context["training"]:
                    raise ValueError("the training cells do not match their checksum")
                table = pq.ParquetFile(pa.BufferReader(content)).read()
                owners, labels, *cells = (column.to_numpy() for column in table.columns)
                training = TrainingCells(np.column_stack(cells), owners, labels)
            return replace(stored_inputs(self.attributes, context, training), details=self.details)

    def _reading(self) -> AbstractContextManager[None]:
        remedy = "Run the scan again to mend them; its shards are kept."
        return manifest.reading(DamagedRecords(f"The records in {self.path} are damaged. {remedy}"))

    def _files(self, inputs: ReportInputs) -> dict[str, bytes]:
        return arrays.scan_files(manifest.sealed(self.attributes), inputs.grid)

    def _write(self, files: dict[str, bytes], inputs: ReportInputs, model: ModelRecord | None) -> None:
        contents = {self.path / name: content for name, content in files.items() if name != METADATA}
        context = context_of(inputs, model) | {"training": None}
        if (training := inputs.training) is not None:
            is_placed = training.indices.shape[1] == len(self.grid.axes)
            cells = {
                f"cell_{axis}" if is_placed else "number": each
                for axis, each in enumerate(training.indices.T)
            }
            contents[self._training] = _parquet({"class": training.owners, "label": training.labels, **cells})
            context["training"] = zlib.crc32(contents[self._training])
        self.path.each(lambda file: file.update(contents[file]), contents)
        self._context.update(manifest.as_json(context))


def stored_scans(path: Location, attributes: Attributes, verify: bool) -> dict[str, ScanResult]:
    """Each model's scan, as far as it got."""
    leased = manifest.leased_folder(path, attributes)
    running, scans = lease.is_held(leased), {}
    for name, subgroup in manifest.subgroups(attributes).items():
        own = manifest.read_attributes(path / subgroup) if subgroup else attributes
        if own is None:
            inputs = bare_inputs(attributes)
            result = ScanResult(inputs, reduced(inputs, []), damaged=() if verify else None)
        else:
            result = _result(ScanFolder(path / subgroup, own), leased, verify)
        scans[name] = replace(result, running=running and not result.done.finished)
    return scans


def _result(folder: ScanFolder, leased: Location, verify: bool) -> ScanResult:
    shards = folder.ledger.read()
    engines = {shard.engine for shard in shards}
    try:
        inputs = noted_if_unverified(folder.inputs(), folder.model_record(), engines)
    except DamagedRecords:
        if shards:
            raise
        inputs = bare_inputs(folder.attributes)  # The scan is being set up, or was stopped then.
    if not verify:
        done = reduced(inputs, shards)
        return ScanResult(inputs, done, outlook=None if done.finished else folder.outlook())
    damaged = damaged_shards(folder.labels, shards) if folder.labels else []
    if damaged:
        try:
            with lease.held(leased):
                folder.retract(damaged)
            sequel = "The next run scans them again."
        except EdcapError as error:
            sequel = f"They could not be marked for the next run, so verify again later. {error}"
        note = f"{describe_damage(damaged)} {sequel}"
    elif folder.labels:
        note = f"Verified the labels of {len(shards):,} shard{'s' * (len(shards) != 1)}."
    else:
        note = "Verified the ledger; the store has no labels."
    inputs, gone = replace(inputs, notes=(*inputs.notes, note)), set(damaged)
    done = reduced(inputs, [shard for shard in shards if shard not in gone])
    outlook = None if done.finished or damaged else folder.outlook()
    return ScanResult(inputs, done, damaged=tuple(shard.box for shard in damaged), outlook=outlook)


def _parquet(columns: Mapping[str, Any]) -> bytes:
    content = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(columns)), content, write_page_checksum=True)
    return content.getvalue().to_pybytes()
