"""The interfaces of engines and labellers, and the engine that simply calls the model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.engines.devices.base import Device
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.lists import CellList, ListLabels

MOST_CLASSES = 30_000
# Up to here, a pass for each label is faster than a histogram.
_FEW_LABELS = 12


def label_type(classes: int) -> np.dtype:
    """The narrowest type that holds the classes, "rejected" and, as its maximum, "not scanned"."""
    return np.dtype(np.uint8 if classes < 255 else np.uint16)


def device_label_type(classes: int) -> str:
    """torch cannot index unsigned 16-bit arrays, and labels never reach the sign bit."""
    return label_type(classes).name.replace("uint16", "int16")


def count_labels(labels: Any, expected: Any, arrays: ModuleType = np) -> np.ndarray:
    """Counts to compare with the `expected` ones, of a numpy or torch array. Other labels may be left out."""
    counts, present = np.zeros(len(expected), np.int64), np.flatnonzero(expected).tolist()
    if len(present) > _FEW_LABELS:
        return np.array(
            arrays.bincount(labels.clip(0, len(counts)), minlength=len(counts))[: len(counts)].tolist()
        )
    counts[present] = [int(arrays.count_nonzero(labels == label)) for label in present]
    return counts


class Labelled(NamedTuple):
    counts: np.ndarray  # (classes + 1,) cells by label; the last label means "rejected"
    labels: np.ndarray | None  # (cells,) in C order, if they were asked for


class Engine(ABC):
    """A way to label the cells of boxes."""

    name: str
    classes: int
    device: str  # "cpu" or "cuda"
    batch_cells: int  # the most that one call should be given
    thread_safe: bool  # whether calls from several threads are safe, and gain anything
    list_device: Device = HOST  # where it takes lists of cells

    @property
    def description(self) -> str:
        return f"{self.name} ({self.device})"

    @property
    def compile_seconds(self) -> float:
        return 0.0

    def clock(self) -> float:
        return time.perf_counter()

    def timed(self, work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        """The seconds that the work takes once its kernels are compiled, and its result."""
        while True:
            began, compiled = self.clock(), self.compile_seconds
            result = work(*arguments)
            if self.compile_seconds == compiled:
                return max(self.clock() - began, 1e-6), result

    @abstractmethod
    def label(self, box: Box, keep_labels: bool) -> Labelled: ...

    @abstractmethod
    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        """The `(n,)` labels of the cells at the `(n, axes)` indices."""

    def label_list(self, cells: CellList) -> ListLabels:
        """A first pass, which may leave some near ties for `settle_cells`. They can wait, and share a call."""
        device, labels = cells.device, self.label_cells(cells.on_host().T.astype(np.int64))
        counts = np.bincount(labels, minlength=self.classes + 1)
        return ListLabels(device.upload(labels), counts, device.empty(0, "int32"))

    def settle_cells(self, indices: np.ndarray) -> np.ndarray:
        """As `label_cells`, for cells that are known to be near a tie."""
        return self.label_cells(indices)


class Labeller(ABC):
    """A model on a grid, as the definition of each cell's label: a class index, or `classes` for "rejected"."""

    classes: int
    batch_cells: int
    thread_safe: bool

    @abstractmethod
    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        """The `(n,)` labels of the cells at the `(n, axes)` indices."""

    @abstractmethod
    def label_box(self, box: Box, keep_labels: bool) -> Labelled: ...


class BlackBoxEngine(Engine):
    def __init__(self, labeller: Labeller, device: str) -> None:
        self.name, self.device = "black box", device
        self.classes = labeller.classes
        self.batch_cells, self.thread_safe = labeller.batch_cells, labeller.thread_safe
        self._labeller = labeller

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        return self._labeller.label_box(box, keep_labels)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._labeller.label_cells(indices)
