"""A scan's plan, from measured speed: whether to take a shortcut, and the sizes of chunks and shards."""

from dataclasses import dataclass, replace
from functools import partial
from statistics import harmonic_mean

from edcap_dist.core.box import Box, slab_shape
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import Partition, Shard
from edcap_dist.engines.base import label_type
from edcap_dist.engines.merging.merger import Merger, SplitPartition
from edcap_dist.engines.pruning.engine import MOST_BOX_CELLS
from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.runtime.executor import Capacity, Executor
from edcap_dist.scanning.shortcuts import WAYS_ON, Shortcut, best_merging, best_pruning
from edcap_dist.scanning.worker import EVERY_CELL, Search, Speed, Worker
from edcap_dist.store.base import Store

MOST_DAYS = 90
_CHUNK_BYTES = {False: 1 << 22, True: 1 << 24}  # on a GPU, a chunk must also be worth a launch
# A shard outweighs the cost of handing it out and recording it, yet an interrupt loses little.
_SHARD_SECONDS, _LONGEST_SHARD_SECONDS, _SHORTEST_SHARD_SECONDS = 0.25, 20.0, 0.002
# A forecast shard's time is rough, so it takes more of them to keep every worker busy to the end.
_SHARDS_A_SLOT, _ENOUGH_SHARDS_A_SLOT = {False: 4, True: 16}, 200
_COMPRESSED_BYTES_A_SECOND = 1e9
# A scan of more seconds than this spends a share of them on measuring its speed again.
_WORTH_A_CLOSER_LOOK, _CLOSER_LOOK_SHARE, _CLOSER_SAMPLES = 3.0, 0.015, 16
# A forecast of a shard rests on at least so many samples' worth of time.
SAMPLES_A_SHARD = 4
# The seconds of work that repay another forecast, which takes longer where cells merge.
_WORTH_A_FORECAST = {False: _SHARD_SECONDS, True: 5.0}
# Finding out whether pruning pays may cost this share of a scan that visits every cell.
_SURVEY_SHARE = 0.14
# Where labels are stored, finding out whether merging pays takes about so long.
_STORING_TRIAL_SECONDS = 0.15


@dataclass(frozen=True)
class Plan:
    """How a scan will run, and what it will cost."""

    grid: Grid
    capacity: Capacity
    speed: Speed
    shortcut: Shortcut | None
    partition: Partition
    # The most that a shard has of cells and, by a forecast, of one thread's seconds.
    shard_cells: int
    shard_seconds: float
    shards: int  # all of them, with those of earlier runs; a guess where the forecast is too coarse to tell
    finished_shards: int
    label_bytes: int  # before compression; 0 if labels are not stored
    seconds: float

    @property
    def engine(self) -> str:
        return (self.shortcut or self.speed).engine

    @property
    def search(self) -> Search:
        return self.shortcut.search if self.shortcut else EVERY_CELL

    @property
    def forecast(self) -> Forecast | None:
        return self.shortcut.forecast if self.shortcut else None

    @property
    def compile_seconds(self) -> float:
        return (self.shortcut or self.speed).compile_seconds

    def halves(self, shard: Shard, forecast: Forecast | None) -> tuple[Shard, ...]:
        """The shard's halves; none if it is to be handed out as it is, or forecast more finely."""
        too_long = (
            forecast is not None
            and forecast.seconds > max(self.shard_seconds, SAMPLES_A_SHARD * forecast.resolution)
            and shard.box.cells > forecast.leaf_cells
        )
        return self.partition.halves(shard) if too_long or shard.box.cells > self.shard_cells else ()

    def is_too_coarse(self, forecast: Forecast) -> bool:
        """Whether a long stretch of work could lie between its samples."""
        least = _WORTH_A_FORECAST[self.search.merges]
        return SAMPLES_A_SHARD * forecast.resolution > max(self.shard_seconds, least)


def make_plan(
    grid: Grid, executor: Executor, store: Store, options: ScanOptions, merger: Merger | None, merges: bool
) -> Plan:
    """The plan for the cells that the store lacks. The merger is the model's, whether or not this run `merges`."""
    done, chunk, storing = store.done, store.chunk, store.has_labels
    (capacity, speed), label_size = executor.start(), label_type(len(done.counts) - 1).itemsize
    cells_left = grid.cells - done.scanned_cells
    dense_rate = speed.cells_per_second * capacity.processors
    most_chunk_cells = _CHUNK_BYTES[speed.on_gpu] // label_size
    stored_chunk = (chunk or slab_shape(grid.shape, most_chunk_cells)) if storing else None
    shortcut, affordable = None, _SURVEY_SHARE * (cells_left / capacity.processors)
    if merges and (not storing or speed.cells_per_second < affordable / _STORING_TRIAL_SECONDS):
        (shortcut,) = executor.map([partial(best_merging, Box.whole(grid.shape), speed, stored_chunk)])
    fastest = affordable / speed.survey_seconds
    if options.prune and not shortcut and speed.cells_per_second < fastest:
        (shortcut,) = executor.map([partial(best_pruning, speed, fastest, stored_chunk)])
    if (
        not shortcut
        and speed.engine.startswith("compiled")
        and cells_left > _WORTH_A_CLOSER_LOOK * dense_rate
    ):
        seconds = min(_CLOSER_LOOK_SHARE * cells_left / dense_rate, _SHARD_SECONDS)
        (closer,) = executor.map([partial(_closer_rate, int(seconds * speed.cells_per_second))])
        speed, dense_rate = replace(speed, cells_per_second=closer), closer * capacity.processors
    forecast, merges = (shortcut.forecast, shortcut.search.merges) if shortcut else (None, False)
    # Without labels, a forecast scan's shards need no chunks, and may be cut anywhere.
    partition = Partition(grid.shape, chunk or (1,) * len(grid.axes))
    if merger and (store.follows_splits if chunk else merges and not storing):
        partition = SplitPartition(grid.shape, partition.chunk, merger)
    if chunk and (store.follows_splits and not (merger and partition.holds(store.shards))):
        raise InputError(
            f"{store.path} was cut into shards for another model. Choose another path, or delete it."
        )

    rate = (shortcut or speed).cells_per_second * capacity.processors
    if storing:
        rate = 1 / (1 / rate + label_size / (_COMPRESSED_BYTES_A_SECOND * capacity.slots))
    seconds = cells_left / rate
    if forecast:
        untouched = partition.untouched(done)
        seconds = sum(forecast.within(shard.box).seconds for shard in untouched) / capacity.processors
    _refuse_the_endless(grid, capacity, seconds, rate)

    usual = min(max(_SHARD_SECONDS, seconds / _ENOUGH_SHARDS_A_SLOT), _LONGEST_SHARD_SECONDS)
    shard_seconds = min(usual, max(_SHORTEST_SHARD_SECONDS, seconds / _SHARDS_A_SLOT[bool(forecast)]))
    # Without a forecast, a pruned shard may turn out to have nothing that bounds can prove.
    cells_at_once = min(shard_seconds * rate, 2 * _LONGEST_SHARD_SECONDS * dense_rate)
    timed_cells = max(1, int(cells_at_once / capacity.slots))
    most_cells = grid.cells if merges else MOST_BOX_CELLS
    shard_cells = min(options.shard_cells or (most_cells if forecast else timed_cells), most_cells)
    if chunk is None and not forecast:
        partition = Partition(grid.shape, slab_shape(grid.shape, min(shard_cells, most_chunk_cells)))
    plan = Plan(
        grid,
        capacity,
        speed,
        shortcut,
        partition,
        shard_cells,
        shard_seconds=shard_seconds * capacity.processors / capacity.slots,
        shards=0,
        finished_shards=done.shards,
        label_bytes=storing * grid.cells * label_size,
        seconds=seconds,
    )
    shards_left = sum(_count(plan, shard, forecast) for shard in partition.untouched(done))
    return replace(plan, shards=done.shards + shards_left)


def _closer_rate(cells: int, worker: Worker) -> float:
    """A kernel's first samples are few and small, and can make it look several times slower than it is."""
    return harmonic_mean(
        [worker.sampled_rate(max(1, cells // _CLOSER_SAMPLES)) for _ in range(_CLOSER_SAMPLES)]
    )


def _refuse_the_endless(grid: Grid, capacity: Capacity, seconds: float, rate: float) -> None:
    if seconds > MOST_DAYS * 86400:
        raise InputError(
            f"A grid of {grid.describe()} would take about {seconds / 86400:,.0f} days at {rate:.2g} cells a second "
            f"on {capacity.description}; the limit is {MOST_DAYS} days. {WAYS_ON}"
        )


def _count(plan: Plan, shard: Shard, forecast: Forecast | None) -> int:
    within = forecast and forecast.within(shard.box)
    if within and plan.is_too_coarse(within):
        by_time = int(1.5 * within.seconds / plan.shard_seconds)
        return max(plan.partition.count(shard, plan.shard_cells), by_time)
    if within and within.seconds > plan.shard_seconds and (halves := plan.halves(shard, within)):
        return sum(_count(plan, half, within) for half in halves)
    return plan.partition.count(shard, plan.shard_cells)
