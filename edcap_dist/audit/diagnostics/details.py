"""A model's counter-examples, islands and pictures. Their cost and size are bounded, whatever the grid's."""

from functools import partial
from timeit import timeit

import numpy as np

from edcap_dist.audit.diagnostics.anchors import anchors_and_features
from edcap_dist.audit.diagnostics.examples import examples, spacing
from edcap_dist.audit.diagnostics.pictures import Pictures
from edcap_dist.audit.diagnostics.points import DistanceMetric, PointLabeller, spread
from edcap_dist.audit.diagnostics.ranks import LabelCells, RankLabeller
from edcap_dist.audit.diagnostics.regions import islands, regions
from edcap_dist.store.findings import Details, Island

_MOST_CLASSES, _MOST_ISLANDS = 12, 24
# Points at full effort: over the box, in a class's region, in all regions, on all slices, and joined by paths.
_UNIFORM, _A_REGION, _ALL_REGIONS, _SLICED, _JOINED = 1 << 14, 1 << 12, 12 << 10, 1 << 16, 256
_ROWS_A_CLASS, _NEAR_ROWS, _PROBES = 256, 1024, 1 << 14
# With more features, a point costs more and the pictures show less of it, so there are fewer.
_MANY_FEATURES = 16
# A model too slow for that many within this time is asked about fewer, by factors of four.
_USUAL_POINTS, _PATIENCE_SECONDS, _TIMED_POINTS, _MOST_REDUCTION = 200_000, 20.0, 512, 16
# Wide rows are likewise fewer, so that the uniform ones fit in memory.
_MOST_VALUES = 1 << 24


def details(
    by_value: PointLabeller,
    real_rows: np.ndarray,
    owners: np.ndarray,
    image_shape: list[int] | None,
    label_cells: LabelCells,
) -> Details:
    """All the details of one model. The rows are points, and one of no known class has the owner `classes`."""
    labeller = RankLabeller.of(by_value, label_cells)
    space, random, metric = labeller.space, np.random.default_rng(0), DistanceMetric(labeller.space)
    if not (known := (real_rows[:, ~space.free] >= 0).all(axis=1)).all():
        real_rows, owners = real_rows[known], owners[known]
    rows, reduction = labeller.ranks(real_rows), _reduction(labeller)
    inside = np.flatnonzero(~space.outside(rows).any(axis=1))

    is_wide = rows.shape[1] > _MANY_FEATURES
    uniform = space.draw(random, _UNIFORM // max(reduction, 2 if is_wide else 1))
    labels = labeller.labels(uniform)
    drawn = _largest_classes(labels, owners, labeller.classes)
    own_rows = {label: rows[spread(inside[owners[inside] == label], _ROWS_A_CLASS)] for label in drawn}
    hits = {label: uniform[labels == label] for label in drawn}
    a_region = min(_A_REGION, _ALL_REGIONS // len(drawn)) // max(reduction, 4 if is_wide else 1)
    accepted = _accepted(labeller, own_rows)
    found = regions(labeller, metric, hits, accepted, spread(rows, _NEAR_ROWS), a_region, random)

    joined = max(_JOINED // reduction, 32)
    parts = [part for label in drawn for part in islands(labeller, metric, label, found[label], joined)]
    parts = sorted(parts, key=lambda part: -part.share)[:_MOST_ISLANDS]
    far = spacing(metric, rows) if len(rows) else None

    through = {label: own if len(own) else own_rows[label] for label, own in accepted.items()}
    if not any(map(len, through.values())):
        through = {labeller.classes: rows[spread(inside, _ROWS_A_CLASS)]}
    slices = max(1, _MOST_CLASSES // reduction)
    anchors, features = anchors_and_features(labeller, metric, through, slices, _PROBES // reduction)
    pictures = Pictures.of(labeller, features, _SLICED // reduction // max(len(anchors), 4 if is_wide else 1))
    return Details(
        pictures.features,
        pictures.steps,
        [pictures.volume(label, found[label], own_rows[label]) for label in drawn],
        [pictures.slices(drawn, *anchor) for anchor in anchors],
        [Island(part.label, float(part.share)) for part in parts],
        [] if far is None else examples(labeller, found, parts, real_rows, owners, far, image_shape is None),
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
