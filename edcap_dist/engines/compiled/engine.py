"""The compiled engine: float32 for most cells, float64 for those near a tie, the reference for the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.hardware import thread_seconds
from edcap_dist.engines.base import Engine, Labelled, Labeller, count_labels, device_label_type
from edcap_dist.engines.compiled.cells import box_array, list_of
from edcap_dist.engines.compiled.kernels import LaunchResult, cache_for
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.neighbours import close_together
from edcap_dist.engines.compiled.verifier import Verifier
from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.faults import KernelId, checking_time
from edcap_dist.engines.lists import CellList, ListLabels, batch_cells
from edcap_dist.graph import members, nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import fold, is_painted, stacked_on
from edcap_dist.graph.rounding import FLOAT32, FLOAT64, Precision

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
# A forest that reads another cannot be painted. Past this work, listing a box for the circuit beats walking it.
_WORK_OF_LISTING = 1000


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
        self._labeller, self._device, self.list_device, self.classes = labeller, device, device, graph.classes
        self._searches = any(isinstance(node, nodes.Nearest) for node in graph.nodes)
        stacked = (node for node in graph.nodes if stacked_on(node))
        self._lists_boxes = sum(node.work for node in stacked) > _WORK_OF_LISTING  # type: ignore[attr-defined]
        # What the reference has done in place of each kernel for lists, until that was compiled.
        self._referred, self._referred_seconds = Counter[Precision](), defaultdict[Precision, float](float)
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
        counts, unsure, _ = self.first_pass(labels, box)
        return counts + self.settle(labels, self._device.upload(box_array(box)), box.cells, unsure)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        if not self._worth_a_kernel(FLOAT32, *indices.shape):
            return self._ask_reference(indices, FLOAT32)
        return self._in_lists(indices, self.label_list)

    def settle_cells(self, indices: np.ndarray) -> np.ndarray:
        if not self._worth_a_kernel(FLOAT64, *indices.shape):
            return self._ask_reference(indices, FLOAT64)
        return self._in_lists(indices, self._in_float64)

    def label_list(self, cells: CellList) -> ListLabels:
        kind, device = KernelKind.LIST, self._device
        precision = self.kernels.spec(kind).precision
        if self.kernels.is_faulty(kind.value, f"float{precision.bits}"):
            labels = device.upload(self._ask_reference(cells.on_host().T, precision))
            return ListLabels(
                labels, count_labels(labels, [1] * (self.classes + 1), device.arrays), labels[:0]
            )
        if not self._searches:
            return self._run_list(cells, precision, is_first_pass=True)
        order = device.upload(close_together(cells.on_host().T.astype(np.int64)))
        labels, counts, unsure = self._run_list(cells.at(order), precision, is_first_pass=True)
        return ListLabels(labels[order.argsort()], counts, order[unsure])

    def settle(self, labels: Any, boxes: Any, columns: int, places: Any) -> np.ndarray:
        """Label the cells at these places of the boxes exactly, and count them."""
        device, counts, axes = self._device, np.zeros(self.classes + 1, np.int64), len(boxes) // 2
        compiles, most = self._worth_a_kernel(FLOAT64, len(places), axes), self._list_cells(axes)
        for first in range(0, len(places), most):
            left = places[first : first + most]
            cells, unsure = list_of(device, boxes, columns, left), None
            if compiles:
                found, sure, unsure = self._in_float64(cells)
                if labels is not None:
                    labels[left] = found
                left, counts = left[unsure], counts + sure
            if len(left):
                answers = self._ask_reference(cells.on_host(unsure).T, FLOAT64)
                counts += np.bincount(answers, minlength=len(counts))
                if labels is not None:
                    labels[left] = device.upload(answers.astype(self.label_type))
        return counts

    def _list_cells(self, axes: int) -> int:
        return min(self._most_listed, _LAUNCHES_A_BATCH * batch_cells(self._device, axes))

    def _in_lists(self, indices: np.ndarray, run: Callable[[CellList], ListLabels]) -> np.ndarray:
        device, labels, doubted = self._device, np.empty(len(indices), np.int64), []
        most = batch_cells(device, indices.shape[1])
        for first in range(0, len(indices), most):
            with device.queue():
                found, _, unsure = run(CellList.of(device, indices[first : first + most].T))
                labels[first : first + most] = device.to_host(found)
                doubted.append(device.to_host(unsure).astype(np.int64) + first)
        if len(left := np.concatenate(doubted)):
            is_last = run == self._in_float64
            labels[left] = (
                self._ask_reference(indices[left], FLOAT64) if is_last else self.settle_cells(indices[left])
            )
        return labels

    def _in_float64(self, cells: CellList) -> ListLabels:
        return self._run_list(cells, FLOAT64, is_first_pass=False)

    def _run_list(self, cells: CellList, precision: Precision, is_first_pass: bool) -> ListLabels:
        kernel = self.kernels.kernel(KernelKind.LIST, len(cells.indices), precision)
        labels, counts, unsure = self._device.empty(cells.count, self.label_type), [], []
        for first, part in cells.parts(min(kernel.most_cells, self._most_listed)):
            result = self.verifier.run_list(kernel, part, labels[first : first + part.count])
            if is_first_pass:
                self.kernels.record(kernel, KernelKind.LIST, result)
            counts.append(result.counts)
            unsure.append(result.unsure + first)
        return ListLabels(labels, np.sum(counts, axis=0), self._device.arrays.concatenate(unsure))

    def _ask_reference(self, indices: np.ndarray, in_place_of: Precision) -> np.ndarray:
        began, most, labels = thread_seconds(), self._labeller.batch_cells, np.empty(len(indices), np.int64)
        for first in range(0, len(indices), most):
            labels[first : first + most] = self._labeller.label_cells(
                indices[first : first + most].astype(np.int64)
            )
        self._referred_seconds[in_place_of] += thread_seconds() - began
        return labels

    def _worth_a_kernel(self, precision: Precision, cells: int, axes: int) -> bool:
        """Whether a list of cells should go to the kernel of this precision."""
        if not cells or (precision is FLOAT64 and self.kernels.is_faulty(KernelKind.LIST.value, "float64")):
            return False
        if self._referred_seconds[precision] > _SECONDS_OF_COMPILING[self.device]:
            return True
        if cells <= _FEW_CELLS and cells * self._work <= _WORK_OF_A_LAUNCH:
            return False
        self._referred[precision] += cells
        repaid = self._referred[precision] * (self._work + 1000) > _WORK_OF_COMPILING
        return repaid or self.kernels.has(KernelKind.LIST, axes, precision)

    def first_pass(self, labels: Any, box: Box) -> LaunchResult:
        """The dense kernel's result, with its near ties still to be settled."""
        if self._lists_boxes:
            return self._in_parts(labels, box, self._list_cells(len(box.shape)), self._as_list)
        kernel = self.kernels.kernel(KernelKind.TABLES, len(box.shape))
        split = kernel.tables.split(box) if box.cells <= kernel.most_cells else None
        if split is not None:
            result = self.verifier.run_tables(kernel, box, split, labels)
            self.kernels.record(kernel, KernelKind.TABLES, result)
            if result.unsure is not None:
                return result
        most = kernel.most_cells if box.cells > kernel.most_cells else max(1, box.cells // 4)
        return self._in_parts(labels, box, most, self.first_pass)

    def _as_list(self, labels: Any, box: Box) -> LaunchResult:
        found, counts, unsure = self.label_list(
            CellList.of(self._device, box.indices(np.arange(box.cells)).T)
        )
        if labels is not None:
            labels[:] = found
        return LaunchResult(counts, unsure, len(unsure))

    def _in_parts(
        self, labels: Any, box: Box, most: int, run: Callable[[Any, Box], LaunchResult]
    ) -> LaunchResult:
        counts, unsure = [], []
        for part, at in box.slabs(most):
            result = run(None if labels is None else labels[at], part)
            counts.append(result.counts)
            unsure.append(result.unsure + at.start)
        places = self._device.arrays.concatenate(unsure)
        return LaunchResult(np.sum(counts, axis=0), places, len(places))


def obstacle(graph: nodes.Graph, features: Features) -> str | None:
    """Why this graph cannot be compiled over this grid, if it cannot."""
    if rounding.bounds(graph, *features.hull, FLOAT64) is None:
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
        return HOST
    from edcap_dist.engines.devices.cuda import Cuda

    return Cuda(int(name.removeprefix("cuda:")))
