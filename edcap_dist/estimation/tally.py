"""Sums of weights, and the intervals that follow from them. Sizes are logarithms until they become fractions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from edcap_dist.estimation.mixture import log_sum

# The chance that the truth lies outside an interval.
MISS = 0.05
# With fewer effective hits than this, a few weights decide the sum and say nothing of those not drawn.
_ENOUGH_HITS = 100
_DIGITS = 6


class Interval(NamedTuple):
    low: Fraction
    value: Fraction
    high: Fraction


@dataclass
class Tally:
    """For each label: its hits, and the logarithms of their weights' sum, sum of squares and maximum."""

    hits: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    largest: np.ndarray

    @classmethod
    def empty(cls, labels: int) -> Self:
        return cls.of_equal_weights(np.zeros(labels, np.int64), 0)

    @classmethod
    def of_equal_weights(cls, hits: np.ndarray, weight: float) -> Self:
        logs = np.log(hits, out=np.full(len(hits), -np.inf), where=hits > 0)
        return cls(hits, logs + weight, logs + 2 * weight, np.where(hits > 0, weight, -np.inf))

    def add(self, label: int, weights: np.ndarray) -> None:
        if len(weights):
            self.hits[label] += len(weights)
            self.total[label] = np.logaddexp(self.total[label], log_sum(weights))
            self.squares[label] = np.logaddexp(self.squares[label], log_sum(2 * weights))
            self.largest[label] = max(self.largest[label], weights.max())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.hits + other.hits,
            np.logaddexp(self.total, other.total),
            np.logaddexp(self.squares, other.squares),
            np.maximum(self.largest, other.largest),
        )


class Sample:
    """All the draws of an estimate. Its intervals are of cells that were not counted exactly."""

    def __init__(
        self,
        uniform: Tally,
        guided: Tally,
        uniform_draws: int,
        uniform_weight: float,
        guided_draws: np.ndarray,
        unreached: np.ndarray,
    ) -> None:
        """`unreached` marks the labels whose proposal is known to miss part of the region."""
        self._uniform, self._guided, self._all = uniform, guided, uniform + guided
        self._uniform_draws, self._uniform_weight = uniform_draws, uniform_weight
        self._guided_draws = np.maximum(guided_draws, 1)
        self.hits = self._all.hits
        self.effective_hits = np.exp(2 * self._all.total - np.where(self.hits > 0, self._all.squares, 0))
        # Uniform draws alone have equal weights, so their interval holds however few the hits are.
        self.rough = (self.hits == 0) | (guided_draws > 0) & (
            unreached | (self.effective_hits < _ENOUGH_HITS)
        )

    @property
    def unseen(self) -> Fraction:
        """A region of this size would have had a uniform hit, but for a chance of `MISS`."""
        return _number(self._uniform_weight, -math.log(MISS))

    def interval(self, factors: Mapping[int, Fraction], miss: float = MISS) -> Interval:
        """Of the sum of these labels' sizes, each times its factor."""
        firm = {label: factor for label, factor in factors.items() if not self.rough[label]}
        rough = {label: factor for label, factor in factors.items() if self.rough[label]}
        seen = {label: factor for label, factor in factors.items() if self.hits[label]}
        interval = self._weighed(seen, miss)
        if not rough:
            return interval
        # Whatever the proposals missed, the uniform draws still bound it.
        hits = int(self._uniform.hits[list(rough)].sum())
        bound = max(rough.values()) * _number(
            self._uniform_weight, _gamma_quantile(hits + 1, hits + 1, 1 - miss / 2)
        )
        return interval._replace(high=max(interval.high, self._weighed(firm, miss).high + bound))

    def _weighed(self, factors: Mapping[int, Fraction], miss: float) -> Interval:
        """The gamma interval for a weighted sum of counts: it allows for one more hit of the largest weight."""
        if not factors:
            return Interval(*[Fraction(0)] * 3)
        labels, logs = list(factors), np.log([float(factor) for factor in factors.values()])
        unit = float((self._all.largest[labels] + logs).max())
        uniform, guided = (np.exp(part.total[labels] + logs - unit) for part in (self._uniform, self._guided))
        total, squares = (
            uniform.sum() + guided.sum(),
            np.exp(self._all.squares[labels] + 2 * (logs - unit)).sum(),
        )
        explained = uniform.sum() ** 2 / self._uniform_draws + (guided**2 / self._guided_draws[labels]).sum()
        variance = max(squares - explained, 0)
        # Where nearly every draw hits, what is rare is a miss, so the lower end allows for one more of those.
        spare = self._uniform.hits[labels].sum() / self._uniform_draws
        low = _gamma_quantile(total - spare, variance + 2 * spare**2, miss / 2)
        high = _gamma_quantile(total + 1, variance + 1, 1 - miss / 2)
        return Interval(*(_number(unit, end) for end in (low, total, high)))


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
    log10 = (log_unit + math.log(units)) / math.log(10)
    exponent = math.floor(log10) - _DIGITS + 1
    return round(10 ** (log10 - exponent)) * Fraction(10) ** exponent
