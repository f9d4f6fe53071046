"""A graph's kernels on one device, each built when it is first needed."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, TypeVar

from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.kernel import Form
from edcap_dist.engines.compiled.specification import Specification, specify
from edcap_dist.engines.compiled.stage import LaunchResult, Stage
from edcap_dist.engines.compiled.tally import Float64Fallback
from edcap_dist.engines.faults import KernelId, SpotCheck
from edcap_dist.graph import members
from edcap_dist.graph.features import Features
from edcap_dist.graph.nodes import Graph
from edcap_dist.graph.quantising import is_worth_quantising
from edcap_dist.graph.rounding import FLOAT32, FLOAT64, Precision

Built = TypeVar("Built")


class Kernels:
    def __init__(self, graph: Graph, features: Features, device: Device, faulty: frozenset[KernelId]) -> None:
        """`faulty` has the kernels that are to be done without."""
        self.graph, self.features, self.device, self._faulty = graph, features, device, faulty
        self.compile_seconds = self.first_compile_seconds = 0.0
        self._built: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._specify = cache(lambda precision, tables: specify(graph, features, precision, tables))
        launch_cells = min(device.most_cells, device.most_work // members.work(*graph.nodes))
        self._fallbacks = {form: Float64Fallback(launch_cells) for form in Form}

    @property
    def needs_float64(self) -> bool:
        """Whether float32 doubted too many cells when it was last tried."""
        return self._fallbacks[Form.TABLES].failures > 0

    def specification(self, form: Form, precision: Precision | None = None) -> Specification:
        """By default at float32, unless that could overflow, has lately doubted too many cells, or is faulty."""
        avoids_float32 = self._fallbacks[form].cells > 0 or self.is_faulty(form.value, "float32")
        precision = precision or (FLOAT64 if avoids_float32 else FLOAT32)
        found = self._specify(precision, form is Form.TABLES)
        found = found or self._specify(FLOAT64, form is Form.TABLES)
        assert found is not None, "`obstacle` lets no such graph through"
        return found

    def stage(self, form: Form, axes: int, precision: Precision | None = None) -> Stage:
        specification = self.specification(form, precision)
        key = form, axes, specification.precision
        stage = self.once(key, lambda: self._stage(specification, form, axes))
        if form is Form.TABLES and stage.precision is FLOAT32 and stage.tally.invites_quantising:
            quantised = self.once(("quantised", axes), lambda: self._quantised_stage(axes))
            return quantised if quantised and quantised.tally.beats(stage.tally) else stage
        return stage

    def _quantised_stage(self, axes: int) -> Stage | None:
        """The kernel whose wide layers work in 16-bit whole numbers, if the graph and the device allow one."""
        is_possible = self.device.quantises and not self.is_faulty(Form.TABLES.value, "int16")
        if not is_possible or not any(map(is_worth_quantising, self.specification(Form.TABLES).graph.nodes)):
            return None
        specification = specify(self.graph, self.features, FLOAT32, tables=True, quantise=True)
        return (
            self._stage(specification, Form.TABLES, axes)
            if specification and specification.quantised
            else None
        )

    def _stage(self, specification: Specification, form: Form, axes: int) -> Stage:
        arithmetic = "int16" if specification.quantised else f"float{specification.precision.bits}"
        return Stage(specification, self.device, form, axes, self.new_check(form.value, arithmetic))

    def new_check(self, kind: str, arithmetic: str) -> SpotCheck:
        return SpotCheck(KernelId(kind, arithmetic, self.device.name), self.device.clock)

    def is_faulty(self, kind: str, arithmetic: str) -> bool:
        return KernelId(kind, arithmetic, self.device.name) in self._faulty

    def has(self, form: Form, axes: int) -> bool:
        return (form, axes, FLOAT64) in self._built

    def once(self, key: Any, build: Callable[[], Built]) -> Built:
        if key not in self._built:
            with self._lock:
                if key not in self._built:
                    began, worked = time.perf_counter(), time.thread_time()
                    with _collector_paused():
                        self._built[key] = build()
                    self.compile_seconds += time.perf_counter() - began
                    self.first_compile_seconds = self.first_compile_seconds or time.thread_time() - worked
        return self._built[key]

    def record(self, stage: Stage, form: Form, outcome: LaunchResult) -> None:
        if not stage.quantised:
            cells = int(outcome.counts.sum()) + outcome.doubted
            # A launch whose doubts could not be listed is lost whole.
            doubted = cells if outcome.unsure is None else outcome.doubted
            self._fallbacks[form].record(cells, doubted, in_float64=stage.precision is FLOAT64)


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


def kernels_of(graph: Graph, features: Features, device: Device, faulty: frozenset[KernelId]) -> Kernels:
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
def _kernels(request: _Request) -> Kernels:
    return Kernels(request.graph, request.features, request.device, request.faulty)
