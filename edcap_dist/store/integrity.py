"""Checks of a store's labels: against their checksums, their shards' counts and samples of the model's labels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard
from edcap_dist.engines.base import Labeller
from edcap_dist.store.labels import LABELS, Labels

# What a resume can check in about a second. The default disk budget is 12,500 chunks of the usual size.
_MOST_LISTED_CHUNKS, _MOST_SAMPLED_CHUNKS = 16_000, 256
_CHUNKS_A_ROUND, _NAMED_SHARDS = 4096, 5
# Up to here, a pass for each label is faster than a histogram.
_FEW_LABELS = 12

Item = TypeVar("Item")

_SAMPLED_SHARDS, _CHUNKS_A_SHARD, _CELLS_A_SHARD = 8, 4, 2048
_RAREST_LABELS, _CELLS_A_LABEL, _MOST_SEARCHED_CHUNKS = 8, 64, 64


def damaged_shards(labels: Labels, shards: Sequence[FinishedShard]) -> list[FinishedShard]:
    """Those with a missing or unreadable chunk, or whose labels do not add up to their counts."""
    by_shard = itertools.groupby(_counted_chunks(labels, shards), key=lambda pair: pair[0])
    return [
        shard
        for shard, chunks in by_shard
        if not np.array_equal(sum(counts for _, counts in chunks), shard.counts)
    ]


def describe(damaged: Sequence[FinishedShard]) -> str:
    places = ", ".join(str(shard.box.start) for shard in damaged[:_NAMED_SHARDS])
    more = ", ..." * (len(damaged) > _NAMED_SHARDS)
    return f"Shards with damaged or missing labels: {len(damaged):,}, starting at {places}{more}."


def shows_damage(labels: Labels, shards: Sequence[FinishedShard], shape: tuple[int, ...]) -> bool:
    """Whether a chunk is missing, or one of a sample fails its checksum. The cost is bounded."""
    all_chunks = math.prod(-(-length // side) for length, side in zip(shape, labels.chunk, strict=True))
    if all_chunks > _MOST_LISTED_CHUNKS:
        chunks = [next(shard.box.tiles(labels.chunk)) for shard in spread(shards, _MOST_SAMPLED_CHUNKS)]
    else:
        chunks = [chunk for shard in shards for chunk in shard.box.tiles(labels.chunk)]
        if not set(map(labels.file_name, chunks)) <= set((labels.folder / LABELS).names()):
            return True
    return not all(labels.folder.each(labels.matches_checksum, spread(chunks, _MOST_SAMPLED_CHUNKS)))


def first_mismatch(shards: Sequence[FinishedShard], labels: Labels, model: Labeller) -> FinishedShard | None:
    """The first of a few shards in which the model disagrees with a sample of the stored labels."""
    rare = holders_of_rare_labels(shards)
    for shard in dict.fromkeys([*rare.values(), *spread(shards, _SAMPLED_SHARDS)]):
        samples = list(_samples(shard, labels, {label for label in rare if rare[label] == shard}))
        if None in samples:
            return shard
        cells, stored = map(np.concatenate, zip(*filter(None, samples), strict=True))
        if not np.array_equal(model.label_cells(cells), stored):
            return shard
    return None


def holders_of_rare_labels(shards: Sequence[FinishedShard]) -> dict[int, FinishedShard]:
    """For each of the rarest labels, from the rarest on, the shard that has most of it. Chance would miss them."""
    if not shards:
        return {}
    counts = np.array([shard.counts for shard in shards], float)
    totals = counts.sum(axis=0)
    rarest = [label for label in np.argsort(totals, kind="stable").tolist() if totals[label]]
    return {label: shards[int(counts[:, label].argmax())] for label in rarest[:_RAREST_LABELS]}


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


def _samples(
    shard: FinishedShard, labels: Labels, sought: set[int]
) -> Iterator[tuple[np.ndarray, np.ndarray] | None]:
    """Cells with their stored labels, from chunks all over the shard. None for a chunk that cannot be read."""
    random, chunks = np.random.default_rng(0), list(shard.box.tiles(labels.chunk))
    for turn, place in enumerate(random.permutation(len(chunks))[:_MOST_SEARCHED_CHUNKS]):
        if turn >= _CHUNKS_A_SHARD and not sought:
            return
        if (stored := labels.read(chunks[place])) is None:
            yield None
            return
        stored = stored.ravel()
        found = {label: np.flatnonzero(stored == label) for label in sought}
        sought = {label for label in sought if not len(found[label])}
        drawn = _CELLS_A_SHARD // min(len(chunks), _CHUNKS_A_SHARD) * (turn < _CHUNKS_A_SHARD)
        rare = [each[:: 1 + len(each) // _CELLS_A_LABEL] for each in found.values()]
        offsets = np.concatenate([random.integers(len(stored), size=drawn), *rare])
        yield chunks[place].indices(offsets), stored[offsets]
