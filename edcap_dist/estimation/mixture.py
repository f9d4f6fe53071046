"""Distributions over the cells of a grid whose probabilities are known exactly.

Throughout the package, `cells` is an `(axes, n)` array of indices held as float64, and `shape` is `(axes, 1)`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np


class Proposal(Protocol):
    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent cells. Some may lie outside the grid."""

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        """`(n,)`: the chance that one draw gives each of these cells of the grid."""


@dataclass(frozen=True)
class Derived:
    """Is pickled without its cached properties, which take longer to send than to work out again."""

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


def log_sum(terms: np.ndarray) -> np.ndarray:
    """log(sum(exp(terms))) down the first axis. SciPy's takes several times as long."""
    largest = terms.max(axis=0)
    return largest + np.log(relative(terms, largest).sum(axis=0))


def relative(logs: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """exp(logs - largest). What is lost in rounding anyway is cut off, since denormal numbers are slow."""
    gaps = logs - np.maximum(largest, np.finfo(float).min)
    return np.exp(np.maximum(gaps, -200, out=gaps), out=gaps)


def effective_size(weights: np.ndarray) -> float:
    """How many equal weights would give a mean that is as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def slices(count: int, width: int, values: int = 1 << 17) -> list[slice]:
    """Batches of `count` things that are each `width` numbers, small enough to stay in the cache."""
    step = max(64, values // width)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
