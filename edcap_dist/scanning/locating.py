"""Finds cells with a rare label, by halving the finished shards that counted some."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from random import Random

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Partition, Shard
from edcap_dist.engines.merging.merger import SplitPartition
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Search, Worker

_WHOLE_BOX = 1 << 14
# A label with this share of a box is found by drawing cells.
_COMMON, _DRAWS = 1 / 64, 1 << 12

# For some labels, places among the cells that have that label, in the order of halving.
Ranks = Mapping[int, Sequence[int]]
Found = tuple[int, np.ndarray]


def locate(
    executor: Executor, shards: Sequence[FinishedShard], wanted: Mapping[int, int]
) -> dict[int, np.ndarray]:
    """So many `(n, axes)` cells of each label, from all over its region, or all that it has."""
    # Even steps would meet the same place in each row of a box. Python's generator takes numbers of any size.
    random, totals = Random(0), {label: sum(shard.counts[label] for shard in shards) for label in wanted}

    def scattered(count: int, total: int) -> list[int]:
        return [random.randrange(each * total // count, (each + 1) * total // count) for each in range(count)]

    ranks: Ranks = {label: scattered(min(wanted[label], total), total) for label, total in totals.items()}
    tasks = []
    for shard in sorted(shards, key=lambda shard: shard.first):
        own, ranks = _split(ranks, shard.counts)
        tasks += [partial(_in_shard, shard, own)] * bool(own)
    with closing(executor.map(tasks)) as results:
        found = [each for result in results for each in result]
    return {
        label: np.unique(cells, axis=0)
        for label in wanted
        if (cells := [cell for own, cell in found if own == label])
    }


def _split(ranks: Ranks, counts: Sequence[int]) -> tuple[Ranks, Ranks]:
    """Those within a part that has these counts, and those after it."""
    within = {label: [rank for rank in each if rank < counts[label]] for label, each in ranks.items()}
    after = {
        label: [rank - counts[label] for rank in each if rank >= counts[label]]
        for label, each in ranks.items()
    }
    return _without_empty(within), _without_empty(after)


def _without_empty(ranks: Ranks) -> Ranks:
    return {label: each for label, each in ranks.items() if each}


def _in_shard(shard: FinishedShard, ranks: Ranks, worker: Worker) -> list[Found]:
    search, random, whole = Search.like(shard), np.random.default_rng(0), shard.box.shape
    partition = Partition(whole, (1,) * len(whole))
    if search.merges and worker.merger:
        partition = SplitPartition(whole, partition.chunk, worker.merger)

    def within(box: Box, counts: Sequence[int], ranks: Ranks) -> Iterator[Found]:
        if box.cells <= _WHOLE_BOX:
            labels = worker.engine.label_cells(box.indices(np.arange(box.cells)))
            for label, each in ranks.items():
                yield from ((label, cell) for cell in box.indices(np.flatnonzero(labels == label)[each]))
            return
        if common := [label for label in ranks if counts[label] >= _COMMON * box.cells]:
            cells = random.integers(box.start, box.stop, (_DRAWS, len(box.start)))
            labels = worker.engine.label_cells(cells)
            yield from (
                (label, cell) for label in common for cell in cells[labels == label][: len(ranks[label])]
            )
        if ranks := {label: each for label, each in ranks.items() if label not in common}:
            lower, upper = partition.halves(Shard(box, 0))
            below = worker.run(lower, None, search).counts
            above = [whole - part for whole, part in zip(counts, below, strict=True)]
            for half, own, wanted in zip((lower, upper), (below, above), _split(ranks, below), strict=True):
                yield from within(half.box, own, wanted) if wanted else ()

    return list(within(shard.box, shard.counts, ranks))
