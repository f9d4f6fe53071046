"""A store's folder: making it, finding it again, and the records inside it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from edcap_dist import durable
from edcap_dist.criterion import TrainingCells
from edcap_dist.errors import InputError
from edcap_dist.grid import Grid
from edcap_dist.scanning import identity, ledger, store
from edcap_dist.scanning.driver import Outcome
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.scanning.identity import Attributes
from edcap_dist.scanning.reducer import FinishedShard, Reducer


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, wanted: Attributes) -> Attributes | None:
        """The attributes of the store here, which must be the wanted one; None if there is none yet."""
        stored = identity.read_attributes(self.path)
        if stored is not None:
            identity.require_same(self.path, stored, wanted)
        return stored

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.path.exists():
                with durable.writing(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(self._remove_if_empty)
            stack.enter_context(durable.exclusive(self.path))
            yield

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()


class ComparisonFolder(Folder):
    """Holds a subgroup for each of several models."""

    def subgroups(self, wanted: Attributes, names: list[str]) -> dict[str, str]:
        """The folder of each of these models, and of those that are here already."""
        folders = dict((self.check(wanted) or wanted)["models"])
        new = [name for name in names if name not in folders]
        return folders | dict(zip(new, store.safe_names(new, folders.values()), strict=True))

    def register(self, wanted: Attributes, names: list[str]) -> None:
        with durable.writing(self.path):
            store.create_group(self.path, wanted | {"models": self.subgroups(wanted, names)})


class ScanFolder(Folder):
    """Holds one model's scan."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._ledger = path / store.RECORDS / "ledger.txt"
        self._training = path / store.RECORDS / "training_cells.parquet"
        self._context = path / store.RECORDS / "context.json"
        self._results = path / store.RECORDS / "results.parquet"

    @property
    def is_ready(self) -> bool:
        """The ledger is made last, so a folder without one was interrupted while it was being set up."""
        return self._ledger.exists()

    def create(self, attributes: Attributes, evidence: Evidence) -> None:
        chunk = tuple(attributes["chunk"]) if attributes["has_labels"] else None
        with durable.writing(self.path):
            store.create_scan(self.path, attributes, evidence.grid, chunk)
            if (training := evidence.training) is not None:
                cells = {f"cell_{axis}": column for axis, column in enumerate(training.indices.T)}
                _write_parquet(self._training, {"class": training.owners, "label": training.labels, **cells})
            durable.replace(self._context, _context(evidence))
            durable.replace(self._ledger, b"")

    def refresh(self, evidence: Evidence) -> None:
        """Tidy up after an interrupted run, and take this run's test scores and notes."""
        with durable.writing(self.path):
            for leftover in self.path.rglob(durable.PARTIAL):
                leftover.unlink(missing_ok=True)
            durable.replace(self._context, _context(evidence))

    def finished_shards(self) -> Iterator[FinishedShard]:
        return ledger.read(self._ledger) if self.is_ready else iter(())

    def reduce(self, evidence: Evidence) -> Reducer:
        done = Reducer(evidence.grid.shape, len(evidence.classes))
        for shard in self.finished_shards():
            done.add(shard)
        return done

    def record(self, shard: FinishedShard) -> None:
        ledger.append(self._ledger, shard)

    def write_results(self, columns: Mapping[str, Any]) -> None:
        with durable.writing(self.path):
            _write_parquet(self._results, columns)

    def evidence(self, attributes: Attributes) -> Evidence:
        """A model that is still waiting for its turn has only its parent's attributes."""
        training, test_counts, notes = None, None, ()
        try:
            if self.is_ready:
                context = json.loads(self._context.read_bytes())
                test_counts, notes = context["test_counts"], tuple(context["notes"])
            if self.is_ready and attributes["data_fingerprint"] is not None:
                with self._training.open("rb") as file:
                    table = pq.ParquetFile(file, page_checksum_verification=True).read()
                owners, labels, *cells = (column.to_numpy() for column in table.columns)
                training = TrainingCells(np.column_stack(cells), owners, labels)
            grid, classes = Grid.from_records(attributes["grid"]), tuple(attributes.get("classes", ()))
            return Evidence(grid, classes, attributes.get("reject_label"), training, test_counts, notes)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The records in {self.path} are damaged: {error!r}") from error


def stored_scans(path: Path) -> tuple[dict[str, Outcome], bool]:
    """Each model's scan as far as it got, and whether the store is one of several models."""
    attributes = identity.read_attributes(path)
    if attributes is None:
        raise InputError(f"There is no scan at {path}.")
    scans = {}
    for name, subgroup in attributes.get("models", {attributes.get("name"): ""}).items():
        folder = ScanFolder(path / subgroup)
        evidence = folder.evidence(identity.read_attributes(folder.path) or attributes)
        scans[name] = Outcome(evidence, folder.reduce(evidence))
    return scans, "models" in attributes


def _context(evidence: Evidence) -> bytes:
    return json.dumps({"test_counts": evidence.test_counts, "notes": evidence.notes}).encode()


def _write_parquet(path: Path, columns: Mapping[str, Any]) -> None:
    content = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(columns)), content, write_page_checksum=True)
    durable.replace(path, content.getvalue().to_pybytes())
