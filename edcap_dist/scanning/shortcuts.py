"""Whether a scan had best merge cells or prune, and what it can then take on."""

import math
from dataclasses import dataclass

from edcap_dist.core.box import Box
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.merging.engine import ENDLESS, KERNEL, MOST_MERGED_CELLS
from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.scanning.worker import Search, Speed, Worker, merger_of

MOST_CELLS = 10**24
WAYS_ON = "Use fewer cells or features, or estimate the regions: ed.estimate, or --estimate."

# One more sample may fall where the model is this much faster than on average.
_SECOND_LOOK_SECONDS, _LUCK = 0.05, 1.5
# Fewer cells are visited in about the time that merging takes to start.
_FEWEST_TO_MERGE = 1 << 25
# Merging must save so many times the cells: more, if it leaves axes along which small boxes could have been proved.
_LEAST_GAIN = {False: 2, True: 16}
# Pruning saves about half of a merged scan, so its start is repaid in one that takes so many times as long.
_TO_REPAY_PRUNING = 3
# About two seconds of one core, in painted sums.
_QUICK = 3e9


@dataclass(frozen=True)
class Shortcut:
    """How a scan avoids visiting every cell, and how fast that is expected to be."""

    engine: str
    search: Search
    cells_per_second: float  # of one thread, over the whole grid
    compile_seconds: float
    forecast: Forecast | None  # None where labels are stored, which evens the cost out


def merged_cells(prepared: PreparedModel, options: ScanOptions, most: float = ENDLESS) -> float:
    """About how many cells a merged scan labels; infinite where it would not pay, or they are more than the most."""
    grid, is_faulty = prepared.grid, any(kernel[:2] == KERNEL for kernel in prepared.faulty)
    if not options.prune or is_faulty or not _FEWEST_TO_MERGE <= grid.cells <= MOST_MERGED_CELLS:
        return math.inf
    if (merger := merger_of(prepared)) is None:
        return math.inf
    return merger.cost(Box.whole(grid.shape), min(most, grid.cells / _LEAST_GAIN[bool(merger.unmerged_axes)]))


def is_quick(prepared: PreparedModel, options: ScanOptions) -> bool:
    """Whether merging counts the grid in a second or so. No clock is read, so the answer never varies."""
    merger = merger_of(prepared)
    return merger is not None and merged_cells(prepared, options, _QUICK / merger.sums_a_cell) < math.inf


def refuse_the_impossible(prepared: PreparedModel, options: ScanOptions) -> None:
    if prepared.grid.cells > MOST_CELLS and merged_cells(prepared, options) == math.inf:
        raise InputError(
            f"A grid of {prepared.grid.describe()} cannot be scanned; the limit is {MOST_CELLS:.0e},"
            f" unless the model's trees let enough cells merge. {WAYS_ON}"
        )


def best_merging(grid: Box, speed: Speed, chunk: tuple[int, ...] | None, worker: Worker) -> Shortcut | None:
    """The task that forecasts a merged scan. `chunk` is given if labels will be stored, and then it may not pay."""
    search, dense_rate = Search(merges=True), speed.cells_per_second
    if chunk is not None:
        return _shortcut(search, worker.storing_rate(search, chunk, dense_rate), None, worker)
    forecast = worker.forecast(grid, search, dense_rate)
    if _TO_REPAY_PRUNING * speed.survey_seconds < forecast.seconds:
        search = Search(leaf_cells=1, merges=True)
        forecast = worker.forecast(grid, search, dense_rate)
    return _shortcut(search, grid.cells / forecast.seconds, forecast, worker)


def best_pruning(
    speed: Speed, fastest: float, chunk: tuple[int, ...] | None, worker: Worker
) -> Shortcut | None:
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
    dense_rate = max(speed.cells_per_second, dense_rate / _LUCK)
    survey = worker.survey(None, dense_rate)
    if (forecast := survey.best()) is None:
        return None
    search = Search(forecast.leaf_cells)
    if chunk is not None:
        return _shortcut(search, worker.storing_rate(search, chunk, dense_rate), None, worker)
    return _shortcut(search, survey.box.cells / forecast.seconds, forecast, worker)


def _shortcut(search: Search, rate: float, forecast: Forecast | None, worker: Worker) -> Shortcut | None:
    engine = worker.engine_for(search).description
    return Shortcut(engine, search, rate, worker.engine.compile_seconds, forecast) if rate else None
