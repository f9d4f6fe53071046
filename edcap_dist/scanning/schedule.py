"""Hands out a plan's shards in a scattered order, so that those done so far are a fair picture of the rest."""

import heapq
import itertools
import math
import random
from functools import partial

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Reducer, Shard
from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.runtime.executor import Task
from edcap_dist.scanning.plan import SAMPLES_A_SHARD, Plan
from edcap_dist.scanning.worker import Search, Worker

# The share of the work that is put down to the cells themselves, so that every shard moves the progress on.
_EVEN_SHARE = 0.01


class Schedule:
    """Each shard comes from a random place in the largest part that is left.

    A pruned or merged scan's shards are cut by forecast time, and all have about the same chance of being next.
    Taking the largest first would leave to the end whatever the forecast missed, and flatter the pace.
    """

    def __init__(self, plan: Plan, done: Reducer) -> None:
        self._plan, self._forecast = plan, plan.forecast
        self._random, self._arrivals = random.Random(0), itertools.count()
        self._now = 0.0  # Each part waits a random time, which is shorter the more shards it has.
        self._pending: list[tuple[float, int, Shard, Forecast | None]] = []
        self.untouched = list(plan.partition.untouched(done))
        for shard in self.untouched:
            self._add(shard, self._forecast)
        self.share_done = 1 - sum(self._share(shard.box) for shard in self.untouched)

    def take(self) -> Task | None:
        if not self._pending:
            return None
        plan, (due, _, shard, forecast) = self._plan, heapq.heappop(self._pending)
        self._now = max(self._now, due)
        while halves := plan.halves(shard, forecast):
            parts = [forecast and forecast.within(half.box) for half in halves]
            (side,) = self._random.choices((0, 1), list(map(self._shards_in, halves, parts)))
            self._add(halves[1 - side], parts[1 - side])
            shard, forecast = halves[side], parts[side]
        if forecast and plan.is_too_coarse(forecast) and len(forecast.samples) <= SAMPLES_A_SHARD:
            return partial(_finer_forecast, shard, plan.search, plan.speed.cells_per_second)
        return partial(_scan_shard, shard, plan.search)

    def accept(self, result: FinishedShard | tuple[Shard, Forecast]) -> FinishedShard | None:
        """A task's result, if it is a finished shard."""
        if isinstance(result, tuple):
            shard, forecast = result
            # All parts are open at once, so each keeps only the samples that it needs. It gets the next turn, or
            # else all parts would be surveyed before any is scanned.
            thinned = forecast.thinned(self._plan.shard_seconds / (4 * SAMPLES_A_SHARD))
            heapq.heappush(self._pending, (-math.inf, next(self._arrivals), shard, thinned))
            return None
        self.share_done += self._share(result.box)
        return result

    def _add(self, shard: Shard, forecast: Forecast | None) -> None:
        within = forecast and forecast.within(shard.box)
        shards = self._shards_in(shard, within)
        due = self._now + self._random.expovariate(shards) if within else -shard.box.cells
        heapq.heappush(self._pending, (due, next(self._arrivals), shard, within))

    def _shards_in(self, part: Shard, forecast: Forecast | None) -> float:
        """Roughly. Unequal halves leave a shard about a third full."""
        by_cells = max(1.0, part.box.cells / self._plan.shard_cells)
        if forecast is None:
            return by_cells
        full = forecast.seconds / max(self._plan.shard_seconds, SAMPLES_A_SHARD * forecast.resolution)
        return max(by_cells, 3 * full if full > 1 else 1)

    def _share(self, box: Box) -> float:
        even = box.cells / self._plan.grid.cells
        if self._forecast is None:
            return even
        uneven = len(self._forecast.within(box).samples) / len(self._forecast.samples)
        return _EVEN_SHARE * even + (1 - _EVEN_SHARE) * uneven


def _finer_forecast(
    shard: Shard, search: Search, cells_per_second: float, worker: Worker
) -> tuple[Shard, Forecast]:
    return shard, worker.forecast(shard.box, search, cells_per_second)


def _scan_shard(shard: Shard, search: Search, worker: Worker) -> FinishedShard:
    return worker.run(shard, worker.context.labels, search)
