"""A report as one point of a curve of Excess against recall."""

from fractions import Fraction

from edcap_dist.core.criterion import log10
from edcap_dist.report.measures import Measures
from edcap_dist.store.findings import OperatingPoint


def operating_point(setting: float | None, report: Measures) -> OperatingPoint:
    """`setting` is a guard's `recall`. An Excess that is 0, or that describes only the grid, is left out."""
    logs = None
    if report.is_carried and report.excess and report.excess_interval and report.log10_excess is not None:
        low, high = (log10(end or Fraction(1, report.cells)) for end in report.excess_interval)
        logs = min(low, report.log10_excess), report.log10_excess, high
    return OperatingPoint(setting, report.recall, report.test_accepted, report.corrupted_share, logs)
