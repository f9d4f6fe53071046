"""Autoregressive proposals, each for one cluster of a region's hits: a blob, or a piece of a thin tilted sheet.

Each axis in turn is a rounded linear function of the earlier ones, plus an independent whole number. That shear
maps cells to cells one to one, so a cell's probability is that of its remainders, with nothing to integrate.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from edcap_dist.engines.sampling.sheared import Sheared
from edcap_dist.estimation.proposals import Cached, effective_size

_MOST_BINS = 48
# A table reaches this many standard deviations each way, and a few cells more.
_REACH, _SPARE_CELLS = 5.5, 2
_LEAST_DEVIATION = 0.4
_TAIL_POWER = 0.15
_NEWTON_STEPS, _LONGEST_STEP = 6, 1.5
# A histogram replaces the smooth fit as far as its chi-square passes this many times what chance would give.
_SIGNIFICANCE = 3
# With more axes, a pilot has too few hits to tell correlations from noise.
MOST_CORRELATED_AXES = 100
# The variance of a point within its cell, which keeps a covariance invertible.
CELL_VARIANCE = 1 / 12
# Slopes are multiples of this, so their sums are exact and round alike when drawing and when weighing.
_SLOPE_UNIT = 2.0**-22
_MOST_GROUPS, _STEPS, _PRINCIPAL_AXES = 12, 4, 3
# A split must gain this many nats a cell, besides paying for its parameters.
_LEAST_GAIN = 0.04
_NEGLIGIBLE = 0.02

Group = tuple[np.ndarray, np.ndarray]  # cells, and their weights


@dataclass(frozen=True)
class Bins(Cached):
    """Cuts the `span` whole numbers from `low` into `count` nearly equal bins. Both are `(axes, 1)`."""

    low: np.ndarray
    span: np.ndarray
    count: int

    @cached_property
    def edges(self) -> np.ndarray:
        numbers = np.arange(self.count + 1)
        if self._coarse:
            return self.low + np.ceil(numbers * self.span / self.count)
        return self.low + np.minimum(numbers, self.span)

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
class Marginals:
    """Independent distributions of whole numbers, one for each axis, as tables of bins."""

    bins: Bins
    shares: np.ndarray  # (axes, bins)


@dataclass(frozen=True)
class MaxEntropyFit:
    """For each axis, exp(tilt z - curve z^2 / 2) from `lowest` to `highest`, where z is the value standardised.

    This is the maximum-entropy distribution with a given mean and variance. It is flat where the data are, and takes
    the shape of a slope or half a Gaussian where they lean on an end. Every field is `(axes, 1)`.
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
        """The smooth fit, and tables that follow the histograms instead wherever those clearly differ."""
        weights, size = weights / weights.sum(), effective_size(weights)
        mean = (values @ weights)[:, None]
        deviation = np.maximum(np.sqrt(np.square(values - mean) @ weights)[:, None], _LEAST_DEVIATION)
        fitted = cls(mean, deviation, lowest, highest, np.zeros_like(mean), np.full_like(mean, 0.7))
        bins = fitted._bins(1)
        seen = bins.histogram(values, weights)
        for _ in range(_NEWTON_STEPS):
            fitted = fitted._improved(bins, seen, 1 / size)
        smooth = fitted._shares(bins, fitted.tilt, fitted.curve)
        misfit = size * (np.square(seen - smooth) / (smooth + 1 / size)).sum(axis=1, keepdims=True)
        chance = _SIGNIFICANCE * (size * smooth > 1).sum(axis=1, keepdims=True) + _SIGNIFICANCE
        trust = 1 - chance / np.maximum(misfit, chance)
        return fitted, Marginals(bins, trust * seen + (1 - trust) * smooth)

    def flattened(self, power: float) -> Marginals:
        """Raised to a power below 1, which divides the variance of a whole Gaussian.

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
        return replace(self, tilt=self.tilt + step[:, 0], curve=self.curve + step[:, 1])


@dataclass(frozen=True)
class Shear:
    """A one-to-one map between cells and their remainders after each axis is regressed on earlier ones."""

    axes: np.ndarray  # those that depend on others, each after all that it depends on
    slopes: np.ndarray  # (len(axes), all axes)
    offsets: np.ndarray  # (len(axes), 1)

    @classmethod
    def none(cls, axes: int) -> Self:
        return cls(np.empty(0, np.intp), np.empty((0, axes)), np.empty((0, 1)))

    @classmethod
    def fit(cls, cells: np.ndarray, weights: np.ndarray) -> Self:
        """Regress each axis on the wider ones, and keep the regressions that gain more than chance would."""
        if len(cells) > MOST_CORRELATED_AXES:
            return cls.none(len(cells))
        mean, covariance = moments(cells, weights)
        order, slopes = _regressions(covariance)
        slopes = np.round(slopes / _SLOPE_UNIT) * _SLOPE_UNIT
        shear = cls(order, slopes, np.round((0.5 - slopes @ mean) / _SLOPE_UNIT) * _SLOPE_UNIT)
        left = np.diag(moments(shear.remainders(cells), weights)[1])
        size, terms = effective_size(weights), np.arange(len(cells))
        gain = (size - terms - 1) * np.log(np.diag(covariance) / left)[order]
        kept = (size > terms + 3) & (gain > 2 * terms + 4)
        return cls(order[kept], slopes[kept], shear.offsets[kept])

    def remainders(self, cells: np.ndarray) -> np.ndarray:
        if not len(self.axes):
            return cells
        shifts, remainders = self.slopes @ cells, cells.copy()
        shifts += self.offsets
        remainders[self.axes] -= np.floor(shifts, out=shifts)
        return remainders


@dataclass(frozen=True)
class AutoregressiveProposal:
    """Independent remainders, sheared into cells. A `Mixture` draws and weighs them."""

    shear: Shear
    fitted: MaxEntropyFit
    marginals: Marginals

    @classmethod
    def fit(cls, cells: np.ndarray, weights: np.ndarray, shape: np.ndarray) -> Self:
        shear = Shear.fit(cells, weights)
        lowest, highest = np.zeros_like(shape), shape - 1
        lowest[shear.axes], highest[shear.axes] = -np.inf, np.inf
        return cls(shear, *MaxEntropyFit.fit(shear.remainders(cells), weights, lowest, highest))

    @classmethod
    def everywhere(cls, cells: np.ndarray, weights: np.ndarray, shape: np.ndarray) -> Self:
        """Each axis's own histogram. About two axes of a draw are uniform instead, so no cell is out of reach."""
        lowest, stray = np.zeros_like(shape), 2 / (len(shape) + 2)
        bins = Bins(lowest, shape, int(min(shape.max(), _MOST_BINS)))
        shares = (1 - stray) * bins.histogram(cells, weights) + stray * bins.sizes / shape
        return cls(
            Shear.none(len(shape)),
            MaxEntropyFit.fit(cells, weights, lowest, shape - 1)[0],
            Marginals(bins, shares),
        )

    def flattened(self, power: float) -> Self:
        return replace(self, marginals=self.fitted.flattened(power))

    @property
    def sheared(self) -> Sheared:
        shear, marginals = self.shear, self.marginals
        return Sheared(marginals.bins.edges, marginals.shares, shear.axes, shear.slopes, shear.offsets)


def moments(cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `(axes, 1)` mean and the covariance of points that are spread within these cells."""
    weights = weights / weights.sum()
    mean = (cells @ weights)[:, None]
    centred = cells - mean
    return mean, (centred * weights) @ centred.T + CELL_VARIANCE * np.eye(len(cells))


def _regressions(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes, always the one with most unexplained variance next, and each one's slopes on those before it."""
    left, slopes = covariance.copy(), np.zeros_like(covariance)
    order, rows = np.empty(len(left), np.intp), np.empty_like(slopes)
    for position in range(len(left)):
        axis = order[position] = left.diagonal().argmax()
        rows[position], along = slopes[axis], left[axis] / left[axis, axis]
        innovation = -rows[position]
        innovation[axis] = 1
        slopes += along[:, None] * innovation
        left -= along[:, None] * left[axis]
    return order, rows


def split(cells: np.ndarray, weights: np.ndarray) -> list[Group]:
    """Divisive clustering: keep halving the heaviest group, for as long as two Gaussians fit it better than one."""
    waiting, groups = [(cells, weights)], list[Group]()
    while waiting and len(waiting) + len(groups) < _MOST_GROUPS and len(cells) <= MOST_CORRELATED_AXES:
        waiting.sort(key=lambda group: group[1].sum())
        group = waiting.pop()
        halves = _halves(*group)
        waiting += halves
        groups += [] if halves else [group]
    return groups + waiting


def _halves(cells: np.ndarray, weights: np.ndarray) -> list[Group]:
    axes, size = len(cells), effective_size(weights)
    least = 3 * axes + 10
    if size < 2 * least:
        return []
    first = _first_cut(cells, weights)
    for _ in range(_STEPS):
        parts = weights * first, weights * (1 - first)
        if min(part.sum() for part in parts) * size < least * weights.sum():
            return []
        one, other = (_log_density(cells, part) for part in parts)
        first = (1 + np.tanh((one - other) / 2)) / 2
    gains = np.maximum(one, other) + np.log1p(np.exp(-np.abs(one - other))) - _log_density(cells, weights)
    if np.average(gains, weights=weights) < _LEAST_GAIN + axes * (axes + 3) / 2 / size:
        return []
    kept = [(share > _NEGLIGIBLE, weights * share) for share in (first, 1 - first)]
    return [(cells[:, chosen], part[chosen]) for chosen, part in kept if chosen.any()]


def _first_cut(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """1 for the cells on one side. Of the grid's axes and the principal ones, it crosses the most two-humped."""
    mean, covariance = moments(cells, weights)
    principal = np.linalg.eigh(covariance)[1][:, -_PRINCIPAL_AXES:].T
    weights, centred = weights / weights.sum(), cells - mean
    along = np.vstack([centred, principal @ centred])
    squares = along * along
    second, third, fourth = (powers @ weights for powers in (squares, squares * along, squares * squares))
    # Kurtosis less the squared skew is 1 for two points and 3 for a Gaussian. Tables fit a few levels as they are.
    spread = np.maximum(second, CELL_VARIANCE)
    humps = np.where(second > 1, fourth / spread**2 - third**2 / spread**3, 3)
    return (along[humps.argmin()] > 0).astype(float)


def _log_density(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the Gaussian with these weights' moments and mass, up to a constant."""
    mean, covariance = moments(cells, weights)
    root = np.linalg.cholesky(covariance)
    distances = np.square(np.linalg.inv(root) @ (cells - mean)).sum(axis=0)
    return np.log(weights.sum()) - np.log(root.diagonal()).sum() - distances / 2
