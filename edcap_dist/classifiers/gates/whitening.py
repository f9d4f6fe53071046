"""A class's own coordinates, in which its rows form a round cloud of radius about 1. Every gate works in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.heads import affine, scaled

# With more features, a frame has a class's principal axes, and one more coordinate for the distance from them.
MOST_FULL_FEATURES, _PRINCIPAL_AXES = 64, 32
# In a usual row's squared distance, that last coordinate counts for so many times all the others.
_WEIGHT_OF_REST = 3
# No direction is thinner than this share of a feature's range.
_THINNEST = 1e-5
_RIDGES = np.logspace(-6, 3, 19)
_RIDGE_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Whitening:
    mean: np.ndarray  # (features,)
    axes: np.ndarray  # (features, axes), orthonormal or zero in a frame that has a rest
    spreads: np.ndarray  # (coordinates,): along each axis and, if there is one more, away from them all

    def node(
        self, x: nodes.Node, change: Callable[[nodes.Node], nodes.Node] = lambda along: along
    ) -> nodes.Node:
        """The coordinates, with a change to those along the axes."""
        projected, count = affine(x, self.axes, -self.mean @ self.axes), self.axes.shape[1]
        along = change(scaled(projected, 1 / self.spreads[:count]))
        if len(self.spreads) == count:
            return along
        rest = nodes.Norm(nodes.Sum((x, affine(projected, -self.axes.T, -self.mean))))
        return nodes.Concat((along, scaled(rest, 1 / self.spreads[count])))

    def coordinates(self, rows: np.ndarray) -> np.ndarray:
        return reference.evaluate(rows, self.node(nodes.Input(len(self.mean))))[0]


def fit_frames(groups: Sequence[np.ndarray], grain: np.ndarray) -> list[Whitening]:
    """A frame for each group of rows. A small group borrows its shape from all of them.

    grain: the variance that each feature has from being rounded.
    """
    if len(grain) > MOST_FULL_FEATURES:
        return _principal_frames(groups, grain)
    means = [rows.mean(axis=0) for rows in groups]
    residuals = [rows - mean for rows, mean in zip(groups, means, strict=True)]
    # The shape that all groups share counts for as many rows as it takes to have a shape at all.
    shared, borrowed = _shared_covariance(np.vstack(residuals), len(groups), grain), len(grain) + 3
    covariances = np.array([(r.T @ r + borrowed * shared) / (len(r) - 1 + borrowed) for r in residuals])
    variances, axes = np.linalg.eigh(covariances + np.diag(grain))
    spreads = np.sqrt(np.maximum(variances, _THINNEST**2) * len(grain))
    return [Whitening(*parts) for parts in zip(means, axes, spreads, strict=True)]


def grain_of(rows: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Each feature's variance from rounding to its smallest step. It keeps a rare level from seeming far off.

    zeros: where the user's 0 lies. A constant is known as well as float32 holds it.
    """
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    steps = np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
    return np.where(np.isfinite(steps), steps, 1e-6 * zeros) ** 2 / 12 + _THINNEST**2


def _shared_covariance(residuals: np.ndarray, groups: int, grain: np.ndarray) -> np.ndarray:
    """Correlations are weakened by the ridge under which each row is likeliest, given the others."""
    freedom, scatter = max(1, len(residuals) - groups), residuals.T @ residuals
    sizes = np.sqrt(scatter.diagonal() / freedom + grain)
    lengths, axes = np.linalg.eigh((scatter + freedom * np.diag(grain)) / np.outer(sizes, sizes))
    ridged = np.maximum(lengths, 0)[:, None] + _RIDGES
    sample = residuals[:: -(-len(residuals) // _RIDGE_ROWS)] * sqrt(len(residuals) / freedom)
    # Leaving a row out changes the scatter by rank one, so its likelihood follows from its leverage.
    rest = np.maximum(1 - np.square(sample / sizes @ axes) @ (1 / ridged), 1e-12)
    counts = freedom + _RIDGES
    misfit = np.log(ridged / counts).sum(axis=0) + (np.log(rest) + counts * (1 / rest - 1)).mean(axis=0)
    ridge = _RIDGES[misfit.argmin()]
    return (scatter + ridge * np.diag(sizes**2)) / (freedom + ridge)


def _principal_frames(groups: Sequence[np.ndarray], grain: np.ndarray) -> list[Whitening]:
    from sklearn.utils.extmath import randomized_svd

    freedom = max(1, sum(len(rows) - 1 for rows in groups))
    shared = sum(rows.var(axis=0).sum() * len(rows) for rows in groups) / freedom
    frames = []
    for rows in groups:
        mean, axes = rows.mean(axis=0), np.zeros((len(grain), _PRINCIPAL_AXES))
        residuals, variances = rows - mean, np.zeros(_PRINCIPAL_AXES)
        if count := min(_PRINCIPAL_AXES, len(rows) // 4):
            _, lengths, found = randomized_svd(residuals, count, n_iter=2, random_state=0)
            axes[:, :count], variances[:count] = found.T, lengths**2 / len(rows)
        left_over = max(0, np.square(residuals).sum() - variances.sum() * len(rows))
        rest = (left_over + shared) / (len(rows) - count) + grain.sum()
        along = (variances + rest / len(grain)) * max(1, count)
        frames.append(Whitening(mean, axes, np.sqrt(np.append(along, rest / _WEIGHT_OF_REST))))
    return frames
