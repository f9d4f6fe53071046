"""Which cells of a box a graph cannot tell apart, and where the box had best be cut so that more of them merge.

A cut is live in a box if some of the box's cells reach its split and lie on both sides. Between live cuts, cells
reach the same leaves. Each half of a box reaches fewer splits than the whole, so halving merges more and more.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from edcap_dist.core.box import Box, MergedBox
from edcap_dist.core.shards import Partition, Shard
from edcap_dist.engines.codegen.memory import Records
from edcap_dist.engines.codegen.program import I32, I64, SCALAR, Program
from edcap_dist.engines.devices.base import compiled_once
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.forests.kernels import AXIS, CUTS
from edcap_dist.engines.forests.painter import INDEX_BITS, IndexedForest, batch_cells
from edcap_dist.graph import members, nodes
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import is_painted
from edcap_dist.graph.forests import Forest

# What the first live split of a tree counts for. Each live split above another halves what that one counts for.
_TOP_SCORE = 1 << 20
# Starting a leaf of the search takes about as long as labelling so many merged cells.
_CELLS_A_START = 1 << 18
# A cell's cost, in painted sums: so many for labelling and weighing it, and one for so much other arithmetic.
_SUMS_A_CELL, _WORK_A_SUM = 1, 8
_ROUGH_SAMPLE = 8


class Part(NamedTuple):
    """A box, as the graph sees it."""

    box: Box
    cells: int  # once they are merged
    live: np.ndarray  # the positions of the live cuts, as in `IndexedForest`
    cut: tuple[int, int] | None  # the axis and the index at which to halve it, unless it is one merged cell

    @property
    def cost(self) -> int:
        """Of labelling it whole, in merged cells."""
        return self.cells + _CELLS_A_START


class Leaves(NamedTuple):
    """A sample of the parts that a search labels, and how many parts each stands for."""

    parts: list[Part]
    weights: np.ndarray

    @property
    def costs(self) -> np.ndarray:
        return self.weights * [part.cost for part in self.parts]


class Merger:
    """The search of one graph on one grid. It depends on nothing else, so every run halves the grid alike."""

    def __init__(self, graph: nodes.Graph, features: Features) -> None:
        forests = [node for node in graph.nodes if isinstance(node, Forest) and is_painted(node)]
        self._forests = [IndexedForest.of(forest, features) for forest in forests]
        self._positions = np.unique(np.concatenate([forest.positions for forest in self._forests]))
        places = (self._positions.searchsorted(forest.positions) for forest in self._forests)
        self._cuts = [each[f.cuts].astype(np.int32) for each, f in zip(places, self._forests, strict=True)]
        self._depth, self._score = max(forest.depth for forest in forests), compiled_once(_build, HOST)
        self.unmerged_axes = _unmerged_axes(graph, features)
        # A part with no more merged cells is labelled whole.
        self.leaf_cells = min(batch_cells(forest, HOST) for forest in forests) // len(forests) or 1
        other_work = members.work(*graph.nodes) - sum(forest.work for forest in forests)
        self.sums_a_cell = sum(forest.width for forest in forests) + _SUMS_A_CELL + other_work // _WORK_A_SUM

    def part(self, box: Box) -> Part:
        scores, stack = np.zeros(len(self._positions), np.int64), np.empty(2 * self._depth + 4, np.int64)
        ends = np.array([box.start, box.stop]) + (np.arange(len(box.start)) << INDEX_BITS)
        for forest, cuts in zip(self._forests, self._cuts, strict=True):
            arrays = forest.roots, forest.splits, cuts, self._positions, ends, stack, scores
            self._score((*arrays, len(box.start), len(forest.roots)))
        live = self._positions[scores.nonzero()]
        lengths = (np.bincount(live >> INDEX_BITS, minlength=len(box.start)) + 1).tolist()
        cut = divmod(int(self._positions[scores.argmax()]), 1 << INDEX_BITS) if len(live) else None
        if self.unmerged_axes:
            for axis in self.unmerged_axes:
                lengths[axis] = box.shape[axis]
            longest = max(self.unmerged_axes, key=lengths.__getitem__)
            if lengths[longest] == max(lengths) > 1:
                cut = longest, box.start[longest] + lengths[longest] // 2
        return Part(box, math.prod(lengths), live, cut)

    def merged(self, part: Part) -> MergedBox:
        box, axes = part.box, np.arange(len(part.box.start) + 1) << INDEX_BITS
        ends = np.array([box.start, box.stop]) + axes[:-1]
        positions = np.sort(np.append(part.live, ends))
        indices, starts = positions % (1 << INDEX_BITS), positions.searchsorted(axes).tolist()
        borders = list(map(indices.__getitem__, map(slice, starts, starts[1:])))
        for axis in self.unmerged_axes:
            borders[axis] = np.arange(box.start[axis], box.stop[axis] + 1)
        return MergedBox.between(borders)

    def is_leaf(self, part: Part) -> bool:
        return part.cells <= self.leaf_cells

    def leaves(
        self,
        box: Box,
        size: int,
        most_cost: float,
        unproved: Callable[[list[Box]], Sequence[Box]] = lambda boxes: boxes,
    ) -> Leaves | None:
        """Knuth's estimate of the search, from `size` parts of each level. None once it shows more than this cost."""
        random, found, weights, spent = np.random.RandomState(0), [], [], 0.0
        level = {box: 1.0}
        while level:
            parts = []
            for part in map(self.part, unproved(list(level))):
                if self.is_leaf(part):
                    found.append(part)
                    weights.append(level[part.box])
                    spent += weights[-1] * part.cost
                else:
                    parts.append(part)
            before = np.array([level[part.box] for part in parts])
            if spent + before.sum() * _CELLS_A_START > most_cost:
                return None
            chances = _chances(before, [part.cells for part in parts], size)
            kept = np.flatnonzero(np.diff(np.floor(np.append(0, chances.cumsum()) + random.random_sample())))
            halves = ((place, parts[place].box.halves(*parts[place].cut or ())) for place in kept)
            level = {half: before[place] / chances[place] for place, pair in halves for half in pair}
        return Leaves(found, np.array(weights))

    def cost(self, box: Box, most_cost: float) -> float:
        """Roughly the merged cells that a box takes without pruning; infinite past the most. It never varies."""
        leaves = self.leaves(box, _ROUGH_SAMPLE, most_cost)
        return math.inf if leaves is None else float(leaves.costs.sum())


def _chances(weights: np.ndarray, cells: list[int], size: int) -> np.ndarray:
    """Of each part to stay in the sample. A part's search grows about as this power of its merged cells."""
    if len(cells) <= size:
        return np.ones(len(cells))
    logs = np.log(weights) + 0.7 * np.array([math.log(each) for each in cells])
    shares = np.exp(logs - logs.max())
    return np.minimum(size * (0.9 * shares / shares.sum() + 0.1 / len(cells)), 1)


@lru_cache(4)
def merger_for(graph: nodes.Graph, features: Features, axes: int) -> Merger | None:
    """None unless there are forests, and some axis that nothing else follows."""
    can_merge = any(map(is_painted, graph.nodes)) and len(_unmerged_axes(graph, features)) < axes
    return Merger(graph, features) if can_merge else None


def _unmerged_axes(graph: nodes.Graph, features: Features) -> list[int]:
    """Those along which something other than a forest's splits can see a change."""
    readers = (node for node in graph.nodes if not is_painted(node))
    sources = [source for node in readers if not _is_input_slice(node) for source in node.sources]
    read: set[int] = set()
    for node in (*graph.roots, *sources):
        if isinstance(node, nodes.Input):
            read.update(range(node.width))
        elif isinstance(node, nodes.Slice) and _is_input_slice(node):
            read.update(range(node.start, node.stop))
    low, high = features.hull
    return sorted({features.axes[feature] for feature in read if low[feature] != high[feature]})


def _is_input_slice(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Slice) and isinstance(node.source, nodes.Input)


@dataclass(frozen=True)
class SplitPartition(Partition):
    """The grid, halved as the search halves it. Any other cut would be labelled on both its sides."""

    merger: Merger = field(compare=False)

    def count(self, shard: Shard, most_cells: int) -> int:
        """At least, since the halves are unequal."""
        return -(-shard.box.cells // most_cells)

    def cut(self, box: Box) -> tuple[int, int] | None:
        return self.merger.part(box).cut or super().cut(box)


def _build(gpu: bool) -> Program:
    """A task walks one tree with a box, and adds to the scores of its live cuts. `ends` is `(2, axes)`."""
    with Program.kernel("score_cuts", SCALAR, [I32] * 3 + [I64] * 4, 2) as (program, given, tree):
        records = map(Records, [program] * 7, given, (1, 4, 1, 1, 1, 2, 1))
        roots, splits, cuts, positions, ends, stack, scores = records
        axes, height = given[7], program.variable(1)
        stack[0, 0], stack[0, 1] = roots[tree], _TOP_SCORE
        with program.loop_while(lambda: height.get() >= 1):
            height.add(-1)
            node, score = (program.variable(stack[height.get(), field]) for field in range(2))
            with program.loop_while(lambda: node.get() >= 0):
                split = node.get()
                start, stop = ends[splits[split, AXIS]], ends[splits[split, AXIS] + axes]
                cut = program.variable(first := splits[split, CUTS])
                with program.loop_while(lambda: start >= positions[cuts[cut.get()]]):
                    cut.add(1)
                passed = cut.get()
                with program.loop_while(lambda: positions[cuts[cut.get()]] < stop):
                    scores[cuts[cut.get()]] += score.get()
                    cut.add(1)
                side = (passed - first).bit_field(0, 1)
                node.set(splits[split, side])
                with program.builder.if_then(passed < cut.get()):
                    score.set((score.get() // 2).maximum(1))
                    stack[height.get(), 0], stack[height.get(), 1] = splits[split, side * -1 + 1], score.get()
                    height.add(1)
    return program
