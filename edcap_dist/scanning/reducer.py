"""Sums the counts of finished shards, and knows which cells they cover."""

import bisect
import math
import operator
from dataclasses import dataclass

from edcap_dist.box import Box
from edcap_dist.errors import RunError


@dataclass(frozen=True)
class FinishedShard:
    box: Box
    counts: tuple[int, ...]  # by label; the last is "rejected"
    engine: str
    first: int  # as in `partition.Shard`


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
