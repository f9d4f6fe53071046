"""The prepared model: a user's model, checked, joined to a grid, and lowered if it can be."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core import hardware
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.values import listed, quoted
from edcap_dist.engines.base import BlackBoxEngine, Engine
from edcap_dist.engines.compiled.engine import CompiledEngine, device_named
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.faults import KernelFault, KernelId
from edcap_dist.lowering import guarded
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.calling import missing
from edcap_dist.lowering.calling.adapters import own_labeller
from edcap_dist.lowering.calling.black_box import deterministic_labels, fingerprint, refuse_hidden_nan
from edcap_dist.lowering.calling.inputs import feed_for
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network
from edcap_dist.lowering.calling.library import finds_own_gpu, is_all_library_code
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.lower import Lowered, lower, wrapped

_PROBE_CELLS, _TRIED_CELLS, _CHECKED_ROWS = 1024, 128, 512
_ROUNDS = "The model rounds to less than float64, so a cell near a tie may differ on other hardware."


@dataclass(frozen=True)
class PreparedModel:
    """A model joined to a grid. It is all that a worker needs, and all that is sent to one."""

    grid: Grid
    labeller: ModelLabeller
    lowered: Lowered | None
    fingerprint: str
    can_use_gpu: bool
    notes: tuple[str, ...]
    # What a store's attributes hold. For a black box it follows the text of the source, comments included.
    source_fingerprint: str
    row_cells: np.ndarray | None = None  # of some rows, near which its kernels are first checked
    faulty: frozenset[KernelId] = frozenset()  # the kernels that have failed a check

    @property
    def black_box(self) -> Any:
        """What gives the labels of a model without a graph. A store examines its state."""
        return self.labeller.predict

    def engine(self, on_gpu: bool) -> Engine:
        device = hardware.current_gpu() if on_gpu else "cpu"
        if self.lowered is None:
            return BlackBoxEngine(self.labeller.on(device), device.partition(":")[0])
        graph, features, target = self.lowered.graph, self.lowered.features, device_named(device)
        return CompiledEngine(graph, features, self.labeller, target, self.row_cells, self.faulty)

    def without(self, fault: KernelFault) -> "PreparedModel":
        """The model for another try without the faulty kernel. After the last dense one, it is a black box."""
        if (kernel := fault.kernel) in self.faulty:
            raise fault
        logging.getLogger(__name__).warning("%s", fault.note)
        prepared = replace(self, faulty=self.faulty | {kernel})
        if isinstance(self.labeller, guarded.GatedLabeller) and self.lowered is None:
            return replace(prepared, labeller=replace(self.labeller, compiled=None))
        if kernel[:2] != (KernelKind.TABLES.value, "float64"):
            return prepared
        return replace(prepared, can_use_gpu=False, lowered=self.lowered if kernel.device == "cuda" else None)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        """The `(n,)` labels at the `(n, axes)` indices, in this process. Many cells get a kernel."""
        try:
            return self.engine(on_gpu=False).label_cells(indices)
        except KernelFault as fault:
            return self.without(fault).label_cells(indices)


def prepare(
    model: Any,
    grid: Grid,
    table: pd.DataFrame | None,
    y: Any,
    options: ScanOptions,
    shares_grid: bool = False,
    own_rounding: bool = False,
) -> tuple[PreparedModel, ModelLabeller]:
    """The prepared model, and a labeller that takes the user's rows and has the user's labels.

    A model that `shares_grid` with others may use only some of its axes. `own_rounding` is as in `lower`.
    """

    def labeller_for(cells: np.ndarray) -> ModelLabeller:
        feed = feed_for(
            model, grid, table, may_skip=shares_grid or (options.cells is None and options.step is None)
        )
        return own_labeller(model, feed, cells, y, options, options.classes)

    probes, has_gaps = missing.with_gaps(grid, grid.sample(_PROBE_CELLS)), any(a.missing for a in grid.axes)
    try:
        model = wrapped(model, options.input_shape)
        own = labeller_for(probes)
        if has_gaps:
            missing.try_cells(model, own, probes[:_TRIED_CELLS])
        return _prepare(model, own, grid, table, probes, options, own_rounding)
    except (InputError, RunError) as error:
        if has_gaps:
            missing.refuse_if_missing_is_the_cause(model, grid, labeller_for)
        if isinstance(error, InputError):
            raise
        # A model that fails on its first cells does not fit this data.
        raise InputError(f"{error} (given {len(grid.axes)} features)") from error.__cause__


def _prepare(
    model: Any,
    own: ModelLabeller,
    grid: Grid,
    table: pd.DataFrame | None,
    probes: np.ndarray,
    options: ScanOptions,
    own_rounding: bool,
) -> tuple[PreparedModel, ModelLabeller]:
    is_network = isinstance(model, Network)
    notes, row_cells = _notes_on(own.decoder), _cells_of(table, grid)
    read = set(own.feed.order)
    if skipped := [name for axis, name in enumerate(grid.names) if axis not in read]:
        notes.append(f"The model does not read {listed(map(quoted, skipped))}, which the grid still has.")
    cells = np.vstack([probes, row_cells])
    if options.engine == "auto":
        try:
            lowered, labeller = lower(model, own, grid, cells, own_rounding)
        except NotLowered as reason:
            notes.append(f"The model runs as a black box, because {reason}.")
            own = guarded.with_compiled_gates(model, own, grid, cells, notes)
        else:
            digest = _with_options(lowered.graph.fingerprint + lowered.features.fingerprint, options)
            prepared = PreparedModel(grid, labeller, lowered, digest, True, tuple(notes), digest, row_cells)
            return prepared, labeller if is_network else own
    by_name, by_source = _fingerprints(model, own, probes, row_cells, options)
    if is_all_library_code(model):
        refuse_hidden_nan(model, own.feed.at(probes))
    if not is_network:
        own.fit_batch_to_call(probes)
    elif model.bits < 64:
        notes.append(_ROUNDS)
    can_use_gpu = model.can_use_gpu if is_network else finds_own_gpu(model)
    return PreparedModel(grid, own, None, by_name, can_use_gpu, tuple(notes), by_source), own


def _fingerprints(
    model: Any, own: ModelLabeller, probes: np.ndarray, row_cells: np.ndarray, options: ScanOptions
) -> tuple[str, str]:
    """A black box's `fingerprint` and `source_fingerprint`."""
    labels = deterministic_labels(own, probes)
    by_name = fingerprint(model, np.append(labels, own.label_cells(row_cells)), with_source=False)
    by_name += guarded.inner_fingerprint(model, own, probes, with_source=False)
    by_source = fingerprint(model, labels) + guarded.inner_fingerprint(model, own, probes)
    return _with_options(by_name, options), _with_options(by_source, options)


def _cells_of(table: pd.DataFrame | None, grid: Grid) -> np.ndarray:
    """The cells of some of the rows. Random cells can all miss a small region."""
    if table is None:
        return grid.sample(0)
    cells = grid.locate(table.iloc[:: math.ceil(len(table) / _CHECKED_ROWS)])
    return cells[(cells >= 0).all(axis=1)]


def _with_options(model_fingerprint: str, options: ScanOptions) -> str:
    """The model's fingerprint, together with the options that change its labels."""
    parts = model_fingerprint, options.threshold, options.confidence
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _notes_on(decoder: Decoder) -> list[str]:
    if decoder.confidence is None:
        return []
    reading = ", with its scores read as logits" if decoder.logits else ""
    return [
        f"A cell is rejected where the model's largest probability is below {decoder.confidence}{reading}."
    ]
