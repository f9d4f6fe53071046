"""A distribution that is the same small bell around each of many cells, for regions that hug their rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from edcap_dist.estimation.mixture import Derived, log_sum, relative, slices

# A wide bell is laid over blocks of cells, so that its deviation is under this many blocks.
_BLOCKS_A_DEVIATION = 4
# Nine deviations: what lies beyond is lost in float64's rounding.
_OFFSETS = np.arange(-9 * _BLOCKS_A_DEVIATION, 9 * _BLOCKS_A_DEVIATION + 1)
_LEAST_VARIANCE = 1e-3


@dataclass(frozen=True)
class KernelDensityProposal(Derived):
    anchors: np.ndarray  # (axes, anchors)
    variances: np.ndarray  # (axes, 1), in cells
    shape: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.integers(self.anchors.shape[1], size=count)
        below, inside = (part[:, chosen] for part in self._limits)
        ranks = below + inside * rng.random(below.shape)
        offsets = np.array(
            [np.searchsorted(*pair) for pair in zip(self._cumulative[:, 1:-1], ranks, strict=True)]
        )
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
        """In blocks. A narrow bell on whole numbers must be wider than its variance says, to leave its centre."""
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
        """For each axis and anchor, how much of the bell lies below the grid, and how much inside."""
        below, within = (
            np.take_along_axis(
                self._cumulative, np.clip(end - self._centres - _OFFSETS[0], 0, len(_OFFSETS)).astype(int), 1
            )
            for end in (0, np.ceil(self.shape / self._block))
        )
        return below, within - below

    @cached_property
    def _standardised(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        middle = self._centres.mean(axis=1, keepdims=True)
        centres = (self._centres - middle) / self._deviation
        totals = np.log(self._limits[1] * self._block).sum(axis=0) + np.log(centres.shape[1])
        return middle, centres, -(totals + np.square(centres).sum(axis=0) / 2)[:, None]
