"""The one nested partition that all shards come from, so that two are disjoint or one holds the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from edcap_dist.box import Box
from edcap_dist.scanning.reducer import Reducer


@dataclass(frozen=True)
class Shard:
    box: Box
    first: int  # how many cells come before it, with each box's lower half taken before its upper one


@dataclass(frozen=True)
class Partition:
    """The grid, halved again and again between chunks. Cutting the longest side keeps shards compact."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]

    def shards(self, most_cells: int, done: Reducer) -> Iterator[Shard]:
        """The shards still to scan, in order, each as large as `most_cells` and whole chunks allow."""
        for shard in self.untouched(done):
            yield from self.within(shard, most_cells)

    def count(self, most_cells: int, done: Reducer) -> int:
        """How many `shards` gives, without listing them."""

        @cache
        def within(shape: tuple[int, ...]) -> int:
            shard = Shard(Box.whole(shape), 0)
            halves = self.halves(shard) if shard.box.cells > most_cells else ()
            return sum(within(half.box.shape) for half in halves) or 1

        return sum(within(shard.box.shape) for shard in self.untouched(done))

    def untouched(self, done: Reducer) -> Iterator[Shard]:
        """The largest shards with no scanned cell."""
        pending = [Shard(Box.whole(self.shape), 0)]
        while pending:
            shard = pending.pop()
            if not done.touches(shard.first, shard.box.cells):
                yield shard
            elif not done.covers(shard.first, shard.box.cells):
                pending += reversed(self.halves(shard))

    def within(self, shard: Shard, most_cells: int) -> Iterator[Shard]:
        halves = self.halves(shard) if shard.box.cells > most_cells else ()
        for half in halves:
            yield from self.within(half, most_cells)
        if not halves:
            yield shard

    def halves(self, shard: Shard) -> tuple[Shard, ...]:
        """None for a single chunk."""
        box = shard.box
        lengths = [length * (length > side) for length, side in zip(box.shape, self.chunk, strict=True)]
        if not any(lengths):
            return ()
        axis = lengths.index(max(lengths))
        middle = box.start[axis] + -(-lengths[axis] // (2 * self.chunk[axis])) * self.chunk[axis]
        lower = Box(box.start, (*box.stop[:axis], middle, *box.stop[axis + 1 :]))
        upper = Box((*box.start[:axis], middle, *box.start[axis + 1 :]), box.stop)
        return Shard(lower, shard.first), Shard(upper, shard.first + lower.cells)
