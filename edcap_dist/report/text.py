"""Reports as text. Users' names are never read as markup or terminal codes."""

import io
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from edcap_dist.criterion import MEASURES

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_HEADINGS = {
    "training_cells": "training cells",
    "region_cells": "region cells",
    "accepted_share": "accepts",
    **{name: name.capitalize() for name in MEASURES},
    "precision": "precision",
    "recall": "recall",
    "f_score": "F-score",
}
_OVERALL = (*MEASURES, "precision", "recall", "f_score")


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
    if not scan.finished:
        share = f"{math.floor(1000 * scan.scanned_cells / scan.cells) / 10}%"
        return Text(
            f"{title}\nUnfinished: {share} is scanned, in {scan.shards:,} shards. Run the scan again to continue."
        )
    rows = list(zip(scan.classes, scan.per_class.to_dict("records"), strict=True))
    overall = {name: getattr(scan, name) for name in _OVERALL}
    summary = [("overall", overall), ("any class", scan.any_class)] if scan.any_class else []
    accepted = (
        f"Accepts {_share(scan.accepted_share or 0)} of the box and rejects {scan.rejected_cells:,} cells."
    )
    verdict = (
        accepted if scan.rejected_cells else "Never rejects: every cell of the box belongs to some class."
    )
    lines = (Text(literal(line)) for line in (verdict, *scan.notes))
    return Group(Text(f"{title}, {scan.engine}"), _table("class", rows, summary), *lines)


def comparison(scans: Mapping[str, "Report"]) -> RenderableType:
    parts = [part for scan in scans.values() for part in (report(scan), Text())]
    rows = [
        (name, {figure: getattr(scan, figure) for figure in ("accepted_share", *_OVERALL)})
        for name, scan in scans.items()
        if scan.finished
    ]
    return Group(*parts, _table("model", rows)) if len(rows) > 1 else Group(*parts[:-1])


def _table(subject: str, *sections: Iterable[tuple[Any, Any]]) -> Table:
    filled = [rows for section in sections if (rows := list(section))]
    shown = [
        name for name in _HEADINGS if any(row.get(name) is not None for rows in filled for _, row in rows)
    ]
    table = Table(subject, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for name in shown:
        table.add_column(_HEADINGS[name], justify="right")
    for label, row in (entry for rows in filled for entry in rows):
        table.add_row(Text(literal(label)), *(_figure(name, row.get(name)) for name in shown))
    return table


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "undefined"
    if name.endswith("_cells"):
        return f"{value:,}"
    if name == "accepted_share":
        return _share(value)
    return {"excess": f"{value:,.2f}", "approx": f"{value:.3g}"}.get(name, f"{value:.3f}")


def _share(share: float) -> str:
    return f"{100 * share:.3g}%" if share <= 0.999 or share == 1 else "over 99.9%"
