"""Keeps what a scan has done. This keeper has no store, so it starts empty and remembers only the counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edcap_dist.core.shards import FinishedShard
from edcap_dist.store.inputs import ReportInputs, reduced
from edcap_dist.store.locations import Location

if TYPE_CHECKING:
    from edcap_dist.runtime.executor import Executor
    from edcap_dist.store.labels import Labels


class Keeper:
    def __init__(self, inputs: ReportInputs) -> None:
        self.inputs = inputs
        self._take([])
        self.path: Location | None = None
        self.chunk: tuple[int, ...] | None = None  # fixed by an earlier run
        self.has_labels = False
        self.labels: Labels | None = None  # once started
        self.needs_recount = False

    def recount(self, executor: "Executor") -> None:
        """Check the model against earlier counts."""

    def start(self, chunk: tuple[int, ...] | None) -> None:
        """Get ready for shards. Nothing is written before this. A scan that plans again starts again."""
        self.chunk = chunk

    def record(self, shard: FinishedShard) -> None:
        self.done.add(shard)
        self.shards.append(shard)

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        """Forget these finished shards, so that they can be recorded again. `done` and `shards` are replaced."""
        gone = {shard.first for shard in shards}
        self._take([shard for shard in self.shards if shard.first not in gone])

    def add_note(self, text: str) -> None:
        if text not in self.inputs.notes:
            self.inputs = replace(self.inputs, notes=(*self.inputs.notes, text))

    def conclude(self, results: Callable[[], Mapping[str, Any]]) -> None:
        """Keep the finished scan's columns of results."""

    def _take(self, shards: list[FinishedShard]) -> None:
        self.shards, self.done = shards, reduced(self.inputs, shards)
