"""The survey: Knuth's estimate of what pruning a box would cost, from a random sample of its branches."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.base import Engine
from edcap_dist.engines.compiled.cells import box_array
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.pruning.engine import PruningEngine, can_prune
from edcap_dist.graph import members
from edcap_dist.graph.folding import is_painted
from edcap_dist.graph.forests import Forest

# The sizes of leaf that are tried, in turn.
_LEAF_CELLS = tuple(1 << power for power in (24, 22, 20, 18, 16, 12, 10, 9, 8, 7, 6, 5))
# A forecast is rough, so pruning must promise to take no more than this share of the dense scan's time.
_WORTH_IT = 0.8
# A forest or an RBF sum is at least so many times slower without its tables.
_LOSS_OF_TABLES = 8
_SAMPLED_CELLS = 4096
_SAMPLING_SECONDS, _COMPILING_RATIO = 0.1, 2.5
# The bounds of a large box walk a whole forest.
_SECONDS_A_LEAF = 3e-5
# A survey that has found no gain after this share of the dense scan's time gives up.
_PATIENCE = 0.1
# A longer scan can afford to time its leaves for longer.
_TIMING_SHARE, _TIMING_SECONDS = 5e-5, (0.002, 0.02)
_TRIED_CHUNKS, _TRIAL_SECONDS = 64, 0.15


@dataclass(frozen=True)
class Forecast:
    """The estimated time to prune a box at one size of leaf, and where in the box it goes."""

    leaf_cells: int
    # Cells drawn by the time that they take, `(n, axes)`, and the seconds of one thread that each stands for.
    samples: np.ndarray
    resolution: float

    @property
    def seconds(self) -> float:
        return len(self.samples) * self.resolution

    def within(self, box: Box) -> "Forecast":
        inside = ((self.samples >= box.start) & (self.samples < box.stop)).all(axis=1)
        return replace(self, samples=self.samples[inside])

    def thinned(self, resolution: float) -> "Forecast":
        """With fewer samples, if these are much finer than that."""
        kept = self.samples[:: max(1, int(resolution / self.resolution))].copy()
        return replace(self, samples=kept, resolution=self.seconds / len(kept))


def drawn(chances: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """A position from each of `count` runs of equal chance. Neighbours stay together, as they do in a scan."""
    marks = (np.arange(count) + random.random(count)) * (chances.sum() / max(1, count))
    return np.minimum(chances.cumsum().searchsorted(marks, "right"), len(chances) - 1)


def survey_seconds(engine: Engine, axes: int) -> float:
    """A guess. Most of it is compiling, which takes longer for bounds than it did for the dense kernel."""
    if not can_prune(engine, axes):
        return np.inf
    assert isinstance(engine, CompiledEngine)
    leaves = sum(len(node.values) for node in engine.kernels.graph.nodes if isinstance(node, Forest))
    compiling = _COMPILING_RATIO * engine.kernels.first_compile_seconds
    return _SAMPLING_SECONDS + compiling + _SECONDS_A_LEAF * leaves


class Survey:
    def __init__(
        self, dense: CompiledEngine, box: Box, cells_per_second: float, stopped: threading.Event
    ) -> None:
        """`cells_per_second` is the dense engine's speed."""
        self._dense, self.box, self._rate, self._device = dense, box, cells_per_second, dense.kernels.device
        self.engine = partial(PruningEngine, dense, len(box.shape), stopped=stopped)
        pruning, self._random = self.engine(1), np.random.default_rng(0)
        self._prover, self._branch = pruning.prover, pruning.verifier.branch
        # The undecided boxes so far are about `_weight` times the sample, and took so many bounds to find.
        self._sample, self._weight, self._bounds = self._device.upload(box_array(box)), 1.0, 1.0
        self._seconds_a_bound, self._fullest, self._spent = np.inf, 0, 0.0

    def best(self) -> Forecast | None:
        """The forecast at the cheapest size of leaf, or None if visiting every cell is about as fast."""
        found, least = None, _WORTH_IT * self.box.cells / self._rate
        # Timing small leaves means compiling their kernel, so first see whether they could pay at best.
        tabled = any(members.streams(node) or is_painted(node) for node in self._dense.kernels.graph.nodes)
        in_small_leaves = (_LOSS_OF_TABLES if tabled else 1) / self._rate
        for leaf_cells in (cells for cells in _LEAF_CELLS if cells < self.box.cells):
            self._descend(leaf_cells)
            bounding = self._bounds * self._seconds_a_bound
            cells = self._weight * self._cells(self._sample).sum()
            if bounding > least or (found is None and self._spent > _PATIENCE * self.box.cells / self._rate):
                break
            small = self.engine(leaf_cells).shares_launches
            at_best = bounding + cells * (_WORTH_IT * in_small_leaves if small else 1 / self._rate)
            if cells < _WORTH_IT * self.box.cells and at_best < least:
                seconds_a_cell = self._seconds_a_cell(leaf_cells)
                in_small_leaves = seconds_a_cell if small else in_small_leaves
                if (seconds := bounding + cells * seconds_a_cell) < least:
                    found, least = self._forecast(leaf_cells, seconds), seconds
        return found

    def at(self, leaf_cells: int) -> Forecast:
        self._descend(leaf_cells)
        visiting = self._weight * self._cells(self._sample).sum() * self._seconds_a_cell(leaf_cells)
        return self._forecast(leaf_cells, self._bounds * self._seconds_a_bound + visiting)

    def _descend(self, leaf_cells: int) -> None:
        """Knuth's estimate of a tree's size, with many branches at once: keep a sample of each level, and weigh it."""
        boxes, weight, most = self._sample, self._weight, self._prover.batch_boxes // 8
        found, weights = [boxes[:, :0]], [np.zeros(0)]
        while boxes.shape[1]:
            with self._device.queue():
                seconds, (_, children, leaves, _) = self._dense.timed(self._branch, boxes, leaf_cells)
            # The fullest and deepest launches are the nearest to a scan's.
            if boxes.shape[1] >= self._fullest:
                self._seconds_a_bound, self._fullest = seconds / boxes.shape[1], boxes.shape[1]
            self._spent += seconds
            self._bounds += weight * children.shape[1]
            found.append(leaves)
            weights.append(np.full(leaves.shape[1], weight))
            kept = drawn(np.ones(children.shape[1]), min(most, children.shape[1]), self._random)
            boxes, weight = self._taken(children, kept), weight * children.shape[1] / max(1, len(kept))
        chances = np.concatenate(weights)
        kept = drawn(chances, min(most, len(chances)), self._random)
        self._sample = self._taken(self._device.arrays.concatenate(found, 1), kept)
        self._weight = chances.sum() / max(1, len(kept))

    def _seconds_a_cell(self, leaf_cells: int) -> float:
        """Times more and more of the sampled leaves, until the cost of a call is lost in them."""
        engine, count, total = self.engine(leaf_cells), 1, self._sample.shape[1]
        enough = float(np.clip(_TIMING_SHARE * self.box.cells / self._rate, *_TIMING_SECONDS))
        if not total or (not engine.shares_launches and leaf_cells > 4 * enough * self._rate):
            return 1 / self._rate
        most = self._prover.batch_boxes // 2 if engine.shares_launches else total
        while True:
            count = min(most, count * (8 if engine.shares_launches else 3))
            leaves = self._taken(self._sample, drawn(np.ones(total), count, self._random))
            with self._device.queue():
                seconds, _ = self._dense.timed(engine.label_leaves, leaves)
                # A pause of the process would look like a slow kernel, so a long time is taken twice.
                if seconds > enough:
                    seconds = min(seconds, self._dense.timed(engine.label_leaves, leaves)[0])
            if seconds > enough or count == most:
                return seconds / self._cells(leaves).sum()

    def _forecast(self, leaf_cells: int, seconds: float) -> Forecast:
        leaves = self._sample if self._sample.shape[1] else self._device.upload(box_array(self.box))
        chosen = self._taken(leaves, drawn(self._cells(leaves), _SAMPLED_CELLS, self._random))
        starts, lengths = np.split(self._device.to_host(chosen)[:-1], 2)
        cells = (starts + self._random.integers(lengths)).T.astype(np.int32)
        return Forecast(leaf_cells, cells, seconds / _SAMPLED_CELLS)

    def _taken(self, boxes: Any, positions: np.ndarray) -> Any:
        return self._device.finished(boxes[:, self._device.upload(positions)])

    def _cells(self, boxes: Any) -> np.ndarray:
        return self._device.to_host(boxes[len(boxes) // 2 : -1]).prod(axis=0, dtype=np.float64)


def storing_rate(
    dense: CompiledEngine, engine: Engine, box: Box, chunk: tuple[int, ...], dense_rate: float
) -> float:
    """The engine's cells a second where labels are kept, so that it has one chunk at a time; 0 if that does not pay."""
    cells, seconds = 0, 0.0
    for cell in np.random.default_rng(0).integers(box.start, box.stop, (_TRIED_CHUNKS, len(chunk))):
        tried = next(Box(tuple((cell // chunk * chunk).tolist()), box.stop).tiles(chunk))
        cells, seconds = cells + tried.cells, seconds + dense.timed(engine.label, tried, True)[0]
        if seconds > _TRIAL_SECONDS:
            break
    return cells / seconds if seconds < _WORTH_IT * cells / dense_rate else 0.0
