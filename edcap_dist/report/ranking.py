"""Ranks models by Excess, but only those whose Excess means something."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_LEAST_RECALL = 0.5


def ranks(reports: Mapping[str, "Report"]) -> dict[str, int]:
    """A model's rank is 1 and the number that are certainly lower, so estimates that overlap share one."""
    intervals = {
        name: interval
        for name, report in reports.items()
        if (interval := report.excess_interval) and _why_unranked(report) is None
    }
    return {
        name: 1 + sum(high < low for _, high in intervals.values()) for name, (low, _) in intervals.items()
    }


def ranks_or_reasons(reports: Mapping[str, "Report"]) -> dict[str, str]:
    ranked = ranks(reports)
    return {name: str(ranked.get(name) or _why_unranked(report)) for name, report in reports.items()}


def _why_unranked(report: "Report") -> str | None:
    if not report.finished or report.excess_interval is None:
        return "has no Excess"
    if report.never_rejects:
        return "never rejects"
    if not report.reach.high:
        return "rejects every cell"
    recall = report.evidence.checks.training_recall if report.recall is None else report.recall
    if recall is not None and recall < _LEAST_RECALL:
        return "loses most real rows"
    return "accepts far more off the centres" if report.reach.is_understated else None
