"""The results of one model's estimate."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from edcap_dist.core.criterion import Counts, as_float, log10, ratio
from edcap_dist.core.values import listed, strict
from edcap_dist.estimation.intervals import excess_bound, upper_bound
from edcap_dist.report.formatting import rounded, share, span
from edcap_dist.report.measures import Overall
from edcap_dist.report.report import Report
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.results import Estimate, Size

ENDS = ("excess_low", "excess_high", "approx_low", "approx_high")


class EstimateReport(Report):
    """A report whose region sizes, Excess and Approx are estimates with 95% intervals. The rest is exact."""

    exact = False
    excess_low, excess_high, approx_low, approx_high = Overall(), Overall(), Overall(), Overall()
    log10_excess_low, log10_excess_high = Overall(), Overall()
    log10_approx_low, log10_approx_high = Overall(), Overall()

    def __init__(
        self, name: str, inputs: ReportInputs, estimate: Estimate, seconds: float | None = None
    ) -> None:
        self._estimated = figures = estimate.figures
        cells, accepted = inputs.grid.cells, figures.accepted
        self._set_counts(name, inputs, [*(size.value for size in figures.regions), cells - accepted.value])
        self.scanned_cells, self.engine, self.seconds = estimate.evaluations, estimate.engine, seconds
        self.samples, self.random_state = estimate.samples, estimate.random_state
        self.rejected_low, self.rejected_high = cells - accepted.high, cells - accepted.low
        self.unseen_cells, self.unseen_share = figures.unseen_cells, figures.unseen_cells / cells
        self._counts, self._any_counts = figures.counts, figures.any_class

    @cached_property
    def any_class(self) -> dict[str, Any] | None:
        row = super().any_class
        return row and row | _intervals(self._estimated.accepted, self._any_counts)

    @cached_property
    def excess_interval(self) -> tuple[Fraction, Fraction] | None:
        low, high = (self._estimated.ends.get(name) for name in ("excess_low", "excess_high"))
        return None if low is None or high is None else (low, high)

    @cached_property
    def excess_bound(self) -> Fraction | None:
        return excess_bound(self._estimated)

    @property
    def accepted_bound(self) -> Fraction:
        unseen = Fraction(self.unseen_cells, self.cells)
        enclosed = self._estimated.ends.get("accepted_enclosed")
        bound = max(
            self.acceptance.high, upper_bound(self.acceptance.share, unseen) if enclosed is None else enclosed
        )
        if self._counts and self.excess_bound is not None:
            # Gates that enclose the regions can bound Excess far more tightly than the draws bound their sizes.
            training = [each.training_cells for each in self._counts]
            bound = min(bound, (self.excess_bound * max(training) + sum(training)) / self.cells)
        return max(min(bound, Fraction(1)), super().accepted_bound * self.acceptance.is_understated)

    def to_dict(self) -> dict[str, Any]:
        names = (*ENDS, *(f"log10_{name}" for name in ENDS), "rejected_low", "rejected_high")
        names += ("unseen_cells", "unseen_share", "samples", "random_state")
        return super().to_dict() | strict({name: getattr(self, name) for name in names})

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        counts: Sequence[Counts | None] = self._counts or [None] * len(self.classes)
        return [
            row | _intervals(size, each) | {"effective_hits": size.effective_hits, "rough": size.rough}
            for row, size, each in zip(super()._rows, self._estimated.regions, counts, strict=True)
        ]

    @cached_property
    def _figures(self) -> dict[str, float]:
        ends = {name: self._estimated.ends.get(name) for name in ENDS} if self._counts else {}
        logs = {f"log10_{name}": log10(end) for name, end in ends.items()}
        return super()._figures | {name: as_float(end) for name, end in ends.items()} | logs

    def _remarks(self) -> list[str]:
        if not self.is_carried:
            return super()._remarks()
        if not self.unseen_cells:
            return [*super()._remarks(), "The grid fits the sample budget, so every cell was labelled."]
        sizes = list(zip(map(repr, self.classes), self._estimated.regions, strict=True))
        unseen = [label for label, size in sizes if not size.effective_hits]
        rough = [label for label, size in sizes if size.effective_hits and size.rough]
        remarks = {
            "No sample fell in the region of {}. Its size counts cells that hold a row, and the interval ends"
            " at an upper bound.": unseen,
            "The region of {} is too irregular for this many samples. Its size may be far too small, so read the"
            " interval instead.": rough,
        }
        low, high = (self._estimated.ends.get(name) for name in ("approx_low", "approx_high"))
        known = f"Approx is {span(low, high)}. " if low and high else ""
        approx = [f"{known}Deficit, Coating and Pref are exact."] if self._counts else []
        bound = rounded(log10(self.excess_bound))
        unseen_share = share(Fraction(self.unseen_cells, self.cells))
        hidden = (
            f"A region far from all that were found could have gone unseen, if it is under {unseen_share} of the grid"
            f" ({rounded(log10(Fraction(self.unseen_cells)))} cells)."
        ) + f" Even with such regions, Excess is at most {bound}, at 95% confidence." * bool(
            self.excess_bound
        )
        found = [remark.format(_named(labels)) for remark, labels in remarks.items() if labels]
        return [*super()._remarks(), *approx, *found, *[hidden] * (not self.never_rejects)]


def _intervals(size: Size, counts: Counts | None) -> dict[str, Any]:
    row: dict[str, Any] = {"region_low": size.low, "region_high": size.high}
    if counts is None:
        return row
    training, covered = counts.training_cells, counts.covered_cells
    return row | {
        "excess_low": ratio(size.low - covered, training),
        "excess_high": ratio(size.high - covered, training),
        "approx_low": ratio(training, size.high),
        "approx_high": ratio(training, size.low),
        **{f"log10_{name}": log10(value) for name, value in counts.exact_measures().items()},
    }


def _named(labels: list[str]) -> str:
    return f"class {labels[0]}" if len(labels) == 1 else f"each of the classes {listed(labels)}"
