"""Reports as text. Users' names are never read as markup or terminal codes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from edcap_dist.report import tables

if TYPE_CHECKING:
    from edcap_dist.report.report import Report


def literal(value: Any) -> str:
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(value)
    )


def report(scan: "Report", name: str) -> str:
    body = [table(tables.by_class(scan)), repr(scan.verdict)] if scan.finished else [tables.progress(scan)]
    return "\n".join([f"{literal(name)}: {tables.title(scan)}", *body, *map(literal, scan.notes)])


def comparison(scans: Mapping[str, "Report"]) -> str:
    parts, models = [report(scan, name) for name, scan in scans.items()], tables.by_model(scans)
    return "\n\n".join(parts if models is None else [*parts, table(models)])


def table(figures: tables.TextTable) -> str:
    headings, *rows = aligned([figures.headings, *([literal(cell) for cell in row] for row in figures.rows)])
    rule = "-|-".join("-" * cell_len(heading) for heading in headings)
    lines = [" | ".join(headings), rule, *(" | ".join(row).rstrip() for row in rows)]
    return "\n".join([*lines, *map(literal, figures.notes)])


def aligned(lines: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each column at one width on a terminal: the first to the left, and the others to the right."""
    widths = [max(3, *map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        room = " " * (widths[column] - cell_len(cell))
        return room + cell if column else cell + room

    return [[padded(*each) for each in enumerate(line)] for line in lines]
