"""Chooses the rows that slices go through, and the features along which the model's answer changes there."""

from typing import NamedTuple

import numpy as np

from edcap_dist.audit.diagnostics.points import DistanceMetric, PointLabeller, spread
from edcap_dist.core.space import Space

# A table has all its features drawn if they are at most the first number and the slices are few. Else the second.
_ALL_FEATURES, _SOME_FEATURES, _FEW_SLICES = 16, 8, 4
_PROBED_FEATURES, _MOST_CANDIDATES, _CENTRAL_ROWS = 64, 16, 256
# A probe sets one feature to the value at each of these shares of its cells.
_PROBED_SHARES = np.array([0.01, 0.99])
# An axis with more levels cannot be labelled, so it is drawn only for want of others.
MOST_DRAWN_LEVELS = 48


class Anchor(NamedTuple):
    point: np.ndarray
    label: int | None  # its class; None for the middle of the box


def anchors_and_features(
    labeller: PointLabeller, metric: DistanceMetric, rows: dict[int, np.ndarray], slices: int, probes: int
) -> tuple[list[Anchor], list[int]]:
    """A row of each of the first so many classes, and the features to draw, those that change most answers first.

    A class's most central row is taken, unless its slices would be flat and those of a row near another class
    are not. The model is asked about so many probes.
    """
    space, rows = labeller.space, {label: own for label, own in rows.items() if len(own)}
    features = _separating(space, list(rows.values()))[:_PROBED_FEATURES]
    if not rows:
        middle = (space.low + space.high) / 2
        return [Anchor(np.where(space.free, middle, np.floor(middle)), None)], _drawn(features, 1).tolist()
    labels = list(rows)[:slices]
    count = probes // (len(labels) * max(1, len(features)) * len(_PROBED_SHARES))
    candidates = [_candidates(metric, rows, label, min(max(count, 1), _MOST_CANDIDATES)) for label in labels]
    changes = _changes(labeller, np.vstack(candidates), features)
    drawn = _drawn(np.argsort(-changes.sum(axis=0), kind="stable"), len(labels))
    # Two features that change the answer are enough for a picture.
    merits = np.count_nonzero(changes[:, drawn], axis=1).clip(max=2)
    by_class = zip(labels, candidates, np.split(merits, np.cumsum(list(map(len, candidates)))), strict=False)
    return [Anchor(own[merit.argmax()], label) for label, own, merit in by_class], features[drawn].tolist()


def shares_along(space: Space, points: np.ndarray) -> np.ndarray:
    """Each value from 0 to 1 along its axis, levels too, and NaN where it is missing."""
    unit, levels = space.unit(points), space.high + 1 - space.missing
    shares = np.where(space.free, unit, np.nan)
    return np.divide(unit + 0.5, levels, out=shares, where=~space.free & (unit < levels))


def _drawn(features: np.ndarray, slices: int) -> np.ndarray:
    return features if len(features) <= _ALL_FEATURES and slices <= _FEW_SLICES else features[:_SOME_FEATURES]


def _separating(space: Space, groups: list[np.ndarray]) -> np.ndarray:
    """The features that can be drawn, those whose values differ most between the groups of rows first."""
    varying = space.high > space.low
    few_levels = varying & (space.free | (space.high < MOST_DRAWN_LEVELS))
    features = np.flatnonzero(few_levels if few_levels.sum() > 1 else varying)
    if not groups:
        return features
    shares = [np.nan_to_num(shares_along(space, rows)[:, features], nan=1) for rows in groups]
    variance = np.var([each.mean(axis=0) for each in shares] if len(groups) > 1 else shares[0], axis=0)
    return features[np.argsort(-variance, kind="stable")]


def _candidates(metric: DistanceMetric, rows: dict[int, np.ndarray], label: int, count: int) -> np.ndarray:
    """The class's most central row, and then those nearest to the other classes' rows."""
    own = spread(rows[label], _CENTRAL_ROWS)
    central = own[[metric.between(own, own).sum(axis=1).argmin()]]
    if count == 1 or len(rows) == 1:
        return central
    others = np.vstack([each for other, each in rows.items() if other != label])
    return np.vstack([central, own[np.argsort(metric.nearest(own, others)[1], kind="stable")[: count - 1]]])


def _changes(labeller: PointLabeller, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
    """`(rows, features)`: how much the probes change the answer. Another class counts twice what a rejection does."""
    space, before = labeller.space, labeller.labels(rows)[:, None]
    changes, each = np.zeros((len(rows), len(features)), np.int64), np.arange(len(features))
    for share in _PROBED_SHARES:
        probes = rows[:, None].repeat(len(features), axis=1)
        unit = space.spread_over(np.full(len(features), share), features)
        probes[:, each, features] = space.low[features] + unit * space.span[features]
        after = labeller.labels(probes.reshape(-1, rows.shape[1])).reshape(changes.shape)
        changes += (after != before) * (1 + (after < labeller.classes))
    return changes
