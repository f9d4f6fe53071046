"""The accepted share of the box by the grid, held against that of random points off the cells' centres."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

# The two shares disagree if, but for this chance, one is so many times the other.
_CHANCE, _FACTOR = 0.001, Fraction(3, 2)


@dataclass(frozen=True)
class Reach:
    # By the grid. Only an estimate's three differ.
    low: Fraction
    share: Fraction
    high: Fraction
    points: int = 0  # off the centres
    accepted_points: int = 0
    is_understated: bool = False  # the model accepts far more of them than of the cells
    is_overstated: bool = False
    # What a gate goes by: the report's bound, raised by what those points add where the grid understates it.
    excess_bound: Fraction | None = None
    excess_off_centre: Fraction = Fraction(0)


def reach_of(report: "Report") -> Reach:
    """Of a finished scan."""
    cells, bound, counts = report.cells, report.excess_bound, report.inputs.checks.off_centre
    rejected = (report.rejected_high, report.rejected_cells, report.rejected_low)
    low, share, high = (Fraction(cells - (each or 0), cells) for each in rejected)
    if counts is None or not (points := sum(counts)):
        return Reach(low, share, high, excess_bound=bound)
    accepted = points - counts[-1]
    least, most = _at_least(accepted, points), 1 - _at_least(points - accepted, points)
    understated = least > _FACTOR * high and (least - high) * cells >= 1
    more = Fraction(0)
    if understated and bound is not None:
        rows = report.per_class
        sizes = zip(
            counts, *(rows[f"{name}_cells"].tolist() for name in ("region", "training")), strict=False
        )
        more += sum(max(0, _at_least(hits, points) * cells - region) / own for hits, region, own in sizes)
        bound += more
    return Reach(low, share, high, points, accepted, understated, _FACTOR * most < low, bound, more)


def _at_least(hits: int, points: int) -> Fraction:
    """Clopper and Pearson's lower bound on the share behind the hits."""
    from scipy.special import betaincinv

    return Fraction(float(betaincinv(hits, points - hits + 1, _CHANCE))) if hits else Fraction(0)
