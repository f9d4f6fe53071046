"""The one nested partition that all shards come from, so that two are disjoint or one holds the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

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

    def count(self, shard: Shard, most_cells: int) -> int:
        """How many shards it makes when halved to `most_cells` or single chunks, without listing them."""
        return _count(self, shard.box.shape, most_cells)

    def untouched(self, done: Reducer) -> Iterator[Shard]:
        """The largest shards with no scanned cell."""
        pending = [Shard(Box.whole(self.shape), 0)]
        while pending:
            shard = pending.pop()
            if not done.touches(shard.first, shard.box.cells):
                yield shard
            elif not done.covers(shard.first, shard.box.cells):
                pending += reversed(self.halves(shard))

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


@lru_cache(1 << 14)
def _count(partition: Partition, shape: tuple[int, ...], most_cells: int) -> int:
    shard = Shard(Box.whole(shape), 0)
    halves = partition.halves(shard) if shard.box.cells > most_cells else ()
    return sum(_count(partition, half.box.shape, most_cells) for half in halves) or 1
