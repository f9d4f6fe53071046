"""Walks that leave the known body of a region, to find the slabs, arms and blocks that are attached to it."""

import numpy as np

from edcap_dist.estimation.oracle import Oracle
from edcap_dist.estimation.proposals import Mixture

# Walks end early once all the leaders have been neglected cells for so many generations.
_GENERATIONS, _SPREADING = 64, 12
# This share of the steps starts from the leaders, the cells least likely to be drawn. Each takes so many.
_LEADING_SHARE, _STEPS_A_LEADER = 0.3, 3
# These shares leave the body's bounding box: through a face, and past a corner.
_FACE_SHARE, _CORNER_SHARE = 0.48, 0.16
# The box leaves out this share of the hits at each end, which may lie in a part already.
_STRAY_SHARE = 0.01
_CROSSED_SHARE = 0.75
_MOST_STARTS = 1 << 14


def neglected_cells(
    oracle: Oracle, proposal: Mixture, hits: np.ndarray, least: float, draws: int
) -> np.ndarray:
    """Cells of the region whose log probability is below `least`, from walks that start at the hits.

    A draw must be right on every axis at once, so it misses a slab or an arm. A step changes one axis, and can
    follow it.
    """
    rng, shape, steps = oracle.rng, oracle.shape, draws // _GENERATIONS
    led, faces, corners = (int(share * steps) for share in (_LEADING_SHARE, _FACE_SHARE, _CORNER_SHARE))
    leaders = hits[:, rng.permutation(hits.shape[1])[:_MOST_STARTS]]
    box = np.quantile(leaders, [_STRAY_SHARE, 1 - _STRAY_SHARE], axis=1, method="nearest")
    body, hits, spread = leaders, _some(hits, _MOST_STARTS, rng), 0
    logs = proposal.log_probability(leaders)
    for _ in range(_GENERATIONS):
        # The way from one leader to another follows a part that is tilted.
        one, other, third = (_some(leaders, led // 2, rng) for _ in range(3))
        plain = np.hstack(
            [_some(hits, steps - led - faces - corners, rng), _some(leaders, led - led // 2, rng)]
        )
        tried = np.hstack(
            [
                plain + _steps(plain.shape[1], shape[:, 0], rng),
                one + other - third,
                _through_faces(_crossed(body, faces, rng), box, shape[:, 0], rng),
                _past_corners(_some(body, corners, rng), box, shape, rng),
            ]
        )
        reached = oracle.among(tried - np.floor(tried / shape) * shape, steps)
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


def _crossed(cells: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Most take half their axes from a second cell, since the way into a part may begin at none of those at hand."""
    swapped = (rng.random((len(cells), count)) < 0.5) & (rng.random(count) < _CROSSED_SHARE)
    return np.where(swapped, _some(cells, count, rng), _some(cells, count, rng))


def _steps(count: int, sides: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each is along one axis, and anything from a cell to the whole side long."""
    steps, axes = np.zeros((len(sides), count)), rng.choice(np.flatnonzero(sides > 1), count)
    steps[axes, np.arange(count)] = np.floor(sides[axes] ** rng.random(count)) * rng.choice([-1, 1], count)
    return steps


def _through_faces(
    cells: np.ndarray, box: np.ndarray, sides: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each cell moves along one axis, mostly to just outside the box."""
    count = cells.shape[1]
    axes, ends = rng.choice(np.flatnonzero(sides > 1), count), rng.integers(2, size=count)
    beyond = np.floor(sides[axes] ** (rng.random(count) ** 3))
    cells[axes, np.arange(count)] = box[ends, axes] + (2 * ends - 1) * beyond
    return cells


def _past_corners(
    cells: np.ndarray, box: np.ndarray, shape: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each cell moves up or down on every axis, by most of the box's width. A block may touch only an edge."""
    lengths = np.ceil((box[1] - box[0] + 1)[:, None] * rng.uniform(0.6, 1, cells.shape[1]))
    return (cells + lengths * rng.choice([-1, 1], cells.shape)).clip(0, shape - 1)
