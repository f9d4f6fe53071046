"""Sums of weights, and the intervals that follow from them. Sizes are logarithms until they become fractions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from edcap_dist.core.criterion import log10
from edcap_dist.estimation.mixture import log_sum

# The chance that the truth lies outside an interval.
MISS = 0.05
# With fewer effective hits than this, a few weights decide the sum and say nothing of those not drawn.
_ENOUGH_HITS, _ENOUGH_HEAVY_HITS = 30, 100
# The number of weights that the tail's index comes from, the index that counts as heavy, and its cap.
_TAIL, _HEAVY_TAIL, _HEAVIEST_TAIL = 64, 0.7, 0.9
# A stray is a training cell in the region that would weigh more than any hit, and this share of the whole.
_STRAY_WEIGHT = 0.01
# This share of strays, beyond what the interval allows for, shows that the proposal neglects part of the region.
_STRAYS = 0.05
# With this many uniform hits, a neglected part of any consequence would have had some of them.
_TELLING_UNIFORM_HITS = 5
_DIGITS = 6


class Interval(NamedTuple):
    low: Fraction
    value: Fraction
    high: Fraction


@dataclass(frozen=True)
class WeightSums:
    """Some hits, and the logarithms of their weights' sum, of the sum of squares, and of the largest weights."""

    hits: int = 0
    total: float = -math.inf
    squares: float = -math.inf
    largest: tuple[float, ...] = ()

    @classmethod
    def of(cls, weights: np.ndarray) -> Self:
        if not len(weights):
            return cls()
        largest = tuple(np.sort(weights)[::-1][:_TAIL].tolist())
        return cls(len(weights), float(log_sum(weights)), float(log_sum(2 * weights)), largest)

    @classmethod
    def of_equal(cls, hits: int, weight: float) -> Self:
        return cls(hits, math.log(hits) + weight, math.log(hits) + 2 * weight, (weight,)) if hits else cls()

    def __add__(self, other: "WeightSums") -> "WeightSums":
        return WeightSums(
            self.hits + other.hits,
            float(np.logaddexp(self.total, other.total)),
            float(np.logaddexp(self.squares, other.squares)),
            tuple(sorted(self.largest + other.largest, reverse=True)[:_TAIL]),
        )

    @property
    def effective_hits(self) -> float:
        return math.exp(2 * self.total - self.squares) if self.hits else 0.0

    @property
    def tail(self) -> float:
        """Hill's index of the weights' tail. From 1/2 up such weights have no variance, and from 1 no mean."""
        logs = self.largest[: max(2, self.hits // 5)]
        return float(np.mean(logs[:-1]) - logs[-1]) if len(logs) > 1 else 0.0


@dataclass(frozen=True)
class Hits:
    """What the draws say of one label."""

    uniform: WeightSums
    guided: WeightSums = WeightSums()
    guided_draws: int = 0
    unreached: bool = False  # its proposal is known to neglect part of the region

    @cached_property
    def all(self) -> WeightSums:
        return self.uniform + self.guided

    @property
    def may_neglect(self) -> bool:
        return bool(self.guided_draws and self.all.hits) and self.uniform.hits < _TELLING_UNIFORM_HITS

    def checked_against(self, weights: np.ndarray) -> Self:
        """Given the weights that cells known to lie in the region would have had, if drawn."""
        heaviest = max(self.all.total + math.log(_STRAY_WEIGHT), self.all.largest[0])
        allowed = _STRAYS + 2 * math.exp(self.log_unmet - self.all.total)
        neglected = np.sum(weights > heaviest) > 1 + allowed * len(weights)
        return replace(self, unreached=bool(neglected))

    @property
    def rough(self) -> bool:
        """Uniform draws alone have equal weights, so their interval holds however few the hits are."""
        if not (self.guided_draws and self.all.hits):
            return not self.all.hits
        enough = _ENOUGH_HITS if self.all.tail < _HEAVY_TAIL else _ENOUGH_HEAVY_HITS
        return self.unreached or self.all.effective_hits < enough

    @property
    def log_unmet(self) -> float:
        """The weight to allow for hits heavier than any drawn: their expected sum, and at least one like it."""
        # The index is noisy, so it is taken one standard error higher.
        tail = min(self.all.tail * (1 + _TAIL**-0.5), _HEAVIEST_TAIL)
        return self.all.largest[0] + math.log(max(1, tail / (1 - tail)))


class Enclosed(NamedTuple):
    """What the draws from an enclosure say."""

    sizes: list[float]  # of each class, in units of that weight
    log_weight: float  # the most that any accepted cell would weigh


@dataclass(frozen=True)
class Sample:
    """All the draws of an estimate. Its intervals are of cells that were not counted exactly."""

    labels: list[Hits]
    uniform_draws: int
    uniform_weight: float
    enclosed: Enclosed | None = None

    @property
    def unseen(self) -> Fraction:
        """A region of this size would have had a uniform hit, but for a chance of `MISS`."""
        return _number(self.uniform_weight, -math.log(MISS))

    def enclosed_bound(self, factors: Mapping[int, Fraction]) -> Fraction | None:
        """`upper_bound` of the sum of these classes' sizes, each times its factor, if there is an enclosure."""
        if self.enclosed is None:
            return None
        sizes, weight = self.enclosed
        value = _number(weight, sum(sizes[label] * factor for label, factor in factors.items()))
        return upper_bound(value, _number(weight, -math.log(MISS)) * max(factors.values()))

    def interval(self, factors: Mapping[int, Fraction], miss: float = MISS) -> Interval:
        """Of the sum of these labels' sizes, each times its factor."""
        terms = [(self.labels[label], factor) for label, factor in factors.items()]
        interval = self._weighed([term for term in terms if term[0].all.hits], miss)
        if not (rough := [term for term in terms if term[0].rough]):
            return interval
        # Whatever the proposals missed, the uniform draws still bound it.
        hits = 1 + sum(each.uniform.hits for each, _ in rough)
        most_cells = _number(self.uniform_weight, _gamma_quantile(hits, hits, 1 - miss / 2))
        bound = most_cells * max(factor for _, factor in rough)
        firm = self._weighed([term for term in terms if not term[0].rough], miss)
        return interval._replace(high=max(interval.high, firm.high + bound))

    def _weighed(self, terms: list[tuple[Hits, Fraction]], miss: float) -> Interval:
        """The gamma interval for a weighted sum of counts, whose upper end allows for one more heavy hit."""
        if not terms:
            return Interval(*[Fraction(0)] * 3)
        logs = np.array([(e.uniform.total, e.guided.total, e.all.squares / 2, e.log_unmet) for e, _ in terms])
        logs += np.log([[float(factor)] for _, factor in terms])
        unit = float(logs[:, -1].max())
        uniform, guided, roots, _ = np.exp(logs - unit).T
        total, guided_draws = uniform.sum() + guided.sum(), [each.guided_draws or 1 for each, _ in terms]
        variance = max(
            0, roots @ roots - uniform.sum() ** 2 / self.uniform_draws - np.sum(guided**2 / guided_draws)
        )
        # Where nearly every draw hits, what is rare is a miss, so the lower end allows for one more of those.
        spare = sum(each.uniform.hits for each, _ in terms) / self.uniform_draws
        low = _gamma_quantile(total - spare, variance + 2 * spare**2, miss / 2)
        high = _gamma_quantile(total + 1, variance + 1, 1 - miss / 2)
        return Interval(*(_number(unit, end) for end in (low, total, high)))


def upper_bound(total: Fraction, unseen: Fraction) -> Fraction:
    """Chernoff's bound on the expected sum of independent weights, which fails with a chance of `MISS` at most.

    It assumes only that no weight, drawn or not, passes `unseen / -log(MISS)`, so it holds for a region of any shape.
    """
    if not total or not unseen:
        return total + unseen
    return total + unseen + _number(log10(2 * total * unseen) * math.log(10) / 2, 1)


def _gamma_quantile(mean: float, variance: float, share: float) -> float:
    # Imported here, so that a scan does not wait for SciPy to load.
    from scipy.special import gammaincinv

    if mean <= 0 or variance <= 0:
        return max(mean, 0)
    return float(gammaincinv(mean**2 / variance, share) * variance / mean)


def _number(log_unit: float, units: float) -> Fraction:
    """A few digits of a number of any size. Further ones would only tell one processor from another."""
    if units <= 0:
        return Fraction(0)
    digits = (log_unit + math.log(units)) / math.log(10)
    exponent = math.floor(digits) - _DIGITS + 1
    return round(10 ** (digits - exponent)) * Fraction(10) ** exponent
