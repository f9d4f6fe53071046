"""Tables of results as text and as Markdown, with the spread over a job's splits."""

import re
from typing import Any

import pandas as pd

from edcap_dist.report.tables import TextTable
from edcap_dist.report.text import aligned, literal

_KEYS = ("cells", "model", "epsilon", "threshold", "class")
_PERCENTAGES = ("correct", "rejected", "incorrect", "no_start", "accepted_share")
_MARKUP = re.compile(r"[\\`*|<>\[\]&~]|\b_|_\b")


def figures(table: pd.DataFrame) -> TextTable:
    """Where there are several splits, a figure is its median and then its 5th and 95th percentiles."""
    keys = [name for name in _KEYS if name in table]
    others = [name for name in table if name not in (*keys, "split")]
    headings = [name.replace("_", " ") + " %" * (name in _PERCENTAGES) for name in (*keys, *others)]
    lines = [
        [*map(_key, key), *(_spread(name, group[name]) for name in others)]
        for key, group in table.groupby(keys, sort=False, dropna=False)
    ]
    return TextTable(headings, lines)


def markdown(table: pd.DataFrame) -> str:
    shown, keys = figures(table), sum(name in table for name in _KEYS)
    rows = [[*(_MARKUP.sub(r"\\\g<0>", cell) for cell in row[:keys]), *row[keys:]] for row in shown.rows]
    headings, *lines = aligned([shown.headings, *rows])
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
