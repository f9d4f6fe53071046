"""What a report means, in plain words. Each finding answers a way in which the bare criterion misleads."""

from collections.abc import Iterator
from typing import NamedTuple

from edcap_dist.core.advice import LEAST_COVERAGE
from edcap_dist.core.criterion import log10
from edcap_dist.core.values import counted
from edcap_dist.report.formatting import literal, named, rounded, share, span
from edcap_dist.report.measures import Measures

_LOW_RECALL, _LOW_CLASS_RECALL = 0.8, 0.5
# More held-out rows than this outside the box are no longer the few extremes that any sample has.
_MANY_OUTSIDE = 0.25
_NAMED_OUTLIERS = 3
# A detector accepts at least as much of its rows as of random points, but for this much of chance.
_INVERTED_GAP = 0.05


class Finding(NamedTuple):
    """One statement of a verdict."""

    topic: str
    warning: bool
    text: str


class Verdict(tuple[Finding, ...]):
    """The findings, of which the first sums the model up. An unfinished scan has none."""

    @property
    def warnings(self) -> list[str]:
        """Their topics."""
        return [finding.topic for finding in self if finding.warning]

    def __repr__(self) -> str:
        return "\n".join(f"{'!' if each.warning else '-'} {literal(each.text)}" for each in self)


def verdict_on(report: Measures) -> Verdict:
    return Verdict(each for check in _CHECKS for each in check(report)) if report.finished else Verdict()


def _acceptance(report: Measures) -> Iterator[Finding]:
    acceptance, excess = report.acceptance, report.excess_interval
    has_recall = report.recall is not None and not report.recall_flaw
    recall = f", at a held-out recall of {report.recall:.2f}" if has_recall else ""
    if report.never_rejects:
        text = f"Never rejects: it accepts the whole box{recall}."
        if not report.exact:
            text = f"Rejects none of the cells that were evaluated{recall}."
        if excess:
            text += " Its Excess only measures the grid, and cannot rank it. A guard can add a reject option."
        yield Finding("never-rejects", True, text)
    elif not acceptance.high:
        text = f"Rejects every cell{recall}." + " An Excess of 0 is therefore no merit." * bool(excess)
        yield Finding("rejects-all", True, text)
    else:
        low, high = acceptance.low, acceptance.high
        interval = "" if low == high else f" ({share(low)} to {share(high)})"
        text = f"Accepts {share(acceptance.share)} of the box{interval}{recall}."
        if excess:
            text += f" Excess is {span(*excess)}."
        yield Finding("acceptance", False, text)


def _recall(report: Measures) -> Iterator[Finding]:
    if report.recall is None:
        if (own := report.inputs.checks.training_recall) is not None:
            text = (
                "There are no held-out rows, so it is unknown how many real inputs the model loses."
                f" It is right on {share(own)} of its training rows. Give test rows."
            )
            yield Finding("no-recall", not report.never_rejects, text)
        return
    if report.recall_flaw:
        yield Finding("no-recall", True, report.recall_flaw)
    by_class = report.per_class["recall"].dropna()
    if round(report.recall, 2) < _LOW_RECALL:
        text = f"Held-out recall is only {report.recall:.2f}."
        text += " A model can buy any Excess by rejecting real inputs." * (not report.never_rejects)
        yield Finding("low-recall", True, text)
    elif low := by_class.index[by_class < _LOW_CLASS_RECALL].tolist():
        yield Finding("low-recall", True, f"Held-out recall is below {_LOW_CLASS_RECALL} for {named(low)}.")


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
    elif not report.never_rejects:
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
    if (fit := report.inputs.checks.fit) and fit.coverage < LEAST_COVERAGE:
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
    _acceptance,
    _recall,
    _off_centre,
    _inverted,
    _empty_classes,
    _deficit,
    _outliers,
    _outside,
    _grid,
    _scope,
]
