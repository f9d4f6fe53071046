"""A model behind gates. The gates compile even where the model does not, which is then asked about few cells."""

import math
import threading
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.grid import Grid
from edcap_dist.engines.base import Engine, Labelled, label_type
from edcap_dist.engines.compiled.engine import MOST_BOXED_FEATURES, CompiledEngine, device_named, obstacle
from edcap_dist.engines.pruning.engine import PruningEngine, can_prune
from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.lowering import checks
from edcap_dist.lowering.blocks.basics import NotLowered, affine, against_zero
from edcap_dist.lowering.blocks.columns import AxisTracer, Columns
from edcap_dist.lowering.calling.black_box import deterministic_labels, fingerprint
from edcap_dist.lowering.calling.labellers import ModelLabeller, call
from edcap_dist.lowering.calling.library import library_name, stages
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.protocol import Guarded
from edcap_dist.lowering.scikit.transformers import transformed

_GATED_BATCH_CELLS = 1 << 22
# From so many cells, bounds on the gates repay their compiling.
_WORTH_PRUNING, _LEAF_CELLS = 1 << 29, 256


@dataclass(kw_only=True)
class GatedLabeller(ModelLabeller):
    """A guard's labeller. Cells go to its gates first, and only those that pass go to its model."""

    gate: ModelLabeller  # gives 0 for a cell that passes
    inner: ModelLabeller
    compiled: tuple[nodes.Graph, Features] | None = None  # the gate as a graph, if it compiles

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compiled is not None:
            self.batch_cells = _GATED_BATCH_CELLS

    def fit_batch_to_call(self, cells: np.ndarray) -> None:
        self.inner.fit_batch_to_call(cells)

    def on(self, device: str) -> Self:
        return replace(self, inner=self.inner.on(device))

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        passes = (self.gate if self.compiled is None else self._engine).label_cells(indices) == 0
        labels = np.full(len(indices), self.classes)
        labels[passes] = self.inner.label_cells(indices[passes])
        return labels

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        gated = self.gate.label_box(box, True) if self.compiled is None else self._engine.label(box, True)
        passing, size = np.flatnonzero(gated.labels == 0), self.inner.batch_cells
        counts = np.zeros(self.classes + 1, np.int64)
        counts[-1] = box.cells - len(passing)
        labels = np.full(box.cells, self.classes, label_type(self.classes)) if keep_labels else None
        for start in range(0, len(passing), size):
            answers = self.inner.label_cells(box.indices(passing[start : start + size]))
            counts += np.bincount(answers, minlength=len(counts))
            if labels is not None:
                labels[passing[start : start + size]] = answers
        return Labelled(counts, labels)

    @cached_property
    def _engine(self) -> Engine:
        assert self.compiled is not None
        dense = CompiledEngine(*self.compiled, self.gate, device_named("cpu"))
        shape = [len(axis) for axis in self.feed.values]
        if math.prod(shape) >= _WORTH_PRUNING and can_prune(dense, len(shape)):
            return PruningEngine(dense, len(shape), _LEAF_CELLS, threading.Event())
        return dense

    def __getstate__(self) -> dict[str, Any]:
        """Kernels stay in the process that compiled them."""
        return {name: value for name, value in vars(self).items() if name != "_engine"}


def is_guarded(model: Any) -> bool:
    """Whether the model is, or ends in, our own guard. A subclass may predict anything."""
    estimator = stages(model)[-1]
    return isinstance(estimator, Guarded) and library_name(estimator, "edcap_dist") is not None


def behind_gates(model: Any, own: ModelLabeller) -> tuple[Any, ModelLabeller]:
    """The model as it would be without its gates, and the labeller that calls that."""
    *steps, guard = stages(model)
    if not steps:
        return guard.behind_gates(own.feed)
    from sklearn.pipeline import make_pipeline

    labeller = replace(own, predict=partial(_through, steps, guard.answers))
    return make_pipeline(*steps, guard.estimator_), labeller


def gate_of(model: Any, own: ModelLabeller, tracer: AxisTracer) -> nodes.Node:
    """The guard's gates as a node, which reads inputs that the tracer hands out."""
    *steps, guard = stages(model)
    x = transformed(Columns(own.feed.at(tracer.cells), tracer), steps)
    if not isinstance(x, Columns):
        return guard.gate_node(guard.gate_inputs_node(x))
    gate = guard.gate_node(tracer.input_for(guard.gate_inputs(x.table).astype(np.float64)))
    forbidden = guard.forbidden(x.table)
    if not forbidden.any():
        return gate
    flags = tracer.input_for(forbidden[:, forbidden.any(axis=0)].astype(np.float64))
    return any_of(gate, affine(flags, np.ones((flags.width, 1)), -0.5))


def any_of(*gates: nodes.Node) -> nodes.Node:
    """A gate that rejects where any of these does."""
    return affine(nodes.Step(nodes.Concat(gates)), np.ones((len(gates), 1)), -0.5)


def gated_labeller(model: Any, own: ModelLabeller, inner: ModelLabeller) -> GatedLabeller:
    *steps, guard = stages(model)
    accepts, passes = partial(_through, steps, guard.accepts), Decoder((True,), reject_label=False)
    gate = ModelLabeller(accepts, own.feed, passes, own.thread_safe, own.widest)
    return GatedLabeller(
        own.predict, own.feed, own.decoder, inner.thread_safe, own.widest, gate=gate, inner=inner
    )


def with_compiled_gates(
    model: Any, own: ModelLabeller, grid: Grid, cells: np.ndarray, notes: list[str]
) -> ModelLabeller:
    """A black box's labeller, with its gates compiled if it has any that compile. They are checked at these cells."""
    if not is_guarded(model) or len(grid.axes) > MOST_BOXED_FEATURES:
        return own
    labeller, tracer = gated_labeller(model, own, behind_gates(model, own)[1]), AxisTracer(grid)
    try:
        graph, features = tracer.joined(nodes.Graph(against_zero(gate_of(model, own, tracer)), 1))
        if obstacle(graph, features):
            return own
        checks.check_graph(graph, features, labeller.gate, cells)
    except NotLowered:
        return own
    notes.append("Its gates are compiled, so it is asked only about the cells that they accept.")
    return replace(labeller, compiled=(graph, features))


def inner_fingerprint(model: Any, own: ModelLabeller, probes: np.ndarray, with_source: bool = True) -> str:
    """The fingerprint of a guard's model, which the guard's labels hide by rejecting nearly all cells."""
    if not is_guarded(model):
        return ""
    inner, labeller = behind_gates(model, own)
    labels = deterministic_labels(labeller, probes) if with_source else labeller.label_cells(probes)
    return f"{stages(model)[-1].level!r} {fingerprint(inner, labels, with_source)}"


def _through(steps: list[Any], last: Any, rows: Any) -> Any:
    for step in steps:
        rows = call(step.transform, rows)
    return last(rows)
