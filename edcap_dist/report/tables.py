"""A report's figures as rows of text, for the terminal and for the page alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from edcap_dist.core.criterion import MEASURES
from edcap_dist.report.numbers import rounded, share, span
from edcap_dist.report.ranking import Ranking

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_HEADINGS = {
    "model": "model",
    "training_cells": "training cells",
    "region_cells": "region cells",
    "region_interval": "95% interval",
    "accepted_share": "accepts",
    "excess": "Excess",
    "excess_interval": "95% interval",
    **{name: name.capitalize() for name in MEASURES},
    "precision": "precision",
    "recall": "recall",
    "f_score": "F-score",
    "rank": "rank",
}
_OVERALL = (*MEASURES, "precision", "recall", "f_score")
_FORMATS = {"excess": ",.2f", "approx": ".3g"}


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[list[str]]  # each starts with its name
    notes: Sequence[str] = ()

    @staticmethod
    def of(
        prepared: str, rows: Sequence[tuple[Any, dict[str, str]]], leave_out: Sequence[str] = ()
    ) -> "TextTable":
        shown = [name for name in _HEADINGS if name not in leave_out and any(name in row for _, row in rows)]
        lines = [[str(label), *(row.get(name, "") for name in shown)] for label, row in rows]
        return TextTable([prepared, *(_HEADINGS[name] for name in shown)], lines)


def title(scan: "Report") -> str:
    kind = "" if scan.exact else f", ESTIMATE from {scan.scanned_cells:,} evaluations"
    return f"{scan.grid.describe()}, {scan.engine}{kind}" if scan.finished else scan.grid.describe()


def progress(scan: "Report") -> str:
    done = f"{1000 * scan.scanned_cells // scan.cells / 10}% is scanned, in {scan.shards:,} shards."
    return f"Running: {done}" if scan.running else f"Unfinished: {done} Run the scan again to continue."


def by_class(scan: "Report") -> TextTable:
    columns = {name: column.tolist() for name, column in scan.per_class.items()}
    rows = [
        (label, _cells({name: values[index] for name, values in columns.items()}))
        for index, label in enumerate(scan.classes)
    ]
    totals = [("overall", _overall(scan)), ("any class", _cells(scan.any_class))] if scan.any_class else []
    return TextTable.of("class", [*rows, *totals], leave_out=("excess_interval",))


def deficit_causes(scan: "Report") -> TextTable | None:
    if scan.deficit_causes is None or not scan.deficit_causes.any(axis=None):
        return None
    rows = [
        [str(label), *(f"{count:,}" for count in counts)]
        for label, *counts in scan.deficit_causes.itertuples()
    ]
    return TextTable(["class", "shared with the winner", "only the centre missed", "a row missed"], rows)


def by_model(scans: Mapping[str, "Report"]) -> TextTable | None:
    """None unless several are finished."""
    ranking = Ranking(scans)
    rows = [
        (name, summary(scan) | ({} if scan.excess is None else {"rank": ranking.shown(name)}))
        for name, scan in scans.items()
        if scan.finished
    ]
    prepared = "model" if all(scan.exact for scan in scans.values()) else "model (ESTIMATES)"
    return replace(TextTable.of(prepared, rows), notes=ranking.notes) if len(rows) > 1 else None


def summary(scan: "Report") -> dict[str, str]:
    return _overall(scan) | {"accepted_share": share(scan.reach.share)}


def _overall(scan: Any) -> dict[str, str]:
    row = {name: getattr(scan, name) for name in _OVERALL}
    if scan.exact or scan.excess_interval is None:
        return _cells(row)
    row |= {name: getattr(scan, name) for name in ("log10_excess", "log10_approx")}
    rough = scan.log10_excess_high - scan.log10_excess_low > 1
    cells = _cells(row | {"rough": rough}) | {"excess_interval": span(*scan.excess_interval)}
    return cells | {"excess": "none found"} if scan.excess_interval[1] and not scan.excess else cells


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    """A row's figures as text. Estimated ones show no more digits than they can bear."""
    cells = {name: _figure(name, row[name]) for name in _HEADINGS if row.get(name) is not None}
    mark, digits = ("~", 1) if row.get("rough") else ("", 3)
    for name in ("excess", "approx"):
        if not math.isnan(log := row.get(f"log10_{name}", math.nan)):
            cells[name] = mark + rounded(log, digits)
    if "region_low" in row:
        low, value, high = (row[f"region_{name}"] for name in ("low", "cells", "high"))
        cells["region_cells"] = mark + _count(value, digits)
        cells["region_interval"] = f"{_count(low)} to {_count(high)}"
    return cells


def _count(cells: int, digits: int = 3) -> str:
    return str(cells) if cells < 1000 else rounded(math.log10(cells), digits)


def _figure(name: str, value: Any) -> str:
    if name.endswith("_cells"):
        return f"{Decimal(value):,}"
    if math.isnan(value):
        return "undefined"
    return f"{value:{_FORMATS.get(name, '.3f')}}"
