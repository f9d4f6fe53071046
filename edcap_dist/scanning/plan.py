"""A scan's plan, from measured speed: whether to prune, and the sizes of chunks and shards."""

from dataclasses import dataclass, replace
from functools import partial

from edcap_dist.core.box import slab_shape
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import Partition, Reducer, Shard
from edcap_dist.engines.base import label_type
from edcap_dist.engines.pruning.engine import MOST_BOX_CELLS
from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.runtime.executor import Capacity, Executor
from edcap_dist.scanning.worker import Speed, Worker

# One more sample may fall where the model is this much faster than on average.
_SECOND_LOOK_SECONDS, _LUCK = 0.05, 1.5

MOST_DAYS = 90
MOST_CELLS = 10**24
_CHUNK_BYTES = {False: 1 << 22, True: 1 << 24}  # on a GPU, a chunk must also be worth a launch
# A shard outweighs the cost of handing it out and recording it, yet an interrupt loses little.
_SHARD_SECONDS, _LONGEST_SHARD_SECONDS, _SHORTEST_SHARD_SECONDS = 0.25, 20.0, 0.002
# A forecast shard's time is rough, so it takes more of them to keep every worker busy to the end.
_SHARDS_A_SLOT, _ENOUGH_SHARDS_A_SLOT = {False: 4, True: 16}, 200
_COMPRESSED_BYTES_A_SECOND = 1e9
# A forecast of a shard rests on at least so many samples' worth of time.
SAMPLES_A_SHARD = 4
# Finding out whether pruning pays may cost this share of a scan that visits every cell.
_SURVEY_SHARE = 0.14
_WAYS_ON = "Use fewer cells or features, or estimate the regions: ed.estimate, or --estimate."


@dataclass(frozen=True)
class Pruning:
    """How a scan is to be pruned, and how fast that is expected to be."""

    engine: str
    leaf_cells: int
    cells_per_second: float  # of one thread, over the whole grid
    compile_seconds: float
    forecast: Forecast | None  # None where labels are stored, which evens the cost out


@dataclass(frozen=True)
class Plan:
    """How a scan will run, and what it will cost."""

    grid: Grid
    capacity: Capacity
    speed: Speed
    pruning: Pruning | None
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
        return self.pruning.engine if self.pruning else self.speed.engine

    @property
    def compile_seconds(self) -> float:
        return (self.pruning or self.speed).compile_seconds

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
        return SAMPLES_A_SHARD * forecast.resolution > max(self.shard_seconds, _SHARD_SECONDS)


def refuse_the_impossible(grid: Grid) -> None:
    if grid.cells > MOST_CELLS:
        raise InputError(
            f"A grid of {grid.describe()} cannot be scanned; the limit is {MOST_CELLS:.0e}. {_WAYS_ON}"
        )


def make_plan(
    grid: Grid,
    executor: Executor,
    done: Reducer,
    chunk: tuple[int, ...] | None,
    storing: bool,
    options: ScanOptions,
) -> Plan:
    """The plan for the cells that are not done. `chunk` is that of the store, if one exists already."""
    (capacity, speed), label_size = executor.start(), label_type(len(done.counts) - 1).itemsize
    cells_left = grid.cells - done.scanned_cells
    dense_rate = speed.cells_per_second * capacity.processors
    most_chunk_cells = _CHUNK_BYTES[speed.on_gpu] // label_size
    pruning, fastest = None, _SURVEY_SHARE * cells_left / (speed.survey_seconds * capacity.processors)
    if options.prune and speed.cells_per_second < fastest:
        stored_chunk = (chunk or slab_shape(grid.shape, most_chunk_cells)) if storing else None
        (pruning,) = executor.map([partial(_best_pruning, speed, fastest, stored_chunk)])
    forecast = pruning.forecast if pruning else None
    # Without labels, a pruned scan's shards need no chunks, and may be cut anywhere.
    partition = Partition(grid.shape, chunk or (1,) * len(grid.axes))

    rate = (pruning or speed).cells_per_second * capacity.processors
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
    shard_cells = min(options.shard_cells or (MOST_BOX_CELLS if forecast else timed_cells), MOST_BOX_CELLS)
    if chunk is None and not forecast:
        partition = Partition(grid.shape, slab_shape(grid.shape, min(shard_cells, most_chunk_cells)))
    plan = Plan(
        grid,
        capacity,
        speed,
        pruning,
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


def _best_pruning(
    speed: Speed, fastest: float, chunk: tuple[int, ...] | None, worker: Worker
) -> Pruning | None:
    """The task that finds how best to prune the grid; None if that does not pay.

    `speed` is that of visiting every cell, and `fastest` the most cells a second at which a survey is worth its
    cost. `chunk` is given if labels will be stored.
    """
    # The small samples of a short scan can make it look long, so look again before compiling anything.
    dense_rate = speed.cells_per_second
    if speed.sampled_seconds < _SECOND_LOOK_SECONDS:
        dense_rate = worker.sampled_rate(max(1, int(dense_rate * _SECOND_LOOK_SECONDS)))
    if dense_rate > _LUCK * fastest:
        return None
    survey = worker.survey(None, max(speed.cells_per_second, dense_rate / _LUCK))
    if (forecast := survey.best()) is None:
        return None
    if chunk is None:
        rate = survey.box.cells / forecast.seconds
    elif not (rate := survey.storing(forecast.leaf_cells, chunk)):
        return None
    engine = survey.engine(forecast.leaf_cells).description
    compile_seconds = worker.engine.compile_seconds
    return Pruning(engine, forecast.leaf_cells, rate, compile_seconds, None if chunk else forecast)


def _refuse_the_endless(grid: Grid, capacity: Capacity, seconds: float, rate: float) -> None:
    if seconds > MOST_DAYS * 86400:
        raise InputError(
            f"A grid of {grid.describe()} would take about {seconds / 86400:,.0f} days at {rate:.2g} cells a second "
            f"on {capacity.description}; the limit is {MOST_DAYS} days. {_WAYS_ON}"
        )


def _count(plan: Plan, shard: Shard, forecast: Forecast | None) -> int:
    within = forecast and forecast.within(shard.box)
    if within and plan.is_too_coarse(within):
        by_time = int(1.5 * within.seconds / plan.shard_seconds)
        return max(plan.partition.count(shard, plan.shard_cells), by_time)
    if within and within.seconds > plan.shard_seconds and (halves := plan.halves(shard, within)):
        return sum(_count(plan, half, within) for half in halves)
    return plan.partition.count(shard, plan.shard_cells)
