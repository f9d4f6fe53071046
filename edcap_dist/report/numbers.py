"""Figures of any size as a few digits."""

import math
from decimal import Context, Decimal
from fractions import Fraction

from edcap_dist.core.criterion import log10


def rounded(log: float, digits: int = 3) -> str:
    """A few digits of a number of any size, given its logarithm to base 10."""
    if not math.isfinite(log):
        return "0" if log < 0 else "undefined"
    number = Context(prec=digits).power(10, Decimal(log))
    return f"{number:,f}" if -4 <= log < 7 else f"{number:e}"


def span(low: Fraction, high: Fraction) -> str:
    """One number, where both ends look the same."""
    if low == high and 100 <= low < 10**12:
        return f"{round(low):,}"
    return " to ".join(dict.fromkeys(rounded(log10(end)) for end in (low, high)))


def share(part: Fraction | float) -> str:
    if part > 0.999 and part != 1:
        return "over 99.9%"
    return f"{100 * float(part):.3g}%" if part >= 1e-6 or not part else rounded(log10(Fraction(part)))
