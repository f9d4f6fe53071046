"""A graph's labelling kernels on one device: how each is launched, and which precision runs next."""

import gc
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.hardware import thread_seconds
from edcap_dist.engines.compiled import labelling
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.specification import KernelSpec, specify
from edcap_dist.engines.compiled.tables import Tables
from edcap_dist.engines.devices.base import Device, Executable
from edcap_dist.engines.faults import TOO_LARGE, KernelId, SpotCheck
from edcap_dist.engines.forests.interpreter import Interpreter
from edcap_dist.engines.forests.painter import Painter
from edcap_dist.engines.lists import CellList
from edcap_dist.graph import members
from edcap_dist.graph.features import Features
from edcap_dist.graph.nodes import Graph
from edcap_dist.graph.quantising import is_worth_quantising
from edcap_dist.graph.rounding import FLOAT32, FLOAT64, Precision

# A second kernel is built once the first has run for about as long as that takes.
_SECONDS_TO_COMPILE = 0.15
# Quantised layers put about ten times as many cells in doubt, so past this share they cannot pay.
_MOST_DOUBTED_SHARE = 0.015
# What settling a cell in float64 costs, in cells of the float32 kernel.
_SETTLING_COST = 2.5
# Past this share of near-ties, and this many of them, a float32 pass costs more than it saves.
_HOPELESS_SHARE, _FEW_CELLS = 0.35, 256
# A fallback lasts so many full launches, and that many times as long again whenever float32 fails once more.
_LAUNCHES_A_FALLBACK = 8
_UNROLLED_IN_LISTS = 64

Built = TypeVar("Built")


@dataclass
class Float64Fallback:
    """Sends cells straight to float64 for a while, after float32 has doubted too many."""

    launch_cells: int  # in a full launch
    cells: int = 0  # that are still to go that way
    failures: int = 0  # of float32, in a row

    def record(self, cells: int, doubted: int, in_float64: bool) -> None:
        hopeless = doubted > max(_FEW_CELLS, _HOPELESS_SHARE * cells)
        if in_float64 and hopeless:
            # These are true ties, which no precision settles.
            self.cells = self.failures = 0
        elif in_float64:
            self.cells -= cells
        elif hopeless:
            self.failures += self.cells <= 0
            self.cells = max(cells, self.launch_cells) * _LAUNCHES_A_FALLBACK**self.failures
        elif cells > _FEW_CELLS:
            self.failures = 0


@dataclass
class KernelCosts:
    """What a kernel has cost so far, which decides whether the quantised kernel takes over.

    Threads update it without a lock, as they do a fallback. A lost update could only change which kernel runs.
    """

    cells: int = 0
    doubted: int = 0
    seconds: float = 0.0

    def add(self, cells: int, doubted: int, seconds: float) -> None:
        self.cells = self.cells + cells
        self.doubted = self.doubted + doubted
        self.seconds = self.seconds + seconds

    @property
    def invites_quantising(self) -> bool:
        return self.seconds > _SECONDS_TO_COMPILE and self.doubted < _MOST_DOUBTED_SHARE * self.cells

    def beats(self, plain: "KernelCosts") -> bool:
        """Whether this kernel is the cheaper, or has yet to have a fair trial. `plain` may pass over zeros."""
        cell_seconds = plain.seconds / plain.cells
        spent = self.seconds + self.doubted * _SETTLING_COST * cell_seconds
        return spent < self.cells * cell_seconds + _SECONDS_TO_COMPILE


class LaunchResult(NamedTuple):
    counts: np.ndarray  # by label, of the cells that the kernel was sure of
    unsure: Any  # the places of the others, on the device; None if there were too many to list
    doubted: int  # how many others there were


class LabellingKernel:
    """A compiled labelling kernel of one kind and precision.

    Each `run_` method is for one kind. `labels` has room for every place, and is filled unless it is None.
    """

    def __init__(
        self, spec: KernelSpec, device: Device, kind: KernelKind, axes: int, check: SpotCheck
    ) -> None:
        features, self.check = spec.features, check
        self._device, self._graph, self.precision = device, spec.graph, spec.precision
        self._config = device.config(spec.precision.bits, self._graph)
        if spec.listed and not self._config.gpu:
            # An estimate is short, and loops compile in half the time.
            self._config = replace(self._config, unrolled=min(self._config.unrolled, _UNROLLED_IN_LISTS))
        program, layout = labelling.build(spec, self._config, kind, axes)
        check.require(program.stack_bytes <= device.stack_limit, TOO_LARGE)
        self.tables = Tables(layout.tabled, features, self._config, device, members.work(*self._graph.nodes))
        self.quantised, self.costs = bool(spec.quantised), KernelCosts()
        self._executable = Executable(program, layout, device)
        forests = self._executable.forests
        self._painters = {forest: Painter(forest, features, device) for forest in forests if not spec.listed}
        # Several forests share the memory that one would take.
        shares = [max(1, each.batch_cells // len(self._painters)) for each in self._painters.values()]
        self._interpreter = None
        if forests and spec.listed:
            points = {piece.forest: piece.point for own in spec.pieces.values() for piece in own}
            self._interpreter = Interpreter(forests, [points[each] for each in forests], features, device)
            shares = [self._interpreter.most_cells]
        self.most_cells = min([device.most_cells, *shares])

    def run_tables(self, box: Box, split: int, labels: Any) -> LaunchResult:
        rows, (row_table, column_table) = math.prod(box.shape[:split]), self.tables.of(box, split)
        painted = {forest: painter.paint(box) for forest, painter in self._painters.items()}
        columns = box.cells // rows
        tables = {"row_table": row_table, "column_table": column_table}
        return self._run(box.cells, rows, columns, self._segment(rows, columns), labels, painted, **tables)

    def run_boxes(self, boxes: Any, columns: int, labels: Any) -> LaunchResult:
        """The boxes have at most `columns` cells each."""
        count, cells = boxes.shape[1], int(boxes[len(boxes) // 2 : -1].prod(0).sum())
        return self._run(cells, count, columns, columns, labels, {}, boxes=boxes, stride=count)

    def run_list(self, cells: CellList, labels: Any) -> LaunchResult:
        sums, count = self._interpreter.sums(cells) if self._interpreter else {}, cells.count
        given = {"listed": cells.indices, "stride": cells.stride}
        return self._run(count, 1, count, self._segment(1, count), labels, sums, **given)

    def _segment(self, rows: int, columns: int) -> int:
        lanes = self._config.lanes
        segments = -(-columns // self._device.segment(self._config, self.tables.units, rows * columns))
        return -(-columns // (segments * lanes)) * lanes

    def _run(
        self, cells: int, rows: int, columns: int, segment: int, labels: Any, painted: Any, **given: Any
    ) -> LaunchResult:
        device, last = self._device, labelling.possible_labels(self._graph) - 1
        counters = device.zeros((last + 2, self._config.stripes), "int64")
        unsure = device.empty(min(cells, device.most_unsure), "int32")
        began = thread_seconds()
        self._executable.launch(
            labelling.Arguments(*[0] * len(labelling.Arguments._fields))._replace(
                pool=self._executable.pool,
                directory=self._executable.directory(painted),
                labels=0 if labels is None else labels,
                counts=counters,
                unsure=unsure,
                capacity=len(unsure),
                units=self.tables.units,
                rows=rows,
                columns=columns,
                segment=segment,
                tasks=rows * -(-columns // segment),
                **given,
            )
        )
        counts, totals = np.zeros(self._graph.classes + 1, np.int64), device.to_host(counters.sum(1))
        doubted, visited = totals[last:].tolist()
        self.costs.add(cells, doubted, thread_seconds() - began)
        counts[:last], counts[last] = totals[:last], cells - totals[:-1].sum()
        is_possible = visited == cells and min(doubted, counts.min()) >= 0
        self.check.require(is_possible, "its counts do not add up to its cells")
        return LaunchResult(counts, unsure[:doubted] if doubted <= len(unsure) else None, doubted)


class KernelCache:
    """A graph's kernels on one device, each compiled when it is first needed."""

    def __init__(self, graph: Graph, features: Features, device: Device, faulty: frozenset[KernelId]) -> None:
        """`faulty` has the kernels that are to be done without."""
        self.graph, self.features, self.device, self._faulty = graph, features, device, faulty
        self.compile_seconds = self.first_compile_seconds = 0.0
        self._built: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._specify = cache(
            lambda precision, kind: specify(
                graph, features, precision, kind is KernelKind.TABLES, listed=kind is KernelKind.LIST
            )
        )
        launch_cells = min(device.most_cells, device.most_work // members.work(*graph.nodes))
        self._fallbacks = {kind: Float64Fallback(launch_cells) for kind in KernelKind}

    @property
    def needs_float64(self) -> bool:
        """Whether float32 doubted too many cells when it was last tried."""
        return self._fallbacks[KernelKind.TABLES].failures > 0

    def spec(self, kind: KernelKind, precision: Precision | None = None) -> KernelSpec:
        """By default at float32, unless that could overflow, has lately doubted too many cells, or is faulty."""
        avoids_float32 = self._fallbacks[kind].cells > 0 or self.is_faulty(kind.value, "float32")
        precision = precision or (FLOAT64 if avoids_float32 else FLOAT32)
        found = self._specify(precision, kind) or self._specify(FLOAT64, kind)
        assert found is not None, "`obstacle` lets no such graph through"
        return found

    def kernel(self, kind: KernelKind, axes: int, precision: Precision | None = None) -> LabellingKernel:
        spec = self.spec(kind, precision)
        key = kind, axes, spec.precision
        kernel = self.once(key, lambda: self._kernel(spec, kind, axes))
        if kind is KernelKind.TABLES and kernel.precision is FLOAT32 and kernel.costs.invites_quantising:
            quantised = self.once(("quantised", axes), lambda: self._quantised_kernel(axes))
            return quantised if quantised and quantised.costs.beats(kernel.costs) else kernel
        return kernel

    def _quantised_kernel(self, axes: int) -> LabellingKernel | None:
        """The kernel whose wide layers work in 16-bit whole numbers, if the graph and the device allow one."""
        is_possible = self.device.quantises and not self.is_faulty(KernelKind.TABLES.value, "int16")
        if not is_possible or not any(map(is_worth_quantising, self.spec(KernelKind.TABLES).graph.nodes)):
            return None
        spec = specify(self.graph, self.features, FLOAT32, tables=True, quantise=True)
        return self._kernel(spec, KernelKind.TABLES, axes) if spec and spec.quantised else None

    def _kernel(self, spec: KernelSpec, kind: KernelKind, axes: int) -> LabellingKernel:
        arithmetic = "int16" if spec.quantised else f"float{spec.precision.bits}"
        return LabellingKernel(spec, self.device, kind, axes, self.new_check(kind.value, arithmetic))

    def new_check(self, kind: str, arithmetic: str) -> SpotCheck:
        return SpotCheck(KernelId(kind, arithmetic, self.device.name), self.device.clock)

    def is_faulty(self, kind: str, arithmetic: str) -> bool:
        return KernelId(kind, arithmetic, self.device.name) in self._faulty

    def has(self, kind: KernelKind, axes: int, precision: Precision) -> bool:
        return (kind, axes, precision) in self._built

    def once(self, key: Any, build: Callable[[], Built]) -> Built:
        if key not in self._built:
            with self._lock:
                if key not in self._built:
                    began, worked = time.perf_counter(), thread_seconds()
                    with _collector_paused():
                        self._built[key] = build()
                    self.compile_seconds += time.perf_counter() - began
                    self.first_compile_seconds = self.first_compile_seconds or thread_seconds() - worked
        return self._built[key]

    def record(self, kernel: LabellingKernel, kind: KernelKind, result: LaunchResult) -> None:
        if not kernel.quantised:
            cells = int(result.counts.sum()) + result.doubted
            # A launch whose near ties could not be listed is lost whole.
            doubted = cells if result.unsure is None else result.doubted
            self._fallbacks[kind].record(cells, doubted, in_float64=kernel.precision is FLOAT64)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A kernel's many small objects would set off full collections, which take longer than compiling does."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def cache_for(graph: Graph, features: Features, device: Device, faulty: frozenset[KernelId]) -> KernelCache:
    """The same kernels for equal graphs, so that a second scan does not compile again."""
    return _kernels(_Request((graph.fingerprint, features.fingerprint), device, faulty, graph, features))


def forget() -> None:
    """The next scan of any graph compiles again."""
    _kernels.cache_clear()


@dataclass(frozen=True)
class _Request:
    fingerprints: tuple[str, str]
    device: Device
    faulty: frozenset[KernelId]
    graph: Graph = field(compare=False)
    features: Features = field(compare=False)


@lru_cache(8)
def _kernels(request: _Request) -> KernelCache:
    return KernelCache(request.graph, request.features, request.device, request.faulty)
