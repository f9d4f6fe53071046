"""Learns where one class's region lies, by the cross-entropy method. Its samples never enter an estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from edcap_dist.estimation.autoregressive import MOST_CORRELATED_AXES, Patch, split
from edcap_dist.estimation.labelling import DrawLabeller
from edcap_dist.estimation.proposals import (
    KernelDensityProposal,
    Mixture,
    Proposal,
    Uniform,
    effective_size,
    log_sum,
    relative,
)

_MOST_ROUNDS, _REMEMBERED_ROUNDS = 16, 4
_LEAST_ROUND, _MOST_ROUND = 400, 12_000
# A round whose draws are each worth this much, twice running, ends the pilot.
_GOOD_EFFICIENCY = 0.08
_ELITE_SHARE, _FEWEST_FITTED, _MOST_FITTED = 0.05, 20, 3000
_OPENING_ANCHORS, _MOST_RUNGS = 96, 8
_OPENING_POWERS = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)
# While a round has fewer effective hits than this, the region is far larger than the proposal, so it leaps.
_LOST, _LEAPING_POWERS = 3, (0.8, 0.6, 0.3)
# Of a fitted proposal, the shares of its parts as they are, of their wider copies, and of one wide patch.
_FITTED, _WIDER, _WIDEST = 0.6, 0.3, 0.1
_HALO_TRIAL, _MOST_HALO = 0.25, 0.98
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

# Walks end early once all the leaders have been neglected cells for so many generations.
_GENERATIONS, _SPREADING = 64, 12
# This share of the steps starts from the leaders, the cells least likely to be drawn. Each takes so many.
_LEADING_SHARE, _STEPS_A_LEADER = 0.3, 3
_MOST_STARTS = 1 << 14


@dataclass(frozen=True)
class Leads:
    """What is known of a region beforehand."""

    anchors: np.ndarray  # training cells
    found: np.ndarray  # all the hits among `uniform_draws`
    uniform_draws: float


class Pool:
    """The hits of the uniform survey and of the last few rounds, weighed as one sample."""

    def __init__(self, leads: Leads, shape: np.ndarray) -> None:
        self.cells = leads.found
        self._rounds_left = np.full(leads.found.shape[1], np.inf)
        self._uniform = math.log(leads.uniform_draws) - Uniform(shape).log_cells
        self._sources: list[tuple[Proposal, int]] = []
        # The logarithm of how often each source is expected to draw each cell.
        self._densities = np.empty((0, len(self._rounds_left)))

    def add(self, proposal: Proposal, draws: int, hits: np.ndarray) -> float:
        """Returns the effective number of these hits, for each draw."""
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
        """Of the region. It errs low, and one heavy hit cannot sway it."""
        return float(log_sum(self._levelled())) if self.cells.size else -math.inf

    def _levelled(self) -> np.ndarray:
        """The logarithms of the weights. The largest are levelled, so that no few cells decide a fit."""
        logs = -np.logaddexp(log_sum(self._densities), self._uniform)
        levelled = min(len(logs) // 2, max(int(_ELITE_SHARE * len(logs)), 100 + len(self.cells)))
        return np.minimum(logs, np.sort(logs)[-1 - levelled])

    def elite(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cells and weights to fit."""
        logs = self._levelled()
        weights = relative(logs, logs.max())
        # Light cells are thinned out, and those that remain carry their weight.
        floor = min(weights.sum() / _MOST_FITTED, 1)
        kept = floor * rng.random(len(weights)) <= weights
        return self.cells[:, kept], np.maximum(weights[kept], floor)


class Part:
    """Learns a proposal for the cells that `hits_of` gives, by fitting each round of draws to the hits before it."""

    def __init__(
        self,
        probe: DrawLabeller,
        hits_of: Callable[[Proposal, int], np.ndarray],
        leads: Leads,
        opening: Proposal,
        draws: int,
    ) -> None:
        self._probe, self._hits_of, self._leads, self._draws = probe, hits_of, leads, draws
        self.pool, self.efficiencies = Pool(leads, probe.shape), list[float]()
        self.proposal = self._tried = opening
        anchors, self._trial = leads.anchors, _HALO_TRIAL
        self._halo = (
            KernelDensityProposal(anchors, np.square(probe.shape / 64), probe.shape) if anchors.size else None
        )
        self.is_good = False

    def learn(self, budget: float, rounds: int = _MOST_ROUNDS) -> None:
        """Until it is good, has had so many rounds in all, or the probe has spent the budget."""
        while (
            not self.is_good and len(self.efficiencies) < rounds and self._probe.draws + self._draws <= budget
        ):
            self._round()

    def _round(self) -> None:
        pool, shape, efficiencies = self.pool, self._probe.shape, self.efficiencies
        efficiencies.append(pool.add(self._tried, self._draws, self._hits_of(self._tried, self._draws)))
        if pool.cells.shape[1] < _FEWEST_FITTED + len(shape) / 4:
            if pool.cells.size:
                self.proposal = self._tried = _opening(self._leads.anchors, pool.cells, shape)
            return
        cells, weights = pool.elite(self._probe.rng)
        if self._halo and self._trial:
            # Its first variances are a guess, so it takes an extra step.
            self._halo = self._halo.refitted(cells, weights)
        self.proposal, whole, self._halo = _refit(cells, weights, shape, self._halo, self._trial)
        self.is_good = len(efficiencies) > 2 and min(efficiencies[-2:]) > _GOOD_EFFICIENCY
        leaps = [
            whole.flattened(power) for power in _LEAPING_POWERS if efficiencies[-1] * self._draws < _LOST
        ]
        self._tried, self._trial = Mixture((1, part) for part in (self.proposal, *leaps)), 0


def fit_proposal(probe: DrawLabeller, label: int, leads: Leads, budget: int) -> Proposal | None:
    """None if it found nothing better than uniform draws."""
    draws = min(budget, max(_LEAST_ROUND, min(budget // _MOST_ROUNDS, _MOST_ROUND)))
    opening = _opening(leads.anchors, leads.found, probe.shape)
    parts = [first := Part(probe, partial(probe.hits, label=label), leads, opening, draws)]
    if budget >= _LEAST_EXPLORING_BUDGET and len(probe.shape) <= MOST_CORRELATED_AXES:
        first.learn(_FIRST_SHARE * budget)
        parts += _attached(probe, label, first, max(_LEAST_ROUND, draws // 2), budget)
    if len(parts) > 1:
        return _joined(parts)
    first.learn(budget)
    return first.proposal if max(first.efficiencies) > leads.found.shape[1] / leads.uniform_draws else None


def _attached(probe: DrawLabeller, label: int, first: Part, draws: int, budget: int) -> list[Part]:
    """A part for the cells that walks find and the proposals neglect, again and again."""
    parts, neglect, steps = [first], _NEGLECT, min(_MOST_STEPS, int(_EXPLORING_SHARE * budget) + _MORE_STEPS)
    for _ in range(_MOST_EXPLORATIONS if first.pool.cells.size else 0):
        # A poor fit neglects its own fringes, and more rounds of it mend that better than a new part would.
        is_settled = first.is_good or len(parts) > 1
        spare = min(steps if is_settled else steps // 3, budget - probe.draws - _TRIAL_ROUNDS * draws)
        if spare < _FEWEST_STEPS:
            break
        known, size = _joined(parts), float(log_sum(np.array([part.pool.log_size for part in parts])))
        least, hits = -size - neglect, np.hstack([part.pool.cells for part in parts])
        if not (cells := neglected_cells(probe, label, known, hits, least, spare)).size:
            break
        opening, none = _refit(cells, np.ones(cells.shape[1]), probe.shape, None, 0)[0], cells[:, :0]
        part = Part(
            probe, partial(_neglected_hits, probe, label, known, least), Leads(none, none, 1), opening, draws
        )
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
    probe: DrawLabeller, label: int, known: Proposal, least: float, proposal: Proposal, draws: int
) -> np.ndarray:
    hits = probe.hits(proposal, draws, label)
    return hits[:, known.log_probability(hits) < least]


def _joined(parts: list[Part]) -> Proposal:
    """Shares go by the roots of the sizes, so that a part whose size came out too small is not starved."""
    roots = np.array([part.pool.log_size for part in parts]) / 2
    return Mixture(zip(relative(roots, roots.max()), (part.proposal for part in parts), strict=True))


def _opening(anchors: np.ndarray, found: np.ndarray, shape: np.ndarray) -> Proposal:
    """Every scale at once, from a cell to the box, around the rows and around the hits so far."""
    rungs = np.geomspace(0.25, 0.2 / shape.max(), int(np.clip(math.log2(shape.max()) + 1, 2, _MOST_RUNGS)))
    parts: list[tuple[float, Proposal]] = []
    for cells in (anchors, found):
        if cells.size:
            some, patch = cells[:, :_OPENING_ANCHORS], Patch.fit(cells, np.ones(cells.shape[1]), shape)
            parts += [
                (1 / len(rungs), KernelDensityProposal(some, np.square(rung * shape), shape))
                for rung in rungs
            ]
            parts += [(1 / len(_OPENING_POWERS), patch.flattened(power)) for power in _OPENING_POWERS]
    return Mixture(parts)


def _refit(
    cells: np.ndarray,
    weights: np.ndarray,
    shape: np.ndarray,
    halo: KernelDensityProposal | None,
    trial: float,
) -> tuple[Proposal, Patch, KernelDensityProposal | None]:
    """The next proposal, one patch over it all, and the halo if it has earned a share, or is given `trial`."""
    groups = split(cells, weights)
    patches = [Patch.fit(*group, shape) for group in groups]
    whole = patches[0] if len(patches) == 1 else Patch.fit(cells, weights, shape)
    parts: list[Patch | KernelDensityProposal] = [*patches]
    shares = np.array([group[1].sum() for group in groups]) / weights.sum()
    if halo is not None:
        halo = halo.refitted(cells, weights)
        share = max(trial, _earned_share(halo, Mixture(zip(shares, parts, strict=True)), cells, weights))
        if not share:
            halo = None
        else:
            shares, parts = np.append((1 - share) * shares, share), [*parts, halo]
    # In many dimensions, a little more variance on every axis is already a long way.
    power = math.exp(-2 / math.sqrt(len(shape) + 3))
    mixture: list[tuple[float, Proposal]] = [(_WIDEST, whole.flattened(power**2))]
    for share, part in zip(shares, parts, strict=True):
        mixture += [(_FITTED * share, part), (_WIDER * share, part.flattened(power))]
    return Mixture(mixture), whole, halo


def _earned_share(
    halo: KernelDensityProposal, patches: Proposal, cells: np.ndarray, weights: np.ndarray
) -> float:
    """The halo's share in the mixture that makes the cells likeliest; 0 if that is not worth its time."""
    odds, share = np.exp(np.clip(halo.log_probability(cells) - patches.log_probability(cells), -50, 50)), 0.5
    for _ in range(20):
        share = float(np.average(share * odds / (share * odds + 1 - share), weights=weights))
    gain = np.average(np.log(share * odds + 1 - share), weights=weights)
    return min(share, _MOST_HALO) if gain > _LEAST_GAIN + _GAIN_AN_ANCHOR * halo.anchors.shape[1] else 0


def neglected_cells(
    probe: DrawLabeller, label: int, proposal: Proposal, hits: np.ndarray, least: float, draws: int
) -> np.ndarray:
    """Cells of the region whose log probability is below `least`, from walks that start at the hits."""
    rng, steps = probe.rng, draws // _GENERATIONS
    led, spread = int(_LEADING_SHARE * steps), 0
    leaders = hits[:, rng.permutation(hits.shape[1])[:_MOST_STARTS]]
    hits = _some(hits, _MOST_STARTS, rng)
    logs = proposal.log_probability(leaders)
    for _ in range(_GENERATIONS):
        starts = np.hstack([_some(hits, steps - led, rng), _some(leaders, led, rng)])
        # The way from one leader to another follows a part that is tilted.
        jumps = _some(leaders, led // 2, rng) - _some(leaders, led // 2, rng)
        probe.draws += steps
        starts += np.hstack([_steps(steps - led // 2, probe.shape[:, 0], rng), jumps])
        cells, labels = probe.label(starts - np.floor(starts / probe.shape) * probe.shape)
        reached = cells[:, labels == label]
        hits[:, rng.integers(hits.shape[1], size=reached.shape[1])] = reached
        leaders, logs = np.hstack([reached, leaders]), np.append(proposal.log_probability(reached), logs)
        # Neglected cells all rank alike, so the leaders spread where there is most room.
        kept = np.lexsort([rng.random(len(logs)), np.maximum(logs, least)])[: led // _STEPS_A_LEADER]
        leaders, logs = leaders[:, kept], logs[kept]
        if (spread := spread + (logs.max() < least)) == _SPREADING:
            break
    return leaders[:, logs < least]


def _some(cells: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return cells[:, rng.integers(cells.shape[1], size=count)]


def _steps(count: int, sides: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each is along one axis, and anything from a cell to the whole side long."""
    steps, axes = np.zeros((len(sides), count)), rng.choice(np.flatnonzero(sides > 1), count)
    steps[axes, np.arange(count)] = np.floor(sides[axes] ** rng.random(count)) * rng.choice([-1, 1], count)
    return steps
