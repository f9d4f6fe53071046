"""Walks outwards from a region's hits, to find the parts that touch them and that a proposal neglects.

A draw must be right on every axis at once, so it misses a slab or an arm. A step changes one axis, and can follow it.
"""

import numpy as np

from edcap_dist.estimation.mixture import Proposal
from edcap_dist.estimation.probing import DrawLabeller

# Walks end early once all the leaders have been neglected cells for so many generations.
_GENERATIONS, _SPREADING = 64, 12
# This share of the steps starts from the leaders, the cells least likely to be drawn. Each takes so many.
_LEADING_SHARE, _STEPS_A_LEADER = 0.3, 3
_MOST_STARTS = 1 << 14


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
