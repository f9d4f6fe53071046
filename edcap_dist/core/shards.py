"""Shards: the one nested partition that they all come from, and the reducer that sums their counts."""

import bisect
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from edcap_dist.core.box import Box
from edcap_dist.core.errors import RunError


@dataclass(frozen=True)
class FinishedShard:
    box: Box
    counts: tuple[int, ...]  # by label; the last is "rejected"
    engine: str
    first: int  # as in `Shard`


class Reducer:
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        self._cells = math.prod(shape)
        self.counts = [0] * (classes + 1)
        self.shards = self.scanned_cells = 0
        self.engines: list[str] = []
        # Every shard is a run of cells in the partition's order. The ends of the merged runs: start, stop, ...
        self._edges: list[int] = []

    @property
    def finished(self) -> bool:
        return self._edges == [0, self._cells]

    def add(self, shard: FinishedShard) -> None:
        box, cells = shard.box, shard.box.cells
        if len(shard.counts) != len(self.counts) or sum(shard.counts) != cells or min(shard.counts) < 0:
            raise RunError(f"The counts of the shard at {box.start} do not add up to its {cells:,} cells.")
        if self.touches(shard.first, cells):
            raise RunError(f"The shard at {box.start} overlaps one that was already counted.")
        for edge in (shard.first, shard.first + cells):
            place = bisect.bisect_left(self._edges, edge)
            if self._edges[place : place + 1] == [edge]:
                del self._edges[place]
            else:
                self._edges.insert(place, edge)
        self.counts = list(map(operator.add, self.counts, shard.counts))
        self.shards += 1
        self.scanned_cells += cells
        if shard.engine not in self.engines:
            self.engines.append(shard.engine)

    def touches(self, first: int, cells: int) -> bool:
        """Whether any cell of this run has been scanned."""
        before, inside = self._edges_around(first, cells)
        return before % 2 == 1 or inside > 0

    def covers(self, first: int, cells: int) -> bool:
        before, inside = self._edges_around(first, cells)
        return before % 2 == 1 and inside == 0

    def _edges_around(self, first: int, cells: int) -> tuple[int, int]:
        before = bisect.bisect_right(self._edges, first)
        return before, bisect.bisect_left(self._edges, first + cells) - before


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
        if (cut := self.cut(shard.box)) is None:
            return ()
        lower, upper = shard.box.halves(*cut)
        return Shard(lower, shard.first), Shard(upper, shard.first + lower.cells)

    def cut(self, box: Box) -> tuple[int, int] | None:
        """The axis and the index at which the box is halved."""
        lengths = [length * (length > side) for length, side in zip(box.shape, self.chunk, strict=True)]
        if not any(lengths):
            return None
        axis = lengths.index(max(lengths))
        return axis, box.start[axis] + -(-lengths[axis] // (2 * self.chunk[axis])) * self.chunk[axis]

    def holds(self, shards: Sequence[FinishedShard]) -> bool:
        """Whether halving gives each of these shards, in its place."""
        pending = [(Shard(Box.whole(self.shape), 0), shards)] if shards else []
        while pending:
            whole, inside = pending.pop()
            if len(inside) == 1 and Shard(inside[0].box, inside[0].first) == whole:
                continue
            if not (halves := self.halves(whole)):
                return False
            for half, is_upper in zip(halves, (False, True), strict=True):
                if own := [shard for shard in inside if (shard.first >= halves[1].first) == is_upper]:
                    pending.append((half, own))
        return True


@lru_cache(1 << 14)
def _count(partition: Partition, shape: tuple[int, ...], most_cells: int) -> int:
    shard = Shard(Box.whole(shape), 0)
    halves = partition.halves(shard) if shard.box.cells > most_cells else ()
    return sum(_count(partition, half.box.shape, most_cells) for half in halves) or 1
