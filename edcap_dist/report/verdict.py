"""What a report means, in plain words. Each finding answers a way in which the bare criterion misleads."""

from collections.abc import Iterator

from edcap_dist.core.advice import LEAST_COVERAGE
from edcap_dist.core.criterion import log10
from edcap_dist.core.values import counted, listed, plain
from edcap_dist.report.formatting import literal, named, percent, rounded, share
from edcap_dist.report.measures import Measures
from edcap_dist.report.rows import by_kind, poor_agreement
from edcap_dist.report.summary import FAULTS, NEXT, Finding, coarse_grid, summary, was_seen_rejecting
from edcap_dist.store.findings import OUTLIERS

_LOW_RECALL, _LOW_CLASS_RECALL = 0.8, 0.5
# More held-out rows than this outside the box are no longer the few extremes that any sample has.
_MANY_OUTSIDE = 0.25
_NAMED_OUTLIERS, _LOOSE_AGREEMENT = 3, 0.6
# A detector accepts at least as much of its rows as of random points, but for this much of chance.
_INVERTED_GAP = 0.05


class Verdict(tuple[Finding, ...]):
    """The findings, of which the first sums the model up. An unfinished scan has none."""

    @property
    def summary(self) -> tuple[Finding, ...]:
        """The sentences to read first, which end with what to do next."""
        return self[: next((at + 1 for at, each in enumerate(self) if each.topic == NEXT), 0)]

    @property
    def cautions(self) -> list[Finding]:
        """The other findings that warn."""
        return [each for each in self[len(self.summary) :] if each.warning]

    @property
    def remarks(self) -> list[Finding]:
        """The rest, which say how to read the figures."""
        return [each for each in self[len(self.summary) :] if not each.warning]

    @property
    def warnings(self) -> list[str]:
        """The topics of all findings that warn."""
        return [finding.topic for finding in self if finding.warning]

    def __repr__(self) -> str:
        shown = (*self.summary, *self.cautions)
        return "\n".join(f"{'!' if each.warning else '-'} {literal(each.text)}" for each in shown)


def verdict_on(report: Measures) -> Verdict:
    if not report.finished:
        return Verdict()
    checks = [check for check in _CHECKS if report.is_carried or check not in _FROM_CELLS]
    return Verdict(each for check in checks for each in check(report))


def _recall(report: Measures) -> Iterator[Finding]:
    if report.recall is None:
        return
    if report.recall_flaw:
        yield Finding("no-recall", True, report.recall_flaw)
    by_class = report.per_class["recall"].dropna()
    if round(report.recall, 2) < _LOW_RECALL:
        text = f"Held-out recall is only {report.recall:.2f}, as a mean over the classes"
        if by_class.min() < report.recall:
            text += f" ({by_class.min():.2f} for {named([plain(by_class.idxmin())])})"
    elif low := by_class.index[by_class < _LOW_CLASS_RECALL].tolist():
        text = f"Held-out recall is below {_LOW_CLASS_RECALL} for {named(low)}"
    else:
        return
    yield Finding("low-recall", True, f"{text}.{_cause_of_low_recall(report)}")


def _cause_of_low_recall(report: Measures) -> str:
    held_out = report.inputs.held_out
    if held_out is None or held_out.accepted is None or report.test_accepted == 1:
        return ""
    counts = zip(
        held_out.counts["test_rows"], held_out.accepted, held_out.counts["correct_rows"], strict=True
    )
    if sum(((rows - answered) - (answered - right)) / rows for rows, answered, right in counts if rows) > 0:
        return " That comes mostly from rejections, with which a model can buy any Excess."
    return " That comes mostly from wrong answers, and not from rejections."


def _raises(report: Measures) -> Iterator[Finding]:
    kinds = [each for each in by_kind(report.inputs.checks).values() if each.raised]
    parts = [
        f"{percent(each.raised / each.rows)} of "
        + ("your outliers" if each.kind == OUTLIERS else f"the rows with {FAULTS.get(each.kind, each.kind)}")
        for each in kinds
    ]
    if kinds:
        errors = listed(dict.fromkeys(each.error or "an error" for each in kinds))
        text = (
            f"It fails on {listed(parts, most=4)} ({errors}). That is no answer, but callers must handle it."
        )
        yield Finding("raises", kinds[-1].kind == OUTLIERS, text)


def _off_centre(report: Measures) -> Iterator[Finding]:
    acceptance = report.acceptance
    if not acceptance.points:
        if report.inputs.checks.off_centre is not None:
            text = "The model fails away from the cells' centres, so it was not checked there."
            yield Finding("off-centre", True, text)
        return
    accepted = share(acceptance.accepted_points / acceptance.points)
    seen = f"Off the cells' centres it accepts {accepted} of {acceptance.points:,} random points"
    if acceptance.is_understated:
        text = f"{seen}, far more than of the cells."
        if excess := report.excess_interval:
            least = excess[0] + acceptance.excess_off_centre
            text += f" By those points Excess is at least {rounded(log10(least))}."
        yield Finding("off-centre", True, f"{text} Scan a finer grid, or one of another size.")
    elif acceptance.is_overstated:
        yield Finding("off-centre", False, f"{seen}, so this grid overstates its regions.")
    elif report.is_carried and not (report.never_rejects or report.grid.is_quantile):
        yield Finding("off-centre", False, f"{seen}, which agrees with the grid.")


def _inverted(report: Measures) -> Iterator[Finding]:
    acceptance, own = report.acceptance, report.inputs.checks.training_recall
    if len(report.classes) > 1 or own is None or not acceptance.accepted_points:
        return
    foreign = acceptance.accepted_points / acceptance.points
    if own < max(_LOW_CLASS_RECALL, foreign - _INVERTED_GAP):
        text = (
            f"It looks inverted: it accepts only {share(own)} of its own rows, and {share(foreign)} of random points."
            " Check which label means an outlier, and that a score with a threshold is higher for usual rows."
        )
        yield Finding("inverted", True, text)


def _empty_classes(report: Measures) -> Iterator[Finding]:
    regions = report.per_class["region_cells"]
    if report.acceptance.high and (empty := regions.index[regions == 0].tolist()):
        text = f"No {'' if report.exact else 'known '}cell has {named(empty)}."
        if report.approx is not None:
            text += " Approx is then undefined, and such a class adds nothing to Excess."
        yield Finding("empty-classes", True, text)


def _deficit(report: Measures) -> Iterator[Finding]:
    if (causes := report.deficit_causes) is None or not causes.any(axis=None):
        return
    parts = {
        "went to another class with rows in the same cell": causes.shared.sum(),
        "missed only the centre and not the rows": causes.missed_centres.sum(),
        "got a row wrong": causes.real_misses.sum(),
    }
    by_cause = "; ".join(f"{count:,} {cause}" for cause, count in parts.items() if count)
    total = counted(int(report.per_class["training_cells"].sum()), "training cell")
    yield Finding("deficit", False, f"Deficit comes from {sum(parts.values()):,} of {total}: {by_cause}.")


def _outliers(report: Measures) -> Iterator[Finding]:
    if outliers := report.inputs.checks.outliers:
        stretched = [
            f"{each.feature} {each.stretch:,.1f} times ({counted(each.rows, 'row')}, up to {each.value:.6g})"
            for each in outliers[:_NAMED_OUTLIERS]
        ]
        if unnamed := len(outliers) - len(stretched):
            stretched.append(counted(unnamed, "more feature"))
        text = (
            f"Outliers stretch the box: {'; '.join(stretched)}. That adds space which is easy to reject, and crowds"
            " the other rows into few cells. Correct them, or give a grid with your own bounds."
        )
        yield Finding("outliers", True, text)


def _outside(report: Measures) -> Iterator[Finding]:
    if (held_out := report.inputs.held_out) and held_out.outside:
        text = (
            f"{held_out.outside:,} of {counted(held_out.rows, 'held-out row')} lie{'s' * (held_out.outside == 1)}"
            " outside the box, where the scan says nothing."
        )
        yield Finding("outside", held_out.outside > _MANY_OUTSIDE * held_out.rows, text)


def _grid(report: Measures) -> Iterator[Finding]:
    if report.grid.is_quantile:
        text = (
            "The grid is cut at the rows' quantiles, so a share of it counts combinations of values that occur,"
            " and is no volume. Only the corrupted rows go beyond those values."
        )
    elif report.grid.has_edges:
        text = "The grid's cells are unequal, so a share of it counts combinations of them, and is no volume."
    else:
        text = "The grid's cells are equal, so a share of them is a share of the box's volume."
    is_loose = report.is_carried and report.inputs.checks.lowest_agreement < _LOOSE_AGREEMENT
    if is_loose:
        text += f" Its figures are rough, since {poor_agreement(report.inputs.checks)}."
    elif report.agreement is not None and report.is_carried:
        text += f" Of the training rows, {share(report.agreement)} get the same answer at their cell's point."
    yield Finding("grid", is_loose, text)
    if not report.is_carried and report.never_rejects and not was_seen_rejecting(report):
        yield coarse_grid(report)


def _fine_grid(report: Measures) -> Iterator[Finding]:
    if report.never_rejects and report.excess_interval:
        yield Finding("excess", False, "Since it accepts every cell, its Excess only measures the grid.")
    elif (fit := report.inputs.checks.fit) and fit.coverage < LEAST_COVERAGE:
        text = (
            f"The grid is finer than the rows can fill: {share(1 - fit.coverage)} of them are alone in their cell."
            " New rows will fall in cells that count as Excess, so use it only to compare models."
        )
        yield Finding("fine-grid", False, text)


def _scope(report: Measures) -> Iterator[Finding]:
    if report.excess is not None:
        text = (
            "This concerns inputs far from the data. Only an attack shows what small changes to real rows do."
        )
        yield Finding("scope", False, text)


# In the order in which their findings are shown. A new topic is one more function here.
_CHECKS = [
    summary,
    _recall,
    _raises,
    _grid,
    _off_centre,
    _inverted,
    _empty_classes,
    _deficit,
    _outliers,
    _outside,
    _fine_grid,
    _scope,
]
# These say nothing of a model that the grid cannot carry.
_FROM_CELLS = (_empty_classes, _deficit, _fine_grid, _scope)
