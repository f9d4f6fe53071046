"""Decides the sizes of chunks and shards from measured speed, and says what a scan will cost."""

from dataclasses import dataclass

from edcap_dist.box import slab_shape
from edcap_dist.engines.base import label_type
from edcap_dist.errors import InputError
from edcap_dist.grid import Grid
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.partition import Partition
from edcap_dist.scanning.reducer import Reducer
from edcap_dist.scanning.runner import Capacity

MOST_DAYS = 90
MOST_CELLS = 1 << 62
# Zarr cannot write an array of more.
MOST_STORED_AXES = 32
_CHUNK_BYTES = {False: 1 << 22, True: 1 << 24}  # on a GPU, a chunk must also be worth a launch
# A shard outweighs the cost of handing it out and recording it, yet an interrupt loses little.
_SHARD_SECONDS, _LONGEST_SHARD_SECONDS, _SHORTEST_SHARD_SECONDS = 0.25, 20.0, 0.002
_SHARDS_A_SLOT, _ENOUGH_SHARDS_A_SLOT = 4, 200
_COMPRESSED_BYTES_A_SECOND = 1e9


@dataclass(frozen=True)
class Plan:
    grid: Grid
    capacity: Capacity
    partition: Partition
    shard_cells: int
    shards: int  # all of them, with those of earlier runs
    finished_shards: int
    label_bytes: int  # before compression; 0 if labels are not stored
    seconds: float


def refuse_the_impossible(grid: Grid) -> None:
    if grid.cells > MOST_CELLS:
        raise InputError(f"A grid of {grid.describe()} cannot be scanned. Use fewer cells or features.")


def why_counts_alone(grid: Grid, classes: int, options: ScanOptions) -> str | None:
    """Why a store of this scan would hold no labels, if so."""
    gigabytes = grid.cells * label_type(classes).itemsize / 1e9
    if gigabytes > options.disk_budget_gb:
        return f"{gigabytes:,.3g} GB of labels would pass the disk budget of {options.disk_budget_gb:g} GB"
    return f"labels can have at most {MOST_STORED_AXES} axes" if len(grid.axes) > MOST_STORED_AXES else None


def make_plan(
    grid: Grid,
    capacity: Capacity,
    done: Reducer,
    chunk: tuple[int, ...] | None,
    storing: bool,
    options: ScanOptions,
) -> Plan:
    """`chunk` is that of the store, if one exists already."""
    label_size = label_type(len(done.counts) - 1).itemsize
    rate = capacity.speed.cells_per_second * capacity.processors
    if storing:
        rate = 1 / (1 / rate + label_size / (_COMPRESSED_BYTES_A_SECOND * capacity.slots))
    seconds = (grid.cells - done.scanned_cells) / rate
    if seconds > MOST_DAYS * 86400:
        raise InputError(
            f"A grid of {grid.describe()} would take about {seconds / 86400:,.0f} days at {rate:.2g} cells a second; "
            f"the limit is {MOST_DAYS}. Use fewer cells or features, or a larger cluster."
        )
    usual = min(max(_SHARD_SECONDS, seconds / _ENOUGH_SHARDS_A_SLOT), _LONGEST_SHARD_SECONDS)
    shard_seconds = min(usual, max(_SHORTEST_SHARD_SECONDS, seconds / _SHARDS_A_SLOT))
    shard_cells = options.shard_cells or max(1, int(shard_seconds * rate / capacity.slots))
    chunk = chunk or slab_shape(
        grid.shape, min(shard_cells, _CHUNK_BYTES[capacity.speed.on_gpu] // label_size)
    )
    partition = Partition(grid.shape, chunk)
    shards = done.shards + partition.count(shard_cells, done)
    return Plan(
        grid,
        capacity,
        partition,
        shard_cells,
        shards,
        done.shards,
        storing * grid.cells * label_size,
        seconds,
    )
