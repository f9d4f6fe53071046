"""The pictures of a model: slices through rows, and the places of points along the features. Both are bytes.

Each side of a picture has some steps. If its axis has a cell for missing values, the last step is for those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from edcap_dist.audit.diagnostics.ranks import RankLabeller
from edcap_dist.audit.diagnostics.regions import Region
from edcap_dist.core.space import Space, cells_at_steps
from edcap_dist.store.findings import OTHER, REJECTED, Slices, Volume

# A table with more features than the first number has the second number of them drawn.
_ALL_FEATURES, _SOME_FEATURES = 16, 8
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 64


@dataclass(frozen=True)
class Pictures:
    """Makes the pictures along some features. Its points have ranks on the axes with edges."""

    labeller: RankLabeller
    features: list[int]
    steps: list[int]

    @classmethod
    def of(cls, labeller: RankLabeller, rows: np.ndarray, owners: np.ndarray, points: int) -> Self:
        """Along the features that suit these rows, with about so many points on the slices through one row."""
        features, axes = _drawn_features(labeller.space, rows, owners), labeller.by_value.space.grid.axes
        side = math.isqrt(points // max(1, math.comb(len(features), 2)))
        side = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE)
        steps = [
            min(side, axes[each].cells) if axes[each].edges or axes[each].levels else side
            for each in features
        ]
        return cls(labeller, features, steps)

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
        shares, length = (
            _shares(space, points)[:, self.features],
            256 - 256 / steps * space.missing[self.features],
        )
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


def _shares(space: Space, points: np.ndarray) -> np.ndarray:
    """Each value from 0 to 1 along its axis, levels too, and NaN where it is missing."""
    unit, levels = space.unit(points), space.high + 1 - space.missing
    return np.divide(
        unit + 0.5, levels, out=np.where(space.free, unit, np.nan), where=~space.free & (unit < levels)
    )


def _drawn_features(space: Space, rows: np.ndarray, owners: np.ndarray) -> list[int]:
    """The features that vary; of many, the few whose values differ most between the classes."""
    varying = np.flatnonzero(space.high > space.low)
    if len(varying) <= _ALL_FEATURES or not len(rows):
        return varying[: _ALL_FEATURES if len(varying) <= _ALL_FEATURES else _SOME_FEATURES].tolist()
    unit = np.nan_to_num(_shares(space, rows)[:, varying], nan=1)
    means = np.array([unit[owners == label].mean(axis=0) for label in np.unique(owners)])
    variance = means.var(axis=0) if len(means) > 1 else unit.var(axis=0)
    return sorted(varying[np.argsort(-variance, kind="stable")[:_SOME_FEATURES]].tolist())
