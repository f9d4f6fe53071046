"""The compiled engine: float32 for most cells, float64 for those near a tie, the reference for the rest."""

import time
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np

from edcap_dist.box import Box
from edcap_dist.engines.base import Engine, Labelled, Labeller, label_type
from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.engines.compiled.stage import Stage
from edcap_dist.graph import members, rounding
from edcap_dist.graph.features import Features
from edcap_dist.graph.nodes import Graph

# A kernel keeps a cell's units on its stack.
MOST_WORKING_UNITS = 8192
# The reference settles this many cells in about the time that the float64 kernel takes to start.
_FEW_CELLS = 64
# Past this share of near-ties, the float32 pass saves nothing.
_HOPELESS_SHARE = 0.6


class CompiledEngine(Engine):
    def __init__(self, graph: Graph, features: Features, labeller: Labeller, device: Device) -> None:
        """`labeller` is the reference."""
        self.name, self.device, self.thread_safe = "compiled", device.name, True
        self.batch_cells = max(1, min(device.most_cells, device.most_work // members.work(*graph.nodes)))
        self._labeller, self._device = labeller, device
        # torch cannot index unsigned 16-bit arrays, and labels never reach the sign bit.
        self._label_type = label_type(graph.classes).name.replace("uint16", "int16")
        started = time.perf_counter()
        identity = graph.fingerprint, features.fingerprint, device
        self._fast, self._precise = _stages(_Request(identity, graph, features, device))
        self.compile_seconds = time.perf_counter() - started

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        with self._device.queue():
            labels = self._device.empty(box.cells, self._label_type) if keep_labels else None
            counts = self._label_into(labels, box)
            return Labelled(counts, None if labels is None else self._device.to_host(labels))

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._labeller.label_cells(indices)

    def _label_into(self, labels: Any, box: Box) -> np.ndarray:
        fast, device = self._fast, self._device
        splits = [stage.tables.split(box) for stage in (fast or self._precise, self._precise)]
        counts, unsure = np.zeros(self._labeller.classes + 1, np.int64), None
        if splits[0] is not None and splits[1] is not None:
            if fast is not None:
                counts, unsure = fast.run(box, splits[0], labels)
            elif box.cells <= device.most_unsure:
                unsure = device.arrays.arange(box.cells, dtype=device.arrays.int32, device=device.place)
        if unsure is None or splits[1] is None:
            parts = box.slabs(max(1, box.cells // 4))
            return np.sum(
                [self._label_into(None if labels is None else labels[at], part) for part, at in parts], 0
            )
        if len(unsure) > max(_HOPELESS_SHARE * box.cells, device.most_unsure // 8):
            self._fast = None
        if len(unsure) > _FEW_CELLS:
            settled = None if labels is None else device.empty(len(unsure), self._label_type)
            more, still_unsure = self._precise.run(box, splits[1], settled, unsure)
            if labels is not None:
                labels[unsure] = settled
            counts, unsure = counts + more, unsure[still_unsure]
        return counts + self._settle(labels, box, unsure)

    def _settle(self, labels: Any, box: Box, offsets: Any) -> np.ndarray:
        """Hand these cells to the reference."""
        counts = np.zeros(self._labeller.classes + 1, np.int64)
        for start in range(0, len(offsets), self._labeller.batch_cells):
            batch = offsets[start : start + self._labeller.batch_cells]
            answers = self._labeller.label_cells(box.indices(self._device.to_host(batch)))
            counts += np.bincount(answers, minlength=len(counts))
            if labels is not None:
                labels[batch] = self._device.upload(answers.astype(self._label_type))
        return counts


def obstacle(graph: Graph, features: Features) -> str | None:
    """Why this graph cannot be compiled over this grid, if it cannot."""
    if members.working_units(graph) > MOST_WORKING_UNITS:
        return f"it has more than {MOST_WORKING_UNITS:,} units"
    if rounding.bounds(graph, *features.hull, rounding.FLOAT64) is None:
        return "its values are not finite, or could overflow"
    return None


@cache
def device_named(name: str) -> Device:
    """The device for "cpu" or "cuda:N"."""
    if name == "cpu":
        from edcap_dist.engines.compiled.cpu import Cpu

        return Cpu()
    from edcap_dist.engines.compiled.cuda import Cuda

    return Cuda(int(name.removeprefix("cuda:")))


@dataclass(frozen=True)
class _Request:
    identity: tuple[Any, ...]
    graph: Graph = field(compare=False)
    features: Features = field(compare=False)
    device: Device = field(compare=False)


@lru_cache(8)
def _stages(request: _Request) -> tuple[Stage | None, Stage]:
    graph, features, device = request.graph, request.features, request.device
    fast, precise = (
        specify(graph, *features.hull, precision) for precision in (rounding.FLOAT32, rounding.FLOAT64)
    )
    assert precise is not None, "`obstacle` lets no such graph through"
    first = None if fast is None else Stage(fast, features, device, listed=False)
    return first, Stage(precise, features, device, listed=True)
