"""Compares a store's finished shards with the model, by scanning them again."""

import itertools
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Shard
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Search, Worker
from edcap_dist.store.base import Store
from edcap_dist.store.labels import Labels
from edcap_dist.store.scans import ScanStore


def recheck(store: Store, executor: Executor) -> None:
    assert isinstance(store, ScanStore)
    store.recheck(partial(all_agree, executor))


def all_agree(
    executor: Executor, shards: Sequence[FinishedShard], labels: Labels | None, seconds: float
) -> bool:
    """Whether scanning the shards again gives their counts and labels. After so long, no more are begun."""
    end, agree = time.monotonic() + seconds, True
    order = np.random.default_rng(0).permutation(len(shards)).tolist()
    wanted = itertools.takewhile(lambda _: agree and time.monotonic() < end, order)
    # Those that are running finish, since workers that were stopped take no more tasks.
    with closing(executor.map(partial(_agrees, shards[index], labels) for index in wanted)) as verdicts:
        for verdict in verdicts:
            agree &= verdict
    return agree


def _agrees(shard: FinishedShard, stored: Labels | None, worker: Worker) -> bool:
    compared = (
        _ComparedLabels(stored.folder, stored.chunk, stored.classes, codes=stored.codes) if stored else None
    )
    again = worker.run(Shard(shard.box, shard.first), compared, Search.like(shard))
    return again.counts == shard.counts and not (compared and compared.differing)


@dataclass(frozen=True)
class _ComparedLabels(Labels):
    """Labels that compare where they would write. A damaged chunk says nothing about the model."""

    differing: list[Box] = field(default_factory=list)

    def write(self, chunk: Box, labels: np.ndarray) -> None:
        if (stored := self.read(chunk)) is not None and (stored != labels).any():
            self.differing.append(chunk)

    def fill(self, chunk: Box, label: int) -> None:
        self.write(chunk, np.array(label))

    def flush(self) -> None:
        pass
