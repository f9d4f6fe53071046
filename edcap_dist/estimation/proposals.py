"""Proposals for importance sampling: distributions over a grid's cells whose probabilities are known exactly.

Throughout the package, `cells` is an `(axes, n)` array of indices held as float64, and `shape` is `(axes, 1)`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

# A wide kernel is laid over blocks of cells, so that its deviation is under this many blocks.
_BLOCKS_A_DEVIATION = 4
# Nine deviations: what lies beyond is lost in float64's rounding.
_OFFSETS = np.arange(-9 * _BLOCKS_A_DEVIATION, 9 * _BLOCKS_A_DEVIATION + 1)
_LEAST_VARIANCE = 1e-3


class Proposal(Protocol):
    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent cells. Some may lie outside the grid."""

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        """`(n,)`: the chance that one draw gives each of these cells of the grid."""


@dataclass(frozen=True)
class Cached:
    """A dataclass that is pickled without its cached properties, which are quicker to work out than to send."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Uniform:
    shape: np.ndarray

    @property
    def log_cells(self) -> float:
        return float(np.log(self.shape).sum())

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        cells = rng.random((len(self.shape), count))
        cells *= self.shape
        return np.floor(cells, out=cells)

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        return np.full(cells.shape[1], -self.log_cells)


class Mixture:
    def __init__(self, parts: Iterable[tuple[float, Proposal]]) -> None:
        shares, self._parts = zip(*((share, part) for share, part in parts if share > 0), strict=True)
        self._shares = np.array(shares) / math.fsum(shares)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        counts = rng.multinomial(count, self._shares)
        return np.hstack([part.draw(n, rng) for part, n in zip(self._parts, counts, strict=True) if n])

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        terms = np.array([part.log_probability(cells) for part in self._parts])
        return log_sum(terms + np.log(self._shares)[:, None])


@dataclass(frozen=True)
class KernelDensityProposal(Cached):
    """The same discrete Gaussian kernel around each of many cells, its anchors: for regions that hug their rows."""

    anchors: np.ndarray  # (axes, anchors)
    variances: np.ndarray  # (axes, 1), in cells
    shape: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.integers(self.anchors.shape[1], size=count)
        below, inside = (part[:, chosen] for part in self._limits)
        ranks = below + inside * rng.random(below.shape)
        by_axis = zip(self._cumulative[:, 1:-1], ranks, strict=True)
        offsets = np.array([np.searchsorted(*pair) for pair in by_axis])
        blocks = self._centres[:, chosen] + _OFFSETS[offsets]
        return blocks * self._block + np.floor(rng.random(blocks.shape) * self._block)

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        logs = np.empty(cells.shape[1])
        for batch in slices(len(logs), self.anchors.shape[1]):
            logs[batch] = log_sum(self._log_terms(cells[:, batch]))
        return logs

    def refitted(self, cells: np.ndarray, weights: np.ndarray) -> Self:
        """With the variances of these cells around the anchors that they probably came from."""
        squares, weights = np.zeros(len(cells)), weights / weights.sum()
        for batch in slices(len(weights), self.anchors.shape[1]):
            terms, x = self._log_terms(cells[:, batch]), cells[:, batch]
            shares = relative(terms, terms.max(axis=0))
            shares *= weights[batch] / shares.sum(axis=0)
            squares += (x * x) @ weights[batch] + self.anchors**2 @ shares.sum(axis=1)
            squares -= 2 * (self.anchors @ shares * x).sum(axis=1)
        return type(self)(self.anchors, squares[:, None], self.shape)

    def flattened(self, power: float) -> Self:
        return type(self)(self.anchors, self.variances / power, self.shape)

    def _log_terms(self, cells: np.ndarray) -> np.ndarray:
        """`(anchors, n)`: the chance of choosing each anchor and then each cell."""
        middle, centres, constants = self._standardised
        points = (np.floor(cells / self._block) - middle) / self._deviation
        terms = centres.T @ points
        terms += constants
        terms -= np.square(points).sum(axis=0) / 2
        return terms

    @cached_property
    def _block(self) -> np.ndarray:
        return np.ceil(np.sqrt(np.maximum(self.variances, 1)) / _BLOCKS_A_DEVIATION)

    @cached_property
    def _deviation(self) -> np.ndarray:
        """In blocks. A narrow kernel on whole numbers must be wider than its variance says, to leave its centre."""
        variance = np.maximum(self.variances, _LEAST_VARIANCE) / self._block**2
        leaving = np.minimum(variance, 0.25)
        return np.sqrt(np.maximum(variance, 0.5 / np.log(2 * (1 - leaving) / leaving)))

    @cached_property
    def _centres(self) -> np.ndarray:
        return np.floor(self.anchors / self._block)

    @cached_property
    def _cumulative(self) -> np.ndarray:
        heights = np.exp(-np.square(_OFFSETS / self._deviation) / 2)
        return np.pad(heights.cumsum(axis=1), [(0, 0), (1, 0)])

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        """For each axis and anchor, how much of the kernel lies below the grid, and how much inside."""
        ends = (0, np.ceil(self.shape / self._block))
        places = (np.clip(end - self._centres - _OFFSETS[0], 0, len(_OFFSETS)).astype(int) for end in ends)
        below, within = (np.take_along_axis(self._cumulative, each, 1) for each in places)
        return below, within - below

    @cached_property
    def _standardised(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        middle = self._centres.mean(axis=1, keepdims=True)
        centres = (self._centres - middle) / self._deviation
        totals = np.log(self._limits[1] * self._block).sum(axis=0) + np.log(centres.shape[1])
        return middle, centres, -(totals + np.square(centres).sum(axis=0) / 2)[:, None]


def log_sum(terms: np.ndarray) -> np.ndarray:
    """log(sum(exp(terms))) down the first axis. SciPy's takes several times as long."""
    largest = terms.max(axis=0)
    return largest + np.log(relative(terms, largest).sum(axis=0))


def relative(logs: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """exp(logs - largest). What is lost in rounding anyway is cut off, since denormal numbers are slow."""
    gaps = logs - np.maximum(largest, np.finfo(float).min)
    return np.exp(np.maximum(gaps, -200, out=gaps), out=gaps)


def effective_size(weights: np.ndarray) -> float:
    """The effective sample size: how many equal weights would give a mean that is as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def slices(count: int, width: int, values: int = 1 << 17) -> list[slice]:
    """Batches of `count` things that are each `width` numbers, small enough to stay in the cache."""
    step = max(64, values // width)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
