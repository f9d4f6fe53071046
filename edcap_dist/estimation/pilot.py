"""The pilot: fits a proposal to one region, by the cross-entropy method.

Its samples never enter an estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from edcap_dist.estimation.autoregressive import MOST_CORRELATED_AXES, AutoregressiveProposal, split
from edcap_dist.estimation.oracle import Oracle
from edcap_dist.estimation.proposals import (
    KernelDensityProposal,
    Mixture,
    Part,
    Uniform,
    effective_size,
    log_sum,
    relative,
)
from edcap_dist.estimation.walks import neglected_cells

_MOST_ROUNDS, _REMEMBERED_ROUNDS = 16, 4
_LEAST_ROUND, _MOST_ROUND = 400, 12_000
# A gate's region takes small rounds while two of them still add so many nats to its size, and then a few larger ones.
_GROWING_ROUNDS, _GROWTH, _GROWING_SHARE, _SETTLING_ROUNDS = 48, 1.0, 0.7, 7
# Those level fewer weights, so that the fit leaves out no part: this share, and at least so many.
_SETTLING_ELITE = 0.02, 40
# On the way down a gate's score, each level keeps this share of the draws, and the heaviest of those are levelled.
_DESCENDING_SHARE, _LEVEL_SHARE, _LEVELLED_SHARE = 0.45, 0.07, 0.15
# A round whose draws are each worth this much, twice running, ends the pilot.
_GOOD_EFFICIENCY = 0.08
_ELITE_SHARE, _FEWEST_FITTED, _MOST_FITTED = 0.05, 20, 3000
_INITIAL_ANCHORS, _MOST_SCALES = 96, 8
_INITIAL_POWERS = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)
# While a round has fewer effective hits than this, the region is far larger than the proposal, so it leaps.
_LOST, _LEAPING_POWERS = 3, (0.8, 0.6, 0.3)
# Of a fitted proposal, the shares of its parts as they are, of their wider copies, and of one wide fit to all the hits.
_FITTED, _WIDER, _WIDEST = 0.6, 0.3, 0.1
_EVERYWHERE = 0.15
_KDE_TRIAL_SHARE, _MOST_KDE_SHARE = 0.25, 0.98
# In nats a cell. Weighing costs time for each anchor.
_LEAST_GAIN, _GAIN_AN_ANCHOR = 0.01, 2e-4
# The shares of the budget for the first part and for one exploration, and the rounds that size what it finds.
_FIRST_SHARE, _EXPLORING_SHARE, _TRIAL_ROUNDS = 0.4, 0.3, 3
# A small budget explores with a larger share, since the way into a part is as rare whatever the budget.
_MORE_STEPS = 10_000
_LEAST_EXPLORING_BUDGET, _FEWEST_STEPS, _MOST_STEPS, _MOST_EXPLORATIONS = 8000, 1000, 1 << 20, 5
# A cell is neglected if it is drawn 100 times less often than an even spread over the region would draw it.
_NEGLECT = math.log(100)
# Neglected cells get a part if they are this share of the rest: beside a good fit, and beside a poor one.
_NEGLIGIBLE, _FRINGE = math.log(3e-4), math.log(0.03)

Scores = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class StartingCells:
    """What is known of a region beforehand."""

    anchors: np.ndarray  # training cells
    found: np.ndarray  # all the hits among `uniform_draws`
    uniform_draws: float
    outer: Mixture | None = None  # a proposal for a region that contains it


class Fit(NamedTuple):
    proposal: Mixture | None  # None if nothing better than uniform draws was found
    log_size: float  # of the region's main part. It errs low


class HitPool:
    """The hits of the uniform screening draws and of the last few rounds, weighed as one sample."""

    def __init__(self, start: StartingCells, shape: np.ndarray) -> None:
        self.cells, self.levelled = start.found, (_ELITE_SHARE, 100)
        self._rounds_left = np.full(start.found.shape[1], np.inf)
        self._uniform = math.log(start.uniform_draws) - Uniform(shape).log_cells
        self._sources: list[tuple[Mixture, int]] = []
        # The logarithm of how often each source is expected to draw each cell.
        self._densities = np.empty((0, len(self._rounds_left)))

    def add(self, proposal: Mixture, draws: int, hits: np.ndarray) -> float:
        """Add a round's hits, and return their effective number for each draw."""
        self._rounds_left -= 1
        kept, recent = self._rounds_left > 0, slice(1 - _REMEMBERED_ROUNDS, None)
        old, self._sources = self.cells[:, kept], [*self._sources[recent], (proposal, draws)]
        of_old = np.vstack([self._densities[recent, kept], proposal.log_probability(old) + math.log(draws)])
        of_new = np.array([source.log_probability(hits) + math.log(n) for source, n in self._sources])
        self.cells, self._densities = np.hstack([old, hits]), np.hstack([of_old, of_new])
        self._rounds_left = np.append(self._rounds_left[kept], np.full(hits.shape[1], _REMEMBERED_ROUNDS))
        return effective_size(relative(-of_new[-1], -of_new[-1].min())) / draws if hits.size else 0

    @property
    def log_size(self) -> float:
        """The logarithm of the region's size. It errs low, and one heavy hit cannot sway it."""
        return float(log_sum(self._levelled())) if self.cells.size else -math.inf

    def _levelled(self) -> np.ndarray:
        """The logarithms of the weights. The largest are levelled, so that no few cells decide a fit."""
        logs = -np.logaddexp(log_sum(self._densities), self._uniform)
        share, fewest = self.levelled
        levelled = min(len(logs) // 2, max(int(share * len(logs)), fewest + len(self.cells)))
        return np.minimum(logs, np.sort(logs)[-1 - levelled])

    def elite(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cells and weights to fit."""
        logs = self._levelled()
        weights = relative(logs, logs.max())
        # Light cells are thinned out, and those that remain carry their weight.
        floor = min(weights.sum() / _MOST_FITTED, 1)
        kept = floor * rng.random(len(weights)) <= weights
        return self.cells[:, kept], np.maximum(weights[kept], floor)


class PartFitter:
    """Learns a proposal for the cells that `hits_of` gives, by fitting each round of draws to the hits before it."""

    def __init__(
        self,
        oracle: Oracle,
        hits_of: Callable[[Mixture, int], np.ndarray],
        start: StartingCells,
        initial: Mixture,
        draws: int,
        is_smooth: bool = False,
    ) -> None:
        """A smooth region needs no kernel density, but a proposal under which walkers can go anywhere."""
        self._is_smooth = is_smooth
        self._oracle, self._hits_of, self._start, self.draws = oracle, hits_of, start, draws
        self.pool, self.efficiencies = HitPool(start, oracle.shape), list[float]()
        self.proposal = self._tried = initial
        anchors, self._trial = start.anchors, _KDE_TRIAL_SHARE
        variances = np.square(oracle.shape / 64)
        self._kde = (
            KernelDensityProposal(anchors, variances, oracle.shape)
            if anchors.size and not is_smooth
            else None
        )
        self.is_good = False

    @property
    def result(self) -> Fit:
        is_useful = max(self.efficiencies) > self._start.found.shape[1] / self._start.uniform_draws
        return Fit(self.proposal if is_useful else None, self.pool.log_size)

    def learn(self, budget: float, rounds: int = _MOST_ROUNDS) -> None:
        """Fit until the proposal is good, it has had so many rounds in all, or the oracle has spent the budget."""
        while (
            not self.is_good and len(self.efficiencies) < rounds and self._oracle.draws + self.draws <= budget
        ):
            self._round()

    def _round(self) -> None:
        pool, shape, efficiencies = self.pool, self._oracle.shape, self.efficiencies
        efficiencies.append(pool.add(self._tried, self.draws, self._hits_of(self._tried, self.draws)))
        if pool.cells.shape[1] < _FEWEST_FITTED + len(shape) / 4:
            if pool.cells.size or self._start.anchors.size:
                self.proposal = self._tried = _initial_proposal(self._start.anchors, pool.cells, shape)
            return
        cells, weights = pool.elite(self._oracle.rng)
        if self._kde and self._trial:
            # Its first variances are a guess, so it takes an extra step.
            self._kde = self._kde.refitted(cells, weights)
        self.proposal, whole, self._kde = _refit(cells, weights, shape, self._kde, self._trial)
        if self._is_smooth:
            everywhere = AutoregressiveProposal.everywhere(cells, weights, shape)
            self.proposal = Mixture([(1 - _EVERYWHERE, self.proposal), (_EVERYWHERE, everywhere)])
        self.is_good = len(efficiencies) > 2 and min(efficiencies[-2:]) > _GOOD_EFFICIENCY
        is_lost = efficiencies[-1] * self.draws < _LOST
        leaps = [whole.flattened(power) for power in _LEAPING_POWERS if is_lost]
        self._tried, self._trial = Mixture([(1, self.proposal), *((1, leap) for leap in leaps)]), 0


def fit_proposal(start: StartingCells, oracle: Oracle, budget: int) -> Fit:
    """For a region of any shape."""
    draws = min(budget, max(_LEAST_ROUND, min(budget // _MOST_ROUNDS, _MOST_ROUND)))
    initial = _initial_proposal(start.anchors, start.found, oracle.shape)
    parts = [first := PartFitter(oracle, oracle.hits, start, initial, draws)]
    if budget >= _LEAST_EXPLORING_BUDGET and len(oracle.shape) <= MOST_CORRELATED_AXES:
        first.learn(_FIRST_SHARE * budget)
        parts += _attached(oracle, first, max(_LEAST_ROUND, draws // 2), budget)
    if len(parts) > 1:
        return Fit(_joined(parts), first.pool.log_size)
    first.learn(budget)
    return first.result


def fit_smooth_proposal(
    start: StartingCells, oracle: Oracle, budget: int, scores: Scores | None = None
) -> Fit:
    """For a region in a level set of a gate's score. It is approached from the rows, and by `scores` from afar."""
    draws = min(budget, max(_LEAST_ROUND, min(budget // _GROWING_ROUNDS, _MOST_ROUND)))
    enough, fits = _FEWEST_FITTED + len(oracle.shape), [start.outer]
    for cells in (start.anchors, start.found):
        if cells.shape[1] >= enough:
            fits.append(_refit(cells, np.ones(cells.shape[1]), oracle.shape, None, 0)[0])
    if start.anchors.size and start.anchors.shape[1] < enough:
        fits.append(_initial_proposal(start.anchors, start.found, oracle.shape))
    if scores and start.found.shape[1] < _MOST_FITTED * _ELITE_SHARE:
        fits += [_descended(scores, oracle, draws, int(_DESCENDING_SHARE * budget) // draws)] * 2
    if not any(fits):
        fits = [_initial_proposal(start.anchors, start.found, oracle.shape)]
    initial = Mixture((1, each) for each in fits if each)
    fitter = PartFitter(oracle, oracle.hits, start, initial, draws, is_smooth=True)
    sizes: list[float] = []
    while len(sizes) < 3 or not sizes[-1] < sizes[-3] + _GROWTH or np.isinf(sizes[-1]):
        fitter.learn(max(draws, _GROWING_SHARE * budget), len(sizes) + 1)
        if len(fitter.efficiencies) == len(sizes):
            break
        sizes.append(fitter.pool.log_size)
    fitter.draws = max(draws, min((budget - oracle.draws) // _SETTLING_ROUNDS, 3 * _MOST_ROUND // 2))
    fitter.pool.levelled = _SETTLING_ELITE
    fitter.learn(budget, len(sizes) + _SETTLING_ROUNDS)
    return fitter.result


def _descended(scores: Scores, oracle: Oracle, draws: int, rounds: int) -> Mixture | None:
    """Each round is fitted to the lowest scores of the one before. None if they never reach what the gate accepts."""
    shape, proposal = oracle.shape, None
    for _ in range(rounds):
        if proposal is None:
            cells = np.floor(oracle.rng.random((len(shape), draws)) * shape)
        else:
            cells = proposal.on_host(shape, draws, oracle.rng)
        oracle.draws, oracle.evaluations = oracle.draws + draws, oracle.evaluations + cells.shape[1]
        if not cells.size:
            break
        level = max(0, np.quantile(own := scores(cells), _LEVEL_SHARE, method="higher"))
        cells = cells[:, own <= level]
        logs = np.zeros(cells.shape[1]) if proposal is None else -proposal.log_probability(cells)
        logs = np.minimum(logs, np.quantile(logs, 1 - _LEVELLED_SHARE))
        proposal = _refit(cells, relative(logs, logs.max()), shape, None, 0)[0]
        if not level:
            return proposal
    return None


def _attached(oracle: Oracle, first: PartFitter, draws: int, budget: int) -> list[PartFitter]:
    """A part for the cells that walks find and the proposals neglect, again and again."""
    parts, neglect, steps = [first], _NEGLECT, min(_MOST_STEPS, int(_EXPLORING_SHARE * budget) + _MORE_STEPS)
    for _ in range(_MOST_EXPLORATIONS if first.pool.cells.size else 0):
        # A poor fit neglects its own fringes, and more rounds of it mend that better than a new part would.
        is_settled = first.is_good or len(parts) > 1
        spare = min(steps if is_settled else steps // 3, budget - oracle.draws - _TRIAL_ROUNDS * draws)
        if spare < _FEWEST_STEPS:
            break
        known, size = _joined(parts), float(log_sum(np.array([part.pool.log_size for part in parts])))
        least, hits = -size - neglect, np.hstack([part.pool.cells for part in parts])
        if not (cells := neglected_cells(oracle, known, hits, least, spare)).size:
            break
        initial, none = _refit(cells, np.ones(cells.shape[1]), oracle.shape, None, 0)[0], cells[:, :0]
        hits_of = partial(_neglected_hits, oracle, known, least)
        part = PartFitter(oracle, hits_of, StartingCells(none, none, 1), initial, draws)
        part.learn(budget, _TRIAL_ROUNDS)
        if part.pool.log_size > size + (_NEGLIGIBLE if is_settled else _FRINGE):
            part.learn(budget)
            parts += [part] if part.pool.cells.size else []
        elif is_settled:
            # The walks went into the region's corners. Next time they must go further to count.
            neglect, steps = 2 * neglect, steps // 2
        else:
            break
    return parts[1:]


def _neglected_hits(
    oracle: Oracle, known: Mixture, least: float, proposal: Mixture, draws: int
) -> np.ndarray:
    hits = oracle.hits(proposal, draws)
    return hits[:, known.log_probability(hits) < least]


def _joined(parts: list[PartFitter]) -> Mixture:
    """The parts' mixture. Shares go by the roots of the sizes, so that an underestimated part is not starved."""
    roots = np.array([part.pool.log_size for part in parts]) / 2
    return Mixture(zip(relative(roots, roots.max()), (part.proposal for part in parts), strict=True))


def _initial_proposal(anchors: np.ndarray, found: np.ndarray, shape: np.ndarray) -> Mixture:
    """A mixture of every scale, from a cell to the box, around the rows and around the hits so far."""
    scales = np.geomspace(0.25, 0.2 / shape.max(), int(np.clip(math.log2(shape.max()) + 1, 2, _MOST_SCALES)))
    parts: list[tuple[float, Part]] = []
    for cells in (anchors, found):
        if cells.size:
            some = cells[:, :_INITIAL_ANCHORS]
            fit = AutoregressiveProposal.fit(cells, np.ones(cells.shape[1]), shape)
            for scale in scales:
                parts.append((1 / len(scales), KernelDensityProposal(some, np.square(scale * shape), shape)))
            parts += [(1 / len(_INITIAL_POWERS), fit.flattened(power)) for power in _INITIAL_POWERS]
    return Mixture(parts)


def _refit(
    cells: np.ndarray, weights: np.ndarray, shape: np.ndarray, kde: KernelDensityProposal | None, trial: float
) -> tuple[Mixture, AutoregressiveProposal, KernelDensityProposal | None]:
    """The next proposal, one fit to all the cells, and the kernel density if it earns a share or gets `trial`."""
    groups = split(cells, weights)
    fits = [AutoregressiveProposal.fit(*group, shape) for group in groups]
    whole = fits[0] if len(fits) == 1 else AutoregressiveProposal.fit(cells, weights, shape)
    parts: list[AutoregressiveProposal | KernelDensityProposal] = [*fits]
    shares = np.array([group[1].sum() for group in groups]) / weights.sum()
    if kde is not None:
        kde = kde.refitted(cells, weights)
        share = max(trial, _earned_share(kde, Mixture(zip(shares, parts, strict=True)), cells, weights))
        if not share:
            kde = None
        else:
            shares, parts = np.append((1 - share) * shares, share), [*parts, kde]
    # In many dimensions, a little more variance on every axis is already a long way.
    power = math.exp(-2 / math.sqrt(len(shape) + 3))
    mixture: list[tuple[float, Part]] = [(_WIDEST, whole.flattened(power**2))]
    for share, part in zip(shares, parts, strict=True):
        mixture += [(_FITTED * share, part), (_WIDER * share, part.flattened(power))]
    return Mixture(mixture), whole, kde


def _earned_share(kde: KernelDensityProposal, fits: Mixture, cells: np.ndarray, weights: np.ndarray) -> float:
    """The kernel density's share in the mixture that makes the cells likeliest; 0 if that is not worth its time."""
    odds, share = np.exp(np.clip(kde.log_probability(cells) - fits.log_probability(cells), -50, 50)), 0.5
    for _ in range(20):
        share = float(np.average(share * odds / (share * odds + 1 - share), weights=weights))
    gain = np.average(np.log(share * odds + 1 - share), weights=weights)
    return min(share, _MOST_KDE_SHARE) if gain > _LEAST_GAIN + _GAIN_AN_ANCHOR * kde.anchors.shape[1] else 0
