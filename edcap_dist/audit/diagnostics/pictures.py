"""The pictures of a model: slices through rows, and the places of points along the features. Both are bytes.

Each side of a picture has some steps. If its axis has a cell for missing values, the last step is for those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from edcap_dist.audit.diagnostics.anchors import MOST_DRAWN_LEVELS, shares_along
from edcap_dist.audit.diagnostics.ranks import RankLabeller
from edcap_dist.audit.diagnostics.regions import Region
from edcap_dist.core.axis import Axis
from edcap_dist.core.space import cells_at_steps
from edcap_dist.store.findings import OTHER, REJECTED, Slices, Volume

_SHORTEST_SIDE, _LONGEST_SIDE = 8, 64
# Each level has a step of its own, which may multiply the points by this much.
_OVERRUN = 2


@dataclass(frozen=True)
class Pictures:
    """Makes the pictures along some features. Its points have ranks on the axes with edges."""

    labeller: RankLabeller
    features: list[int]
    steps: list[int]

    @classmethod
    def of(cls, labeller: RankLabeller, features: list[int], points: int) -> Self:
        """With about so many points on the slices through one row, for which the last features may be left out."""
        side = math.isqrt(points // max(1, math.comb(len(features), 2)))
        side, axes = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE), labeller.by_value.space.grid.axes
        steps = {each: _steps(axes[each], side) for each in features}
        most = _OVERRUN * side**2 * math.comb(len(features), 2)
        while len(steps) > 2 and sum(map(math.prod, combinations(steps.values(), 2))) > most:
            steps.popitem()
        return cls(labeller, sorted(steps), [steps[each] for each in sorted(steps)])

    def volume(self, label: int, region: Region, rows: np.ndarray) -> Volume:
        return Volume(
            label, self._places(region.points).tobytes(), self._places(rows).tobytes(), region.walked
        )

    def slices(self, drawn: Sequence[int], point: np.ndarray, label: int | None) -> Slices:
        labeller, features, [place] = self.labeller, self.features, self._places(point[None])
        ticks, planes, waiting = {}, [], []
        for feature, steps, byte in zip(features, self.steps, place.tolist(), strict=True):
            ticks[feature] = self._ticks(feature, steps)
            # One step has the row's own value, or a region thinner than a step would not show at all.
            ticks[feature][(2 * byte + 1) * steps // 512] = point[feature]
        # A single feature gets a strip.
        pairs = list(combinations(features, 2)) or [(each, each) for each in features]
        for pair in pairs:
            first, second = pair
            plane = np.tile(point, (len(ticks[first]), len(ticks[second]), 1))
            plane[:, :, second], plane[:, :, first] = ticks[second], ticks[first][:, None]
            waiting.append(plane.reshape(-1, len(point)))
            if pair == pairs[-1] or sum(map(len, waiting)) >= labeller.batch:
                planes.append(labeller.labels(np.vstack(waiting)))
                waiting = []
        byte_of = np.full(labeller.classes + 1, OTHER, np.uint8)
        byte_of[[*drawn, -1]] = [*range(len(drawn)), REJECTED]
        [values] = labeller.by_value.space.json_rows(labeller.values(point[None]))
        content = b"".join(byte_of[labels].tobytes() for labels in planes)
        return Slices(label, [values[each] for each in features], place.tobytes(), content)

    def _places(self, points: np.ndarray) -> np.ndarray:
        """`(points, features)`, from 0 at the low end of a side to 255 at the high end."""
        space, steps = self.labeller.space, np.array(self.steps)
        shares = shares_along(space, points)[:, self.features]
        length = 256 - 256 / steps * space.missing[self.features]
        present = (shares * length).clip(0, np.ceil(length - 1.5))
        return np.where(np.isnan(shares), 256 - 128 / steps, present).astype(np.uint8)

    def _ticks(self, feature: int, steps: int) -> np.ndarray:
        space, axis = self.labeller.space, self.labeller.by_value.space.grid.axes[feature]
        if axis.levels is not None:
            return cells_at_steps(axis, steps).astype(np.float64)
        shares = (np.arange(steps) + 0.5) / (steps - axis.missing)
        if axis.edges:
            shares = (cells_at_steps(axis, steps) + 0.5) / axis.present_cells
        return np.where(shares > 1, np.nan, space.low[feature] + shares * space.span[feature])


def _steps(axis: Axis, side: int) -> int:
    if axis.levels is not None:
        return min(axis.cells, MOST_DRAWN_LEVELS)
    return min(axis.cells, side) if axis.edges else side
