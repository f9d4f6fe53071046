"""The worker of scans and estimates, with the one shard loop."""

import math
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import harmonic_mean
from typing import TYPE_CHECKING

import numpy as np

from edcap_dist.core.box import Box, slab_shape
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import FinishedShard, Shard
from edcap_dist.engines.base import Engine, label_type
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.merging.engine import MergingEngine
from edcap_dist.engines.merging.merger import Merger, merger_for
from edcap_dist.engines.pruning.engine import PruningEngine, can_prune
from edcap_dist.engines.pruning.survey import Forecast, Survey, storing_rate, survey_seconds
from edcap_dist.graph import members
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.executor import WorkerContext, Workload

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels

_FIRST_SAMPLE, _USUAL_LEAF_CELLS = 1024, 256
_SAMPLES, _SAMPLE_SECONDS, _LONGEST_SAMPLE_SECONDS = 6, 0.01, 0.5
# Measuring repeats work, so it takes at most this share of the grid.
_SAMPLE_SHARE = 128
# The CPU does this much arithmetic in less time than a GPU takes to start.
_WORTH_A_GPU = 10**11
# BLAS starts no threads for the reference of a smaller graph. Its idle ones would spin on the kernels' cores.
_WORK_FOR_BLAS = 4000


@dataclass(frozen=True)
class Speed:
    """How fast a worker's engine labels cells, as measured."""

    engine: str
    on_gpu: bool
    cells_per_second: float  # of one thread
    sampled_seconds: float  # behind that figure
    compile_seconds: float
    survey_seconds: float  # about how long it takes to learn whether pruning pays; infinite without bounds


@dataclass(frozen=True)
class Search:
    """How a shard's cells are counted without visiting them all."""

    # With this, bounds label what they can. Without merging, the boxes that are visited have at most so many cells.
    leaf_cells: int | None = None
    merges: bool = False

    @staticmethod
    def like(shard: FinishedShard) -> "Search":
        """One for counting a finished shard again, since it may have far too many cells to visit."""
        return Search(_USUAL_LEAF_CELLS if "pruned" in shard.engine else None, "merged" in shard.engine)


EVERY_CELL = Search()


class Worker:
    """Holds one replica of the model. Several threads may run shards at once if `engine.thread_safe`."""

    def __init__(self, prepared: PreparedModel, context: WorkerContext) -> None:
        self.engine, self.context = prepared.engine(context.on_gpu), context
        self.stopped, self._random = context.stopped, np.random.default_rng(0)
        self._shape, self._classes = prepared.grid.shape, prepared.labeller.classes
        self._prepared = prepared

    def run(self, shard: Shard, labels: "Labels | None" = None, search: Search = EVERY_CELL) -> FinishedShard:
        """Count the shard's cells and, given a place for them, make their labels durable first."""
        engine = self.engine_for(search)
        counts = np.zeros(self._classes + 1, np.int64 if engine is self.engine else object)
        for chunk in [shard.box] if labels is None else shard.box.tiles(labels.chunk):
            parts = []
            for batch, _ in chunk.slabs(engine.batch_cells):
                if self.stopped.is_set():
                    raise CancelledError
                labelled = engine.label(batch, keep_labels=labels is not None)
                counts += labelled.counts
                parts += [] if labelled.labels is None else [labelled.labels]
            if labels is not None:
                whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
                labels.write(chunk, whole.view(label_type(self._classes)).reshape(chunk.shape))
        if labels is not None:
            labels.flush()
        return FinishedShard(shard.box, tuple(counts.tolist()), engine.description, shard.first)

    def measure(self) -> Speed:
        """Time ever larger boxes until the cost of a call is lost in them, and then several, at random places."""
        engine, cells, limit = self.engine, _FIRST_SAMPLE, math.prod(self._shape) // _SAMPLE_SHARE
        rates: list[float] = []
        while len(rates) < _SAMPLES:
            rate = self.sampled_rate(cells)
            # The first call warms the engine up, so a second always follows if the grid is large.
            larger = min(limit, max(int(rate * _SAMPLE_SECONDS), 4 * cells * (cells == _FIRST_SAMPLE)))
            if larger >= 3 * cells and not rates:
                cells = larger
                continue
            rates.append(rate)
            if (len(rates) + 1) * cells > limit or cells > rate * _LONGEST_SAMPLE_SECONDS:
                break
        rate, surveying = harmonic_mean(rates), survey_seconds(engine, len(self._shape))
        sampled, on_gpu = len(rates) * cells / rate, engine.device == "cuda"
        return Speed(engine.description, on_gpu, rate, sampled, engine.compile_seconds, surveying)

    def sampled_rate(self, cells: int) -> float:
        """Cells a second, in a box of up to so many at a random place."""
        shape = slab_shape(self._shape, cells)
        start = self._random.integers(np.subtract(self._shape, shape) + 1)
        sample = Box(tuple(start.tolist()), tuple((start + shape).tolist()))
        return sample.cells / self.engine.timed(self.run, Shard(sample, 0))[0]

    def engine_for(self, search: Search) -> Engine:
        """On a cluster of unlike nodes, one that cannot prune this graph does without."""
        dense, pruning = self.engine, None
        if not isinstance(dense, CompiledEngine):
            return dense
        if search.leaf_cells is not None and self._can_prune:
            pruning = PruningEngine(dense, len(self._shape), search.leaf_cells, self.stopped)
        merger = self.merger if search.merges else None
        return MergingEngine(dense, merger, pruning, self.stopped) if merger else pruning or dense

    def survey(self, box: Box | None, cells_per_second: float) -> Survey:
        """A survey of pruning in the box or the whole grid, given the speed at which every cell is visited."""
        assert isinstance(self.engine, CompiledEngine)
        return Survey(self.engine, box or Box.whole(self._shape), cells_per_second, self.stopped)

    def forecast(self, box: Box, search: Search, cells_per_second: float) -> Forecast:
        if isinstance(engine := self.engine_for(search), MergingEngine):
            return engine.forecast(box)
        assert search.leaf_cells is not None
        return self.survey(box, cells_per_second).at(search.leaf_cells)

    def storing_rate(self, search: Search, chunk: tuple[int, ...], cells_per_second: float) -> float:
        assert isinstance(self.engine, CompiledEngine)
        return storing_rate(
            self.engine, self.engine_for(search), Box.whole(self._shape), chunk, cells_per_second
        )

    @cached_property
    def merger(self) -> Merger | None:
        return merger_of(self._prepared)

    @cached_property
    def _can_prune(self) -> bool:
        return can_prune(self.engine, len(self._shape))


def merger_of(prepared: PreparedModel) -> Merger | None:
    if prepared.lowered is None:
        return None
    return merger_for(prepared.lowered.graph, prepared.lowered.features, len(prepared.grid.axes))


def labelling(prepared: PreparedModel, options: ScanOptions, cells: float) -> Workload:
    """The workload of labelling so many cells."""
    work = members.work(*prepared.lowered.graph.nodes) if prepared.lowered else math.inf
    return Workload(
        load=partial(Worker, prepared),
        device=options.device,
        threads=options.threads,
        thread_safe=prepared.lowered is not None or prepared.labeller.thread_safe,
        can_use_gpu=prepared.can_use_gpu,
        worth_a_gpu=cells * work >= _WORTH_A_GPU,
        compiled=prepared.lowered is not None,
        uses_blas=work > _WORK_FOR_BLAS,
    )
