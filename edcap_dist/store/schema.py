"""Checks that a store's records fit its grid and classes.

Their checksums catch damage. These catch what another program wrote wrongly, and raise ValueError.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edcap_dist.core.grid import Grid
from edcap_dist.core.options import Count
from edcap_dist.engines.base import MOST_CLASSES
from edcap_dist.store.findings import Details
from edcap_dist.store.inputs import ReportInputs

# What reading a malformed record can raise.
FAULTS = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError)
_MOST_ROWS = 2**32
_TEST_COUNTS = {"test_rows", "predicted_rows", "correct_rows"}


class _Store(Struct):
    grid: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    data_fingerprint: str | None


class _Model(Struct):
    classes: Annotated[list[Any], Meta(max_length=MOST_CLASSES)]
    reject_label: Any
    model_fingerprint: str


class _Scan(_Model):
    id: str
    name: str
    in_comparison: bool
    chunk: list[Count]
    has_labels: bool


class _Comparison(Struct):
    # A subgroup lies directly in the store.
    models: Annotated[dict[str, Annotated[str, Meta(pattern=r"\A[^./\0][^/\0]*\Z")]], Meta(min_length=1)]


class _Estimates(Struct):
    several: bool
    estimates: Annotated[dict[str, _Model], Meta(min_length=1)]


def check_attributes(attributes: dict[str, Any]) -> None:
    """Those of a scan, a comparison or a file of estimates."""
    grid = Grid.from_records(msgspec.convert(attributes, _Store).grid)
    if "estimates" in attributes or "models" in attributes:
        msgspec.convert(attributes, _Estimates if "estimates" in attributes else _Comparison)
    else:
        require(len(msgspec.convert(attributes, _Scan).chunk) == len(grid.axes))


def check_inputs(inputs: ReportInputs) -> None:
    classes, checks = len(inputs.classes), inputs.checks
    if held_out := inputs.held_out:
        require(
            held_out.counts.keys() == _TEST_COUNTS and 0 <= held_out.outside <= held_out.rows <= _MOST_ROWS
        )
        for counts in held_out.counts.values():
            require(len(counts) == classes and 0 <= min(counts) <= max(counts) <= held_out.rows)
    if checks.off_centre is not None:
        require(len(checks.off_centre) == classes + 1 and min(checks.off_centre) >= 0)
    if checks.deficit_causes:
        for counts in msgspec.structs.astuple(checks.deficit_causes):
            require(len(counts) == classes and 0 <= min(counts) <= max(counts) <= _MOST_ROWS)
    if training := inputs.training:
        require(training.indices.shape[1] in (1, len(inputs.grid.axes)))
        require(training.owners.max() < classes and training.labels.max() <= classes)


def checked_details(stored: Any, grid: Grid, classes: int) -> Details | None:
    if (details := msgspec.convert(stored, Details | None)) is not None:
        labels = [each.label for each in (*details.examples, *details.volumes, *details.islands)]
        labels += [each.nearest_label or 0 for each in details.examples]
        require(all(0 <= label < classes for label in labels))
        require(all(0 <= feature < len(grid.axes) for feature in details.features))
        require(all(len(each.values) == len(each.nearest) == len(grid.axes) for each in details.examples))
    return details


def require(holds: bool) -> None:
    if not holds:
        raise ValueError("the record does not fit the store")
