"""The subject of a scan: a user's model, checked, joined to a grid, and lowered if it can be."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core import hardware
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.base import BlackBoxEngine, Engine
from edcap_dist.engines.compiled.engine import CompiledEngine, device_named
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.faults import KernelFault, KernelId
from edcap_dist.lowering import guarded
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.calling.adapters import own_labeller
from edcap_dist.lowering.calling.black_box import fingerprint, refuse_hidden_nan, steady_labels
from edcap_dist.lowering.calling.inputs import feed_for
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network
from edcap_dist.lowering.calling.library import is_all_library_code
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.lower import Lowered, lower, wrapped

PROBE_CELLS = 1024
_CHECKED_ROWS = 512


@dataclass(frozen=True)
class PreparedModel:
    """Everything a worker needs, and all that travels to one."""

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

    def engine(self, on_gpu: bool) -> Engine:
        device = hardware.current_gpu() if on_gpu else "cpu"
        if self.lowered is None:
            return BlackBoxEngine(self.labeller.on(device), device.partition(":")[0])
        graph, features = self.lowered.graph, self.lowered.features
        return CompiledEngine(
            graph, features, self.labeller, device_named(device), self.row_cells, self.faulty
        )

    def without(self, fault: KernelFault) -> "PreparedModel":
        """The subject for another try, by the next slower way. Past the last dense kernel, that is another engine."""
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
    model: Any, grid: Grid, table: pd.DataFrame | None, y: Any, options: ScanOptions
) -> tuple[PreparedModel, ModelLabeller]:
    """The subject, and a labeller that speaks in the user's labels and takes the user's rows."""
    try:
        return _prepare(wrapped(model, options.input_shape), grid, table, y, options)
    except RunError as error:
        # A model that fails on its first cells does not fit this data.
        raise InputError(f"{error} (given {len(grid.axes)} features)") from error.__cause__


def _prepare(
    model: Any, grid: Grid, table: pd.DataFrame | None, y: Any, options: ScanOptions
) -> tuple[PreparedModel, ModelLabeller]:
    probes, network = grid.sample(PROBE_CELLS), isinstance(model, Network)
    own = own_labeller(model, feed_for(model, grid, table), probes, y, options)
    notes = _notes_on(own.decoder)
    cells = np.vstack([probes, row_cells := _cells_of(table, grid)])
    if options.engine == "auto":
        try:
            lowered, reference = lower(model, own, grid, cells)
        except NotLowered as reason:
            notes.append(f"The model runs as a black box, because {reason}.")
            own = guarded.screened(model, own, grid, cells, notes)
        else:
            identity = _identity(lowered.graph.fingerprint + lowered.features.fingerprint, options)
            prepared = PreparedModel(
                grid, reference, lowered, identity, True, tuple(notes), identity, row_cells
            )
            return prepared, reference if network else own
    labels = steady_labels(own, probes)
    shown = fingerprint(model, np.append(labels, own.label_cells(row_cells)), with_source=False)
    identity = _identity(shown + guarded.hidden_identity(model, own, probes, with_source=False), options)
    by_source = _identity(fingerprint(model, labels) + guarded.hidden_identity(model, own, probes), options)
    if is_all_library_code(model):
        refuse_hidden_nan(model, own.feed.at(probes))
    if not network:
        own.fit_batch_to_call(probes)
    if network and model.rounds:
        notes.append(
            "The model rounds to less than float64, so a cell near a tie may differ on other hardware."
        )
    return PreparedModel(
        grid, own, None, identity, network and model.can_use_gpu, tuple(notes), by_source
    ), own


def _cells_of(table: pd.DataFrame | None, grid: Grid) -> np.ndarray:
    """Those of some of the rows. Random cells can all miss a small region."""
    if table is None:
        return grid.sample(0)
    cells = grid.locate(table.iloc[:: -(-len(table) // _CHECKED_ROWS)])
    return cells[(cells >= 0).all(axis=1)]


def _identity(model_fingerprint: str, options: ScanOptions) -> str:
    return hashlib.sha256(
        repr((model_fingerprint, options.threshold, options.confidence)).encode()
    ).hexdigest()


def _notes_on(decoder: Decoder) -> list[str]:
    if decoder.confidence is None:
        return []
    reading = ", with its scores read as logits" if decoder.logits else ""
    return [
        f"A cell is rejected where the model's largest probability is below {decoder.confidence}{reading}."
    ]
