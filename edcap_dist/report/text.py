"""Reports as text. Users' names are never read as markup or terminal codes."""

import io
import math
from collections.abc import Mapping, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from edcap_dist.criterion import MEASURES, log10

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_HEADINGS = {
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
}
_OVERALL = (*MEASURES, "precision", "recall", "f_score")
_FORMATS = {"excess": ",.2f", "approx": ".3g"}


def literal(value: Any) -> str:
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(value)
    )


def plain(renderable: RenderableType) -> str:
    output = io.StringIO()
    # Wide enough that no figure is ever cut short; a narrow terminal wraps the line instead.
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def report(scan: "Report") -> RenderableType:
    title = f"{literal(scan.name)}: {scan.grid.describe()}"
    notes = [Text(literal(note)) for note in scan.notes]
    if not scan.finished:
        done = f"{1000 * scan.scanned_cells // scan.cells / 10}% is scanned, in {scan.shards:,} shards."
        state = f"Running: {done}" if scan.running else f"Unfinished: {done} Run the scan again to continue."
        return Group(Text(f"{title}\n{state}"), *notes)
    columns = {name: column.tolist() for name, column in scan.per_class.items()}
    rows = [
        (label, _cells({name: values[index] for name, values in columns.items()}))
        for index, label in enumerate(scan.classes)
    ]
    summary = [("overall", _overall(scan)), ("any class", _cells(scan.any_class))] if scan.any_class else []
    table = _table("class", [*rows, *summary], leave_out=("excess_interval",))
    lines = _exact_verdict(scan) if scan.exact else _estimated_verdict(scan)
    kind = "" if scan.exact else f", ESTIMATE from {scan.scanned_cells:,} evaluations"
    return Group(Text(f"{title}, {scan.engine}{kind}"), table, *map(Text, lines), *notes)


def comparison(scans: Mapping[str, "Report"]) -> RenderableType:
    parts = [part for scan in scans.values() for part in (report(scan), Text())]
    rows = [
        (name, _overall(scan) | {"accepted_share": share(_accepted(scan, scan.rejected_cells))})
        for name, scan in scans.items()
        if scan.rejected_cells is not None
    ]
    subject = "model" if all(scan.exact for scan in scans.values()) else "model (ESTIMATES)"
    return Group(*parts, _table(subject, rows)) if len(rows) > 1 else Group(*parts[:-1])


def rounded(log: float, digits: int = 3) -> str:
    """A few digits of a number of any size, given its logarithm to base 10."""
    if not math.isfinite(log):
        return "0" if log < 0 else "undefined"
    number = Context(prec=digits).power(10, Decimal(log))
    return f"{number:,f}" if -4 <= log < 7 else f"{number:e}"


def share(part: Fraction) -> str:
    if part > 0.999 and part != 1:
        return "over 99.9%"
    return f"{100 * float(part):.3g}%" if part >= 1e-6 or not part else rounded(log10(part))


def _exact_verdict(scan: "Report") -> list[str]:
    if not scan.rejected_cells:
        return ["Never rejects: every cell of the box belongs to some class."]
    accepted = share(_accepted(scan, scan.rejected_cells))
    return [f"Accepts {accepted} of the box and rejects {scan.rejected_cells:,} cells."]


def _estimated_verdict(scan: Any) -> list[str]:
    low, value, high = (
        share(_accepted(scan, cells))
        for cells in (scan.rejected_high, scan.rejected_cells, scan.rejected_low)
    )
    lines = [f"Accepts {value} of the box ({low} to {high})."]
    if not scan.rejected_cells:
        lines = ["Rejects none of the cells that were evaluated."]
    if scan.any_class:
        excess, approx = (_interval(scan, name) for name in ("excess", "approx"))
        lines += [f"Overall Excess is {excess}, and Approx {approx}. Deficit, Coating and Pref are exact."]
    return lines


def _accepted(scan: "Report", rejected_cells: int) -> Fraction:
    return Fraction(scan.cells - rejected_cells, scan.cells)


def _interval(scan: "Report", name: str) -> str:
    low, high = (rounded(getattr(scan, f"log10_{name}_{end}")) for end in ("low", "high"))
    return low if low == high else f"{low} to {high}"


def _overall(scan: Any) -> dict[str, str]:
    row = {name: getattr(scan, name) for name in _OVERALL}
    if scan.exact or scan.excess is None:
        return _cells(row)
    row |= {name: getattr(scan, name) for name in ("log10_excess", "log10_approx")}
    rough = scan.log10_excess_high - scan.log10_excess_low > 1
    return _cells(row | {"rough": rough}) | {"excess_interval": _interval(scan, "excess")}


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


def _table(subject: str, rows: Sequence[tuple[Any, dict[str, str]]], leave_out: Sequence[str] = ()) -> Table:
    shown = [name for name in _HEADINGS if name not in leave_out and any(name in row for _, row in rows)]
    table = Table(subject, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for name in shown:
        table.add_column(_HEADINGS[name], justify="right")
    for label, row in rows:
        table.add_row(Text(literal(label)), *(row.get(name, "") for name in shown))
    return table


def _count(cells: int, digits: int = 3) -> str:
    return str(cells) if cells < 1000 else rounded(math.log10(cells), digits)


def _figure(name: str, value: Any) -> str:
    if name.endswith("_cells"):
        return f"{Decimal(value):,}"
    if math.isnan(value):
        return "undefined"
    return f"{value:{_FORMATS.get(name, '.3f')}}"
