"""Compares a store's finished shards with the model: by samples of their labels, or by scanning them again."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Shard
from edcap_dist.engines.base import Labeller
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Worker
from edcap_dist.store.integrity import spread
from edcap_dist.store.labels import Labels

_SAMPLED_SHARDS, _CHUNKS_A_SHARD, _CELLS_A_SHARD = 8, 4, 2048
_RAREST_LABELS, _CELLS_A_LABEL, _MOST_SEARCHED_CHUNKS = 8, 64, 64
_LEAF_CELLS = 256


def first_doubted(shards: Sequence[FinishedShard], labels: Labels, model: Labeller) -> FinishedShard | None:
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


def all_agree(
    executor: Executor, shards: Sequence[FinishedShard], labels: Labels | None, seconds: float
) -> bool:
    """Whether scanning the shards again gives their counts and labels. After so long, no more are begun."""
    end, agree = time.monotonic() + seconds, True
    order = np.random.default_rng(0).permutation(len(shards)).tolist()
    wanted = itertools.takewhile(lambda _: agree and time.monotonic() < end, order)
    # Those that are running finish, since workers that were stopped take no more tasks.
    with closing(executor.map(_Recheck(shards[index], labels) for index in wanted)) as verdicts:
        for verdict in verdicts:
            agree &= verdict
    return agree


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


@dataclass(frozen=True)
class _Recheck:
    shard: FinishedShard
    labels: Labels | None

    def __call__(self, worker: Worker) -> bool:
        shard, stored = self.shard, self.labels
        compared = _ComparedLabels(stored.folder, stored.chunk, stored.classes) if stored else None
        # A shard that was pruned may have far too many cells to visit.
        leaf_cells = _LEAF_CELLS if "pruned" in shard.engine else None
        again = worker.run(Shard(shard.box, shard.first), compared, leaf_cells)
        return again.counts == shard.counts and not (compared and compared.differing)


@dataclass(frozen=True)
class _ComparedLabels(Labels):
    """Compares where it would write. A damaged chunk says nothing about the model."""

    differing: list[Box] = field(default_factory=list)

    def write(self, chunk: Box, labels: np.ndarray) -> None:
        if (stored := self.read(chunk)) is not None and (stored != labels).any():
            self.differing.append(chunk)

    def fill(self, chunk: Box, label: int) -> None:
        self.write(chunk, np.array(label))

    def flush(self) -> None:
        pass
