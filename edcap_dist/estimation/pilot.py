"""Learns where one class's region lies, by the cross-entropy method. Its samples never enter an estimate."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edcap_dist.estimation.exploring import neglected_cells
from edcap_dist.estimation.halo import Halo
from edcap_dist.estimation.mixture import Mixture, Proposal, Uniform, effective_size, log_sum, relative
from edcap_dist.estimation.patch import MOST_CORRELATED_AXES, Patch
from edcap_dist.estimation.probing import Probe
from edcap_dist.estimation.splitting import split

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
# The shares of the budget for the first part and for one exploration, and the rounds kept back to fit what it finds.
_FIRST_SHARE, _EXPLORING_SHARE, _ROUNDS_A_PART = 0.4, 0.35, 3
_LEAST_EXPLORING_BUDGET, _FEWEST_STEPS, _MOST_STEPS, _MOST_EXPLORATIONS = 8000, 1000, 1 << 20, 5
# A cell is neglected if it is drawn 100 times less often than an even spread over the region would draw it.
_NEGLECT, _NEGLIGIBLE = math.log(100), math.log(1e-3)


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
    def log_weights(self) -> np.ndarray:
        return -np.logaddexp(log_sum(self._densities), self._uniform)

    @property
    def log_size(self) -> float:
        return float(log_sum(self.log_weights)) if self.cells.size else -math.inf

    def elite(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cells and weights to fit. The largest weights are levelled, so that no few cells decide the fit."""
        logs = self.log_weights
        levelled = min(len(logs) // 2, max(int(_ELITE_SHARE * len(logs)), 100 + len(self.cells)))
        ceiling = np.sort(logs)[-1 - levelled]
        weights = relative(np.minimum(logs, ceiling), ceiling)
        # Light cells are thinned out, and those that remain carry their weight.
        floor = min(weights.sum() / _MOST_FITTED, 1)
        kept = floor * rng.random(len(weights)) <= weights
        return self.cells[:, kept], np.maximum(weights[kept], floor)


class Part(NamedTuple):
    """A proposal for some of a region."""

    proposal: Proposal
    hits: np.ndarray
    log_size: float


def fit_proposal(probe: Probe, label: int, leads: Leads, budget: int) -> Proposal | None:
    """None if it found nothing better than uniform draws."""
    shape = probe.shape
    draws = min(budget, max(_LEAST_ROUND, min(budget // _MOST_ROUNDS, _MOST_ROUND)))
    learner = Learner(probe, label, draws, budget)
    explores = budget >= _LEAST_EXPLORING_BUDGET and len(shape) <= MOST_CORRELATED_AXES
    first = replace(learner, budget=int(_FIRST_SHARE * budget)) if explores else learner
    part = first.learn(leads, _opening(leads.anchors, leads.found, shape))
    if part is None:
        return None
    return (
        _explored(replace(learner, draws=max(_LEAST_ROUND, draws // 2)), part) if explores else part.proposal
    )


@dataclass(frozen=True)
class Learner:
    """Fits each round of `draws` to the hits before it, until the probe has spent the budget."""

    probe: Probe
    label: int
    draws: int
    budget: int
    # With these, it learns only the cells to which that proposal gives a log probability below `least`.
    earlier: Proposal | None = None
    least: float = 0

    def learn(self, leads: Leads, opening: Proposal, negligible: float = -math.inf) -> Part | None:
        """None if uniform draws do as well, or the logarithm of the size stays below `negligible`."""
        probe, shape, draws = self.probe, self.probe.shape, self.draws
        pool, efficiencies, trial = Pool(leads, shape), [], _HALO_TRIAL
        halo = Halo(leads.anchors, np.square(shape / 64), shape) if leads.anchors.size else None
        proposal = tried = opening
        for _ in range(min(_MOST_ROUNDS, (self.budget - probe.draws) // draws)):
            efficiencies.append(pool.add(tried, draws, self._hits(tried)))
            if len(efficiencies) > 1 and pool.log_size < negligible:
                return None
            if pool.cells.shape[1] < _FEWEST_FITTED + len(shape) / 4:
                proposal = tried = _opening(leads.anchors, pool.cells, shape) if pool.cells.size else tried
                continue
            cells, weights = pool.elite(probe.rng)
            if halo and trial:
                # Its first variances are a guess, so it takes an extra step.
                halo = halo.refitted(cells, weights)
            proposal, whole, halo = _refit(cells, weights, shape, halo, trial)
            if len(efficiencies) > 2 and min(efficiencies[-2:]) > _GOOD_EFFICIENCY:
                break
            leaps = [whole.flattened(power) for power in _LEAPING_POWERS if efficiencies[-1] * draws < _LOST]
            tried, trial = Mixture((1, part) for part in (proposal, *leaps)), 0
        uniform = leads.found.shape[1] / leads.uniform_draws
        return Part(proposal, pool.cells, pool.log_size) if max(efficiencies) > uniform else None

    def _hits(self, proposal: Proposal) -> np.ndarray:
        hits = self.probe.hits(proposal, self.draws, self.label)
        return hits if self.earlier is None else hits[:, self.earlier.log_probability(hits) < self.least]


def _explored(learner: Learner, first: Part) -> Proposal:
    """Adds a part for the cells that walks find and the proposal neglects, again and again."""
    probe, parts, proposal, neglect = learner.probe, [first], first.proposal, _NEGLECT
    steps = min(_MOST_STEPS, int(_EXPLORING_SHARE * learner.budget))
    for _ in range(_MOST_EXPLORATIONS if first.hits.size else 0):
        spare = min(steps, learner.budget - probe.draws - _ROUNDS_A_PART * learner.draws)
        if spare < _FEWEST_STEPS:
            break
        size = float(log_sum(np.array([part.log_size for part in parts])))
        least, hits = -size - neglect, np.hstack([part.hits for part in parts])
        cells = neglected_cells(probe, learner.label, proposal, hits, least, spare)
        if not cells.size:
            break
        opening = _refit(cells, np.ones(cells.shape[1]), probe.shape, None, 0)[0]
        rest = replace(learner, earlier=proposal, least=least)
        part = rest.learn(Leads(cells[:, :0], cells[:, :0], 1), opening, size + _NEGLIGIBLE)
        if part is None or not part.hits.size:
            # The walks went into the region's corners. Next time they must go further to count.
            neglect, steps = 2 * neglect, steps // 2
            continue
        parts.append(part)
        # A share in proportion to its size would starve a part whose size came out too small.
        sizes = np.array([each.log_size for each in parts]) / 2
        proposal = Mixture(zip(relative(sizes, sizes.max()), (each.proposal for each in parts), strict=True))
    return proposal


def _opening(anchors: np.ndarray, found: np.ndarray, shape: np.ndarray) -> Proposal:
    """Every scale at once, from a cell to the box, around the rows and around the hits so far."""
    rungs = np.geomspace(0.25, 0.2 / shape.max(), int(np.clip(math.log2(shape.max()) + 1, 2, _MOST_RUNGS)))
    parts: list[tuple[float, Proposal]] = []
    for cells in (anchors, found):
        if cells.size:
            some, patch = cells[:, :_OPENING_ANCHORS], Patch.fit(cells, np.ones(cells.shape[1]), shape)
            parts += [(1 / len(rungs), Halo(some, np.square(rung * shape), shape)) for rung in rungs]
            parts += [(1 / len(_OPENING_POWERS), patch.flattened(power)) for power in _OPENING_POWERS]
    return Mixture(parts)


def _refit(
    cells: np.ndarray, weights: np.ndarray, shape: np.ndarray, halo: Halo | None, trial: float
) -> tuple[Proposal, Patch, Halo | None]:
    """The next proposal, one patch over it all, and the halo if it has earned a share, or is given `trial`."""
    groups = split(cells, weights)
    patches = [Patch.fit(*group, shape) for group in groups]
    whole = patches[0] if len(patches) == 1 else Patch.fit(cells, weights, shape)
    parts: list[Patch | Halo] = [*patches]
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


def _earned_share(halo: Halo, patches: Proposal, cells: np.ndarray, weights: np.ndarray) -> float:
    """The halo's share in the mixture that makes the cells likeliest; 0 if that is not worth its time."""
    odds, share = np.exp(np.clip(halo.log_probability(cells) - patches.log_probability(cells), -50, 50)), 0.5
    for _ in range(20):
        share = float(np.average(share * odds / (share * odds + 1 - share), weights=weights))
    gain = np.average(np.log(share * odds + 1 - share), weights=weights)
    return min(share, _MOST_HALO) if gain > _LEAST_GAIN + _GAIN_AN_ANCHOR * halo.anchors.shape[1] else 0
