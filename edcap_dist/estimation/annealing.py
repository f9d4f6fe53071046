"""Sizes a gate's region level by level, by sequential Monte Carlo.

No fitted proposal matches such a region in many dimensions, so a few of its hits would outweigh all the others. Here
the hits become walkers, whose distribution is flattened in small steps from the proposal to an even spread. At each
level they gain a little weight, the heavy ones split, and all take a Metropolis step. The sum of weights stays
unbiased. Walkers that descend from one draw form a family, which counts as one hit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.base import Labelled, Labeller
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.faults import KernelId
from edcap_dist.estimation.autoregressive import CELL_VARIANCE
from edcap_dist.estimation.labelling import DrawLabeller
from edcap_dist.estimation.proposals import Mixture, effective_size, relative
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import against_zero
from edcap_dist.lowering.guarded import GatedLabeller
from edcap_dist.lowering.prepared import PreparedModel

# One run spends about so many draws, of which this share comes from the proposal.
RUN_DRAWS, _FIRST_SHARE = 1 << 17, 0.2
# Walkers that have more axes to change need more steps, so there are fewer.
_WALKERS, _WALKING_AXES, _FEWEST_STEPS = (192, 512), 12_000, 64
# The first level takes this much of the way at once. After the last, this share of the steps is left for counting.
_FIRST_LEVEL, _COUNTING_SHARE, _STEPS_A_COUNT = 0.35, 0.15, 4
# Walkers are drawn anew by weight once they are worth less than this share of their number.
_EVEN_ENOUGH = 0.8
_MOVES = 4096
_NEVER = -1e6
# An axis follows another in a step if they are this closely correlated.
_FOLLOWING = 0.5


@dataclass(frozen=True)
class Gate(Labeller):
    """A guard's gate alone: 0 where it accepts. Walkers ask only this, which spares them the model and its ties."""

    graph: nodes.Graph
    features: Features
    faulty: frozenset[KernelId]
    classes, batch_cells, thread_safe = 1, 4096, True

    def engine(self, device: Device) -> CompiledEngine:
        return CompiledEngine(self.graph, self.features, self, device, None, self.faulty)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return reference.labels(self.graph, self.features.at(indices))

    def scores(self, cells: np.ndarray) -> np.ndarray:
        """Above 0 where it rejects. They are rounded, so that one processor ranks them like another."""
        both = reference.evaluate(self.features.at(cells.T.astype(np.intp)), self.graph.scores)[0]
        return (both[:, 1] - both[:, 0]).round(6)

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        raise NotImplementedError


def gate_of(prepared: PreparedModel) -> Gate | None:
    """That of a guard, if it compiles."""
    labeller, lowered = prepared.labeller, prepared.lowered
    if not isinstance(labeller, GatedLabeller):
        return None
    if lowered is not None and lowered.graph.gate is not None:
        return Gate(nodes.Graph(against_zero(lowered.graph.gate), 1), lowered.features, prepared.faulty)
    return Gate(*labeller.compiled, prepared.faulty) if labeller.compiled else None


class Walkers(NamedTuple):
    cells: np.ndarray
    chances: np.ndarray  # the logarithm of the proposal's at each cell
    weights: np.ndarray  # logarithms
    families: np.ndarray

    def resampled(self, count: int, rng: np.random.Generator) -> "Walkers":
        """So many of equal weight, by systematic resampling."""
        ends = relative(self.weights, largest := self.weights.max()).cumsum()
        chosen = ends[:-1].searchsorted((rng.random() + np.arange(count)) / count * ends[-1])
        weights = np.full(count, largest + math.log(ends[-1] / count))
        return Walkers(self.cells[:, chosen], self.chances[chosen], weights, self.families[chosen])


class Annealer:
    """One run. At level t, the walkers are spread over the region as the proposal to the power 1 - t."""

    def __init__(self, gate: Gate, proposal: Mixture, labeller: DrawLabeller) -> None:
        self._proposal, self._labeller = proposal, labeller
        self._engine, self._rng = gate.engine(labeller.worker.engine.list_device), labeller.rng

    def run(self, draws: int) -> Walkers:
        """Cells of the region. On average, each one's weights add up to the number of draws."""
        first = math.ceil(_FIRST_SHARE * draws)
        most = np.clip(_WALKING_AXES // len(self._labeller.shape), *_WALKERS)
        count = int(np.clip((draws - first) // _FEWEST_STEPS, 1, most))
        cells = self._drawn(first)
        cells = cells.compress(self._passes(cells), axis=1)
        hits = cells.shape[1]
        walkers = Walkers(
            cells,
            self._proposal.log_probability(cells),
            np.full(hits, math.log(draws / first)),
            np.arange(hits),
        )
        # The model labels the walkers that are counted, which takes draws too.
        steps = int(((draws - first) // count - 2) / (1 + _COUNTING_SHARE / _STEPS_A_COUNT))
        if not hits or steps < _STEPS_A_COUNT:
            return walkers._replace(weights=walkers.weights - walkers.chances)
        counted = list(self._walked(walkers, count, steps))
        cells, chances, weights, families = map(np.hstack, zip(*counted, strict=True))
        return Walkers(cells, chances, weights - math.log(len(counted)), families)

    def _walked(self, walkers: Walkers, count: int, steps: int) -> Iterator[Walkers]:
        """The walkers every few steps, once they have reached the last level."""
        rng, shape, moves, reached = self._rng, self._labeller.shape, self._moves(), 0.0
        levels = np.linspace(_FIRST_LEVEL, 1, int((1 - _COUNTING_SHARE) * steps))
        for left, level in zip(range(steps)[::-1], np.append(levels, np.ones(steps)), strict=False):
            walkers.weights[:] -= (level - reached) * walkers.chances
            if (
                not reached
                or effective_size(relative(walkers.weights, walkers.weights.max())) < _EVEN_ENOUGH * count
            ):
                walkers = walkers.resampled(count, rng)
            cells, chances, reached = walkers.cells, walkers.chances, level
            tried = cells + moves[:, rng.integers(moves.shape[1], size=count)]
            moving = np.flatnonzero(((tried >= 0) & (tried < shape)).all(axis=0))
            new, old = self._proposal.log_probability(tried[:, moving]), chances[moving]
            allowed = (1 - level) * (new.clip(_NEVER) - old) > -rng.standard_exponential(count)[moving]
            allowed[allowed] = self._passes(tried[:, moving[allowed]])
            moving = moving[allowed]
            cells[:, moving], chances[moving] = tried[:, moving], new[allowed]
            if level == 1 and not left % _STEPS_A_COUNT:
                yield Walkers(*(each.copy() for each in walkers))

    def _moves(self) -> np.ndarray:
        """Steps and their opposites: along one axis, along one with those that follow it, and along all."""
        rng, drawn = self._rng, self._drawn(_MOVES)
        # Neighbouring draws come from the same part of the mixture.
        gaps = np.diff(drawn)
        axes, places = np.nonzero(gaps)
        if not len(axes):
            return np.zeros_like(self._labeller.shape)
        chosen = rng.integers(len(axes), size=_MOVES)
        axes, lengths = axes[chosen], gaps[axes[chosen], places[chosen]]
        covariance = gaps @ gaps.T / gaps.shape[1] + CELL_VARIANCE * np.eye(len(gaps))
        variances = covariance.diagonal()
        # Alone, an axis can go only as far as the others leave it free.
        freedom = np.minimum(1, 1.5 / np.sqrt(np.linalg.inv(covariance).diagonal() * variances))
        alone = np.eye(len(gaps))[:, axes] * np.sign(lengths) * np.ceil(abs(lengths) * freedom[axes])
        follows = covariance**2 > _FOLLOWING**2 * np.outer(variances, variances)
        led = (follows * covariance / variances)[:, axes] * lengths
        together = gaps * rng.uniform(0.3, 1.2, gaps.shape[1]) / math.sqrt(len(gaps))
        moves = np.rint(np.hstack([alone, led, together]))
        moves = moves.compress(moves.any(axis=0), axis=1)
        return np.hstack([moves, -moves])

    def _drawn(self, draws: int) -> np.ndarray:
        return self._proposal.on_host(self._labeller.shape, draws, self._rng)

    def _passes(self, cells: np.ndarray) -> np.ndarray:
        self._labeller.evaluations += cells.shape[1]
        return self._labeller.label(cells, self._engine) == 0
