"""Proposals for importance sampling: distributions over a grid's cells whose probabilities are known exactly.

Throughout the package, `cells` is an `(axes, n)` array of indices held as float64, and `shape` is `(axes, 1)`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol, Self, Union

import numpy as np

from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.lists import CellList
from edcap_dist.engines.sampling.generator import new_key
from edcap_dist.engines.sampling.sheared import Sheared, ShearedMixture
from edcap_dist.engines.sampling.uniform import uniform_lists

# A wide kernel is laid over blocks of cells, so that its deviation is under this many blocks.
_BLOCKS_A_DEVIATION = 4
# Nine deviations: what lies beyond is lost in float64's rounding.
_OFFSETS = np.arange(-9 * _BLOCKS_A_DEVIATION, 9 * _BLOCKS_A_DEVIATION + 1)
_LEAST_VARIANCE = 1e-3
_HOST_BATCH_VALUES = 1 << 19


class Proposal(Protocol):
    def lists(
        self, device: Device, shape: np.ndarray, draws: int, rng: np.random.Generator
    ) -> Iterator[CellList]:
        """Independent cells, less those outside the grid. They and their order depend on `rng` and `draws` alone.

        A list lasts until this thread draws the next.
        """

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        """`(n,)`: the chance that one draw gives each of these cells of the grid."""


class KernelPart(Protocol):
    """A part of a mixture that kernels draw and weigh."""

    @property
    def sheared(self) -> Sheared: ...


class HostPart(Protocol):
    """A part of a mixture that draws and weighs with numpy."""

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
    """Its draws are numbered, so that tasks with the same `rng` can share them out in any way."""

    shape: np.ndarray
    first: int = 0  # the number to start at, a multiple of `BLOCK`

    @property
    def log_cells(self) -> float:
        return float(np.log(self.shape).sum())

    def lists(
        self, device: Device, shape: np.ndarray, draws: int, rng: np.random.Generator
    ) -> Iterator[CellList]:
        return uniform_lists(device, shape[:, 0], new_key(rng), range(self.first, self.first + draws))

    def log_probability(self, cells: np.ndarray) -> np.ndarray:
        return np.full(cells.shape[1], -self.log_cells)


Part = Union[KernelPart, HostPart, "Mixture"]


class Mixture:
    _parts: tuple[Any, ...]
    _shares: np.ndarray

    def __init__(self, parts: Iterable[tuple[float, Part]]) -> None:
        flat: list[tuple[float, Any]] = []
        for share, part in parts:
            inner = zip(part._shares, part._parts, strict=True) if isinstance(part, Mixture) else [(1, part)]
            flat += [(share * within, each) for within, each in inner if share * within > 0]
        flat.sort(key=lambda pair: not hasattr(type(pair[1]), "sheared"))
        shares, self._parts = zip(*flat, strict=True)
        self._shares = np.array(shares) / math.fsum(shares)
        self._in_kernels = sum(hasattr(type(part), "sheared") for part in self._parts)  # the first so many
        self._uploaded: dict[Device, ShearedMixture] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uploaded": {}}

    def lists(
        self, device: Device, shape: np.ndarray, draws: int, rng: np.random.Generator
    ) -> Iterator[CellList]:
        counts, first = rng.multinomial(draws, self._shares), self._in_kernels
        if first:
            yield from self._on(device).lists(shape[:, 0], new_key(rng), counts[:first])
        # The parts' draws share batches, since each batch is a call of the model.
        stops = counts[first:].cumsum()
        for batch in slices(int(counts[first:].sum()), len(shape), _HOST_BATCH_VALUES):
            taken = np.diff(stops.clip(batch.start, batch.stop), prepend=batch.start)
            amounts = zip(self._parts[first:], taken, strict=True)
            cells = np.hstack([part.draw(amount, rng) for part, amount in amounts if amount])
            yield CellList.of(device, cells.compress(np.all((cells >= 0) & (cells < shape), axis=0), axis=1))

    def on_host(self, shape: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
        """The same cells, as one array."""
        return np.hstack(
            [shape[:, :0], *(each.on_host().astype(float) for each in self.lists(HOST, shape, draws, rng))]
        )

    def log_probability(self, cells: np.ndarray | CellList) -> np.ndarray:
        terms, first = [], self._in_kernels
        if first:
            listed = cells if isinstance(cells, CellList) else CellList.of(HOST, cells)
            terms.append(self._on(listed.device).log_probability(listed))
        if first < len(self._parts):
            points = cells.on_host().astype(float) if isinstance(cells, CellList) else cells
            others = zip(self._shares[first:], self._parts[first:], strict=True)
            terms += [part.log_probability(points) + math.log(share) for share, part in others]
        return terms[0] if len(terms) == 1 else log_sum(np.array(terms))

    def _on(self, device: Device) -> ShearedMixture:
        if device not in self._uploaded:
            parts = [part.sheared for part in self._parts[: self._in_kernels]]
            self._uploaded[device] = ShearedMixture(parts, self._shares[: self._in_kernels], device)
        return self._uploaded[device]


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
