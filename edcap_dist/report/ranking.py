"""Ranks models by Excess, but only those that can be compared. docs/ranks.md has the rules."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from edcap_dist.core.values import listed
from edcap_dist.report.measures import ROUGH, Measures

Interval = tuple[Fraction, Fraction]

_LEAST_RECALL = 0.5
# Recalls are comparable within two standard errors, but always within the first and never beyond the second.
_NARROWEST_GAP, _WIDEST_GAP = 0.02, 0.05
_WIDEST_CLASS_GAP = 0.5


class Reason(NamedTuple):
    """Why a model has no rank."""

    brief: str  # for a cell of a table
    explanation: str = ""


class Ranking:
    """The order of some models by Excess. Each model is either in `ranks` or in `unranked`."""

    def __init__(self, reports: Mapping[str, Measures]) -> None:
        reasons = {name: _why_meaningless(report) for name, report in reports.items()}
        # The models whose Excess describes their regions, whatever their recall.
        self.measured = [name for name, reason in reasons.items() if reason is None]
        reasons |= {name: _why_untested(reports[name]) for name in self.measured}
        if tested := [name for name, reason in reasons.items() if reason is None]:
            best = max(tested, key=lambda name: (len(reports[name].classes), reports[name].recall or 0))
            reasons |= {name: _why_incomparable(reports[name], reports[best], best) for name in tested}
        intervals = {name: _interval(reports[name]) for name, reason in reasons.items() if reason is None}
        self.ranks: dict[str, int] = {}
        for name, (low, high) in intervals.items():
            ahead = sum(other < low for _, other in intervals.values())
            behind = sum(other > high for other, _ in intervals.values())
            if high > ROUGH * low and not 0 < ahead + behind == len(intervals) - 1:
                reasons[name] = _unresolved(reports[name])
            else:
                self.ranks[name] = 1 + ahead
        self.unranked = {name: reason for name, reason in reasons.items() if reason}

    def shown(self, name: str) -> str:
        if name in self.unranked:
            return self.unranked[name].brief
        return f"{self.ranks[name]}" + " (tied)" * (list(self.ranks.values()).count(self.ranks[name]) > 1)

    @property
    def notes(self) -> list[str]:
        """A sentence for each reason that the models' own verdicts do not explain."""
        names: dict[str, list[str]] = {}
        for name, reason in self.unranked.items():
            names.setdefault(reason.explanation, []).append(name)
        return [f"No rank for {listed(each)}: {text}" for text, each in names.items() if text]


def _why_meaningless(report: Measures) -> Reason | None:
    if not report.finished or report.excess_interval is None:
        return Reason("has no Excess")
    if report.never_rejects:
        return Reason("never rejects")
    recall = report.inputs.checks.training_recall if report.recall is None else report.recall
    if recall is not None and recall < _LEAST_RECALL:
        has_no_cell = report.is_carried and not report.acceptance.high
        return Reason("rejects every cell" if has_no_cell else "loses most real rows")
    if not report.is_carried:
        return Reason("grid too coarse")
    return Reason("accepts far more off the centres") if report.acceptance.is_understated else None


def _why_untested(report: Measures) -> Reason | None:
    advice = "a model can buy any Excess by rejecting new rows."
    return Reason("no held-out recall", f"{advice} {report.recall_flaw}") if report.recall_flaw else None


def _why_incomparable(report: Measures, best: Measures, name: str) -> Reason | None:
    own, other = report.inputs.held_out, best.inputs.held_out
    assert own and other and report.recall is not None and best.recall is not None
    if own.fingerprint != other.fingerprint or set(report.classes) != set(best.classes):
        return Reason("other test rows or classes", f"the test rows or the classes are not those of {name}.")
    advice = "Excess compares only at a like recall, which a guard's `recall` sets."
    error = math.hypot(recall_error(report), recall_error(best))
    if round(best.recall - report.recall, 9) > min(max(2 * error, _NARROWEST_GAP), _WIDEST_GAP):
        figures = f"{report.recall:.2f}, against {best.recall:.2f} for {name}"
        return Reason("lower recall", f"held-out recall is {figures}. {advice}")
    theirs = dict(zip(best.classes, best.per_class["recall"], strict=True))
    for label, recall in zip(report.classes, report.per_class["recall"], strict=True):
        if theirs[label] - recall > _WIDEST_CLASS_GAP:
            figures = f"{recall:.2f}, against {theirs[label]:.2f} for {name}"
            return Reason("lower recall", f"held-out recall of class {label!r} is {figures}. {advice}")
    return None


def recall_error(report: Measures) -> float:
    """Of the recall, which is a mean over the classes."""
    recall, rows = report.per_class["recall"], report.per_class["test_rows"]
    return math.sqrt((recall * (1 - recall) / rows).sum()) / len(rows)


def _interval(report: Measures) -> Interval:
    """Where the cells' centres fall changes a count of n cells by up to about its root, however exact the scan."""
    assert report.excess_interval is not None
    low, high = report.excess_interval
    if low != high or all(axis.levels for axis in report.grid.axes):
        return low, high
    counts = (report.per_class[f"{name}_cells"].tolist() for name in ("region", "covered", "training"))
    variance = sum(
        Fraction(region - covered + 1, own**2) for region, covered, own in zip(*counts, strict=True)
    )
    # In whole numbers, since a count can pass the range of a float.
    top, bottom = Fraction(variance).as_integer_ratio()
    spread = Fraction(math.isqrt(top * bottom), bottom)
    return max(low - spread, Fraction(0)), high + spread


def _unresolved(report: Measures) -> Reason:
    unknown = "A region that small can still hold many foreign inputs, so compare the corrupted rows."
    if report.exact:
        return Reason(
            "too few cells", f"too few cells are accepted to measure Excess. Scan a finer grid. {unknown}"
        )
    return Reason(
        "too few hits",
        f"too few samples are accepted to measure Excess. Give more, or use fewer features. {unknown}",
    )
