"""What the report's page draws: slices through rows, and where points lie along the features. All are bytes."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from edcap_dist.audit.diagnostics.probe import Probe
from edcap_dist.core.space import Space
from edcap_dist.core.values import json_value
from edcap_dist.store.findings import OTHER, REJECTED, Slices

# A table with more features than the first number has the second number of them drawn.
_ALL_FEATURES, _SOME_FEATURES = 16, 8
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 64


def drawn_features(space: Space, rows: np.ndarray, owners: np.ndarray) -> list[int]:
    """Those that vary; of many, the few whose values differ most between the classes."""
    varying = np.flatnonzero(space.high > space.low)
    if len(varying) <= _ALL_FEATURES or not len(rows):
        return varying[: _ALL_FEATURES if len(varying) <= _ALL_FEATURES else _SOME_FEATURES].tolist()
    unit = ((rows - space.low)[:, varying]) / (space.high - space.low)[varying]
    means = np.array([unit[owners == label].mean(axis=0) for label in np.unique(owners)])
    telling = means.var(axis=0) if len(means) > 1 else unit.var(axis=0)
    return sorted(varying[np.argsort(-telling, kind="stable")[:_SOME_FEATURES]].tolist())


def sides(space: Space, features: Sequence[int], points: int) -> list[int]:
    """The steps along each feature, for planes of about so many points in all."""
    side = math.isqrt(points // max(1, math.comb(len(features), 2)))
    side = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE)
    return [side if space.free[each] else min(side, space.grid.shape[each]) for each in features]


def places(space: Space, features: Sequence[int], points: np.ndarray) -> bytes:
    """Point after point, each feature from 0 at the low end of its axis to 255 at the high end."""
    unit = space.unit(points)[:, features]
    unit = np.where(space.free[features], unit, (unit + 0.5) / (space.high[features] + 1))
    return (256 * unit).clip(0, 255).astype(np.uint8).tobytes()


def slices(
    probe: Probe,
    features: Sequence[int],
    steps: Sequence[int],
    drawn: Sequence[int],
    point: np.ndarray,
    label: int | None,
) -> Slices:
    space, planes, waiting = probe.space, [], []
    ticks = {each: _ticks(space, each, count) for each, count in zip(features, steps, strict=True)}
    # A single feature gets a strip.
    pairs = list(combinations(features, 2)) or [(each, each) for each in features]
    for pair in pairs:
        first, second = pair
        plane = np.tile(point, (len(ticks[first]), len(ticks[second]), 1))
        plane[:, :, second], plane[:, :, first] = ticks[second], ticks[first][:, None]
        waiting.append(plane.reshape(-1, len(point)))
        if pair == pairs[-1] or sum(map(len, waiting)) >= probe.batch:
            planes.append(probe.labels(np.vstack(waiting)))
            waiting = []
    byte_of = np.full(probe.classes + 1, OTHER, np.uint8)
    byte_of[[*drawn, -1]] = [*range(len(drawn)), REJECTED]
    values = space.table(point[None]).iloc[:, list(features)].to_numpy(object)[0].tolist()
    content = b"".join(byte_of[labels].tobytes() for labels in planes)
    return Slices(label, list(map(json_value, values)), places(space, features, point[None]), content)


def _ticks(space: Space, feature: int, count: int) -> np.ndarray:
    shares = (np.arange(count) + 0.5) / count
    if space.free[feature]:
        return space.low[feature] + shares * space.span[feature]
    return np.floor(shares * space.grid.shape[feature])
