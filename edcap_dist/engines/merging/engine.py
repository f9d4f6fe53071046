"""The merging engine: halve boxes at a forest's cuts until few merged cells are left, and label each once."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError

import numpy as np

from edcap_dist.core.box import Box, MergedBox
from edcap_dist.engines.base import Engine, Labelled, label_type
from edcap_dist.engines.compiled.cells import box_array, box_of
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.faults import SpotCheck
from edcap_dist.engines.merging.merger import Merger
from edcap_dist.engines.merging.weighing import LANES, weighed, weighed_slowly
from edcap_dist.engines.pruning.engine import MOST_BOX_CELLS, PruningEngine
from edcap_dist.engines.pruning.survey import Forecast, drawn

# Larger counts would overflow the floats that rates and measures are given in.
MOST_MERGED_CELLS = 10**300
# No cluster labels so many merged cells within the limit of a scan.
ENDLESS = 1e21
KERNEL = "merging", "integer"
# A forecast follows one of so many parts, within these numbers for each level, and likewise times some.
_PARTS_A_SAMPLE, _SAMPLE_SIZES, _PARTS_A_TIMING, _TIMED_LEAVES = 16, (32, 256), 500, (2, 24)
_SECONDS_TO_PROVE, _ENDLESS_SECONDS = 1e-4, ENDLESS * 1e-9
# So many boxes share a launch of the prover, and so many merged cells are weighed again in a check.
_BOXES_TOGETHER, _CHECKED_CELLS = 16, 1 << 13


class MergingEngine(Engine):
    def __init__(
        self, dense: CompiledEngine, merger: Merger, pruning: PruningEngine | None, stopped: threading.Event
    ) -> None:
        """With `pruning`, a box is first given to its prover."""
        self.name = "compiled, merged and pruned" if pruning else "compiled and merged"
        self.device, self.classes = dense.device, dense.classes
        self.thread_safe, self.batch_cells = True, MOST_MERGED_CELLS
        self._dense, self._merger, self._pruning, self._stopped = dense, merger, pruning, stopped
        self._device, self._random = dense.kernels.device, dense.verifier.random
        self._check: SpotCheck = dense.kernels.once(KERNEL, lambda: dense.kernels.new_check(*KERNEL))

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._dense.label_cells(indices)

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        counts, pending = np.zeros(self.classes + 1, object), [box]
        labels = np.empty(box.shape, label_type(self.classes)) if keep_labels else None
        while pending:
            boxes, pending = pending[-_BOXES_TOGETHER:], pending[:-_BOXES_TOGETHER]
            proved = self._proved(boxes)
            for each in boxes:
                if self._stopped.is_set():
                    raise CancelledError
                if each in proved:
                    counts[proved[each]] += each.cells
                    if labels is not None:
                        labels[each.slices_within(box)] = proved[each]
                elif not self._merger.is_leaf(part := self._merger.part(each)):
                    pending += each.halves(*part.cut or ())
                else:
                    found, totals = self._label_checked(merged := self._merger.merged(part))
                    counts += totals
                    if labels is not None:
                        labels[each.slices_within(box)] = merged.spread(found[: merged.cells])
        return Labelled(counts, None if labels is None else labels.ravel())

    def forecast(self, box: Box) -> Forecast:
        """From a sample of the search, and the times of a few of its leaves."""

        def unproved(boxes: list[Box]) -> list[Box]:
            proved = self._proved(boxes)
            return [each for each in boxes if each not in proved]

        merger, random = self._merger, np.random.default_rng(0)
        parts = merger.cost(box, ENDLESS) / merger.leaf_cells
        size = int(np.clip(parts / _PARTS_A_SAMPLE, *_SAMPLE_SIZES))
        leaves = merger.leaves(box, size, ENDLESS, unproved)
        boxes, seconds = [box] * size, _SECONDS_TO_PROVE if leaves else _ENDLESS_SECONDS
        if leaves and leaves.parts:
            costs, count = leaves.costs, int(np.clip(parts / _PARTS_A_TIMING, *_TIMED_LEAVES))
            timed = [leaves.parts[place] for place in drawn(costs, count, random)]
            rates = [
                self._dense.timed(self._label_checked, merger.merged(part))[0] / part.cost for part in timed
            ]
            boxes = [leaves.parts[place].box for place in drawn(costs, max(size, len(costs)), random)]
            seconds = float(np.mean(rates) * costs.sum())
        cells = random.integers([each.start for each in boxes], [each.stop for each in boxes], dtype=np.int32)
        return Forecast(0, cells, seconds / len(cells))

    def _proved(self, boxes: Sequence[Box]) -> dict[Box, int]:
        """The label of each box that bounds prove."""
        if self._pruning is None:
            return {}
        with self._device.queue():
            listed = self._device.upload(np.hstack(list(map(box_array, boxes))))
            proved = self._device.to_host(self._pruning.verifier.branch(listed, MOST_BOX_CELLS, True).proved)
        return {box_of(column): int(column[-1]) for column in proved.T}

    def _label_checked(self, box: MergedBox) -> tuple[np.ndarray, np.ndarray]:
        """The labels of the merged cells, with some room after them, and the counts of the grid's cells."""

        def check_small() -> set[int]:
            lengths = np.ones(len(box.shape), int)
            for axis in self._random.permutation(len(lengths)):
                lengths[axis] = min(box.shape[axis], _CHECKED_CELLS // lengths.prod())
            start = self._random.integers(np.subtract(box.shape, lengths) + 1)
            small = box.within(Box(tuple(start), tuple(start + lengths)))
            labels, totals = self._label_merged(small)
            is_same = np.array_equal(totals, weighed_slowly(small, labels, self.classes))
            self._check.require(is_same, "its counts are not those of its labels")
            return self._compare(small, labels)

        def check(result: tuple[np.ndarray, np.ndarray]) -> set[int]:
            return self._compare(box, result[0]) | check_small()

        return self._check.run(lambda: self._label_merged(box), lambda _: (), check_small, check)

    def _label_merged(self, box: MergedBox) -> tuple[np.ndarray, np.ndarray]:
        dense, device = self._dense, self._device
        with device.queue():
            found = device.empty(box.cells + LANES, dense.label_type)
            counts, unsure, _ = dense.first_pass(found, box)
            labels, unsure = device.to_host(found), device.to_host(unsure)
        if len(unsure):
            labels[unsure] = settled = dense.settle_cells(box.indices(unsure))
            counts += np.bincount(settled, minlength=len(counts))
        totals = weighed(box, labels, counts)
        self._check.require((totals >= counts).all(), "its counts do not add up to its cells")
        return labels, totals

    def _compare(self, box: MergedBox, labels: np.ndarray) -> set[int]:
        """A merged cell was labelled at its first corner. The model must give that label at the others too."""
        verifier = self._dense.verifier
        places = self._random.integers(box.cells, size=verifier.sample_size)
        last = self._random.random((len(places), len(box.shape))) < 0.75
        return verifier.compare(self._check, box.indices(places, last), labels[places])
