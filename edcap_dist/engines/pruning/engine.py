"""The pruning engine: halve boxes until bounds prove their label, or they are small enough to visit."""

import threading
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.base import Engine, Labelled
from edcap_dist.engines.compiled.cells import box_array, box_of
from edcap_dist.engines.compiled.engine import MOST_BOXED_FEATURES, CompiledEngine
from edcap_dist.engines.compiled.kernels import KernelCache
from edcap_dist.engines.compiled.labelling import KernelKind, possible_labels
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.pruning.bounds import has_rule
from edcap_dist.engines.pruning.prover import Prover, config_for
from edcap_dist.engines.pruning.verifier import PruningVerifier
from edcap_dist.graph.rounding import FLOAT32, FLOAT64

# Counts of a box stay within 64 bits.
MOST_BOX_CELLS = 1 << 62
# Boxes up to this size share a launch. Larger ones are worth their own tables, or their own slice of the labels.
_SMALL_BOX = 1 << 13
# Pruning has no slower kernel to take the place of one of these.
_LAST_RESORTS = (("proving", "float64"), (KernelKind.BOXES.value, "float64"), ("painting", "integer"))


def can_prune(engine: Engine, axes: int) -> bool:
    if not isinstance(engine, CompiledEngine):
        return False
    kernels = engine.kernels
    return (
        max(axes, len(kernels.features.axes)) <= MOST_BOXED_FEATURES
        and not any(kernels.is_faulty(*kernel) for kernel in _LAST_RESORTS)
        and all(map(has_rule, kernels.graph.nodes))
        and config_for(_spec(kernels), kernels.device) is not None
    )


def _spec(kernels: KernelCache) -> KernelSpec:
    """Where float32 cannot label single cells, its bounds prove nothing either."""
    # That may show only during a scan, which must then go on in float32 if float64 is too large.
    prefers_float64 = kernels.needs_float64 and config_for(
        kernels.spec(KernelKind.BOXES, FLOAT64), kernels.device
    )
    avoids_float32 = prefers_float64 or kernels.is_faulty("proving", "float32")
    return kernels.spec(KernelKind.BOXES, FLOAT64 if avoids_float32 else FLOAT32)


class PruningEngine(Engine):
    def __init__(self, dense: CompiledEngine, axes: int, leaf_cells: int, stopped: threading.Event) -> None:
        """An undecided box of up to `leaf_cells` is visited. A box can take long, so `stopped` cuts in."""
        self.name, self.device = "compiled and pruned", dense.device
        self.classes = dense.classes
        self.thread_safe, self.batch_cells = True, MOST_BOX_CELLS
        self._dense, self._axes, self._leaf_cells, self._stopped = dense, axes, leaf_cells, stopped
        self._kernels, self._device = dense.kernels, dense.kernels.device
        spec = _spec(self._kernels)
        key = "prover", axes, spec.precision
        check = self._kernels.new_check("proving", f"float{spec.precision.bits}")
        self.prover = self._kernels.once(key, lambda: Prover(spec, self._device, axes, check))
        self.verifier = PruningVerifier(dense, self.prover, axes)

    @property
    def shares_launches(self) -> bool:
        return self._leaf_cells <= _SMALL_BOX

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._dense.label_cells(indices)

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        device, counts = self._device, np.zeros(self._kernels.graph.classes + 1, np.int64)
        with device.queue():
            labels = device.empty(box.cells, self._dense.label_type) if keep_labels else None
            # Most of a rejecting model's boxes have the last label, and then need no painting.
            background = possible_labels(self._kernels.graph) - 1
            if labels is not None:
                labels[:] = background
            # Depth first, so that the lists hold a few batches for each level and no more.
            pending = [device.upload(box_array(box))]
            while pending:
                if self._stopped.is_set():
                    raise CancelledError
                branching = self.verifier.branch(pending.pop(), self._leaf_cells, keep_labels)
                proved_counts, children, leaves, proved = branching
                counts += proved_counts + self.label_leaves(leaves, labels, box)
                if labels is not None:
                    self._fill(labels, box, proved[:, proved[-1] != background])
                pending += _batches(children, self.prover.batch_boxes)
            is_possible = counts.sum() == box.cells and counts.min() >= 0
            self.prover.check.require(is_possible, "it lost or gained cells")
            return Labelled(counts, None if labels is None else device.to_host(labels))

    def label_leaves(self, leaves: Any, labels: Any = None, parent: Box | None = None) -> np.ndarray:
        """Visit each cell of these boxes, and count them. `labels` are those of the `parent` box around them."""
        counts = np.zeros(self._kernels.graph.classes + 1, np.int64)
        if not self.shares_launches:
            for leaf in map(box_of, self._device.to_host(leaves).T):
                counts += self._label_large(leaf, labels, parent)
        else:
            most_cells = min(self._device.most_cells, self._dense.batch_cells)
            for batch in _batches(leaves, max(1, most_cells // self._leaf_cells)):
                counts += self._label_small(self._device.packed(batch), labels, parent)
        return counts

    def _label_small(self, leaves: Any, labels: Any, parent: Box | None) -> np.ndarray:
        device, columns, count = self._device, self._leaf_cells, leaves.shape[1]
        kernel = self._kernels.kernel(KernelKind.BOXES, self._axes)
        found = None if labels is None else device.empty(count * columns, self._dense.label_type)
        counts, unsure, _ = result = self._dense.verifier.run_boxes(kernel, leaves, columns, found)
        self._kernels.record(kernel, KernelKind.BOXES, result)
        if unsure is None:
            halves = map(device.packed, _batches(leaves, -(-count // 2)))
            return np.sum([self._label_small(half, labels, parent) for half in halves], axis=0)
        counts += self._dense.settle(found, leaves, columns, unsure)
        if labels is not None and parent is not None:
            self.verifier.paint(labels, parent, leaves, found, columns)
        return counts

    def _label_large(self, leaf: Box, labels: Any, parent: Box | None) -> np.ndarray:
        found, counts = None if labels is None else self._device.empty(leaf.cells, self._dense.label_type), []
        for part, at in leaf.slabs(self._dense.batch_cells):
            if self._stopped.is_set():
                raise CancelledError
            counts.append(self._dense.label_into(None if found is None else found[at], part))
        if found is not None and parent is not None:
            labels.reshape(parent.shape)[leaf.slices_within(parent)] = found.reshape(leaf.shape)
        return np.sum(counts, axis=0)

    def _fill(self, labels: Any, parent: Box, proved: Any) -> None:
        large = proved[self._axes : -1].prod(0) > _SMALL_BOX
        for column in self._device.to_host(proved[:, large]).T:
            labels.reshape(parent.shape)[box_of(column).slices_within(parent)] = int(column[-1])
        self.verifier.paint(labels, parent, self._device.packed(proved[:, ~large]))


def _batches(boxes: Any, most: int) -> list[Any]:
    count = boxes.shape[1]
    size = -(-count // max(1, -(-count // most)))
    return [boxes[:, start : start + size] for start in range(0, count, size or 1)]
