"""Reports as text. Users' names are never read as markup or terminal codes."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from edcap_dist.report import tables

if TYPE_CHECKING:
    from edcap_dist.report.report import Report


def literal(value: Any) -> str:
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(value)
    )


def plain(renderable: RenderableType) -> str:
    output = io.StringIO()
    # Wide enough that no figure is ever cut short; a narrow terminal wraps the line instead.
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def report(scan: "Report", name: str) -> RenderableType:
    title, notes = (
        Text(f"{literal(name)}: {tables.title(scan)}"),
        [Text(literal(note)) for note in scan.notes],
    )
    if not scan.finished:
        return Group(title, Text(tables.progress(scan)), *notes)
    return Group(title, table(tables.by_class(scan)), Text(repr(scan.verdict)), *notes)


def comparison(scans: Mapping[str, "Report"]) -> RenderableType:
    parts = [part for name, scan in scans.items() for part in (report(scan, name), Text())]
    return Group(*parts, table(models)) if (models := tables.by_model(scans)) else Group(*parts[:-1])


def table(figures: tables.Figures) -> Table:
    shown = Table(figures.headings[0], box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for heading in figures.headings[1:]:
        shown.add_column(heading, justify="right")
    for row in figures.rows:
        shown.add_row(*(Text(literal(cell)) for cell in row))
    return shown
