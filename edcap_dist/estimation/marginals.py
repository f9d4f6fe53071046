"""Independent distributions of whole numbers, one for each axis, as tables of bins."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from edcap_dist.estimation.mixture import Derived, effective_size

_MOST_BINS = 48
# A table reaches this many standard deviations each way, and a few cells more.
_REACH, _SPARE_CELLS = 5.5, 2
_LEAST_DEVIATION = 0.4
_TAIL_POWER = 0.15
_NEWTON_STEPS, _LONGEST_STEP = 6, 1.5
# A histogram replaces the bell as far as its chi-square passes this many times what chance would give.
_SIGNIFICANCE = 3


@dataclass(frozen=True)
class Bins(Derived):
    """Cuts the `span` whole numbers from `low` into `count` nearly equal bins. Both are `(axes, 1)`."""

    low: np.ndarray
    span: np.ndarray
    count: int

    @cached_property
    def edges(self) -> np.ndarray:
        numbers = np.arange(self.count + 1)
        return self.low + (
            np.ceil(numbers * self.span / self.count) if self._coarse else np.minimum(numbers, self.span)
        )

    @cached_property
    def _coarse(self) -> bool:
        return bool(self.span.max() > self.count)

    @cached_property
    def sizes(self) -> np.ndarray:
        """An axis with fewer numbers than bins leaves some empty."""
        return np.diff(self.edges)

    @cached_property
    def middles(self) -> np.ndarray:
        return self.edges[:, :-1] + (self.sizes - 1) / 2

    def find(self, values: np.ndarray) -> np.ndarray:
        """Places in a flattened table that has one more column at each end, for values outside."""
        places = values - self.low
        if self._coarse:
            places *= self.count
            places /= self.span
        np.clip(places, -1, self.count, out=places)
        places += 1 + (self.count + 2) * np.arange(len(self.low))[:, None]
        return places.astype(np.intp)

    def histogram(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        columns = self.count + 2
        sums = np.bincount(self.find(values).ravel(), np.tile(weights, len(values)), len(values) * columns)
        inside = sums.reshape(-1, columns)[:, 1:-1]
        return inside / inside.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Marginals(Derived):
    bins: Bins
    shares: np.ndarray  # (axes, bins)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        # How often each bin comes up, and then in which order: faster than a search for each value.
        places = np.repeat(np.arange(self.shares.size), rng.multinomial(count, self.shares).ravel())
        places = rng.permuted(places.reshape(-1, count), axis=1)
        values = self.bins.edges[:, :-1].take(places)
        if self.bins.sizes.max() > 1:
            values += np.floor(rng.random(places.shape) * self.bins.sizes.take(places))
        return values

    def log_probability(self, values: np.ndarray) -> np.ndarray:
        return self._table.take(self.bins.find(values)).sum(axis=0)

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full((len(self.shares), self.bins.count + 2), -np.inf)
        np.log(self.shares / np.maximum(self.bins.sizes, 1), out=table[:, 1:-1], where=self.shares > 0)
        return table


@dataclass(frozen=True)
class Bells:
    """For each axis, exp(tilt z - curve z^2 / 2) from `lowest` to `highest`, where z is the value standardised.

    This is the broadest distribution with a given mean and variance. It is flat where the data are, and takes
    the shape of a slope or half a bell where they lean on an end. Every field is `(axes, 1)`.
    """

    mean: np.ndarray
    deviation: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    tilt: np.ndarray
    curve: np.ndarray

    @classmethod
    def fit(
        cls, values: np.ndarray, weights: np.ndarray, lowest: np.ndarray, highest: np.ndarray
    ) -> tuple[Self, Marginals]:
        """The bells, and tables that follow the histograms instead wherever those clearly differ."""
        weights, size = weights / weights.sum(), effective_size(weights)
        mean = (values @ weights)[:, None]
        deviation = np.maximum(np.sqrt(np.square(values - mean) @ weights)[:, None], _LEAST_DEVIATION)
        bells = cls(mean, deviation, lowest, highest, np.zeros_like(mean), np.full_like(mean, 0.7))
        bins = bells._bins(1)
        seen = bins.histogram(values, weights)
        for _ in range(_NEWTON_STEPS):
            bells = bells._improved(bins, seen, 1 / size)
        smooth = bells._shares(bins, bells.tilt, bells.curve)
        misfit = size * (np.square(seen - smooth) / (smooth + 1 / size)).sum(axis=1, keepdims=True)
        chance = _SIGNIFICANCE * (size * smooth > 1).sum(axis=1, keepdims=True) + _SIGNIFICANCE
        trust = 1 - chance / np.maximum(misfit, chance)
        return bells, Marginals(bins, trust * seen + (1 - trust) * smooth)

    def flattened(self, power: float) -> Marginals:
        """Raised to a power below 1, which divides the variance of a whole bell.

        About one axis of each draw is flatter still, to find the spikes and bends of a region.
        """
        bins, curve, stray = self._bins(power / 2), np.maximum(self.curve, 0), 1 / (len(self.mean) + 2)
        body, tail = (
            self._shares(bins, each * self.tilt, each * curve) for each in (power, _TAIL_POWER * power)
        )
        return Marginals(bins, (1 - stray) * body + stray * tail)

    def _bins(self, power: float) -> Bins:
        reach = (_REACH * self.deviation + _SPARE_CELLS) / power**0.5
        low = np.maximum(np.floor(self.mean - reach), self.lowest)
        span = np.minimum(np.ceil(self.mean + reach), self.highest) - low + 1
        return Bins(low, span, int(min(span.max(), _MOST_BINS)))

    def _shares(self, bins: Bins, tilt: np.ndarray, curve: np.ndarray) -> np.ndarray:
        z = (bins.middles - self.mean) / self.deviation
        logs = np.where(bins.sizes > 0, z * (tilt - curve * z / 2), -np.inf)
        shares = bins.sizes * np.exp(logs - logs.max(axis=1, keepdims=True))
        return shares / shares.sum(axis=1, keepdims=True)

    def _improved(self, bins: Bins, seen: np.ndarray, ridge: float) -> Self:
        """One Newton step towards the moments of `seen`. The ridge keeps a tail where all values are equal."""
        shares, z = self._shares(bins, self.tilt, self.curve), (bins.middles - self.mean) / self.deviation
        features = np.stack([z, -z * z / 2], axis=1)
        features -= features @ shares[:, :, None]
        hessian = (features * shares[:, None]) @ features.transpose(0, 2, 1) + ridge * np.eye(2)
        step = np.linalg.solve(hessian, features @ seen[:, :, None])
        step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP)
        return type(self)(
            self.mean,
            self.deviation,
            self.lowest,
            self.highest,
            self.tilt + step[:, 0],
            self.curve + step[:, 1],
        )
