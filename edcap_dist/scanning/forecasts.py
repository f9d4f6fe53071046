"""The tasks that find out whether pruning pays, and where its time will go."""

from dataclasses import dataclass

from edcap_dist.engines.pruning.survey import Forecast
from edcap_dist.scanning.partition import Shard
from edcap_dist.scanning.worker import Worker

# One more sample may fall where the model is this much faster than on average.
_SECOND_LOOK_SECONDS, _LUCK = 0.05, 1.5


@dataclass(frozen=True)
class Pruning:
    engine: str
    leaf_cells: int
    cells_per_second: float  # of one thread, over the whole grid
    compile_seconds: float
    forecast: Forecast | None  # None where labels are stored, which evens the cost out


@dataclass(frozen=True)
class SurveyGrid:
    """The task that finds how best to prune the grid. Its result is None if that does not pay."""

    cells_per_second: float  # when every cell is visited
    fastest: float  # the most of those at which a survey is worth its cost
    chunk: tuple[int, ...] | None  # if labels will be stored

    def __call__(self, worker: Worker, _: object) -> Pruning | None:
        # The small samples of a short scan can make it look long, so look again before compiling anything.
        dense_rate = worker.sampled_rate(max(1, int(self.cells_per_second * _SECOND_LOOK_SECONDS)))
        if dense_rate > _LUCK * self.fastest:
            return None
        survey = worker.survey(None, max(self.cells_per_second, dense_rate / _LUCK))
        if (forecast := survey.best()) is None:
            return None
        if self.chunk is None:
            rate = survey.box.cells / forecast.seconds
        elif not (rate := survey.storing(forecast.leaf_cells, self.chunk)):
            return None
        engine = survey.engine(forecast.leaf_cells).description
        return Pruning(
            engine, forecast.leaf_cells, rate, worker.engine.compile_seconds, None if self.chunk else forecast
        )


@dataclass(frozen=True)
class ForecastShard:
    """The task that forecasts a part of the grid more finely."""

    shard: Shard
    leaf_cells: int
    cells_per_second: float

    def __call__(self, worker: Worker, _: object) -> tuple[Shard, Forecast]:
        return self.shard, worker.survey(self.shard.box, self.cells_per_second).at(self.leaf_cells)
