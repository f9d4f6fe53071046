"""Names, numbers and tables as text. Users' names are never read as markup or terminal codes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import pandas as pd
from rich.cells import cell_len

from edcap_dist.core.criterion import log10
from edcap_dist.core.grid import Grid
from edcap_dist.core.values import listed

_KEYS = ("cells", "model", "epsilon", "threshold", "class")
_PERCENTAGES = ["correct", "rejected", "incorrect", "no_start", "accepted_share"]
_PERCENTAGES += ["clean_rejected", "clean_incorrect"]
_SMALL, _COMBINATIONS = Fraction(1, 100), "combinations of the columns' values"
_MARKUP = re.compile(r"[\\`*|<>\[\]&~]|\b_|_\b")


def rounded(log: float, digits: int = 3) -> str:
    """A few digits of a number of any size, given its logarithm to base 10."""
    if not math.isfinite(log):
        return "0" if log < 0 else "undefined"
    number = Context(prec=digits).power(10, Decimal(log))
    return f"{number:,f}" if -4 <= log < 7 else f"{number:e}"


def few_digits(cells: int, digits: int = 3) -> str:
    return str(cells) if cells < 1000 else rounded(math.log10(cells), digits)


def span(low: Fraction, high: Fraction) -> str:
    """One number, where both ends look the same."""
    if low == high and 100 <= low < 10**12:
        return f"{round(low):,}"
    return " to ".join(dict.fromkeys(rounded(log10(end)) for end in (low, high)))


def share(part: Fraction | float) -> str:
    if part > 0.999 and part != 1:
        return "over 99.9%"
    return f"{100 * float(part):.3g}%" if part >= 1e-6 or not part else rounded(log10(Fraction(part)))


def percent(part: float) -> str:
    """A share of some rows, in the two digits that they can bear. Only all of them are 100%."""
    return share(part) if part > 0.99 else f"{100 * part:.2g}%"


def odds(part: Fraction, like: Fraction | None = None) -> str:
    """A small share as "1 in 40,000". The ends of an interval are written like the share between them."""
    return f"1 in {rounded(-log10(part), 2)}" if part and (like or part) < _SMALL else share(part)


def portion(part: Fraction, grid: Grid) -> str:
    """A share of the grid's cells, with what it is a share of."""
    if 0 < part < _SMALL:
        return f"{odds(part)} {_COMBINATIONS if grid.has_edges else 'points of the box'}"
    return f"{share(part)} of {f'all {_COMBINATIONS}' if grid.has_edges else 'the box'}"


def literal(value: Any) -> str:
    """The value as text, with escapes in place of what cannot be printed."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


def named(labels: list[Any]) -> str:
    return f"class {labels[0]!r}" if len(labels) == 1 else f"the classes {listed(map(repr, labels))}"


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text already. `str` lays it out for a terminal."""

    headings: list[str]
    rows: list[list[str]]  # each starts with its name
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, lines: Sequence[dict[str, str]]) -> "TextTable":
        """From cells by heading, without the columns that are empty."""
        headings = [name for name in lines[0] if any(line[name] for line in lines)]
        return cls(headings, [[line[name] for name in headings] for line in lines])

    def __str__(self) -> str:
        headings, *rows = _aligned([self.headings, *([literal(cell) for cell in row] for row in self.rows)])
        rule = "-|-".join("-" * cell_len(heading) for heading in headings)
        lines = [" | ".join(headings), rule, *(" | ".join(row).rstrip() for row in rows)]
        return "\n".join([*lines, *map(literal, self.notes)])


def _aligned(lines: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each column at one width on a terminal: the first to the left, and the others to the right."""
    widths = [max(3, *map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        room = " " * (widths[column] - cell_len(cell))
        return room + cell if column else cell + room

    return [[padded(*each) for each in enumerate(line)] for line in lines]


def summarised(table: pd.DataFrame) -> TextTable:
    """A table of results as text. Over several splits, a figure is its median and its 5th and 95th percentiles."""
    keys = [name for name in _KEYS if name in table]
    others = [name for name in table if name not in (*keys, "split")]
    headings = [name.replace("_", " ") + " %" * (name in _PERCENTAGES) for name in (*keys, *others)]
    lines = [
        [*map(_key, key), *(_spread(name, group[name]) for name in others)]
        for key, group in table.groupby(keys, sort=False, dropna=False)
    ]
    return TextTable(headings, lines)


def markdown(table: pd.DataFrame) -> str:
    shown, keys = summarised(table), sum(name in table for name in _KEYS)
    rows = [[*(_MARKUP.sub(r"\\\g<0>", cell) for cell in row[:keys]), *row[keys:]] for row in shown.rows]
    headings, *lines = _aligned([shown.headings, *rows])
    rule = ["-" * (len(heading) - 1) + (":" if column else "-") for column, heading in enumerate(headings)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *lines))


def _key(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.10g}" if isinstance(value, float) else literal(value)


def _spread(name: str, values: pd.Series) -> str:
    known = values.dropna().astype(float) * (100 if name in _PERCENTAGES else 1)
    if known.empty:
        return "undefined"
    whole = values.dtype.kind in "iu"
    middle, low, high = (_number(each, whole) for each in known.quantile([0.5, 0.05, 0.95]))
    missing = f" ({len(values) - len(known)} undefined)" * (len(known) < len(values))
    return (middle if low == high else f"{middle} [{low}, {high}]") + missing


def _number(value: float, whole: bool) -> str:
    if value >= 1e12 or 0 < value < 0.01:
        return f"{value:.2g}"
    return f"{value:,.{0 if whole or value >= 1000 else 2}f}"
