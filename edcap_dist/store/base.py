"""The interface through which a scan or an estimate records its work, and its in-memory form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from edcap_dist.core.shards import FinishedShard
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location
from edcap_dist.store.results import Outlook, ScanResult, reduced

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels

Columns = Callable[[], Mapping[str, Any]]  # gives a report's results by class
Progress = TypeVar("Progress")


class Store:
    """One model's finished shards and report inputs. This class keeps them in memory; its subclasses write them too."""

    def __init__(self, inputs: ReportInputs) -> None:
        self.inputs = inputs
        self._set_shards([])
        self.path: Location | None = None
        self.chunk: tuple[int, ...] | None = None  # fixed by an earlier run
        self.follows_splits = False  # whether shards are cut at the splits of the model's trees
        self.has_labels = False
        self.labels: Labels | None = None  # once started
        self.outlook: Outlook | None = None  # the latest of this run
        self.needs_recheck = False  # whether an earlier run's shards must first be compared with the model

    def start(self, chunk: tuple[int, ...] | None, follows_splits: bool = False) -> None:
        """Get ready for shards. Nothing is written before this. A scan that plans again starts again."""
        self.chunk, self.follows_splits = chunk, follows_splits

    def record(self, shard: FinishedShard) -> None:
        self.done.add(shard)
        self.shards.append(shard)

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        """Forget these finished shards, so that they can be recorded again. `done` and `shards` are replaced."""
        gone = {shard.first for shard in shards}
        self._set_shards([shard for shard in self.shards if shard.first not in gone])

    def earlier(self, kind: type[Progress]) -> Progress | None:
        """How far an estimate came in earlier runs."""
        return None

    def keep(self, progress: Any, at_once: bool = False) -> None:
        """Keep an estimate's progress, as often as that costs little. The caller goes on changing it."""

    def add_note(self, text: str) -> None:
        if text not in self.inputs.notes:
            self.inputs = replace(self.inputs, notes=(*self.inputs.notes, text))

    def conclude(self, result: ScanResult, columns: Columns) -> None:
        """Keep the result of a finished scan or estimate."""

    def close(self) -> None:
        """End the run, whether or not it was concluded."""

    def _set_shards(self, shards: list[FinishedShard]) -> None:
        self.shards, self.done = shards, reduced(self.inputs, shards)
