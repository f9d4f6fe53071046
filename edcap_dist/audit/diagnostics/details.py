"""A model's counter-examples, islands and pictures. Their cost and size are bounded, whatever the grid's."""

from functools import partial
from timeit import timeit

import numpy as np

from edcap_dist.audit.diagnostics import pictures
from edcap_dist.audit.diagnostics.distances import Ruler
from edcap_dist.audit.diagnostics.examples import examples, spacing
from edcap_dist.audit.diagnostics.islands import islands
from edcap_dist.audit.diagnostics.probe import Probe, spread
from edcap_dist.audit.diagnostics.regions import Region, regions
from edcap_dist.store.findings import Details, Island, Volume

_MOST_CLASSES, _MOST_SLICED_ROWS, _MOST_ISLANDS = 12, 4, 24
# Points at full effort: over the box, in a class's region, in all regions, on all slices, and joined by paths.
_UNIFORM, _A_REGION, _ALL_REGIONS, _SLICED, _JOINED = 1 << 14, 1 << 12, 12 << 10, 1 << 16, 256
_ROWS_A_CLASS, _NEAR_ROWS, _COMPARED_ROWS = 256, 1024, 4096
# A model too slow for that many within this time is asked about fewer, by factors of four.
_USUAL_POINTS, _PATIENCE_SECONDS, _TIMED_POINTS, _MOST_THRIFT = 200_000, 20.0, 512, 16
# Wide rows are likewise fewer, so that the uniform ones fit in memory.
_MOST_VALUES = 1 << 24


def details(probe: Probe, rows: np.ndarray, owners: np.ndarray, image_shape: list[int] | None) -> Details:
    """`rows` are points. A row of no known class has the owner `probe.classes`."""
    space, random, ruler = probe.space, np.random.default_rng(0), Ruler(probe.space)
    if not (known := (rows[:, ~space.free] >= 0).all(axis=1)).all():
        rows, owners = rows[known], owners[known]
    thrift = _thrift(probe)
    inside = np.flatnonzero(~space.outside(rows).any(axis=1))

    uniform = space.draw(random, _UNIFORM // thrift)
    labels = probe.labels(uniform)
    drawn = _largest_classes(labels, owners, probe.classes)
    own_rows = {label: rows[spread(inside[owners[inside] == label], _ROWS_A_CLASS)] for label in drawn}
    hits = {label: uniform[labels == label] for label in drawn}
    a_region = min(_A_REGION, _ALL_REGIONS // len(drawn)) // thrift
    some_rows = spread(rows, _NEAR_ROWS)
    found = regions(
        probe,
        hits,
        _accepted(probe, own_rows),
        lambda points: ruler.nearest(points, some_rows)[1],
        a_region,
        random,
    )

    joined = max(_JOINED // thrift, 32)
    parts = [part for label in drawn for part in islands(probe, ruler, label, found[label], joined)]
    parts = sorted(parts, key=lambda part: -part.share)[:_MOST_ISLANDS]
    far = spacing(ruler, rows) if len(rows) else None

    compared = spread(inside, _COMPARED_ROWS)
    features = pictures.drawn_features(space, rows[compared], owners[compared])
    anchors = _anchors(probe, ruler, own_rows, rows[compared])[: max(1, _MOST_SLICED_ROWS // thrift)]
    steps = pictures.sides(space, features, _SLICED // thrift // len(anchors))
    return Details(
        features,
        steps,
        [_volume(probe, features, label, found[label], own_rows[label]) for label in drawn],
        [pictures.slices(probe, features, steps, drawn, *anchor) for anchor in anchors],
        [Island(part.label, float(part.share)) for part in parts],
        [] if far is None else examples(probe, ruler, found, parts, rows, owners, far),
        far,
        image_shape,
    )


def _thrift(probe: Probe) -> int:
    """By how much to divide the numbers of points."""
    points, seconds = probe.space.draw(np.random.default_rng(0), _TIMED_POINTS), np.inf
    # A pause must not pass for a slow model, so a slow timing is taken again.
    for _ in range(2):
        if seconds > _PATIENCE_SECONDS:
            call, many = (timeit(partial(probe.labels, each), number=1) for each in (points[:1], points))
            seconds = min(seconds, (many - call) * _USUAL_POINTS / _TIMED_POINTS)
    need, thrift = max(seconds / _PATIENCE_SECONDS, _UNIFORM * points.shape[1] / _MOST_VALUES), 1
    while thrift < min(need, _MOST_THRIFT):
        thrift *= 4
    return thrift


def _largest_classes(labels: np.ndarray, owners: np.ndarray, classes: int) -> list[int]:
    hits, rows = (np.bincount(each, minlength=classes + 1)[:classes] for each in (labels, owners))
    return sorted(np.lexsort((-rows, -hits))[:_MOST_CLASSES].tolist())


def _accepted(probe: Probe, rows: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Each class's rows that the model gives that class."""
    answers = np.split(probe.labels(np.vstack(list(rows.values()))), np.cumsum(list(map(len, rows.values()))))
    return {label: own[answer == label] for (label, own), answer in zip(rows.items(), answers, strict=False)}


def _anchors(
    probe: Probe, ruler: Ruler, own_rows: dict[int, np.ndarray], rows: np.ndarray
) -> list[tuple[np.ndarray, int | None]]:
    """The most central row of each class; failing that, of all rows; failing that, the middle of the box."""
    groups: list[tuple[np.ndarray, int | None]] = [
        (own, label) for label, own in own_rows.items() if len(own)
    ]
    if not groups and len(rows):
        groups = [(spread(rows, _ROWS_A_CLASS), probe.classes)]
    middle = (probe.space.low + probe.space.high) / 2
    return [(own[ruler.between(own, own).sum(axis=1).argmin()], label) for own, label in groups] or [
        (np.where(probe.space.free, middle, np.floor(middle)), None)
    ]


def _volume(probe: Probe, features: list[int], label: int, region: Region, rows: np.ndarray) -> Volume:
    points, rows_places = (pictures.places(probe.space, features, each) for each in (region.points, rows))
    return Volume(label, points, rows_places, region.walked)
