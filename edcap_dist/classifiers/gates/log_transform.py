"""Puts features on a nearly logarithmic scale where that lets the gates be tighter.

Sizes, masses and ratios follow power laws, which are curved sheets in the user's units and flat ones in logarithms.
The curve is a Pade approximant of the logarithm, so it needs no new node, and is finite at 0 and below.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from edcap_dist.classifiers.gates.whitening import MOST_FULL_FEATURES, fit_frames, grain_of
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.heads import scaled

# log(r) is about r / 4 + 27 / 8 softsign(2 r) - 5 / 2 near r = 1.
_STRAIGHT, _CURVED = 1 / 4, 27 / 8
# Over a range narrower than this share of its middle, the curve is as good as straight and only loses precision.
_NARROWEST = 0.02
# A bend must shrink the volume by this share, since it slows the kernels.
_WORTH_BENDING = 0.1
# Volumes are averaged over the rows to this power, since a gate reaches further out than they do.
_EMPHASIS = 3
_TRIED_GROUPS, _TRIED_ROWS, _MOST_TRIED_ALONE = 8, 256, 24


@dataclass(frozen=True, eq=False)
class LogTransform:
    """Of unit inputs. Each array has an entry for each."""

    zeros: np.ndarray  # where the user's 0 lies
    middles: np.ndarray  # how far above that the curve touches the logarithm; 0 for an input left straight

    def node(self, unit: nodes.Node) -> nodes.Node:
        if not self.middles.any():
            return unit
        bent, middles = self.middles > 0, np.where(self.middles > 0, self.middles, 1)
        curve = nodes.Activation(scaled(unit, 2 * bent / middles, self.zeros), "softsign")
        # Times the middle, the slope there is 1, as it is for a straight input.
        return nodes.Sum(
            (scaled(unit, np.where(bent, _STRAIGHT, 1)), scaled(curve, _CURVED * self.middles, 2 / 3))
        )

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return reference.evaluate(rows, self.node(nodes.Input(len(self.zeros))))[0]

    def log_slopes(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the logarithm of the factor by which volumes grow there."""
        bent = self.middles > 0
        ratios = (rows[:, bent] - self.zeros[bent]) / self.middles[bent]
        return np.log(_STRAIGHT + 2 * _CURVED / (1 + 2 * abs(ratios)) ** 2).sum(axis=1)


def straight(width: int) -> LogTransform:
    return LogTransform(np.zeros(width), np.zeros(width))


def choose_bend(groups: Sequence[np.ndarray], zeros: np.ndarray) -> LogTransform:
    """The one with the smallest Gaussians: all inputs bent or none, and then each one changed alone."""
    groups = [rows[:_TRIED_ROWS] for rows in sorted(groups, key=len)[-_TRIED_GROUPS:]]
    rows = np.vstack(groups)
    middles = np.median(rows, axis=0) - zeros
    varied = (np.diff(np.sort(rows, axis=0), axis=0) > 0).sum(axis=0) > 1
    possible = varied & (zeros <= 0) & (middles > 0) & (middles < 1 / _NARROWEST)
    if not possible.any() or len(zeros) > MOST_FULL_FEATURES or len(rows) < 3 * len(zeros):
        return straight(len(zeros))

    def bend_of(chosen: np.ndarray) -> LogTransform:
        return LogTransform(np.where(chosen, zeros, 0), np.where(chosen, middles, 0))

    def merit(chosen: np.ndarray) -> float:
        bend = bend_of(chosen)
        borders = np.cumsum([len(each) for each in groups[:-1]], dtype=int)
        bent = bend.apply(rows)
        frames = fit_frames(np.split(bent, borders), grain_of(bent, zeros))
        # Most of a gate's volume in the user's units lies where the bend squeezes most.
        volumes = [
            np.log(frame.spreads).sum() + logsumexp(-_EMPHASIS * slopes, b=1 / len(slopes)) / _EMPHASIS
            for frame, slopes in zip(frames, np.split(bend.log_slopes(rows), borders), strict=True)
        ]
        return -np.average(volumes, weights=[*map(len, groups)]) - _WORTH_BENDING * chosen.sum()

    best, chosen = max(
        ((merit(each), each) for each in (possible & False, possible)), key=lambda pair: pair[0]
    )
    for position in np.flatnonzero(possible)[:_MOST_TRIED_ALONE]:
        changed = chosen ^ (np.arange(len(chosen)) == position)
        if (value := merit(changed)) > best:
            best, chosen = value, changed
    return bend_of(chosen)
