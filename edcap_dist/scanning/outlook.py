"""What a running scan can say of its end: its pace, and the labels of random cells that it has yet to reach.

The finished shards alone would give no honest interval. They are few and unequal, and a region may lie in one.
"""

import operator
import time
from collections.abc import Callable

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Reducer
from edcap_dist.scanning.plan import Plan
from edcap_dist.scanning.schedule import Schedule
from edcap_dist.store.results import Outlook

# Beyond its first cells, the sample takes up to this share of the scan's time, and so many seconds.
_FEWEST_CELLS, _SHARE_OF_TIME, _MOST_SECONDS = 1024, 0.01, 5.0
_MOST_CELLS, _MOST_INDICES = 1 << 18, 1 << 23


class Tracker:
    """Follows one run of a scan."""

    def __init__(
        self, plan: Plan, schedule: Schedule, done: Reducer, label_cells: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._plan, self._schedule, self._counts = plan, schedule, tuple(done.counts)
        boxes = [shard.box for shard in schedule.untouched]
        seconds = min(_SHARE_OF_TIME * plan.seconds, _MOST_SECONDS)
        self._indices, self._labels = _labelled_sample(boxes, label_cells, seconds)
        self._hits = np.bincount(self._labels, minlength=len(done.counts))
        self._began, self._first_share = time.perf_counter(), schedule.share_done

    def after(self, shard: FinishedShard) -> Outlook:
        """The outlook once this shard, which the schedule has accepted, is counted."""
        self._counts = tuple(map(operator.add, self._counts, shard.counts))
        self._hits -= np.bincount(self._labels[self._inside(shard.box)], minlength=len(self._hits))
        share = min(self._schedule.share_done, 1.0)
        pace = (share - self._first_share) / (time.perf_counter() - self._began)
        left = (1 - share) / pace if pace > 0 else self._plan.seconds
        rate = max(pace, 0.0) * self._plan.grid.cells
        return Outlook(max(share, 0.0), rate, left, self._counts, tuple(self._hits.tolist()))

    def _inside(self, box: Box) -> np.ndarray:
        # The narrowest axis goes first, and leaves few cells for the others.
        first, *others = np.argsort(np.divide(box.shape, self._plan.grid.shape)).tolist()
        places = np.flatnonzero(_within(self._indices[first], box, first))
        for axis in others:
            if box.shape[axis] < self._plan.grid.shape[axis]:
                places = places[_within(self._indices[axis, places], box, axis)]
        return places


def _within(indices: np.ndarray, box: Box, axis: int) -> np.ndarray:
    return (indices >= box.start[axis]) & (indices < box.stop[axis])


def _labelled_sample(
    boxes: list[Box], label_cells: Callable[[np.ndarray], np.ndarray], seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `(axes, n)` indices of cells drawn evenly from the boxes, and their labels."""
    random, total = np.random.default_rng(0), sum(box.cells for box in boxes)
    chances = [box.cells / total for box in boxes]
    starts, stops = np.array([(box.start, box.stop) for box in boxes], np.int32).swapaxes(0, 1)
    room, began = min(_MOST_CELLS, _MOST_INDICES // starts.shape[1]), time.perf_counter()
    cells, labels, count = [], [], _FEWEST_CELLS
    while count >= _FEWEST_CELLS:
        owners = random.choice(len(boxes), count, p=chances)
        cells.append(random.integers(starts[owners], stops[owners]))
        labels.append(label_cells(cells[-1]))
        drawn, spent = sum(map(len, labels)), time.perf_counter() - began
        count = min(room - drawn, 7 * drawn, int(drawn * (seconds / spent - 1)))
    return np.ascontiguousarray(np.vstack(cells).T, np.int32), np.concatenate(labels)
