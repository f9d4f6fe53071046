"""A store's folder: making it, finding it again, and the records inside it."""

import json
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.shards import FinishedShard
from edcap_dist.store import arrays, integrity, manifest, schema
from edcap_dist.store.authorship import ModelRecord, noted_if_unverified, record_in, with_record
from edcap_dist.store.findings import Details
from edcap_dist.store.inputs import ReportInputs, ScanResult, reduced
from edcap_dist.store.labels import RECORDS, Labels
from edcap_dist.store.ledger import Ledger
from edcap_dist.store.locations import Location, lease
from edcap_dist.store.manifest import METADATA, Attributes


class DamagedRecords(InputError):
    pass


class ComparisonFolder:
    """Holds a subgroup for each of several models."""

    def __init__(self, path: Location, wanted: Attributes) -> None:
        self.path, self._wanted = path, wanted

    def subgroups(self, names: list[str]) -> dict[str, str]:
        """The folder of each of these models, and of those that are here already."""
        folders = dict((manifest.checked(self.path, self._wanted) or self._wanted)["models"])
        new = [name for name in names if name not in folders]
        return folders | dict(zip(new, arrays.safe_names(new, folders.values()), strict=True))

    def register(self, subgroups: dict[str, str]) -> None:
        if (manifest.read_attributes(self.path) or {}).get("models") != subgroups:
            attributes = manifest.sealed(self._wanted | {"models": subgroups})
            (self.path / METADATA).write(arrays.group_metadata(attributes))

    def forget_rows(self, subgroups: Iterable[str]) -> None:
        for path in (self.path / subgroup for subgroup in subgroups):
            if (attributes := manifest.read_attributes(path)) is not None:
                ScanFolder(path, attributes).forget_rows()


class ScanFolder:
    """Holds one model's scan."""

    def __init__(self, path: Location, attributes: Attributes) -> None:
        self.path, self.attributes = path, attributes
        self.grid, self.chunk = Grid.from_records(attributes["grid"]), tuple(attributes["chunk"])
        self._classes = len(attributes["classes"])
        self.labels = Labels(path, self.chunk, self._classes) if attributes["has_labels"] else None
        self.ledger = Ledger(path / RECORDS / "ledger", attributes["id"], self.grid.shape, self._classes)
        self._training = path / RECORDS / "training_cells.parquet"
        self._context = path / RECORDS / "context.json"
        self._results = path / RECORDS / "results.parquet"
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
            self.ledger.retract(shards)

    def write_results(self, columns: Mapping[str, Any]) -> None:
        self._results.update(_parquet(columns))

    def keep_details(self, inputs: ReportInputs) -> None:
        """Unless they are here already, and whole."""
        with suppress(DamagedRecords):
            if self.details() is not None:
                return
        if (details := inputs.details_to_store()) is not None:
            self._details.write(json.dumps(manifest.sealed(details)).encode())

    def details(self) -> Details | None:
        with self._reading():
            content = self._details.read()
            stored = None if content is None else manifest.unsealed(json.loads(content))
            return schema.checked_details(stored, self.grid, self._classes)

    def model_record(self) -> ModelRecord | None:
        with self._reading():
            return record_in(self._read_context())

    def inputs(self) -> ReportInputs:
        with self._reading():
            context, training = self._read_context(), None
            if context["training"] is not None:
                content = self._training.read() or b""
                if zlib.crc32(content) != context["training"]:
                    raise ValueError("the training cells do not match their checksum")
                table = pq.ParquetFile(pa.BufferReader(content)).read()
                owners, labels, *cells = (column.to_numpy() for column in table.columns)
                training = TrainingCells(np.column_stack(cells), owners, labels)
            bare = _bare_inputs(self.attributes)
            inputs = replace(bare, training=training, details=self.details).with_context(context)
            schema.check_inputs(inputs)
            return inputs

    def _read_context(self) -> Attributes:
        return manifest.unsealed(json.loads(self._context.read() or b""))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except schema.FAULTS as error:
            raise DamagedRecords(
                f"The records in {self.path} are damaged. Run the scan again to mend them; its shards are kept."
            ) from error

    def _files(self, inputs: ReportInputs) -> dict[str, bytes]:
        return arrays.scan_files(manifest.sealed(self.attributes), inputs.grid)

    def _write(self, files: dict[str, bytes], inputs: ReportInputs, model: ModelRecord | None) -> None:
        contents = {self.path / name: content for name, content in files.items() if name != METADATA}
        context = with_record(inputs.context(), model) | {"training": None}
        if (training := inputs.training) is not None:
            is_placed = training.indices.shape[1] == len(self.grid.axes)
            cells = {
                f"cell_{axis}" if is_placed else "number": each
                for axis, each in enumerate(training.indices.T)
            }
            contents[self._training] = _parquet({"class": training.owners, "label": training.labels, **cells})
            context["training"] = zlib.crc32(contents[self._training])
        self.path.each(lambda file: file.update(contents[file]), contents)
        self._context.update(json.dumps(manifest.sealed(context)).encode())


def stored_scans(path: Location, verify: bool = False) -> tuple[dict[str, ScanResult], bool]:
    """Each model's scan as far as it got, and whether the store is one of several models."""
    attributes = manifest.read_attributes(path)
    if attributes is None:
        raise InputError(f"There is no scan at {path}.")
    leased = manifest.leased_folder(path, attributes)
    running, scans = lease.is_held(leased), {}
    for name, subgroup in attributes.get("models", {attributes.get("name"): ""}).items():
        own = manifest.read_attributes(path / subgroup) if subgroup else attributes
        if own is None:
            inputs = _bare_inputs(attributes)
            outcome = ScanResult(inputs, reduced(inputs, []), damaged=() if verify else None)
        else:
            outcome = _outcome(ScanFolder(path / subgroup, own), leased, verify)
        scans[name] = replace(outcome, running=running and not outcome.done.finished)
    return scans, "models" in attributes


def _outcome(folder: ScanFolder, leased: Location, verify: bool) -> ScanResult:
    shards = folder.ledger.read()
    try:
        inputs = noted_if_unverified(
            folder.inputs(), folder.model_record(), {shard.engine for shard in shards}
        )
    except DamagedRecords:
        if shards:
            raise
        inputs = _bare_inputs(folder.attributes)  # The scan is being set up, or was stopped then.
    if not verify:
        return ScanResult(inputs, reduced(inputs, shards))
    sound, damaged = integrity.sort_out(folder.labels, shards) if folder.labels else (shards, [])
    if damaged:
        try:
            with lease.held(leased):
                folder.retract(damaged)
            sequel = "The next run scans them again."
        except EdcapError as error:
            sequel = f"They could not be marked for the next run, so verify again later. {error}"
        note = f"{integrity.describe(damaged)} {sequel}"
    elif folder.labels:
        note = f"Verified the labels of {len(shards):,} shard{'s' * (len(shards) != 1)}."
    else:
        note = "Verified the ledger; the store has no labels."
    return ScanResult(
        replace(inputs, notes=(*inputs.notes, note)),
        reduced(inputs, sound),
        damaged=tuple(shard.box for shard in damaged),
    )


def _bare_inputs(attributes: Attributes) -> ReportInputs:
    """What the attributes alone say. A model that is still waiting for its turn has only its parent's."""
    grid, classes = Grid.from_records(attributes["grid"]), tuple(attributes.get("classes", ()))
    reject_label, rows = attributes.get("reject_label"), attributes["data_fingerprint"]
    return ReportInputs(grid, classes, reject_label, None, None, (), data_fingerprint=rows)


def _parquet(columns: Mapping[str, Any]) -> bytes:
    content = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(columns)), content, write_page_checksum=True)
    return content.getvalue().to_pybytes()
