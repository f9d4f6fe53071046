"""The compiled engine: float32 for most cells, float64 for those near a tie, the reference for the rest."""

import time
from functools import cache
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.base import Engine, Labelled, Labeller, device_label_type
from edcap_dist.engines.compiled.cells import box_array, cells_at
from edcap_dist.engines.compiled.kernels import LaunchResult, cache_for
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.neighbours import close_together
from edcap_dist.engines.compiled.verifier import Verifier
from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.devices.cpu import Cpu
from edcap_dist.engines.faults import KernelId, checking_time
from edcap_dist.graph import members, nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import fold, is_painted

# A kernel keeps a cell's units on its stack.
MOST_WORKING_UNITS = 8192
# A kernel that works out its cells' features has instructions for each.
MOST_BOXED_FEATURES = 64
# The coupling's instructions grow as the square of this.
_MOST_COUPLED_CLASSES = 32
# The reference settles this many cells, and this much arithmetic, while the float64 kernel starts.
_FEW_CELLS, _WORK_OF_A_LAUNCH = 64, 10**6
# And it does about this much arithmetic in the time that the kernel takes to compile.
_WORK_OF_COMPILING = 10**8
# A model's own predict can take milliseconds however few the cells, so its time is counted too.
_SECONDS_OF_COMPILING = {"cpu": 0.05, "cuda": 0.5}
# For the same reason, several launches share a call.
_LAUNCHES_A_BATCH = 8


class CompiledEngine(Engine):
    def __init__(
        self,
        graph: nodes.Graph,
        features: Features,
        labeller: Labeller,
        device: Device,
        row_cells: np.ndarray | None = None,
        faulty: frozenset[KernelId] = frozenset(),
    ) -> None:
        """`labeller` is the reference. Kernels are first checked near the `row_cells`; `faulty` ones are not used."""
        self.name, self.device, self.thread_safe = "compiled", device.name, True
        self.kernels = cache_for(graph, features, device, faulty)
        self.verifier = Verifier(self.kernels, labeller, row_cells)
        self._work = members.work(*graph.nodes)
        painted = sum(node.work for node in graph.nodes if is_painted(node))  # type: ignore[attr-defined]
        most_cells = min(_LAUNCHES_A_BATCH * device.most_cells, (1 << 31) - 1)
        self.batch_cells = max(1, min(most_cells, device.most_work // max(1, self._work - painted)))
        self._most_listed = max(1, min(device.most_unsure, device.most_work // self._work))
        self._labeller, self._device = labeller, device
        self._referred, self._referred_seconds = 0, 0.0
        self.label_type = device_label_type(graph.classes)
        self._compiled_before = self.kernels.compile_seconds

    @property
    def compile_seconds(self) -> float:
        return self.kernels.compile_seconds - self._compiled_before

    def clock(self) -> float:
        return self._device.clock() - checking_time.seconds

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        with self._device.queue():
            labels = self._device.empty(box.cells, self.label_type) if keep_labels else None
            counts = self.label_into(labels, box)
            return Labelled(counts, None if labels is None else self._device.to_host(labels))

    def label_into(self, labels: Any, box: Box) -> np.ndarray:
        """The counts. `labels`, on the device, is filled unless it is None."""
        counts, unsure, _ = self._first_pass(labels, box)
        return counts + self.settle(labels, self._device.upload(box_array(box)), box.cells, unsure)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        device, (cells, axes) = self._device, indices.shape
        if not self._worth_a_kernel(axes, cells):
            return self._ask_reference(indices)
        labels, most = np.empty(cells, np.int64), min(self._most_listed, device.most_unsure // axes + 1)
        searches = any(isinstance(node, nodes.Nearest) for node in self.kernels.graph.nodes)
        order = close_together(indices) if searches else None
        for first in range(0, cells, most):
            part = slice(first, first + most) if order is None else order[first : first + most]
            starts = indices[part].T
            boxes = np.zeros((2 * axes + 1, starts.shape[1]), np.int32)
            boxes[:axes], boxes[axes:-1] = starts, 1
            with device.queue():
                places = device.upload(np.arange(boxes.shape[1], dtype=np.int32))
                found = device.empty(len(places), self.label_type)
                self._settle_in_float64(found, device.upload(boxes), 1, places)
                labels[part] = device.to_host(found)
        return labels

    def settle(self, labels: Any, boxes: Any, columns: int, places: Any) -> np.ndarray:
        """Label the cells at these places of the boxes exactly, and count them."""
        if not self._worth_a_kernel(len(boxes) // 2, len(places)):
            return self._refer(labels, boxes, columns, places)
        batches = (places[at : at + self._most_listed] for at in range(0, len(places), self._most_listed))
        return np.sum([self._settle_in_float64(labels, boxes, columns, batch) for batch in batches], axis=0)

    def _settle_in_float64(self, labels: Any, boxes: Any, columns: int, places: Any) -> np.ndarray:
        kernel = self.kernels.kernel(KernelKind.LIST, len(boxes) // 2, rounding.FLOAT64)
        found = None if labels is None else self._device.empty(len(places), self.label_type)
        counts, unsure, _ = self.verifier.run_list(kernel, boxes, columns, places, found)
        if labels is not None:
            labels[places] = found
        return counts + self._refer(labels, boxes, columns, places[unsure])

    def _refer(self, labels: Any, boxes: Any, columns: int, places: Any) -> np.ndarray:
        device, counts = self._device, np.zeros(self._labeller.classes + 1, np.int64)
        for first in range(0, len(places), self._labeller.batch_cells):
            part = places[first : first + self._labeller.batch_cells]
            answers = self._ask_reference(cells_at(device, boxes, columns, part))
            counts += np.bincount(answers, minlength=len(counts))
            if labels is not None:
                labels[part] = device.upload(answers.astype(self.label_type))
        return counts

    def _ask_reference(self, indices: np.ndarray) -> np.ndarray:
        began = time.thread_time()
        labels = self._labeller.label_cells(indices)
        self._referred_seconds += time.thread_time() - began
        return labels

    def _worth_a_kernel(self, axes: int, cells: int) -> bool:
        too_wide = max(axes, len(self.kernels.features.axes)) > MOST_BOXED_FEATURES
        if not cells or too_wide or self.kernels.is_faulty(KernelKind.LIST.value, "float64"):
            return False
        if self._referred_seconds > _SECONDS_OF_COMPILING[self.device]:
            return True
        if cells <= _FEW_CELLS and cells * self._work <= _WORK_OF_A_LAUNCH:
            return False
        self._referred += cells
        repaid = self._referred * (self._work + 1000) > _WORK_OF_COMPILING
        return repaid or self.kernels.has(KernelKind.LIST, axes)

    def _first_pass(self, labels: Any, box: Box) -> LaunchResult:
        kernel = self.kernels.kernel(KernelKind.TABLES, len(box.shape))
        split = kernel.tables.split(box) if box.cells <= kernel.most_cells else None
        if split is not None:
            result = self.verifier.run_tables(kernel, box, split, labels)
            self.kernels.record(kernel, KernelKind.TABLES, result)
            if result.unsure is not None:
                return result
        counts, unsure = [], []
        most = kernel.most_cells if box.cells > kernel.most_cells else max(1, box.cells // 4)
        for part, at in box.slabs(most):
            result = self._first_pass(None if labels is None else labels[at], part)
            counts.append(result.counts)
            unsure.append(result.unsure + at.start)
        places = self._device.arrays.concatenate(unsure)
        return LaunchResult(np.sum(counts, axis=0), places, len(places))


def obstacle(graph: nodes.Graph, features: Features) -> str | None:
    """Why this graph cannot be compiled over this grid, if it cannot."""
    if rounding.bounds(graph, *features.hull, rounding.FLOAT64) is None:
        return "its values are not finite, or could overflow"
    if members.working_units(fold(graph, features.origin, paint=True)[0]) > MOST_WORKING_UNITS:
        return f"it has more than {MOST_WORKING_UNITS:,} units"
    if any(isinstance(node, nodes.Coupling) and node.width > _MOST_COUPLED_CLASSES for node in graph.nodes):
        return f"it couples the probabilities of more than {_MOST_COUPLED_CLASSES} classes"
    return None


@cache
def device_named(name: str) -> Device:
    """The device for "cpu" or "cuda:N"."""
    if name == "cpu":
        return Cpu()
    from edcap_dist.engines.devices.cuda import Cuda

    return Cuda(int(name.removeprefix("cuda:")))
