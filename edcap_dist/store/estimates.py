"""The stored form of estimates: a folder with one JSON file. It is no Zarr group, so nothing takes it for a scan."""

import time
from dataclasses import asdict, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from edcap_dist.core import criterion
from edcap_dist.core.errors import InputError
from edcap_dist.core.values import LARGEST_EXACT_FLOAT
from edcap_dist.store import manifest
from edcap_dist.store.base import Columns, Progress, Store
from edcap_dist.store.findings import checked_details
from edcap_dist.store.locations import Location
from edcap_dist.store.manifest import Attributes
from edcap_dist.store.persistent import (
    Match,
    PersistentStore,
    StoreAccess,
    context_of,
    noted_if_unverified,
    record_in,
    stored_inputs,
)
from edcap_dist.store.results import Estimate, ScanResult, reduced

# Progress is written at most so often, and takes at most this share of the time.
_SECONDS_BETWEEN_WRITES, _WRITING_SHARE = 0.5, 0.03
# An entry without figures needs this version.
_UNFINISHED_FORMAT = 2


def estimate_stores(access: StoreAccess) -> dict[str, Store]:
    """A store for each model. They share the file's contents."""
    wanted = manifest.attributes_of(exact=False, several=access.several, **access.grid_and_rows, estimates={})
    contents = manifest.read_estimates(access.path) or wanted
    manifest.require_same(access.path, contents, wanted)
    if contents["several"] and not access.several:
        raise manifest.refusal(access.path, "several models")
    contents["several"] = access.several
    return {name: EstimateStore(access, name, contents) for name in access.models}


class EstimateStore(PersistentStore):
    """One model's entry in the file: its last figures, and its progress. Fewer samples never replace more."""

    def __init__(self, access: StoreAccess, name: str, contents: Attributes) -> None:
        super().__init__(access, name, access.path)
        self._contents, self._wanted = contents, manifest.attributes_of(**self._model_attributes)
        self._entry: Attributes = {}
        self._progress: Any = None
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES
        for stored_name, entry in contents["estimates"].items():
            if stored_name == name or not access.several:
                self._require_replaceable(entry)
                self._entry = entry

    def earlier(self, kind: type[Progress]) -> Progress | None:
        if (stored := self._entry.get("progress")) is None:
            return None
        with manifest.reading_estimates(self.path):
            progress = msgspec.convert(stored, kind, str_keys=True)
            progress.check(len(self.inputs.classes))  # type: ignore[attr-defined]
        return progress

    def keep(self, progress: Any, at_once: bool = False) -> None:
        self._progress, began = progress, time.monotonic()
        if at_once or began >= self._due:
            self._write(self._entry or self._wanted | context_of(self.inputs, self._identity.record))
            self._due = time.monotonic() + max(
                _SECONDS_BETWEEN_WRITES, (time.monotonic() - began) / _WRITING_SHARE
            )

    def conclude(self, result: ScanResult, columns: Columns) -> None:
        assert result.estimate is not None
        entry = self._wanted | context_of(self.inputs, self._identity.record)
        entry["details"] = self._kept_inputs.details_to_store()
        entry["estimate"] = _encoded(asdict(result.estimate))
        self._write(entry | {"spent": self._progress.spent if self._progress else result.estimate.samples})

    def _write(self, entry: Attributes) -> None:
        self._entry = entry | {"progress": msgspec.to_builtins(self._progress, str_keys=True, order="sorted")}
        others = self._contents["estimates"] if self._access.several else {}
        entries = others | {self._name: self._entry}
        if not self._access.options.details:
            entries |= {
                name: other | {"details": None} for name, other in others.items() if name != self._name
            }
        is_unfinished = any("estimate" not in each for each in entries.values())
        version = max(self.inputs.grid.format_version, _UNFINISHED_FORMAT * is_unfinished)
        self._contents |= {"estimates": entries, "format_version": version}
        self._access.confirm_lease()
        (self.path / manifest.ESTIMATES).write(manifest.as_json(self._contents))

    def _require_replaceable(self, entry: Attributes) -> None:
        manifest.require_same(self.path, self._contents | entry, self._contents | self._wanted)
        with manifest.reading_estimates(self.path):
            is_same = self._is_of_this_model(entry)
            finished = entry.get("spent", entry["estimate"]["samples"]) if "estimate" in entry else 0
            samples = max(finished, (entry.get("progress") or {}).get("spent", 0), 0)
        if not is_same:
            raise manifest.refusal(self.path, "another model, or one run by another engine")
        if samples > self._access.options.samples:
            raise manifest.refusal(self.path, f"more samples ({samples:,})")

    def _is_of_this_model(self, entry: Attributes) -> bool:
        if (record := record_in(entry)) is not None:
            match = self._identity.match(record, entry["model_fingerprint"])
            self.needs_recheck = match is Match.LIKELY
            return match in (Match.SAME, Match.LIKELY)
        if entry["model_fingerprint"] != self._prepared.source_fingerprint:
            return False
        counts, training = entry["estimate"]["figures"]["counts"], self.inputs.training
        if self._prepared.lowered is not None or counts is None or training is None:
            return True
        found = criterion.count_classes(training, [0] * len(self.inputs.classes))
        return [each["covered_cells"] for each in counts] == [each.covered_cells for each in found]


def stored_estimates(path: Location, contents: Attributes) -> dict[str, ScanResult]:
    """The models that have figures."""
    entries = {name: entry for name, entry in contents["estimates"].items() if "estimate" in entry}
    if not entries:
        raise InputError(
            f"The estimate at {path} has not finished. If it is not running, the same call continues it."
        )
    with manifest.reading_estimates(path):
        return {name: _result(contents, entry) for name, entry in entries.items()}


def _result(contents: Attributes, entry: Attributes) -> ScanResult:
    inputs = stored_inputs(entry | contents, entry, None)
    details = checked_details(entry["details"], inputs.grid, len(inputs.classes))
    estimate = msgspec.convert(_decoded(entry["estimate"]), Estimate)
    estimate.figures.check(len(inputs.classes), inputs.grid.cells)
    inputs = noted_if_unverified(
        replace(inputs, details=lambda: details), record_in(entry), [estimate.engine]
    )
    return ScanResult(inputs, reduced(inputs, []), estimate=estimate)


def _encoded(value: Any) -> Any:
    """Large counts become decimal strings, through Decimal since str() and int() stop at 4,300 digits."""
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encoded, value))
    if isinstance(value, Fraction):
        return {"fraction": [str(Decimal(part)) for part in value.as_integer_ratio()]}
    return str(Decimal(value)) if isinstance(value, int) and value > LARGEST_EXACT_FLOAT else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {key: _decoded(item) for key, item in value.items()}
        return Fraction(*fields["fraction"]) if "fraction" in fields else fields
    if isinstance(value, list):
        return list(map(_decoded, value))
    return int(Decimal(value)) if isinstance(value, str) and value.isdecimal() else value
