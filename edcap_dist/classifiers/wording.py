"""The words in which a row's values are described."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.classifiers.reading import UNSEEN
from edcap_dist.classifiers.rows import Levels
from edcap_dist.core.values import listed

# Where the text of a value goes that a point cannot hold, such as an unseen level.
GIVEN = "\0"


class Reason(NamedTuple):
    column: int
    expected: str
    text: str


@dataclass(frozen=True)
class Wording:
    """Describes the points of `classifiers.reading` with the table's names and levels."""

    names: Sequence[Any]
    levels: Levels

    def value(self, column: int, x: float) -> str:
        if math.isnan(x):
            return "missing"
        if math.isinf(x) or (column in self.levels and x == UNSEEN):
            return GIVEN
        return str(self.levels[column][int(x)]) if column in self.levels else number(x)

    def said(self, column: int, x: float) -> str:
        return f"{self.names[column]} is {self.value(column, x)}"

    def having(self, column: int, x: float) -> str:
        name = self.names[column]
        return (
            f"a missing {name}"
            if math.isnan(x)
            else f"{name} {self.value(column, x).replace(GIVEN, 'like this')}"
        )

    def unreadable(self, column: int, x: float) -> Reason | None:
        """The reason against a missing value, an unseen level, or what is no finite number."""
        said = self.said(column, x)
        if math.isnan(x):
            return Reason(column, "a value", f"{said}; the data always has a value")
        if column in self.levels:
            expected = listed(map(str, self.levels[column])).replace(" and ", " or ")
            return Reason(column, expected, f"{said}, which does not occur in the data")
        return Reason(column, "a number", f"{said}, which is not a finite number") if math.isinf(x) else None

    def outside(self, column: int, x: float, low: float, high: float) -> Reason:
        return Reason(
            column, between(low, high), f"{self.said(column, x)}; the data has {between(low, high)}"
        )


def number(x: float, digits: int = 7) -> str:
    """Whole numbers in full, and others to so many significant digits."""
    if abs(x) >= 1e15 or 0 < abs(x) < 1e-6:
        return f"{x:.{digits}g}"
    if x % 1 == 0 or abs(x) >= 10**digits:
        return f"{x + 0.0:.0f}"
    return np.format_float_positional(x, digits, fractional=False, trim="-")


def between(low: float, high: float, digits: int = 7) -> str:
    return " to ".join(dict.fromkeys(number(each, digits) for each in (low, high)))
