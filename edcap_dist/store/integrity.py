"""Finds the finished shards whose labels are missing or damaged."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard
from edcap_dist.store.labels import LABELS, Labels

# What a resume can check in about a second. The default disk budget is 12,500 chunks of the usual size.
_MOST_LISTED_CHUNKS, _MOST_SAMPLED_CHUNKS = 16_000, 256
_CHUNKS_A_ROUND, _NAMED_SHARDS = 4096, 5
# Up to here, a pass for each label is faster than a histogram.
_FEW_LABELS = 12

Item = TypeVar("Item")


def sort_out(
    labels: Labels, shards: Sequence[FinishedShard]
) -> tuple[list[FinishedShard], list[FinishedShard]]:
    """The sound shards and the others. Each chunk must be there and match its checksum, and each shard its counts."""
    sound: list[FinishedShard] = []
    damaged: list[FinishedShard] = []
    for shard, chunks in itertools.groupby(_counted_chunks(labels, shards), key=lambda pair: pair[0]):
        agrees = np.array_equal(sum(counts for _, counts in chunks), shard.counts)
        (sound if agrees else damaged).append(shard)
    return sound, damaged


def describe(damaged: Sequence[FinishedShard]) -> str:
    places = ", ".join(str(shard.box.start) for shard in damaged[:_NAMED_SHARDS])
    more = ", ..." * (len(damaged) > _NAMED_SHARDS)
    return f"Shards with damaged or missing labels: {len(damaged):,}, starting at {places}{more}."


def shows_damage(labels: Labels, shards: Sequence[FinishedShard], shape: tuple[int, ...]) -> bool:
    """A look whose cost is bounded: are the chunks there, and does a sample of them match its checksums?"""
    if (
        math.prod(-(-length // side) for length, side in zip(shape, labels.chunk, strict=True))
        > _MOST_LISTED_CHUNKS
    ):
        chunks = [next(shard.box.tiles(labels.chunk)) for shard in spread(shards, _MOST_SAMPLED_CHUNKS)]
    else:
        chunks = [chunk for shard in shards for chunk in shard.box.tiles(labels.chunk)]
        if not set(map(labels.file_name, chunks)) <= set((labels.folder / LABELS).names()):
            return True
    return not all(labels.folder.each(labels.matches_checksum, spread(chunks, _MOST_SAMPLED_CHUNKS)))


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: max(1, -(-len(items) // most))]


def _counted_chunks(
    labels: Labels, shards: Sequence[FinishedShard]
) -> Iterator[tuple[FinishedShard, np.ndarray]]:
    chunks = ((shard, chunk) for shard in shards for chunk in shard.box.tiles(labels.chunk))
    while pairs := list(itertools.islice(chunks, _CHUNKS_A_ROUND)):
        yield from labels.folder.each(lambda pair: (pair[0], _counts(labels, *pair)), pairs)


def _counts(labels: Labels, shard: FinishedShard, chunk: Box) -> np.ndarray:
    """Cells that are unreadable or have no valid label are left out, so the shard's counts come short."""
    stored, counts = labels.read(chunk), np.zeros(len(shard.counts), np.int64)
    if stored is None:
        return counts
    expected = np.flatnonzero(shard.counts).tolist()
    if len(expected) > _FEW_LABELS:
        return np.bincount(stored.ravel(), minlength=len(counts))[: len(counts)]
    counts[expected] = [np.count_nonzero(stored == label) for label in expected]
    return counts
