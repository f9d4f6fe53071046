"""The chunks of a store's labels: how workers write them, and how they are checked.

They are encoded here: Zarr's own path runs through one thread, and never forces a file to disk.
"""

import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numcodecs import CRC32C, Zstd

from edcap_dist.core.box import Box
from edcap_dist.core.errors import RunError
from edcap_dist.core.shards import FinishedShard
from edcap_dist.engines.base import Labeller, count_labels, label_type
from edcap_dist.store.locations import Location

LABELS, RECORDS = "labels", "records"
ZSTD_LEVEL = 1
_TOKEN = "token-"
_CHECKSUM = CRC32C(location="end")
_GLANCED_CELLS = 64

# What a resume can check in about a second. The default disk budget is 12,500 chunks of the usual size.
_MOST_LISTED_CHUNKS, _MOST_SAMPLED_CHUNKS = 16_000, 256
_CHUNKS_A_ROUND, _NAMED_SHARDS = 4096, 5
_SAMPLED_SHARDS, _CHUNKS_A_SHARD, _CELLS_A_SHARD = 8, 4, 2048
_RAREST_LABELS, _CELLS_A_LABEL, _MOST_SEARCHED_CHUNKS = 8, 64, 64

Item = TypeVar("Item")


@dataclass(frozen=True)
class Labels:
    """The labels of one scan, with a worker's token.

    A token is a file in the store. Finding it proves that the worker shares the storage. Only while it exists may
    the worker replace a chunk, so a late write cannot undo the work of the worker's successor.
    """

    folder: Location
    chunk: tuple[int, ...]
    classes: int  # of the store's coding
    token: str = ""
    codes: tuple[int, ...] | None = None  # that are stored for the model's labels, if those are not their own

    def with_fresh_token(self) -> "Labels":
        labels = replace(self, token=secrets.token_hex(16))
        labels._token_file.write(b"")
        return labels

    def prove_shared(self) -> None:
        """One small request, the first time that this process is asked."""
        _prove_shared(self)

    def revoke(self) -> None:
        self._token_file.delete()

    def write(self, chunk: Box, labels: np.ndarray) -> None:
        cells = labels.ravel()
        glance = cells[:: max(1, len(cells) // _GLANCED_CELLS)]
        if glance.min() == glance.max() and cells.min() == cells.max():
            self.fill(chunk, int(cells[0]))
        else:
            stored = labels if self.codes is None else np.array(self.codes, label_type(self.classes))[labels]
            self._put(chunk, _encoded(stored, self.chunk))

    def fill(self, chunk: Box, label: int) -> None:
        """Write a chunk whose cells all have one label."""
        code = label if self.codes is None else self.codes[label]
        self._put(chunk, _encoded_uniform(chunk.shape, self.chunk, self.classes, code))

    def flush(self) -> None:
        """Make the chunks written so far durable."""
        (self.folder / LABELS).flush()

    def read(self, chunk: Box) -> np.ndarray | None:
        """None if the chunk is missing or damaged."""
        compressed = self._compressed(chunk)
        with suppress(ValueError, RuntimeError):
            if compressed is not None:
                whole = np.frombuffer(Zstd().decode(compressed), label_type(self.classes)).reshape(self.chunk)
                return self._as_labels(whole[Box.whole(chunk.shape).slices])
        return None

    def matches_checksum(self, chunk: Box) -> bool:
        return self._compressed(chunk) is not None

    def file_name(self, chunk: Box) -> str:
        return ".".join(["c", *(str(a // side) for a, side in zip(chunk.start, self.chunk, strict=True))])

    def _as_labels(self, stored: np.ndarray) -> np.ndarray:
        """A code that is none of the model's reads as "not scanned"."""
        if self.codes is None:
            return stored
        most = np.iinfo(stored.dtype).max
        labels = np.full(most + 1, most, stored.dtype)
        labels[list(self.codes)] = range(len(self.codes))
        return labels[stored]

    def _compressed(self, chunk: Box) -> memoryview | None:
        content = (self.folder / LABELS / self.file_name(chunk)).read() or b""
        with suppress(RuntimeError):
            # Four zero bytes would pass as the checksum of nothing.
            return _CHECKSUM.decode(content) if len(content) > 4 else None
        return None

    def _put(self, chunk: Box, content: bytes) -> None:
        self.prove_shared()
        file = self.folder / LABELS / self.file_name(chunk)
        if not file.create(content):
            if not self._token_file.exists():
                raise RunError(f"This worker has been relieved of its work on {self.folder}.")
            file.write(content)

    @property
    def _token_file(self) -> Location:
        return self.folder / RECORDS / f"{_TOKEN}{self.token}"


def revoke_tokens(folder: Location) -> None:
    records = folder / RECORDS
    records.each(lambda name: (records / name).delete(), [n for n in records.names() if n.startswith(_TOKEN)])


@lru_cache(maxsize=64)
def _prove_shared(labels: Labels) -> None:
    if not labels._token_file.exists():
        raise RunError(
            f"A worker does not see the same {labels.folder}. Put the store on storage that all nodes share."
        )


def _encoded(labels: np.ndarray, chunk: tuple[int, ...]) -> bytes:
    if labels.shape != chunk:
        margins = [(0, side - length) for side, length in zip(chunk, labels.shape, strict=True)]
        labels = np.pad(labels, margins, constant_values=np.iinfo(labels.dtype).max)
    return bytes(_CHECKSUM.encode(Zstd(ZSTD_LEVEL).encode(labels.ravel())))


@lru_cache(maxsize=1024)
def _encoded_uniform(shape: tuple[int, ...], chunk: tuple[int, ...], classes: int, label: int) -> bytes:
    return _encoded(np.full(shape, label, label_type(classes)), chunk)


def damaged_shards(labels: Labels, shards: Sequence[FinishedShard]) -> list[FinishedShard]:
    """Those with a missing or unreadable chunk, or whose labels do not add up to their counts."""
    by_shard = itertools.groupby(_counted_chunks(labels, shards), key=lambda pair: pair[0])
    return [
        shard
        for shard, chunks in by_shard
        if not np.array_equal(sum(counts for _, counts in chunks), shard.counts)
    ]


def describe_damage(damaged: Sequence[FinishedShard]) -> str:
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
    stored = labels.read(chunk)
    return count_labels(np.empty(0, np.uint8) if stored is None else stored.ravel(), shard.counts)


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
