"""Splits weighted cells into groups that are each about one Gaussian: the islands of a region, or its bends."""

import numpy as np

from edcap_dist.estimation.mixture import effective_size
from edcap_dist.estimation.patch import CELL_VARIANCE, MOST_CORRELATED_AXES, moments

_MOST_GROUPS, _STEPS, _PRINCIPAL_AXES = 12, 4, 3
# A split must gain this many nats a cell, besides paying for its parameters.
_LEAST_GAIN = 0.04
_NEGLIGIBLE = 0.02

Group = tuple[np.ndarray, np.ndarray]  # cells, and their weights


def split(cells: np.ndarray, weights: np.ndarray) -> list[Group]:
    """Halve the heaviest group again and again, for as long as two Gaussians fit it better than one."""
    waiting, groups = [(cells, weights)], list[Group]()
    while waiting and len(waiting) + len(groups) < _MOST_GROUPS and len(cells) <= MOST_CORRELATED_AXES:
        waiting.sort(key=lambda group: group[1].sum())
        group = waiting.pop()
        halves = _halves(*group)
        waiting += halves
        groups += [] if halves else [group]
    return groups + waiting


def _halves(cells: np.ndarray, weights: np.ndarray) -> list[Group]:
    axes, size = len(cells), effective_size(weights)
    least = 3 * axes + 10
    if size < 2 * least:
        return []
    first = _first_cut(cells, weights)
    for _ in range(_STEPS):
        parts = weights * first, weights * (1 - first)
        if min(part.sum() for part in parts) * size < least * weights.sum():
            return []
        one, other = (_log_density(cells, part) for part in parts)
        first = (1 + np.tanh((one - other) / 2)) / 2
    gains = np.maximum(one, other) + np.log1p(np.exp(-np.abs(one - other))) - _log_density(cells, weights)
    if np.average(gains, weights=weights) < _LEAST_GAIN + axes * (axes + 3) / 2 / size:
        return []
    kept = [(share > _NEGLIGIBLE, weights * share) for share in (first, 1 - first)]
    return [(cells[:, chosen], part[chosen]) for chosen, part in kept if chosen.any()]


def _first_cut(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """1 for the cells on one side. Of the grid's axes and the principal ones, it crosses the most two-humped."""
    mean, covariance = moments(cells, weights)
    principal = np.linalg.eigh(covariance)[1][:, -_PRINCIPAL_AXES:].T
    weights, centred = weights / weights.sum(), cells - mean
    along = np.vstack([centred, principal @ centred])
    squares = along * along
    second, third, fourth = (powers @ weights for powers in (squares, squares * along, squares * squares))
    # Kurtosis less the squared skew is 1 for two points and 3 for a bell. Tables fit a few levels as they are.
    spread = np.maximum(second, CELL_VARIANCE)
    humps = np.where(second > 1, fourth / spread**2 - third**2 / spread**3, 3)
    return (along[humps.argmin()] > 0).astype(float)


def _log_density(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the Gaussian with these weights' moments and mass, up to a constant."""
    mean, covariance = moments(cells, weights)
    root = np.linalg.cholesky(covariance)
    distances = np.square(np.linalg.inv(root) @ (cells - mean)).sum(axis=0)
    return np.log(weights.sum()) - np.log(root.diagonal()).sum() - distances / 2
