"""The store of estimates: a folder with one JSON file. It is no Zarr group, so nothing takes it for a scan."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from edcap_dist.core import criterion
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.values import LARGEST_EXACT_FLOAT
from edcap_dist.estimation.result import Estimate, EstimatedCounts
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store import manifest, schema
from edcap_dist.store.authorship import Author, Match, noted_if_unverified, record_in, with_record
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location, lease

FILE = "estimate.json"


@dataclass
class EstimateStore:
    folder: Location
    contents: manifest.Attributes
    wanted: dict[str, manifest.Attributes]
    authors: dict[str, Author]
    held: lease.Lease | None
    keeps_details: bool

    def keep(self, name: str, inputs: ReportInputs, estimate: Estimate) -> None:
        entry = with_record(inputs.context(), self.authors[name].record) | {
            "details": inputs.details_to_store() if self.keeps_details else None,
            "estimate": _encoded(asdict(estimate)),
        }
        others = self.contents["estimates"] if self.contents["several"] else {}
        if not self.keeps_details:
            others = {other: each | {"details": None} for other, each in others.items()}
        self.contents["estimates"] = others | {name: self.wanted[name] | entry}
        if self.held is not None:
            self.held.confirm()
        (self.folder / FILE).write(json.dumps(manifest.sealed(self.contents)).encode())


@contextmanager
def estimate_store(
    folder: Location,
    models: Mapping[str, tuple[PreparedModel, ReportInputs]],
    options: ScanOptions,
    several: bool,
    read_only: bool,
) -> Iterator[EstimateStore]:
    """An estimate replaces only one of the same model, rows and grid, from no more samples."""
    _, first = next(iter(models.values()))
    common = manifest.attributes_of(
        exact=False, several=several, grid=first.grid.to_records(), data_fingerprint=first.data_fingerprint
    )
    wanted = {
        name: manifest.attributes_of(
            classes=inputs.classes,
            reject_label=inputs.reject_label,
            model_fingerprint=prepared.source_fingerprint,
        )
        for name, (prepared, inputs) in models.items()
    }
    authors = {name: Author(*model) for name, model in models.items()}
    with ExitStack() as stack:
        _read(folder)  # Refuses any other folder before a lease is put into it.
        held = None if read_only else stack.enter_context(lease.held(folder))
        stored = _read(folder) or common | {"estimates": {}}
        manifest.require_same(folder, stored, common)
        if stored["several"] != several:
            raise manifest.refusal(folder, "several models" if stored["several"] else "a single model")
        for name, entry in stored["estimates"].items():
            if (own := name if several else next(iter(models))) in models:
                manifest.require_same(folder, stored | entry, common | wanted[own])
                with _reading(folder):
                    is_same = _is_of(authors[own], *models[own], entry)
                if not is_same:
                    raise manifest.refusal(folder, "another model, or one run by another engine")
                if entry["estimate"]["samples"] > options.samples:
                    raise manifest.refusal(folder, f"more samples ({entry['estimate']['samples']:,})")
        yield EstimateStore(folder, stored, wanted, authors, held, options.details)


def _is_of(author: Author, prepared: PreparedModel, inputs: ReportInputs, entry: manifest.Attributes) -> bool:
    """Whether a stored estimate is this model's. It has no labels that could settle a doubt."""
    if (record := record_in(entry)) is not None:
        return author.match(record, entry["model_fingerprint"]) in (Match.SAME, Match.LIKELY)
    if entry["model_fingerprint"] != prepared.source_fingerprint:
        return False
    counts = entry["estimate"]["figures"]["counts"]
    if prepared.lowered is not None or counts is None or inputs.training is None:
        return True
    found = criterion.count_classes(inputs.training, [0] * len(inputs.classes))
    return [each["covered_cells"] for each in counts] == [each.covered_cells for each in found]


def stored_estimates(folder: Location) -> tuple[dict[str, tuple[ReportInputs, Estimate]], bool]:
    """Each model's estimate, and whether the store is one of several models. Empty for any other folder."""
    if not (folder / FILE).exists() or (stored := _read(folder)) is None:
        return {}, False
    with _reading(folder):
        return {name: _restored(stored, entry) for name, entry in stored["estimates"].items()}, stored[
            "several"
        ]


def _restored(stored: manifest.Attributes, entry: manifest.Attributes) -> tuple[ReportInputs, Estimate]:
    grid, classes = Grid.from_records(stored["grid"]), tuple(entry["classes"])
    details = schema.checked_details(entry["details"], grid, len(classes))
    bare = ReportInputs(
        grid,
        classes,
        entry["reject_label"],
        None,
        None,
        (),
        data_fingerprint=stored["data_fingerprint"],
        details=lambda: details,
    )
    inputs, estimate = bare.with_context(entry), msgspec.convert(_decoded(entry["estimate"]), Estimate)
    schema.check_inputs(inputs)
    _check_figures(estimate.figures, len(classes), grid.cells)
    return noted_if_unverified(inputs, record_in(entry), [estimate.engine]), estimate


def _check_figures(figures: EstimatedCounts, classes: int, cells: int) -> None:
    sizes = [*figures.regions, figures.accepted]
    schema.require(len(figures.regions) == classes and 0 <= figures.unseen_cells <= cells)
    schema.require(all(0 <= end <= cells for size in sizes for end in (size.low, size.value, size.high)))
    schema.require(all(end is None or end >= 0 for end in figures.ends.values()))
    if figures.counts is None or figures.any_class is None:
        schema.require(figures.counts is figures.any_class is None)
        return
    for counts, size in zip([*figures.counts, figures.any_class], sizes, strict=True):
        # msgspec lets a field be left out if it has a default.
        schema.require(vars(counts) == asdict(counts) and counts.region_cells == size.value)
        schema.require(
            0 <= counts.covered_cells <= min(counts.training_cells, size.low, size.value, size.high)
        )


def _read(folder: Location) -> manifest.Attributes | None:
    if manifest.is_vacant(folder):
        return None
    if not (folder / FILE).exists():
        manifest.read_attributes(folder)
        raise InputError(
            f"{folder} holds an exact scan, which an estimate never replaces. Choose another path."
        )
    content = (folder / FILE).read() or b""
    with _reading(folder):
        stored = manifest.unsealed(json.loads(content))
    manifest.refuse_newer(folder, stored.get("format_version"))
    with _reading(folder):
        schema.check_attributes(stored)
    return stored


@contextmanager
def _reading(folder: Location) -> Iterator[None]:
    try:
        yield
    except schema.FAULTS:
        raise InputError(f"{folder / FILE} is damaged or was edited. Delete it and estimate again.") from None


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
