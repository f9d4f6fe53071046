"""A model's counter-examples, islands and pictures. Their cost and size are bounded, whatever the grid's.

The pictures are slices through rows, and the places of points along the features. Both are kept as bytes.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from timeit import timeit

import numpy as np

from edcap_dist.audit.diagnostics.examples import examples, spacing
from edcap_dist.audit.diagnostics.points import DistanceMetric, PointLabeller, spread
from edcap_dist.audit.diagnostics.regions import Region, islands, regions
from edcap_dist.core.space import Space
from edcap_dist.core.values import json_value
from edcap_dist.store.findings import OTHER, REJECTED, Details, Island, Slices, Volume

_MOST_CLASSES, _MOST_SLICED_ROWS, _MOST_ISLANDS = 12, 4, 24
# Points at full effort: over the box, in a class's region, in all regions, on all slices, and joined by paths.
_UNIFORM, _A_REGION, _ALL_REGIONS, _SLICED, _JOINED = 1 << 14, 1 << 12, 12 << 10, 1 << 16, 256
_ROWS_A_CLASS, _NEAR_ROWS, _COMPARED_ROWS = 256, 1024, 4096
# A model too slow for that many within this time is asked about fewer, by factors of four.
_USUAL_POINTS, _PATIENCE_SECONDS, _TIMED_POINTS, _MOST_REDUCTION = 200_000, 20.0, 512, 16
# Wide rows are likewise fewer, so that the uniform ones fit in memory.
_MOST_VALUES = 1 << 24

# A table with more features than the first number has the second number of them drawn.
_ALL_FEATURES, _SOME_FEATURES = 16, 8
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 64


def details(
    labeller: PointLabeller, rows: np.ndarray, owners: np.ndarray, image_shape: list[int] | None
) -> Details:
    """All the details of one model. `rows` are points, and one of no known class has the owner `labeller.classes`."""
    space, random, metric = labeller.space, np.random.default_rng(0), DistanceMetric(labeller.space)
    if not (known := (rows[:, ~space.free] >= 0).all(axis=1)).all():
        rows, owners = rows[known], owners[known]
    reduction = _reduction(labeller)
    inside = np.flatnonzero(~space.outside(rows).any(axis=1))

    uniform = space.draw(random, _UNIFORM // reduction)
    labels = labeller.labels(uniform)
    drawn = _largest_classes(labels, owners, labeller.classes)
    own_rows = {label: rows[spread(inside[owners[inside] == label], _ROWS_A_CLASS)] for label in drawn}
    hits = {label: uniform[labels == label] for label in drawn}
    a_region = min(_A_REGION, _ALL_REGIONS // len(drawn)) // reduction
    some_rows = spread(rows, _NEAR_ROWS)
    found = regions(labeller, metric, hits, _accepted(labeller, own_rows), some_rows, a_region, random)

    joined = max(_JOINED // reduction, 32)
    parts = [part for label in drawn for part in islands(labeller, metric, label, found[label], joined)]
    parts = sorted(parts, key=lambda part: -part.share)[:_MOST_ISLANDS]
    far = spacing(metric, rows) if len(rows) else None

    compared = spread(inside, _COMPARED_ROWS)
    features = _drawn_features(space, rows[compared], owners[compared])
    anchors = _anchors(labeller, metric, own_rows, rows[compared])[: max(1, _MOST_SLICED_ROWS // reduction)]
    steps = _sides(space, features, _SLICED // reduction // len(anchors))
    return Details(
        features,
        steps,
        [_volume(labeller, features, label, found[label], own_rows[label]) for label in drawn],
        [_slices(labeller, features, steps, drawn, *anchor) for anchor in anchors],
        [Island(part.label, float(part.share)) for part in parts],
        [] if far is None else examples(labeller, metric, found, parts, rows, owners, far),
        far,
        image_shape,
    )


def _reduction(labeller: PointLabeller) -> int:
    """By how much to divide the numbers of points."""
    points, seconds = labeller.space.draw(np.random.default_rng(0), _TIMED_POINTS), np.inf
    # A pause must not pass for a slow model, so a slow timing is taken again.
    for _ in range(2):
        if seconds > _PATIENCE_SECONDS:
            call, many = (timeit(partial(labeller.labels, each), number=1) for each in (points[:1], points))
            seconds = min(seconds, (many - call) * _USUAL_POINTS / _TIMED_POINTS)
    need, reduction = max(seconds / _PATIENCE_SECONDS, _UNIFORM * points.shape[1] / _MOST_VALUES), 1
    while reduction < min(need, _MOST_REDUCTION):
        reduction *= 4
    return reduction


def _largest_classes(labels: np.ndarray, owners: np.ndarray, classes: int) -> list[int]:
    hits, rows = (np.bincount(each, minlength=classes + 1)[:classes] for each in (labels, owners))
    return sorted(np.lexsort((-rows, -hits))[:_MOST_CLASSES].tolist())


def _accepted(labeller: PointLabeller, rows: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Each class's rows that the model gives that class."""
    answers = np.split(
        labeller.labels(np.vstack(list(rows.values()))), np.cumsum(list(map(len, rows.values())))
    )
    return {label: own[answer == label] for (label, own), answer in zip(rows.items(), answers, strict=False)}


def _anchors(
    labeller: PointLabeller, metric: DistanceMetric, own_rows: dict[int, np.ndarray], rows: np.ndarray
) -> list[tuple[np.ndarray, int | None]]:
    """The most central row of each class; failing that, of all rows; failing that, the middle of the box."""
    groups = [(own, label) for label, own in own_rows.items() if len(own)]
    if not groups and len(rows):
        groups = [(spread(rows, _ROWS_A_CLASS), labeller.classes)]
    if groups:
        return [(own[metric.between(own, own).sum(axis=1).argmin()], label) for own, label in groups]
    middle = (labeller.space.low + labeller.space.high) / 2
    return [(np.where(labeller.space.free, middle, np.floor(middle)), None)]


def _volume(
    labeller: PointLabeller, features: list[int], label: int, region: Region, rows: np.ndarray
) -> Volume:
    points, rows_places = (_places(labeller.space, features, each) for each in (region.points, rows))
    return Volume(label, points, rows_places, region.walked)


def _drawn_features(space: Space, rows: np.ndarray, owners: np.ndarray) -> list[int]:
    """The features that vary; of many, the few whose values differ most between the classes."""
    varying = np.flatnonzero(space.high > space.low)
    if len(varying) <= _ALL_FEATURES or not len(rows):
        return varying[: _ALL_FEATURES if len(varying) <= _ALL_FEATURES else _SOME_FEATURES].tolist()
    unit = ((rows - space.low)[:, varying]) / (space.high - space.low)[varying]
    means = np.array([unit[owners == label].mean(axis=0) for label in np.unique(owners)])
    variance = means.var(axis=0) if len(means) > 1 else unit.var(axis=0)
    return sorted(varying[np.argsort(-variance, kind="stable")[:_SOME_FEATURES]].tolist())


def _sides(space: Space, features: Sequence[int], points: int) -> list[int]:
    """The steps along each feature, for planes of about so many points in all."""
    side = math.isqrt(points // max(1, math.comb(len(features), 2)))
    side = min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE)
    return [side if space.free[each] else min(side, space.grid.shape[each]) for each in features]


def _places(space: Space, features: Sequence[int], points: np.ndarray) -> bytes:
    """Point after point, each feature from 0 at the low end of its axis to 255 at the high end."""
    unit = space.unit(points)[:, features]
    unit = np.where(space.free[features], unit, (unit + 0.5) / (space.high[features] + 1))
    return (256 * unit).clip(0, 255).astype(np.uint8).tobytes()


def _slices(
    labeller: PointLabeller,
    features: Sequence[int],
    steps: Sequence[int],
    drawn: Sequence[int],
    point: np.ndarray,
    label: int | None,
) -> Slices:
    space, planes, waiting = labeller.space, [], []
    ticks = {each: _ticks(space, each, count) for each, count in zip(features, steps, strict=True)}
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
    values = space.table(point[None]).iloc[:, list(features)].to_numpy(object)[0].tolist()
    content = b"".join(byte_of[labels].tobytes() for labels in planes)
    return Slices(label, list(map(json_value, values)), _places(space, features, point[None]), content)


def _ticks(space: Space, feature: int, count: int) -> np.ndarray:
    shares = (np.arange(count) + 0.5) / count
    if space.free[feature]:
        return space.low[feature] + shares * space.span[feature]
    return np.floor(shares * space.grid.shape[feature])
