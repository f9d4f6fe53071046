"""The one nested partition that all shards come from, so that two are disjoint or one holds the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from edcap_dist.box import Box
from edcap_dist.scanning.reducer import Reducer


@dataclass(frozen=True)
class Partition:
    """The grid, halved again and again along its first axis that spans several chunks."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]

    def shards(self, most_cells: int, done: Reducer) -> Iterator[Box]:
        """The boxes still to scan, in order, each as large as `most_cells` and whole chunks allow."""
        for box in self._untouched(Box.whole(self.shape), done):
            yield from self._within(box, most_cells)

    def count(self, most_cells: int, done: Reducer) -> int:
        """How many `shards` gives, without listing them."""

        @cache
        def within(shape: tuple[int, ...]) -> int:
            box = Box.whole(shape)
            halves = self._halves(box) if box.cells > most_cells else ()
            return sum(within(half.shape) for half in halves) or 1

        return sum(within(box.shape) for box in self._untouched(Box.whole(self.shape), done))

    def _untouched(self, box: Box, done: Reducer) -> Iterator[Box]:
        scanned = done.scanned_within(box)
        if not scanned:
            yield box
        elif scanned < box.cells:
            for half in self._halves(box):
                yield from self._untouched(half, done)

    def _within(self, box: Box, most_cells: int) -> Iterator[Box]:
        halves = self._halves(box) if box.cells > most_cells else ()
        for half in halves:
            yield from self._within(half, most_cells)
        if not halves:
            yield box

    def _halves(self, box: Box) -> tuple[Box, ...]:
        for axis, (length, side) in enumerate(zip(box.shape, self.chunk, strict=True)):
            if length > side:
                middle = box.start[axis] + -(-length // (2 * side)) * side
                return (
                    Box(box.start, (*box.stop[:axis], middle, *box.stop[axis + 1 :])),
                    Box((*box.start[:axis], middle, *box.start[axis + 1 :]), box.stop),
                )
        return ()
