"""Points spread evenly over each class's region, however small a part of the box it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from edcap_dist.audit.diagnostics.probe import Probe
from edcap_dist.core.space import Space

# With fewer hits than walkers, the walk starts from the hits. With fewer than this, it starts from the rows too.
_TELLING_HITS = 16
# Walkers that start from the rows need some steps to forget them.
_FORGETTING_STEPS, _STEPS_BETWEEN_SNAPSHOTS, _SNAPSHOTS = 40, 3, 8
_SHORTEST_STEP, _LEVEL_CHANGES = 1e-3, 0.1


@dataclass(frozen=True)
class Region:
    points: np.ndarray  # the least alike come first
    rows: np.ndarray  # real rows of the class that lie in it
    walked: bool
    remoteness: np.ndarray  # each point's distance from a sample of all rows

    @property
    def remotest(self) -> np.ndarray:
        return np.argsort(-self.remoteness, kind="stable")


def regions(
    probe: Probe,
    hits: Mapping[int, np.ndarray],
    rows: Mapping[int, np.ndarray],
    remoteness: Callable[[np.ndarray], np.ndarray],
    points: int,
    random: np.random.Generator,
) -> dict[int, Region]:
    """Up to so many points for each class. `hits` are its points among uniform ones, `rows` its rows in its region."""
    walkers = max(_TELLING_HITS, points // _SNAPSHOTS)
    starts = {}
    for label, found in hits.items():
        seeds = found if len(found) >= _TELLING_HITS else np.vstack([found, rows[label]])
        if len(seeds) and len(found) < 2 * walkers:
            starts[label] = seeds[np.arange(walkers) % len(seeds)]
    steps = _SNAPSHOTS * _STEPS_BETWEEN_SNAPSHOTS
    steps += _FORGETTING_STEPS * any(len(hits[label]) < _TELLING_HITS for label in starts)
    walked = dict(zip(starts, _walk(probe, starts, steps, random), strict=True)) if starts else {}
    kept = {label: walked.get(label, found)[:points] for label, found in hits.items()}
    return {
        label: Region(each, rows[label], label in walked, remoteness(each)) for label, each in kept.items()
    }


def _walk(
    probe: Probe, starts: Mapping[int, np.ndarray], steps: int, random: np.random.Generator
) -> np.ndarray:
    """`(classes, points, axes)`. A step is kept if it stays inside. It is as likely as its reverse."""
    space, here = probe.space, np.stack(list(starts.values()))
    labels, snapshots = np.array(list(starts)).repeat(here.shape[1]), []
    for left in reversed(range(steps)):
        there, flat = _proposals(space, here, random), here.reshape(len(labels), -1)
        inside = np.flatnonzero(~space.outside(there).any(axis=1))
        kept = inside[probe.labels(there[inside]) == labels[inside]]
        flat[kept] = there[kept]
        if left % _STEPS_BETWEEN_SNAPSHOTS == 0:
            snapshots.append(here.copy())
    return np.concatenate(snapshots[::-1][:_SNAPSHOTS], axis=1)


def _proposals(space: Space, here: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Half follow the difference of two other walkers, and so a thin sheet. The others move along one axis."""
    classes, walkers, axes = here.shape
    count, each = classes * walkers, np.arange(classes * walkers)
    differences = here[:, random.permutation(walkers)] - here[:, random.permutation(walkers)]
    lengths = random.random((count, 1)) ** 2 * (random.random((count, 1)) < 0.5)
    there = here.reshape(count, axes) + differences.reshape(count, axes) * space.free * lengths
    axis, alone = random.integers(axes, size=count), lengths[:, 0] == 0
    nudges = random.standard_normal(count) * _SHORTEST_STEP ** (1 - np.sqrt(random.random(count)))
    there[each, axis] += nudges * (space.span * space.free)[axis] * alone
    jumping = np.flatnonzero(~space.free[axis] & (alone | (random.random(count) < _LEVEL_CHANGES)))
    there[jumping, axis[jumping]] = random.integers(space.high[axis[jumping]].astype(np.int64) + 1)
    return there
