"""The coordinates that gates work in: a logarithmic scale for all classes, then a whitening for each.

In its whitened coordinates a class forms a round cloud of radius about 1, and length is Mahalanobis distance.
Sizes, masses and ratios follow power laws, which are curved sheets in the user's units and flat ones in logarithms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from scipy.special import logsumexp

from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.blocks.basics import affine, scaled

# With more features, a whitening has a class's principal axes, and the distance from them as its last coordinate.
MOST_FULL_FEATURES, _PRINCIPAL_AXES = 64, 32
# In a usual row's squared distance, that last coordinate counts for so many times all the others.
_WEIGHT_OF_REST = 3
# No direction is thinner than this share of a feature's range.
_THINNEST = 1e-5
_RIDGES = np.logspace(-6, 3, 19)
_RIDGE_ROWS = 2048

# log(r) is about r / 4 + 27 / 8 softsign(2 r) - 5 / 2 near r = 1.
_STRAIGHT, _CURVED = 1 / 4, 27 / 8
# Over a range narrower than this share of its middle, the curve is as good as straight and only loses precision.
_NARROWEST = 0.02
# Each curved input must shrink the volume by this share, since it slows the kernels.
_WORTH_CURVING = 0.1
# Volumes are averaged over the rows to this power, since a gate reaches further out than they do.
_EMPHASIS = 3
_TRIED_GROUPS, _TRIED_ROWS, _MOST_TRIED_ALONE = 8, 256, 24


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map to one class's own coordinates."""

    mean: np.ndarray  # (features,)
    axes: np.ndarray  # (features, axes), orthonormal, or zero where a class has too few rows for an axis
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


def fit_whitenings(groups: Sequence[np.ndarray], rounding: np.ndarray) -> list[Whitening]:
    """A whitening for each group of rows. A small group borrows its shape from all of them.

    rounding: the variance that each feature has from being rounded.
    """
    if len(rounding) > MOST_FULL_FEATURES:
        return _principal_whitenings(groups, rounding)
    means = [rows.mean(axis=0) for rows in groups]
    residuals = [rows - mean for rows, mean in zip(groups, means, strict=True)]
    # The shape that all groups share counts for as many rows as it takes to have a shape at all.
    shared, borrowed = _shared_covariance(np.vstack(residuals), len(groups), rounding), len(rounding) + 3
    covariances = np.array([(r.T @ r + borrowed * shared) / (len(r) - 1 + borrowed) for r in residuals])
    variances, axes = np.linalg.eigh(covariances + np.diag(rounding))
    spreads = np.sqrt(np.maximum(variances, _THINNEST**2) * len(rounding))
    return [Whitening(*parts) for parts in zip(means, axes, spreads, strict=True)]


def rounding_variance(rows: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Each feature's variance from rounding to its smallest step. It keeps a rare level from seeming far off.

    zeros: where the user's 0 lies. A constant is known as well as float32 holds it.
    """
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    steps = np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
    return np.where(np.isfinite(steps), steps, 1e-6 * zeros) ** 2 / 12 + _THINNEST**2


def _shared_covariance(residuals: np.ndarray, groups: int, rounding: np.ndarray) -> np.ndarray:
    """The pooled covariance, shrunk to its diagonal by the ridge with the best leave-one-out likelihood."""
    freedom, scatter = max(1, len(residuals) - groups), residuals.T @ residuals
    sizes = np.sqrt(scatter.diagonal() / freedom + rounding)
    lengths, axes = np.linalg.eigh((scatter + freedom * np.diag(rounding)) / np.outer(sizes, sizes))
    ridged = np.maximum(lengths, 0)[:, None] + _RIDGES
    sample = residuals[:: -(-len(residuals) // _RIDGE_ROWS)] * sqrt(len(residuals) / freedom)
    # Leaving a row out changes the scatter by rank one, so its likelihood follows from its leverage.
    rest = np.maximum(1 - np.square(sample / sizes @ axes) @ (1 / ridged), 1e-12)
    counts = freedom + _RIDGES
    misfit = np.log(ridged / counts).sum(axis=0) + (np.log(rest) + counts * (1 / rest - 1)).mean(axis=0)
    ridge = _RIDGES[misfit.argmin()]
    return (scatter + ridge * np.diag(sizes**2)) / (freedom + ridge)


def _principal_whitenings(groups: Sequence[np.ndarray], rounding: np.ndarray) -> list[Whitening]:
    from sklearn.utils.extmath import randomized_svd

    freedom = max(1, sum(len(rows) - 1 for rows in groups))
    shared = sum(rows.var(axis=0).sum() * len(rows) for rows in groups) / freedom
    whitenings = []
    for rows in groups:
        mean, axes = rows.mean(axis=0), np.zeros((len(rounding), _PRINCIPAL_AXES))
        residuals, variances = rows - mean, np.zeros(_PRINCIPAL_AXES)
        if count := min(_PRINCIPAL_AXES, len(rows) // 4):
            _, lengths, found = randomized_svd(residuals, count, n_iter=2, random_state=0)
            axes[:, :count], variances[:count] = found.T, lengths**2 / len(rows)
        left_over = max(0, np.square(residuals).sum() - variances.sum() * len(rows))
        rest = (left_over + shared) / (len(rows) - count) + rounding.sum()
        along = (variances + rest / len(rounding)) * max(1, count)
        whitenings.append(Whitening(mean, axes, np.sqrt(np.append(along, rest / _WEIGHT_OF_REST))))
    return whitenings


@dataclass(frozen=True, eq=False)
class LogTransform:
    """A nearly logarithmic scale for some of the unit inputs. Each array has an entry for each input.

    The curve is a Pade approximant of the logarithm, so it needs no new node, and is finite at 0 and below.
    """

    zeros: np.ndarray  # where the user's 0 lies
    middles: np.ndarray  # how far above that the curve touches the logarithm; 0 for an input left straight

    def node(self, unit: nodes.Node) -> nodes.Node:
        if not self.middles.any():
            return unit
        curved, middles = self.middles > 0, np.where(self.middles > 0, self.middles, 1)
        curve = nodes.Activation(scaled(unit, 2 * curved / middles, self.zeros), "softsign")
        # Times the middle, the slope there is 1, as it is for a straight input.
        line = scaled(unit, np.where(curved, _STRAIGHT, 1))
        return nodes.Sum((line, scaled(curve, _CURVED * self.middles, 2 / 3)))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return reference.evaluate(rows, self.node(nodes.Input(len(self.zeros))))[0]

    def log_slopes(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the logarithm of the factor by which volumes grow there."""
        curved = self.middles > 0
        ratios = (rows[:, curved] - self.zeros[curved]) / self.middles[curved]
        return np.log(_STRAIGHT + 2 * _CURVED / (1 + 2 * abs(ratios)) ** 2).sum(axis=1)


def identity_transform(width: int) -> LogTransform:
    return LogTransform(np.zeros(width), np.zeros(width))


def choose_log_transform(groups: Sequence[np.ndarray], zeros: np.ndarray) -> LogTransform:
    """The scale with the smallest Gaussians, by a greedy search from all inputs curved or none."""
    groups = [rows[:_TRIED_ROWS] for rows in sorted(groups, key=len)[-_TRIED_GROUPS:]]
    rows = np.vstack(groups)
    middles = np.median(rows, axis=0) - zeros
    varied = (np.diff(np.sort(rows, axis=0), axis=0) > 0).sum(axis=0) > 1
    possible = varied & (zeros <= 0) & (middles > 0) & (middles < 1 / _NARROWEST)
    if not possible.any() or len(zeros) > MOST_FULL_FEATURES or len(rows) < 3 * len(zeros):
        return identity_transform(len(zeros))

    def transform_of(chosen: np.ndarray) -> LogTransform:
        return LogTransform(np.where(chosen, zeros, 0), np.where(chosen, middles, 0))

    def merit(chosen: np.ndarray) -> float:
        transform = transform_of(chosen)
        borders = np.cumsum([len(each) for each in groups[:-1]], dtype=int)
        moved = transform.apply(rows)
        whitenings = fit_whitenings(np.split(moved, borders), rounding_variance(moved, zeros))
        # Most of a gate's volume in the user's units lies where the curve squeezes most.
        volumes = [
            np.log(whitening.spreads).sum() + logsumexp(-_EMPHASIS * slopes, b=1 / len(slopes)) / _EMPHASIS
            for whitening, slopes in zip(
                whitenings, np.split(transform.log_slopes(rows), borders), strict=True
            )
        ]
        return -np.average(volumes, weights=[*map(len, groups)]) - _WORTH_CURVING * chosen.sum()

    starts = [(merit(each), each) for each in (possible & False, possible)]
    best, chosen = max(starts, key=lambda pair: pair[0])
    for position in np.flatnonzero(possible)[:_MOST_TRIED_ALONE]:
        changed = chosen ^ (np.arange(len(chosen)) == position)
        if (value := merit(changed)) > best:
            best, chosen = value, changed
    return transform_of(chosen)
