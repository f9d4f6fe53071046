"""Parts of a class's region from which no path within the region leads to the class's rows."""

from typing import NamedTuple

import numpy as np

from edcap_dist.audit.diagnostics.distances import Ruler
from edcap_dist.audit.diagnostics.probe import Probe
from edcap_dist.audit.diagnostics.regions import Region

_ROUNDS, _A_REMOTE_POINT = 16, 8
# A straight path is tested at least this often, in shares of a range, so only a narrower gap can be stepped over.
_STRIDE, _FEWEST_STOPS, _MOST_STOPS = 0.03, 4, 48
# Fewer points than this are more likely a thin spur than an island.
_FEWEST_POINTS = 3


class Part(NamedTuple):
    label: int
    places: np.ndarray  # among the region's points
    share: float  # of the region


def islands(probe: Probe, ruler: Ruler, label: int, region: Region, points: int) -> list[Part]:
    """Paths are sought for the region's first so many points, and its remotest, where a small island shows."""
    even = np.arange(len(region.points))[:points]
    # One walker's successive places are too alike to be told from an island.
    places = np.union1d(even, region.remotest[: 0 if region.walked else points // _A_REMOTE_POINT])
    rows, sample = region.rows[:points], region.points[places]
    if not len(rows) or not len(sample):
        return []
    nodes = np.vstack([rows, sample])
    untried = ruler.between(nodes, nodes)
    # Nodes that paths join have one group, and the rows' group is 0.
    group = np.concatenate([np.zeros(len(rows), np.int64), 1 + np.arange(len(sample))])
    for turn in range(_ROUNDS):
        if not len(astray := np.flatnonzero(group)):
            break
        # Turn by turn, try the nearest nodes that lead to the rows, and the nearest of any other group.
        wanted = group != group[astray, None] if turn % 2 else group == 0
        lengths = np.where(wanted, untried[astray], np.inf)
        tries = max(1, len(sample) // (4 * len(astray)))
        ends = lengths.argmin(axis=1)[:, None] if tries == 1 else np.argpartition(lengths, tries)[:, :tries]
        possible = np.isfinite(np.take_along_axis(lengths, ends, axis=1))
        starts, ends = astray[np.nonzero(possible)[0]], ends[possible]
        clear = _are_clear(probe, label, nodes[starts], nodes[ends], untried[starts, ends])
        untried[starts, ends] = untried[ends, starts] = np.inf
        group = _joined(group, starts[clear], ends[clear])
    group = group[len(rows) :]
    parts = [places[group == each] for each in np.unique(group[group > 0])]
    return [
        Part(label, part, max(np.sum(part < len(even)) / len(even), len(part) / len(region.points)))
        for part in parts
        if len(part) >= _FEWEST_POINTS
    ]


def _are_clear(
    probe: Probe, label: int, starts: np.ndarray, ends: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Whether each straight path stays in the region. Levels change half-way."""
    stops = np.clip(np.ceil(lengths / _STRIDE), _FEWEST_STOPS, _MOST_STOPS).astype(np.int64)
    path = np.arange(len(stops)).repeat(stops)
    share = ((np.arange(len(path)) - (stops.cumsum() - stops)[path] + 0.5) / stops[path])[:, None]
    points = starts[path] + (ends - starts)[path] * np.where(probe.space.free, share, share > 0.5)
    return np.bincount(path, probe.labels(points) != label, minlength=len(stops)) == 0


def _joined(group: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Groups that a path links take the lowest of their numbers."""
    while (group[starts] != group[ends]).any():
        lowest = np.arange(group.max() + 1)
        np.minimum.at(lowest, group[starts], group[ends])
        np.minimum.at(lowest, group[ends], group[starts])
        group = lowest[group]
    return group
