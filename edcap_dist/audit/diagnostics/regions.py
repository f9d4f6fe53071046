"""Points spread evenly over each class's region, however small it is, and the islands among them.

A region that uniform points seldom hit is filled by random-walk Metropolis sampling. An island is a part of a region
from which no path within the region was found to the class's rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edcap_dist.audit.diagnostics.points import DistanceMetric, PointLabeller
from edcap_dist.core.space import Space

# With fewer hits than walkers, the walk starts from the hits. With fewer than this, it starts from the rows too.
_ENOUGH_HITS = 16
# Walkers that start from the rows need some steps to forget them.
_BURN_IN_STEPS, _STEPS_BETWEEN_SNAPSHOTS, _SNAPSHOTS = 40, 3, 8
_SHORTEST_STEP, _JUMPS = 1e-3, 0.1

_ROUNDS, _A_REMOTE_POINT = 16, 8
# A straight path is tested at least this often, in shares of a range, so only a narrower gap can be stepped over.
_STRIDE, _FEWEST_STOPS, _MOST_STOPS = 0.03, 4, 48
# A search whose stops would have more values is given up. With many features, few paths are clear in any region.
_MOST_PATH_VALUES = 1 << 18
# Fewer points than this are more likely a thin spur than an island.
_FEWEST_POINTS = 3


@dataclass(frozen=True)
class Region:
    """A sample of the region of one class."""

    points: np.ndarray  # the least alike come first
    rows: np.ndarray  # real rows of the class that lie in it
    walked: bool
    remoteness: np.ndarray  # each point's distance from a sample of all rows

    @property
    def remotest(self) -> np.ndarray:
        return np.argsort(-self.remoteness, kind="stable")


def regions(
    labeller: PointLabeller,
    metric: DistanceMetric,
    hits: Mapping[int, np.ndarray],
    rows: Mapping[int, np.ndarray],
    some_rows: np.ndarray,
    points: int,
    random: np.random.Generator,
) -> dict[int, Region]:
    """Up to so many points for each class. `hits` are its points among uniform ones, `rows` its rows in its region."""
    walkers = max(_ENOUGH_HITS, points // _SNAPSHOTS)
    starts = {}
    for label, found in hits.items():
        seeds = found if len(found) >= _ENOUGH_HITS else np.vstack([found, rows[label]])
        if len(seeds) and len(found) < 2 * walkers:
            starts[label] = seeds[np.arange(walkers) % len(seeds)]
    steps = _SNAPSHOTS * _STEPS_BETWEEN_SNAPSHOTS
    steps += _BURN_IN_STEPS * any(len(hits[label]) < _ENOUGH_HITS for label in starts)
    walked = dict(zip(starts, _walk(labeller, starts, steps, random), strict=True)) if starts else {}
    kept = {label: walked.get(label, found)[:points] for label, found in hits.items()}
    return {
        label: Region(each, rows[label], label in walked, metric.nearest(each, some_rows)[1])
        for label, each in kept.items()
    }


def _walk(
    labeller: PointLabeller, starts: Mapping[int, np.ndarray], steps: int, random: np.random.Generator
) -> np.ndarray:
    """The walkers' places, as (classes, points, axes). Steps are symmetric, and kept if they stay inside."""
    space, here = labeller.space, np.stack(list(starts.values()))
    labels, snapshots = np.array(list(starts)).repeat(here.shape[1]), []
    for left in reversed(range(steps)):
        there, flat = _proposals(space, here, random), here.reshape(len(labels), -1)
        inside = np.flatnonzero(~space.outside(there).any(axis=1))
        kept = inside[labeller.labels(there[inside]) == labels[inside]]
        flat[kept] = there[kept]
        if left % _STEPS_BETWEEN_SNAPSHOTS == 0:
            snapshots.append(here.copy())
    return np.concatenate(snapshots[::-1][:_SNAPSHOTS], axis=1)


def _proposals(space: Space, here: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The next steps. Half are differential evolution moves, which follow a thin sheet; the rest move on one axis."""
    classes, walkers, axes = here.shape
    count, each = classes * walkers, np.arange(classes * walkers)
    differences = here[:, random.permutation(walkers)] - here[:, random.permutation(walkers)]
    differences[np.isnan(differences)] = 0
    lengths = random.random((count, 1)) ** 2 * (random.random((count, 1)) < 0.5)
    there = here.reshape(count, axes) + differences.reshape(count, axes) * space.free * lengths
    axis, alone = random.integers(axes, size=count), lengths[:, 0] == 0
    nudges = random.standard_normal(count) * _SHORTEST_STEP ** (1 - np.sqrt(random.random(count)))
    there[each, axis] += nudges * (space.span * space.free)[axis] * alone
    # Only a jump to any cell of the axis changes a level, or turns a value into a missing one and back.
    jumps = random.random(count) < _JUMPS
    jumping = np.flatnonzero(np.where(space.free[axis], jumps & space.missing[axis], jumps | alone))
    axis = axis[jumping]
    landings = space.spread_over(random.random(len(axis)), axis)
    there[jumping, axis] = space.low[axis] + landings * space.span[axis]
    return there


class IslandPoints(NamedTuple):
    """The points of a region that lie on one island."""

    label: int
    places: np.ndarray  # among the region's points
    share: float  # of the region


def islands(
    labeller: PointLabeller, metric: DistanceMetric, label: int, region: Region, points: int
) -> list[IslandPoints]:
    """The islands among the region's first so many points, and among its remotest, where a small one shows."""
    even = np.arange(len(region.points))[:points]
    # One walker's successive places are too alike to be told from an island.
    places = np.union1d(even, region.remotest[: 0 if region.walked else points // _A_REMOTE_POINT])
    rows, sample = region.rows[:points], region.points[places]
    if not len(rows) or not len(sample):
        return []
    nodes = np.vstack([rows, sample])
    untried = metric.between(nodes, nodes)
    # Nodes that paths join have one group, and the rows' group is 0.
    group = np.concatenate([np.zeros(len(rows), np.int64), 1 + np.arange(len(sample))])
    stops_left = _MOST_PATH_VALUES // nodes.shape[1]
    for turn in range(_ROUNDS):
        if not len(unjoined := np.flatnonzero(group)):
            break
        # Turn by turn, try the nearest nodes that lead to the rows, and the nearest of any other group.
        wanted = group != group[unjoined, None] if turn % 2 else group == 0
        lengths = np.where(wanted, untried[unjoined], np.inf)
        tries = max(1, len(sample) // (4 * len(unjoined)))
        ends = lengths.argmin(axis=1)[:, None] if tries == 1 else np.argpartition(lengths, tries)[:, :tries]
        possible = np.isfinite(np.take_along_axis(lengths, ends, axis=1))
        starts, ends = unjoined[np.nonzero(possible)[0]], ends[possible]
        stops = np.clip(np.ceil(untried[starts, ends] / _STRIDE), _FEWEST_STOPS, _MOST_STOPS).astype(np.int64)
        if (stops_left := stops_left - stops.sum()) < 0:
            return []
        clear = _are_clear(labeller, label, nodes[starts], nodes[ends], stops)
        untried[starts, ends] = untried[ends, starts] = np.inf
        group = _joined(group, starts[clear], ends[clear])
    group = group[len(rows) :]
    parts = [places[group == each] for each in np.unique(group[group > 0])]
    return [
        IslandPoints(label, part, max(np.sum(part < len(even)) / len(even), len(part) / len(region.points)))
        for part in parts
        if len(part) >= _FEWEST_POINTS
    ]


def _are_clear(
    labeller: PointLabeller, label: int, starts: np.ndarray, ends: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Whether each straight path stays in the region. Levels and missing values change half-way."""
    path = np.arange(len(stops)).repeat(stops)
    share = ((np.arange(len(path)) - (stops.cumsum() - stops)[path] + 0.5) / stops[path])[:, None]
    change = ends - starts
    gradual = labeller.space.free & ~np.isnan(change)
    points = np.where((share > 0.5) & ~gradual[path], ends[path], starts[path])
    points += np.where(gradual, change, 0)[path] * share
    return np.bincount(path, labeller.labels(points) != label, minlength=len(stops)) == 0


def _joined(group: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Groups that a path links take the lowest of their numbers."""
    while (group[starts] != group[ends]).any():
        lowest = np.arange(group.max() + 1)
        np.minimum.at(lowest, group[starts], group[ends])
        np.minimum.at(lowest, group[ends], group[starts])
        group = lowest[group]
    return group
