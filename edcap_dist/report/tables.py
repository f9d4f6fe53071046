"""A report's tables, which the terminal and the page share, and the whole report as text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from edcap_dist.core.criterion import MEASURES
from edcap_dist.report.formatting import TextTable, few_digits, literal, odds, percent, rounded, span
from edcap_dist.report.measures import Measures
from edcap_dist.report.ranking import Ranking
from edcap_dist.report.rows import by_kind, grouped
from edcap_dist.report.unfinished import Progress
from edcap_dist.report.verdict import verdict_on
from edcap_dist.store.findings import Trial

_HEADINGS = {
    "model": "model",
    "training_cells": "training cells",
    "region_cells": "region cells",
    "region_interval": "95% interval",
    "accepted_share": "accepts",
    "corrupted_share": "of corrupted",
    "test_accepted": "of held-out",
    "excess": "Excess",
    "excess_interval": "95% interval",
    **{name: name.capitalize() for name in MEASURES},
    "precision": "precision",
    "recall": "recall",
    "f_score": "F-score",
    "rank": "rank",
}
_OVERALL = (*MEASURES, "precision", "recall", "f_score")
_FROM_CELLS = ("region_cells", "region_interval", "accepted_share", "excess_interval", *MEASURES)
_MOST_GROUPS = 5
_MOST_IN_FULL = 10**24
_FORMATS = {"excess": ",.2f", "approx": ".3g"}


def as_text(reports: Mapping[str, Measures], conclusion: Sequence[str] = ()) -> str:
    """Each report with its verdict, and then the conclusion and the table that compare several."""
    parts = []
    for name, report in reports.items():
        body = so_far(report.progress) if report.progress else _body(report)
        parts.append("\n".join([f"{literal(name)}: {title(report)}", *body, *map(literal, report.notes)]))
    compared = "\n".join(map(literal, conclusion)), str(by_model(reports) or "")
    return "\n\n".join(filter(None, [*parts, *compared]))


def _body(report: Measures) -> list[str]:
    verdict = verdict_on(report)
    shown = filter(None, [by_class(report), corruptions(report), rejections(report)])
    return [
        f"{verdict!r}\n",
        *(f"{each}\n" for each in shown),
        *(literal(each.text) for each in verdict.remarks),
    ]


def table_of(
    heading: str, rows: Sequence[tuple[Any, dict[str, str]]], leave_out: Sequence[str] = ()
) -> TextTable:
    """The table of these named rows, with a column for each figure that any of them has."""
    shown = [name for name in _HEADINGS if name not in leave_out and any(name in row for _, row in rows)]
    lines = [[str(label), *(row.get(name, "") for name in shown)] for label, row in rows]
    return TextTable([heading, *(_HEADINGS[name] for name in shown)], lines)


def title(report: Measures) -> str:
    kind = "" if report.exact else f", ESTIMATE from {report.scanned_cells:,} evaluations"
    return f"{report.grid.describe()}, {report.engine}{kind}" if report.finished else report.grid.describe()


def so_far(progress: Progress) -> list[str]:
    return [str(part) for part in (progress, progress.table) if part]


def by_class(report: Measures) -> TextTable:
    columns = {name: column.tolist() for name, column in report.per_class.items()}
    rows = [
        (label, _cells({name: values[index] for name, values in columns.items()}))
        for index, label in enumerate(report.classes)
    ]
    if report.any_class:
        rows += [("overall", _overall(report)), ("any class", _cells(report.any_class))]
    return table_of("class", rows, ("excess_interval", *(() if report.is_carried else _FROM_CELLS)))


def corruptions(report: Measures) -> TextTable | None:
    """None where the verdict says it all."""
    checks = report.inputs.checks
    kinds, cases = by_kind(checks), grouped(checks.corruptions)
    if not any(each.rejected for each in kinds.values()):
        return None
    lines = [
        {
            "corruption": kind,
            "rows": f"{each.rows:,}",
            "answered": percent(each.share),
            "raised": percent(each.raised / each.rows) if each.raised else "",
            "answered most often": worst_case(cases.get(kind, [])),
        }
        for kind, each in kinds.items()
    ]
    return TextTable.of(lines)


def worst_case(cases: Sequence[Trial]) -> str:
    worst = max(cases, key=lambda each: (each.share, each.rows), default=None)
    return (
        f"{worst.case} ({worst.accepted:,} of {worst.rows:,})"
        if worst and worst.case and worst.accepted
        else ""
    )


def rejections(report: Measures) -> TextTable | None:
    """The groups that are rejected most, if they stand out from the other held-out rows."""
    lines = [
        [f"{each.column} = {each.level}", f"{each.rows:,}", percent(each.rejected / each.rows)]
        for each in report.rejected_groups[:_MOST_GROUPS]
    ]
    return TextTable(["rejected most", "held-out rows", "rejected"], lines) if lines else None


def deficit_causes(report: Measures) -> TextTable | None:
    if report.deficit_causes is None or not report.deficit_causes.any(axis=None):
        return None
    causes = report.deficit_causes.itertuples()
    rows = [[str(label), *(f"{count:,}" for count in counts)] for label, *counts in causes]
    return TextTable(["class", "shared with the winner", "only the centre missed", "a row missed"], rows)


def by_model(reports: Mapping[str, Measures]) -> TextTable | None:
    """None unless several are finished."""
    ranking = Ranking(reports)
    rows = [
        (name, summary(report) | ({} if report.excess is None else {"rank": ranking.shown(name)}))
        for name, report in reports.items()
        if report.finished
    ]
    heading = "model" if all(report.exact for report in reports.values()) else "model (ESTIMATES)"
    return replace(table_of(heading, rows), notes=ranking.notes) if len(rows) > 1 else None


def summary(report: Measures) -> dict[str, str]:
    shares = {name: getattr(report, name) for name in ("corrupted_share", "test_accepted")}
    cells = _overall(report) | {"accepted_share": _accepted(report)}
    cells |= {name: percent(value) for name, value in shares.items() if value is not None}
    return {name: cell for name, cell in cells.items() if report.is_carried or name not in _FROM_CELLS}


def _accepted(report: Measures) -> str:
    acceptance = report.acceptance
    return f"under {odds(report.accepted_bound)}" if acceptance.is_rough else odds(acceptance.share)


def _overall(report: Any) -> dict[str, str]:
    row = {name: getattr(report, name) for name in _OVERALL}
    if report.exact or report.excess_interval is None:
        return _cells(row)
    row |= {name: getattr(report, name) for name in ("log10_excess", "log10_approx")}
    rough = report.log10_excess_high - report.log10_excess_low > 1
    cells = _cells(row | {"rough": rough}) | {"excess_interval": span(*report.excess_interval)}
    return cells | {"excess": "none found"} if report.excess_interval[1] and not report.excess else cells


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    """A row's figures as text. Estimated ones show no more digits than they can bear."""
    cells = {name: _figure(name, row[name]) for name in _HEADINGS if row.get(name) is not None}
    mark, digits = ("~", 1) if row.get("rough") else ("", 3)
    for name in ("excess", "approx"):
        if not math.isnan(log := row.get(f"log10_{name}", math.nan)):
            cells[name] = mark + rounded(log, digits)
    if "region_low" in row:
        low, value, high = (row[f"region_{name}"] for name in ("low", "cells", "high"))
        cells["region_cells"] = mark + few_digits(value, digits)
        cells["region_interval"] = f"{few_digits(low)} to {few_digits(high)}"
    return cells


def _figure(name: str, value: Any) -> str:
    if _MOST_IN_FULL < value < math.inf:
        return rounded(math.log10(value), 6)
    if name.endswith("_cells"):
        return f"{Decimal(value):,}"
    if math.isnan(value):
        return "undefined"
    return f"{value:{_FORMATS.get(name, '.3f')}}"
