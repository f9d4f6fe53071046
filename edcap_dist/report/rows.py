"""The figures that come from asking a model about rows, real or corrupted. They need no cell of the scan."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from statistics import fmean

import pandas as pd

from edcap_dist.report.formatting import percent
from edcap_dist.store.findings import OUTLIERS, UNSEEN, Checks, Group, Trial
from edcap_dist.store.inputs import ReportInputs

_CHANCE = 0.001
# A group stands out if, but for that chance, it is rejected so many times as often as all rows are.
_TIMES_AS_OFTEN = 1.5


class RowMeasures:
    """A figure is None, and a table empty, without the rows for it and in a store from before it existed."""

    inputs: ReportInputs

    @property
    def agreement(self) -> float | None:
        """The share of the training rows that get the same answer at their cell's point as at the row."""
        return self.inputs.checks.agreement

    @property
    def is_carried(self) -> bool:
        """False where that share is so low that the counts of cells describe the grid and not the model."""
        return self.inputs.checks.is_carried

    @property
    def test_accepted(self) -> float | None:
        """The share of the held-out rows that get an answer."""
        rows, accepted, _ = self._test_counts
        return accepted / rows if rows else None

    @property
    def accepted_accuracy(self) -> float | None:
        """The share of those answers that are right."""
        _, accepted, correct = self._test_counts
        return correct / accepted if accepted else None

    @cached_property
    def rejections(self) -> pd.DataFrame:
        """By column and level, the held-out `rows` and the share of them that is `rejected`, highest first."""
        groups = self.inputs.held_out.groups if self.inputs.held_out else ()
        lines = [(each.column, each.level, each.rows, each.rejected / each.rows) for each in groups]
        table = pd.DataFrame(lines, columns=["column", "level", "rows", "rejected"], dtype=object)
        table = table.astype({"rows": int, "rejected": float}).set_index(["column", "level"])
        return table.sort_values(["rejected", "rows"], ascending=False, kind="stable")

    @cached_property
    def rejected_groups(self) -> list[Group]:
        """Those that stand out, the surest first. Unseen levels are last, since a guard is meant to reject them."""
        held_out, usual = self.inputs.held_out, _TIMES_AS_OFTEN * (1 - (self.test_accepted or 0))
        groups = [each for each in (held_out.groups if held_out else ()) if each.rejected > usual * each.rows]
        least = {each: at_least(each.rejected, each.rows) for each in groups}
        return sorted(
            (each for each in groups if least[each] > usual),
            key=lambda each: (each.level == UNSEEN, -least[each]),
        )

    @cached_property
    def corruptions(self) -> pd.DataFrame:
        """By kind, the `rows` that were tried, and the shares that are `accepted` and on which the model `raised`."""
        kinds = by_kind(self.inputs.checks)
        lines = [(each.rows, each.share, each.raised / each.rows) for each in kinds.values()]
        table = pd.DataFrame(lines, pd.Index(list(kinds), name="kind"), ["rows", "accepted", "raised"])
        return table.astype({"rows": int, "accepted": float, "raised": float})

    @property
    def corrupted_share(self) -> float | None:
        """The share of corrupted rows that get an answer, as a mean over the kinds, without the user's outliers."""
        shares = [each.share for kind, each in by_kind(self.inputs.checks).items() if kind != OUTLIERS]
        return fmean(shares) if shares else None

    @property
    def _test_counts(self) -> tuple[int, int, int]:
        """The held-out rows that have a class, those of them that get an answer, and those that get theirs."""
        held_out = self.inputs.held_out
        if held_out is None or held_out.accepted is None:
            return 0, 0, 0
        return sum(held_out.counts["test_rows"]), sum(held_out.accepted), sum(held_out.counts["correct_rows"])


def at_least(hits: int, points: int) -> Fraction:
    """The Clopper-Pearson lower bound on the share behind the hits."""
    from scipy.special import betaincinv

    return Fraction(float(betaincinv(hits, points - hits + 1, _CHANCE))) if hits else Fraction(0)


def poor_agreement(checks: Checks) -> str:
    lowest = checks.lowest_agreement
    rows = "training rows" if lowest == checks.agreement else "training rows that it answers"
    return f"{f'only {percent(lowest)}' if lowest else 'none'} of the {rows} get the same answer at their cell's point"


def by_kind(checks: Checks) -> dict[str, Trial]:
    """One trial for all the cases of each kind, and then that of the user's outliers."""
    trials = grouped([*checks.corruptions, *filter(None, [checks.given_outliers])])
    return {kind: whole for kind, cases in trials.items() if (whole := _summed(cases)).rows}


def grouped(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    kinds: dict[str, list[Trial]] = {}
    for trial in trials:
        kinds.setdefault(trial.kind, []).append(trial)
    return kinds


def _summed(cases: Sequence[Trial]) -> Trial:
    rows, accepted, raised = map(
        sum, zip(*((each.rows, each.accepted, each.raised) for each in cases), strict=True)
    )
    return Trial(
        cases[0].kind, "", rows, accepted, raised, next((each.error for each in cases if each.error), None)
    )
