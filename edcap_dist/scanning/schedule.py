"""Hands out a plan's shards. A pruned scan's cost is very uneven, so its shards are cut by a forecast of their time."""

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Reducer, Shard
from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.runtime.executor import Task
from edcap_dist.scanning.plan import SAMPLES_A_SHARD, ForecastShard, Plan
from edcap_dist.scanning.worker import ScanShard

# The share of the work that is put down to the cells themselves, so that every shard moves the progress on.
_EVEN_SHARE = 0.01


class Schedule:
    def __init__(self, plan: Plan, done: Reducer) -> None:
        self._plan, forecast = plan, plan.pruning.forecast if plan.pruning else None
        untouched = list(plan.partition.untouched(done))
        # The last is the next.
        self._pending = [(shard, forecast and forecast.within(shard.box)) for shard in reversed(untouched)]
        self._forecast = forecast
        self.share_done = 1 - sum(self._share(shard.box) for shard in untouched)

    def take(self) -> Task | None:
        plan = self._plan
        while self._pending:
            shard, forecast = self._pending.pop()
            if halves := plan.halves(shard, forecast):
                self._pending += [(half, forecast and forecast.within(half.box)) for half in reversed(halves)]
            elif forecast and plan.is_too_coarse(forecast) and len(forecast.samples) <= SAMPLES_A_SHARD:
                return ForecastShard(shard, forecast.leaf_cells, plan.speed.cells_per_second)
            else:
                return ScanShard(shard, plan.pruning.leaf_cells if plan.pruning else None)
        return None

    def accept(self, result: FinishedShard | tuple[Shard, Forecast]) -> FinishedShard | None:
        """A task's result, if it is a finished shard."""
        if isinstance(result, tuple):
            self._pending.append(result)
            return None
        self.share_done += self._share(result.box)
        return result

    def _share(self, box: Box) -> float:
        even = box.cells / self._plan.grid.cells
        if self._forecast is None:
            return even
        uneven = len(self._forecast.within(box).samples) / len(self._forecast.samples)
        return _EVEN_SHARE * even + (1 - _EVEN_SHARE) * uneven
