"""Sums the counts of finished shards, and knows which cells they cover."""

import bisect
import math
from dataclasses import dataclass

from edcap_dist.box import Box, rank
from edcap_dist.errors import RunError


@dataclass(frozen=True)
class FinishedShard:
    box: Box
    counts: tuple[int, ...]  # by label; the last is "rejected"
    engine: str


class Reducer:
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        self._shape = shape
        self.counts = [0] * (classes + 1)
        self.shards = self.scanned_cells = 0
        self.engines: list[str] = []
        # Every shard is a run of cells in C order. These are the ends of the merged runs: start, stop, start, ...
        self._edges: list[int] = []

    @property
    def finished(self) -> bool:
        return self._edges == [0, math.prod(self._shape)]

    def add(self, shard: FinishedShard) -> None:
        box = shard.box
        if sum(shard.counts) != box.cells or min(shard.counts) < 0:
            raise RunError(
                f"The counts of the shard at {box.start} do not add up to its {box.cells:,} cells."
            )
        if self.scanned_within(box):
            raise RunError(f"The shard at {box.start} overlaps one that was already counted.")
        start = rank(box.start, self._shape)
        for edge in (start, start + box.cells):
            place = bisect.bisect_left(self._edges, edge)
            if self._edges[place : place + 1] == [edge]:
                del self._edges[place]
            else:
                self._edges.insert(place, edge)
        self.counts = [total + count for total, count in zip(self.counts, shard.counts, strict=True)]
        self.shards += 1
        self.scanned_cells += box.cells
        if shard.engine not in self.engines:
            self.engines.append(shard.engine)

    def scanned_within(self, box: Box) -> int:
        start = rank(box.start, self._shape)
        stop = start + box.cells
        runs = zip(self._edges[::2], self._edges[1::2], strict=True)
        return sum(max(0, min(stop, run_stop) - max(start, run_start)) for run_start, run_stop in runs)
