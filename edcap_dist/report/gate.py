"""The gate for CI: limits on Excess and recall, and no regression against a saved report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import TYPE_CHECKING, Any, Self

from msgspec import structs

from edcap_dist.errors import InputError
from edcap_dist.files.json_file import read_json_records
from edcap_dist.options import GateOptions, Share, checked
from edcap_dist.report.basis import FORMAT, FORMAT_VERSION, Basis
from edcap_dist.report.text import literal
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.values import listed

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

# A limit is typed in decimal, and a figure that equals it must not fail by a float's last bit.
_DIGITS = Context(prec=12)


class Standing(Basis, frozen=True):
    """The part of a report that a gate reads, which is also in its JSON."""

    name: str
    never_rejects: bool | None
    excess_bound: Decimal | None
    recall: Share | None
    test_fingerprint: str | None

    def __post_init__(self) -> None:
        if self.excess_bound is not None and not (self.excess_bound.is_finite() and self.excess_bound >= 0):
            raise ValueError("`excess_bound` is not an Excess")

    @classmethod
    def of_report(cls, report: "Report") -> Self:
        bound, held_out = report.reach.excess_bound if report.finished else None, report.evidence.held_out
        excess = None if bound is None else _DIGITS.divide(*map(Decimal, bound.as_integer_ratio()))
        basis, test = report.basis, held_out.fingerprint if held_out else None
        return cls(
            basis.grid, basis.data_fingerprint, report.name, report.never_rejects, excess, report.recall, test
        )


@dataclass(frozen=True, repr=False)
class Decision:
    """True if the gate is passed, so that `assert report.gate(...)` shows the reasons when it is not."""

    failures: list[str]
    passes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        reasons = (f"  {literal(reason)}" for reason in self.failures or self.passes)
        return "\n".join([f"The gate is {'passed' if self else 'FAILED'}.", *reasons])


@dataclass(frozen=True)
class Gate:
    limits: GateOptions
    baselines: Sequence[Standing]

    @classmethod
    def of(cls, limits: Mapping[str, Any], baseline: "Report | str | os.PathLike[str] | None") -> Self:
        options = checked(GateOptions, limits)
        if options.max_excess is not None and options.min_recall is None:
            raise InputError(
                "max_excess needs min_recall, since a model that rejects everything has no Excess."
            )
        if options.min_recall is None and baseline is None:
            raise InputError("A gate needs max_excess and min_recall, or a baseline.")
        if isinstance(baseline, str | os.PathLike):
            return cls(
                options, read_json_records(baseline, Standing, FORMAT, FORMAT_VERSION, "a saved report")
            )
        if baseline is not None and not hasattr(baseline, "reach"):
            raise InputError("baseline takes a report, or the name of a saved one.")
        return cls(options, [] if baseline is None else [Standing.of_report(baseline)])

    def baseline_for(self, name: str, evidence: Evidence, alone: bool) -> Standing | None:
        """Refuses what the gate could not judge. For a model that is `alone`, a lone baseline may have any name."""
        if evidence.held_out is None or not any(evidence.held_out.counts["test_rows"]):
            raise InputError(
                "A gate needs held-out recall. Give test rows of the classes: test=(X, y), or --test."
            )
        if not self.baselines:
            return None
        named = [each for each in self.baselines if each.name == name or (alone and len(self.baselines) == 1)]
        if not named:
            raise InputError(
                f"The baseline has no model called {name}, only {listed([each.name for each in self.baselines])}."
            )
        basis = Basis.of(evidence.grid, evidence.data_fingerprint)
        baseline = next((each for each in named if not basis.difference(each)), named[0])
        if difference := basis.difference(baseline):
            raise InputError(
                f"The baseline was made with {difference}, so the two cannot be compared."
                " Scan the earlier model again with today's rows and grid."
            )
        if baseline.recall is None or baseline.excess_bound is None:
            raise InputError(
                f"The baseline for {name} lacks Excess or held-out recall. Scan it with test rows."
            )
        if baseline.test_fingerprint != evidence.held_out.fingerprint:
            raise InputError("The baseline was scored on other test rows, so the recalls cannot be compared.")
        return baseline

    def decide(self, reports: Sequence["Report"]) -> Decision:
        alone = len({report.name for report in reports}) == 1
        results = [
            (passed, f"{report.name}: {reason}.")
            for report in reports
            for passed, reason in self._results(report, alone)
        ]
        return Decision(*([text for passed, text in results if passed == wanted] for wanted in (False, True)))

    def _results(self, report: "Report", alone: bool) -> Iterator[tuple[bool, str]]:
        if not report.finished:
            yield False, "the scan is unfinished"
            return
        own, limits = Standing.of_report(report), self.limits
        ceilings = {} if limits.max_excess is None else {"the ceiling": _decimal(limits.max_excess)}
        floors = {} if limits.min_recall is None else {"the floor": _decimal(limits.min_recall)}
        if baseline := self.baseline_for(report.name, report.evidence, alone):
            slack, whose = (
                _decimal(limits.tolerance),
                "the baseline's" + " with the tolerance" * bool(limits.tolerance),
            )
            floors[whose] = _decimal(baseline.recall) * (1 - slack)
            if own.never_rejects and not baseline.never_rejects:
                yield False, "it never rejects, and the baseline does"
            # The Excess of a model that never rejects measures only the grid.
            elif baseline.excess_bound is not None and not baseline.never_rejects:
                ceilings[whose] = baseline.excess_bound * (1 + slack)
        figure = "Excess" if report.exact else "the upper bound of Excess"
        figure += ", judged off the cells' centres," * report.reach.is_understated
        for limit, ceiling in ceilings.items():
            if own.excess_bound is None:
                yield False, "Excess is undefined"
            else:
                passed, shown = own.excess_bound <= ceiling, f"{figure} is {own.excess_bound:,.6g}"
                yield passed, f"{shown}, {'within' if passed else 'above'} {limit} of {ceiling:,.6g}"
        for limit, floor in floors.items():
            passed, shown = _decimal(own.recall) >= floor, f"held-out recall is {own.recall:.4g}"
            yield passed, f"{shown}, {'reaching' if passed else 'below'} {limit} of {float(floor):.4g}"


def gate_from(options: GateOptions) -> Gate | None:
    return None if options == GateOptions() else Gate.of(structs.asdict(options), options.baseline)


def _decimal(number: Any) -> Decimal:
    return _DIGITS.create_decimal(repr(number))
