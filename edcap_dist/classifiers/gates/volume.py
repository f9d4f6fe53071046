"""How much of the box a gate accepts. On any grid, its Excess is this volume times a factor that the rows fix."""

import numpy as np
from scipy.special import logsumexp

from edcap_dist.classifiers.gates.whitening import Whitening

_POINTS, _FEWEST_INSIDE = 2048, 256
# The sample reaches this many times as far from the mean as nearly all of the rows.
_REACH = 1.5


class RadialSample:
    """Points at even distances from a class's mean in random directions, and the volume that each stands for.

    In many dimensions a grid, or points drawn evenly from the box, would all miss a tight gate.
    """

    def __init__(
        self, frame: Whitening, rows: np.ndarray, box: np.ndarray, random: np.random.Generator
    ) -> None:
        axes = frame.axes.shape[1]
        directions = random.normal(size=(_POINTS, axes))
        radii = (np.arange(_POINTS) + 0.5) / _POINTS
        along = frame.coordinates(rows)[:, :axes]
        reach = _REACH * np.quantile(np.linalg.norm(along, axis=1), 0.99)
        directions *= (reach * radii / np.linalg.norm(directions, axis=1))[:, None]
        # Away from the frame's axes, if it has a rest, the points lie where rows do.
        aside = rows - (along * frame.spreads[:axes]) @ frame.axes.T
        points = aside[np.arange(_POINTS) % len(rows)] + (directions * frame.spreads[:axes]) @ frame.axes.T
        inside = ((box[0] <= points) & (points <= box[1])).all(axis=1)
        # With many features nearly every point leaves the box somewhere, and the box is then no guide.
        kept = inside if inside.sum() >= _FEWEST_INSIDE else slice(None)
        self.points, self._log_weights = points[kept], (axes - 1) * np.log(radii[kept])

    def log_volume(self, accepted: np.ndarray) -> float:
        """Up to a constant. A gate that accepts no point is broken, not tight."""
        return float(logsumexp(self._log_weights[accepted])) if accepted.any() else np.inf
