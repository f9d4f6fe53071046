"""Counter-examples as a table, and as CSV that a spreadsheet cannot take for formulas."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.store.findings import MOST_EXAMPLES

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def table(report: "Report", count: int = MOST_EXAMPLES) -> pd.DataFrame:
    if not isinstance(count, Integral) or not 1 <= count <= MOST_EXAMPLES:
        raise InputError(f"A report has up to {MOST_EXAMPLES} counter-examples, so it cannot give {count!r}.")
    if report.details.spacing is None:
        raise InputError("Counter-examples are points far from the rows, and this scan had no rows.")
    features, classes = report.grid.names, report.classes
    lines = [
        [
            *each.values,
            classes[each.label],
            "far" if each.island is None else "island",
            each.distance,
            pd.NA if each.nearest_label is None else classes[each.nearest_label],
            *each.nearest,
        ]
        for each in report.details.examples[:count]
    ]
    ours = ["class", "kind", "distance", "nearest.class", *(f"nearest.{name}" for name in features)]
    return pd.DataFrame(lines, columns=_distinct([*features, *ours]))


def of_several(reports: Sequence["Report"]) -> pd.DataFrame:
    """One below the other, with a last column for the model."""
    parts = [table(report) for report in reports]
    column = _distinct([*parts[0], "model"])[-1]
    return pd.concat([part.assign(**{column: each.name}) for part, each in zip(parts, reports, strict=True)])


def as_csv(examples: pd.DataFrame) -> str:
    # Excel reads UTF-8 only after a byte order mark.
    return "\ufeff" + examples.map(_inert).rename(columns=_inert).to_csv(index=False, lineterminator="\r\n")


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_SIGNS) else value


def _distinct(names: list[str]) -> list[str]:
    """The features come first, so they keep their names."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
