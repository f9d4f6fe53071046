"""Counter-examples: accepted points that are far from every row, and from each other."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

import numpy as np

from edcap_dist.audit.diagnostics.points import DistanceMetric, spread
from edcap_dist.audit.diagnostics.ranks import RankLabeller
from edcap_dist.audit.diagnostics.regions import IslandPoints, Region
from edcap_dist.core.errors import InputError
from edcap_dist.core.space import Space
from edcap_dist.store.findings import _FEWEST, _MOST_VALUES, MOST_EXAMPLES, Example, Reason

_CANDIDATES, _CANDIDATES_AN_EXAMPLE, _COMPARED_ROWS, _SPACED_ROWS = 160, 8, 1024, 256
# A point is far if this share of the rows have a nearer neighbour.
_USUAL = 0.95
_DIGITS = 4
# Fitting a guard takes time by the square of the features.
_FEWEST_EXPLAINING_ROWS, _MOST_EXPLAINED_FEATURES = 10, 256


def spacing(metric: DistanceMetric, rows: np.ndarray) -> float:
    """The distance within which nearly every row has another."""
    gaps = metric.nearest(spread(rows, _SPACED_ROWS), rows, apart=1e-6)[1]
    return float(np.quantile(gaps, _USUAL)) if np.isfinite(gaps).all() else 0.0


def examples(
    by_rank: RankLabeller,
    regions: Mapping[int, Region],
    islands: Sequence[IslandPoints],
    rows: np.ndarray,
    owners: np.ndarray,
    far: float,
    is_table: bool,
) -> list[Example]:
    """The classes and the islands take turns, so that the first few already vary.

    The regions are by rank and the rows by value. `far` is the least distance from the rows.
    """
    labeller, metric = by_rank.by_value, DistanceMetric(by_rank.space)
    space = labeller.space
    most = int(np.clip(_MOST_VALUES // rows.shape[1], _FEWEST, MOST_EXAMPLES))
    share = -(-most // max(1, sum(len(region.points) > 0 for region in regions.values())))
    queues: list[list[tuple[int, int | None, np.ndarray]]] = []
    on_islands = [
        (part.label, place, _varied(metric, regions[part.label], part.places, 1)[0])
        for place, part in enumerate(islands)
    ]
    for label, region in regions.items():
        elsewhere = [place for part in islands if part.label == label for place in part.places]
        # The remotest points all lie in a few corners, so as many others join them.
        some = min(_CANDIDATES, _CANDIDATES_AN_EXAMPLE * share)
        remotest = region.remotest[~np.isin(region.remotest, elsewhere)]
        candidates = np.union1d(remotest[:some], np.sort(remotest)[:some])
        queues.append([(label, None, point) for point in _varied(metric, region, candidates, share)])
    chosen = [each for each in chain.from_iterable(zip_longest(*queues, on_islands)) if each is not None]
    if not chosen:
        return []
    labels = np.array([label for label, _, _ in chosen])
    exact = by_rank.values(np.array([point for _, _, point in chosen]))
    # A point is shown as it was tested, so one that rounding would move out of its region keeps all its digits.
    whole = ~(spread(rows, _COMPARED_ROWS) % 1 > 0).any(axis=0)
    points = _rounded(space, exact, whole)
    points = np.where((labeller.labels(points) == labels)[:, None], points, exact)
    nearest, distances = DistanceMetric(space).nearest(points, rows)
    on_island = np.array([island is not None for _, island, _ in chosen])
    kept = np.flatnonzero((labeller.labels(points) == labels) & (on_island | (distances > far)))
    # One with all its digits may have a fraction where the rows have none, which would hide what else is wrong in it.
    is_plausible = ~(points[:, whole] % 1 > 0).any(axis=1)
    kept = kept[(is_plausible | on_island)[kept] | ~is_plausible[kept].any()][:most]
    values, nearest_values = (space.json_rows(each[kept]) for each in (points, rows[nearest]))
    real = owners < labeller.classes
    reasons = _reasons(space, rows[real] if real.any() else rows, points[kept]) if is_table else {}
    owners = owners[nearest].tolist()
    return [
        Example(
            chosen[each][0],
            chosen[each][1],
            round(float(distances[each]), _DIGITS),
            values[place],
            owners[each] if owners[each] < labeller.classes else None,
            nearest_values[place],
            reasons.get(place),
        )
        for place, each in enumerate(kept)
    ]


def _reasons(space: Space, rows: np.ndarray, points: np.ndarray) -> dict[int, Reason]:
    """By the points' positions. There are none for a table that is too wide, or that a guard cannot read."""
    names = space.grid.names
    if not len(points) or len(rows) < _FEWEST_EXPLAINING_ROWS or len(names) > _MOST_EXPLAINED_FEATURES:
        return {}
    # Imported here, so that a scan without counter-examples does not load scikit-learn.
    from edcap_dist.classifiers.explaining import explain_against

    try:
        found = explain_against(*(space.table(each).set_axis(names, axis=1) for each in (rows, points)))
    except InputError:
        return {}
    lines = zip(found.index, found["column"], found["reason"], found["accepted"], strict=True)
    return {at: Reason(names.index(column), text, not accepted) for at, column, text, accepted in lines}


def _varied(metric: DistanceMetric, region: Region, places: np.ndarray, count: int) -> np.ndarray:
    """Farthest-point sampling: each is the candidate furthest from the rows and from those before it."""
    if not len(candidates := region.points[places]):
        return candidates
    room, apart = region.remoteness[places], metric.between(candidates, candidates)
    chosen = [room.argmax()]
    while len(chosen) < count and (room := np.minimum(room, apart[chosen[-1]])).max() > 1e-6:
        chosen.append(room.argmax())
    return candidates[chosen]


def _rounded(space: Space, points: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """To a few digits of each range, or to whole numbers in those columns. A cell's value stays."""
    decimals = np.where(whole, 0, _DIGITS - 1 - np.floor(np.log10(space.span))).astype(np.int64)
    rounded = points.copy()
    for count in np.unique(decimals):
        rounded[:, decimals == count] = points[:, decimals == count].round(count)
    return np.where(space.ranked | space.outside(rounded) | ~np.isfinite(rounded), points, rounded)
