"""The sentences that open a verdict: what the model accepts, what that costs on real rows, and what to do next."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from edcap_dist.core.values import counted, quoted
from edcap_dist.report.formatting import named, odds, percent, portion, share
from edcap_dist.report.measures import LOOSEST_BASELINE, Measures
from edcap_dist.report.rows import by_kind, poor_agreement
from edcap_dist.store.findings import MISSING, OUTLIERS, UNSEEN, Group

NEXT = "next"
# What each kind of corrupted row has.
FAULTS = {
    "shuffled": "shuffled columns",
    "bad join": "a bad join",
    "one cell": "one value redrawn",
    "unit": "a wrong unit",
    "sentinel": "a sentinel such as -999",
    "swap": "two values swapped",
    "missing": "a missing value",
    "unseen level": "an unseen level",
}
# Two of the three sentinels can lie within a column's range.
_MANY = {"sentinel": 0.7, OUTLIERS: 0.5}
_MANY_CORRUPTED, _MANY_REJECTED = 0.4, 0.2
_GUARD = "put it behind a guard (ed.Guard, or the command guard)"


class Finding(NamedTuple):
    """One statement of a verdict."""

    topic: str
    warning: bool
    text: str


def summary(report: Measures) -> Iterator[Finding]:
    yield _acceptance(report)
    yield from _corruptions(report)
    yield from _cost(report)
    yield Finding(NEXT, False, f"Next, {_next_step(report)}.")


def coarse_grid(report: Measures) -> Finding:
    text = (
        f"This grid cannot carry the model: {poor_agreement(report.inputs.checks)},"
        " so the accepted share and the five measures are left out."
    )
    return Finding("coarse-grid", True, text)


def _acceptance(report: Measures) -> Finding:
    acceptance = report.acceptance
    if report.never_rejects and (report.is_carried or not was_seen_rejecting(report)):
        return Finding("never-rejects", True, _never_rejects(report))
    if not report.is_carried:
        return coarse_grid(report)
    if not acceptance.high:
        has_recall = report.recall is not None and not report.recall_flaw
        recall = f", at a held-out recall of {report.recall:.2f}" if has_recall else ""
        merit = ", so its Excess of 0 is no merit" * bool(report.excess_interval)
        return Finding("rejects-all", True, f"Rejects every cell{recall}{merit}.")
    if acceptance.is_rough:
        return Finding("acceptance", False, f"Accepts at most {portion(report.accepted_bound, report.grid)}.")
    low, high = (odds(end, acceptance.share) for end in (acceptance.low, acceptance.high))
    interval = "" if low == high else f" (95% interval: {low} to {high})"
    return Finding("acceptance", False, f"Accepts {portion(acceptance.share, report.grid)}{interval}.")


def _never_rejects(report: Measures) -> str:
    checks, is_box = report.inputs.checks, not report.grid.has_edges
    whole = "the whole box" if is_box else "every combination of the columns' values"
    text = f"Never rejects: it accepts {whole}"
    if not report.exact and checks.off_centre is not None:
        text, is_box = "Rejects none of the cells that were evaluated", False
    elif was_seen_rejecting(report):
        text, is_box = "Rejects none of the cells", False
    if report.is_carried and len(report.classes) > 1:
        regions = dict(zip(report.classes, report.per_class["region_cells"].tolist(), strict=True))
        largest = max(regions, key=regions.__getitem__)
        # Estimated sizes need not add up to the grid.
        part = Fraction(regions[largest], max(1, sum(regions.values())))
        text += f", and gives {share(part)} of {'it' if is_box else 'them'} to {named([largest])}"
    if sure := checks.confidence:
        text += f"; its median confidence on such nonsense is {sure.random_points:.2f}"
        text += "" if sure.real_rows is None else f", against {sure.real_rows:.2f} on real rows"
    return f"{text}."


def was_seen_rejecting(report: Measures) -> bool:
    acceptance, kinds = report.acceptance, by_kind(report.inputs.checks).values()
    return (
        acceptance.accepted_points < acceptance.points
        or report.test_accepted not in (None, 1)
        or any(each.rejected for each in kinds)
    )


def _corruptions(report: Measures) -> Iterator[Finding]:
    kinds, parts = by_kind(report.inputs.checks), []
    given = kinds.pop(OUTLIERS, None)
    if kinds:
        worst = sorted(kinds.values(), key=lambda each: -each.share)[:2]
        raises = any(each.raised for each in kinds.values())
        if not any(each.rejected for each in kinds.values()) and worst[0].accepted:
            example = kinds.get("sentinel", worst[0])
            even = f", even with {FAULTS.get(example.kind, example.kind)}" * (example.share == 1)
            parts.append(f"every corrupted row{' on which it does not raise an error' * raises}{even}")
        else:
            often = [
                f"{FAULTS.get(each.kind, each.kind)} ({percent(each.share)})"
                for each in worst
                if each.accepted
            ]
            most = f", most often those with {' or '.join(often)}" * bool(often)
            parts.append(f"{percent(report.corrupted_share or 0)} of corrupted rows{most}")
    if given:
        parts.append(f"{percent(given.share)} of your {counted(given.rows, 'outlier')}")
    if parts:
        warning = not report.never_rejects and any(_accepts_many(report, kind) for kind in _MANY)
        yield Finding("corruptions", warning, f"It answers {', and '.join(parts)}.")


def _accepts_many(report: Measures, kind: str) -> bool:
    trial = by_kind(report.inputs.checks).get(kind)
    return trial is not None and trial.share > _MANY[kind]


def _cost(report: Measures) -> Iterator[Finding]:
    accepted, accuracy = report.test_accepted, report.accepted_accuracy
    rows = "test rows" if report.recall_flaw else "held-out rows"
    if accepted == 1:
        yield Finding(
            "cost", False, f"It answers all {rows}, and is right on {percent(accuracy or 0)} of them."
        )
    elif accepted is not None:
        text = f"It rejects {percent(1 - accepted)} of the {rows}"
        for group in report.rejected_groups[:1]:
            text += (
                f", but {percent(group.rejected / group.rows)} of the {group.rows:,} with {_described(group)}"
            )
        if accuracy is not None and len(report.classes) > 1:
            text += f", and is right on {percent(accuracy)} of those that it answers"
        yield Finding("cost", 1 - accepted > _MANY_REJECTED, f"{text}.")
    elif report.recall is not None:
        yield Finding("cost", False, f"Its recall on the {rows} is {report.recall:.2f}.")
    elif (own := report.inputs.checks.training_recall) is not None:
        text = f"It is right on {share(own)} of its training rows, but without held-out rows its cost is unknown."
        yield Finding("no-recall", not report.never_rejects, text)


def _described(group: Group) -> str:
    special = {MISSING: f"no value in {group.column}", UNSEEN: f"an unseen level in {group.column}"}
    return special.get(str(group.level), f"{group.column} = {quoted(group.level)}")


def _next_step(report: Measures) -> str:
    accepted = report.test_accepted
    if report.never_rejects and not was_seen_rejecting(report):
        return f"{_GUARD}, and audit that"
    if not report.is_carried:
        if report.grid.is_quantile:
            return "scan a grid with more cells, or judge the model by the corrupted rows alone"
        return 'scan a grid that is cut at quantiles (spacing="quantile", with 1,000 cells an axis)'
    if not report.acceptance.high or (accepted is not None and 1 - accepted > _MANY_REJECTED):
        return "make it reject fewer real rows, which a guard's recall sets, and audit it again"
    if report.never_rejects or report.acceptance.is_understated:
        return f"{_GUARD}, which also rejects what this model lets through inside the box"
    if _accepts_many(report, "sentinel"):
        return "reject values far outside each column's range before they reach the model"
    if report.recall_flaw:
        return "give held-out rows of every class (test=, or --test), which ranks and gates need"
    if _accepts_many(report, OUTLIERS):
        return "lower the guard's recall, or add a feature that tells your outliers from real rows"
    if (groups := report.rejected_groups) and groups[0].level != UNSEEN:
        return f"decide whether you can lose those rows with {_described(groups[0])}, or raise the guard's recall"
    if (report.corrupted_share or 0) > _MANY_CORRUPTED:
        return "tighten it, with a lower recall or another gate, or check for these mistakes where the rows are made"
    if report.accepted_bound > Fraction(LOOSEST_BASELINE) * report.acceptance.share:
        # The samples cannot show that any model is as tight as this one, so it would fail as its own baseline.
        ceiling = 2 * float(report.accepted_bound)
        return f"gate it in CI, with min_recall, max_corrupted and max_accepted={ceiling:.1g}"
    return "save this report (to_json, or --json) as the baseline of a gate in CI"
