"""The gate for CI: limits on what a model accepts and on its recall, and no regression against a saved report."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, Self

from msgspec import structs

from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import NEWEST_FORMAT, Grid
from edcap_dist.core.options import GateOptions, Share, checked
from edcap_dist.core.values import listed
from edcap_dist.files.contents import read_json_records
from edcap_dist.report.formatting import literal, span
from edcap_dist.report.measures import FORMAT, LOOSEST_BASELINE, ComparisonBasis, Measures, recall_flaw
from edcap_dist.report.ranking import recall_error
from edcap_dist.report.regressions import regressions
from edcap_dist.report.rows import by_kind, poor_agreement
from edcap_dist.store.findings import Checks
from edcap_dist.store.inputs import ReportInputs

# A limit is typed in decimal, and a figure that equals it must not fail by a float's last bit.
_DIGITS = Context(prec=12)
# Two recalls of one model, on two sets of test rows, are this many standard errors apart once in 700 times.
_CHANCE_ERRORS = 3


class GateFigures(ComparisonBasis, frozen=True):
    """The part of a report that a gate reads, which is also in its JSON."""

    name: str
    never_rejects: bool | None
    excess_bound: Decimal | None
    recall: Share | None
    test_fingerprint: str | None
    exact: bool = True
    log10_excess: float | None = None
    checks: Checks = Checks()
    accepted_share: Share | None = None
    # The accepted share that is no regression. Unlike Excess, it does not depend on the rows.
    accepted_ceiling: Decimal | None = None

    def __post_init__(self) -> None:
        if self.excess_bound is not None and not (self.excess_bound.is_finite() and self.excess_bound >= 0):
            raise ValueError("`excess_bound` is not an Excess")
        if self.accepted_ceiling is not None and not (
            self.accepted_ceiling.is_finite() and self.accepted_ceiling >= 0
        ):
            raise ValueError("`accepted_ceiling` is not a share")

    @classmethod
    def of_report(cls, report: Measures) -> Self:
        bound = report.acceptance.excess_bound if report.finished else None
        basis, held_out, log = report.basis, report.inputs.held_out, report.log10_excess
        return cls(
            basis.grid,
            basis.data_fingerprint,
            report.name,
            report.never_rejects,
            None if bound is None else _decimal(bound),
            report.recall,
            held_out.fingerprint if held_out else None,
            report.exact,
            log if log is not None and math.isfinite(log) else None,
            report.inputs.checks,
            report.accepted_share,
            _accepted_ceiling(report) if report.finished else None,
        )

    @property
    def ceiling(self) -> Decimal | None:
        """The Excess that is no regression from this one."""
        if self.exact or self.excess_bound is None:
            return self.excess_bound
        log = -math.inf if self.log10_excess is None else self.log10_excess
        log = min(log, self.excess_bound.adjusted() + 1)
        return min(self.excess_bound, LOOSEST_BASELINE * _DIGITS.power(10, Decimal(log)))


@dataclass(frozen=True, repr=False)
class Decision:
    """A gate's result. It is true if passed, and `assert report.gate(...)` shows its reasons if not."""

    failures: list[str]
    passes: list[str]

    @classmethod
    def of(cls, results: Iterable[tuple[bool, str]]) -> Self:
        results = list(results)
        return cls(*([text for passed, text in results if passed == wanted] for wanted in (False, True)))

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        reasons = (f"  {literal(reason)}" for reason in self.failures or self.passes)
        return "\n".join([f"The gate is {'passed' if self else 'FAILED'}.", *reasons])


@dataclass(frozen=True)
class QualityGate:
    """The limits and baselines that reports are checked against."""

    limits: GateOptions
    baselines: Sequence[GateFigures]

    @classmethod
    def of(cls, limits: Mapping[str, Any], baseline: Measures | str | os.PathLike[str] | None) -> Self:
        options = checked(GateOptions, limits)
        if options.max_excess is not None and options.min_recall is None:
            raise InputError(
                "max_excess needs min_recall, since a model that rejects everything has no Excess."
            )
        if options.min_recall is None and baseline is None:
            raise InputError(
                "A gate needs min_recall or a baseline, since a model that rejects everything is within any ceiling."
            )
        if isinstance(baseline, str | os.PathLike):
            saved = read_json_records(baseline, GateFigures, FORMAT, NEWEST_FORMAT, "a saved report")
            return cls(options, saved)
        if baseline is not None and not isinstance(baseline, Measures):
            raise InputError("baseline takes a report, or the name of a saved one.")
        return cls(options, [] if baseline is None else [GateFigures.of_report(baseline)])

    def baseline_for(self, name: str, inputs: ReportInputs, alone: bool) -> GateFigures | None:
        """The model's baseline, if there are any. It refuses what the gate could not judge.

        For a model that is `alone`, a lone baseline may have any name.
        """
        if (flaw := recall_flaw(inputs)) or inputs.held_out is None:
            raise InputError(f"A gate needs held-out recall. {flaw}")
        if self.limits.max_corrupted is not None and not by_kind(inputs.checks):
            raise InputError(
                "max_corrupted needs corrupted rows or outliers. Images have only the outliers that you give,"
                " and a store from an earlier version gets them when its scan is run again."
            )
        if not self.baselines:
            return None
        named = [each for each in self.baselines if each.name == name or (alone and len(self.baselines) == 1)]
        if not named:
            raise InputError(
                f"The baseline has no model called {name}, only {listed([each.name for each in self.baselines])}."
            )
        basis = ComparisonBasis.of(inputs.grid, inputs.data_fingerprint)
        baseline = next((each for each in named if not basis.difference(each)), named[0])
        can_rescan = inputs.rescan is not None and baseline.data_fingerprint != basis.data_fingerprint
        if (difference := _other_grid(basis, baseline)) and not can_rescan:
            raise InputError(
                f"The baseline was made with {difference}, so the two cannot be compared."
                " Scan on the baseline's grid, which a command does if you give it no other."
            )
        if baseline.recall is None or baseline.excess_bound is None:
            raise InputError(
                f"The baseline for {name} lacks Excess or held-out recall. Scan it with test rows."
            )
        return baseline

    def decide(self, reports: Sequence[Measures]) -> Decision:
        alone = len({report.name for report in reports}) == 1
        results = [
            (passed, f"{report.name}: {reason}.")
            for report in reports
            for passed, reason in self._results(report, alone)
        ]
        return Decision.of(results)

    def _results(self, report: Measures, alone: bool) -> Iterator[tuple[bool, str]]:
        if not report.finished:
            yield False, "the scan is unfinished"
            return
        own, limits = GateFigures.of_report(report), self.limits
        ceilings = {} if limits.max_excess is None else {"the ceiling": _decimal(limits.max_excess)}
        floors = {} if limits.min_recall is None else {"the floor": _decimal(limits.min_recall)}
        if baseline := self.baseline_for(report.name, report.inputs, alone):
            yield from self._against_baseline(report, baseline)
        if not report.is_carried and (ceilings or limits.max_accepted is not None):
            yield False, not_carried("the model", own.checks)
        else:
            yield from (_against_ceiling(report, own.excess_bound, *each) for each in ceilings.items())
            if limits.max_accepted is not None:
                yield _accepted_within(report, limits.max_accepted)
        if limits.max_corrupted is not None:
            given = own.checks.given_outliers
            for rows, part in (
                ("corrupted rows", report.corrupted_share),
                ("outliers", given and given.share),
            ):
                if part is not None:
                    yield share_within(f"the share of {rows} that get an answer", part, limits.max_corrupted)
        yield from (_against_floor(report, *each) for each in floors.items())

    def _against_baseline(self, report: Measures, baseline: GateFigures) -> Iterator[tuple[bool, str]]:
        """Against one of other rows, only what does not depend on them is compared, on the baseline's grid."""
        if _other_grid(report.basis, baseline):
            assert report.inputs.rescan is not None
            report = report.inputs.rescan(Grid.from_records(baseline.grid), baseline.exact)
        own, slack = GateFigures.of_report(report), _decimal(self.limits.tolerance)
        whose = "the baseline's" + " with the tolerance" * bool(slack)
        if own.never_rejects and not baseline.never_rejects:
            yield False, "it never rejects, and the baseline does"
        # The Excess of a model that never rejects measures only the grid.
        elif baseline.ceiling is not None and not baseline.never_rejects:
            if not baseline.checks.is_carried:
                yield False, not_carried("the baseline", baseline.checks)
            elif not report.is_carried:
                yield False, not_carried("the model", own.checks)
            elif own.data_fingerprint == baseline.data_fingerprint:
                yield _against_ceiling(report, own.excess_bound, whose, baseline.ceiling * (1 + slack))
            else:
                # A report from version 0.1.0 has only the share itself.
                ceiling = (baseline.accepted_ceiling or _decimal(baseline.accepted_share or 0)) * (1 + slack)
                passed, reason = _accepted_within(report, ceiling, whose)
                yield (
                    passed,
                    f"Excess was left out, since the baseline has other training rows. On its grid, {reason}",
                )
        # A check of ranges rejects no cell, but does reject corrupted rows.
        if not baseline.never_rejects or any(each.rejected for each in by_kind(baseline.checks).values()):
            yield from regressions(own.checks, baseline.checks, self.limits.tolerance)
        floor = _decimal(baseline.recall) * (1 - slack)
        if own.test_fingerprint != baseline.test_fingerprint:
            # Without any floor, a model that rejects everything would pass.
            floor -= _decimal(_CHANCE_ERRORS * math.sqrt(2) * recall_error(report))
            whose = f"{whose}, less what its other test rows explain by chance, which leaves a floor"
        yield _against_floor(report, whose, floor)


def _other_grid(basis: ComparisonBasis, baseline: GateFigures) -> str | None:
    return structs.replace(basis, data_fingerprint=baseline.data_fingerprint).difference(baseline)


def _accepted_ceiling(report: Measures) -> Decimal:
    bound = _decimal(report.accepted_bound)
    return bound if report.exact else min(bound, LOOSEST_BASELINE * _decimal(report.acceptance.share))


def _accepted_within(report: Measures, ceiling: Any, limit: str = "the ceiling") -> tuple[bool, str]:
    figure = "the accepted share" if report.exact else "the 95% upper bound of the accepted share"
    return share_within(figure + _where(report), report.accepted_bound, ceiling, limit)


def _against_floor(report: Measures, limit: str, floor: Decimal) -> tuple[bool, str]:
    unchecked = report.inputs.held_out and report.inputs.held_out.copies is None
    caveat = ", on test rows that were not compared with the training rows" if unchecked else ""
    passed, shown = _decimal(report.recall) >= floor, f"held-out recall is {report.recall:.4g}"
    return passed, f"{shown}, {'reaching' if passed else 'below'} {limit} of {float(floor):.4g}{caveat}"


def _against_ceiling(
    report: Measures, bound: Decimal | None, limit: str, ceiling: Decimal
) -> tuple[bool, str]:
    if bound is None or report.excess_interval is None:
        return False, "Excess is undefined"
    figure = "Excess" if report.exact else "the 95% upper bound of Excess"
    figure += _where(report)
    passed, low = bound <= ceiling, _decimal(report.excess_interval[0] + report.acceptance.excess_off_centre)
    reason = f"{figure} is {bound:,.6g}, {'within' if passed else 'above'} {limit} of {ceiling:,.6g}"
    if not passed and low <= ceiling:
        reason += (
            f". The regions that were found have an Excess of {span(*report.excess_interval)}, but the samples"
            " cannot rule out more. More samples lower the bound, and an exact scan needs none. A model"
            " can also be put in a Guard with gate='gaussian', which provably rejects most of the box"
        )
    return passed, reason


def share_within(figure: str, part: Any, ceiling: Any, limit: str = "the ceiling") -> tuple[bool, str]:
    passed = _decimal(part) <= _decimal(ceiling)
    return (
        passed,
        f"{figure} is {_decimal(part):.4g}, {'within' if passed else 'above'} {limit} of {ceiling:.4g}",
    )


def _where(report: Measures) -> str:
    return ", judged off the cells' centres," * report.acceptance.is_understated


def not_carried(whom: str, checks: Checks) -> str:
    return (
        f"the grid cannot carry {whom}, since {poor_agreement(checks)}."
        " Scan a finer grid, or one that is cut at quantiles"
    )


def gate_from(options: GateOptions) -> QualityGate | None:
    return None if options == GateOptions() else QualityGate.of(structs.asdict(options), options.baseline)


def _decimal(number: Any) -> Decimal:
    if isinstance(number, Fraction):
        return _DIGITS.divide(*map(Decimal, number.as_integer_ratio()))
    return _DIGITS.create_decimal(number if isinstance(number, Decimal) else repr(number))
