"""What the stored forms of scans and estimates share: the model's identity, and its report inputs as JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.core.grid import NEWEST_FORMAT, Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.graph import members, nodes
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.calling.state import State
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store.base import Store
from edcap_dist.store.changes import PairRecord
from edcap_dist.store.findings import Checks
from edcap_dist.store.inputs import HeldOut, ReportInputs
from edcap_dist.store.locations import Location
from edcap_dist.store.locations.lease import Lease
from edcap_dist.store.manifest import Attributes

_EXERCISING_CELLS, _MOST_CHANGING_PARTS = 64, 256

_UNVERIFIED = (
    "These figures were not verified: an earlier version of edcap-dist stored them, and its kernels gave some models"
    " wrong labels. Run the same call again with the model, which checks the store and replaces what is wrong."
)


class ModelRecord(msgspec.Struct, frozen=True):
    """What a store knows of its model. It has one only if its kernels were verified, or its results checked since."""

    fingerprint: str
    state: str | None = None  # of a black box
    changing: tuple[str, ...] = ()  # the parts that its state leaves out, such as counters and caches


class Match(Enum):
    """How well a model matches a store's record."""

    SAME = auto()
    LIKELY = auto()  # nothing speaks against it, but not all can be seen
    DOUBTFUL = auto()  # only the labels can tell
    OTHER = auto()


class ModelIdentity:
    """The model at hand, to compare with the one that a store records."""

    def __init__(self, prepared: PreparedModel, training: TrainingCells | None) -> None:
        self._prepared, self._training = prepared, training

    @cached_property
    def record(self) -> ModelRecord:
        if self._prepared.lowered is not None:
            return ModelRecord(self._prepared.fingerprint)
        state, changing = self._observed
        return ModelRecord(self._prepared.fingerprint, state.digest(changing), changing)

    def match(self, stored: ModelRecord | None, source_fingerprint: str) -> Match:
        lowered = self._prepared.lowered
        if stored is None:
            if lowered is None or source_fingerprint != self._prepared.source_fingerprint:
                return Match.DOUBTFUL
            return Match.DOUBTFUL if _was_misread(lowered.graph) else Match.LIKELY
        if stored.fingerprint != self._prepared.fingerprint:
            return Match.OTHER
        if lowered is not None:
            return Match.SAME
        state, _ = self._observed
        if state.digest(stored.changing) != stored.state:
            return Match.DOUBTFUL
        # A cache that is full by now no longer shows itself.
        self.record = stored
        return Match.SAME if state.complete else Match.LIKELY

    @cached_property
    def _observed(self) -> tuple[State, tuple[str, ...]]:
        """A black box's state, and the parts of it that labelling new cells changes."""
        labeller, cells = self._prepared.labeller, self._prepared.grid.sample(_EXERCISING_CELLS, seed=1)
        # The model has run by now, so what it loads on first use is there.
        before = State(self._prepared.black_box)
        # A guard asks the model inside it only near the rows.
        labeller.label_cells(
            np.vstack([cells, self._training.indices[: len(cells)]]) if self._training else cells
        )
        after = State(self._prepared.black_box)
        return after, tuple(after.changed_since(before)[:_MOST_CHANGING_PARTS])


def _was_misread(graph: nodes.Graph) -> bool:
    """Whether unverified kernels could get the graph wrong.

    They read past the end of an array that look-alike members share, and left out scores that the gate reads.
    """
    if isinstance(graph.scores, nodes.Concat) and graph.readers[graph.scores]:
        return True
    runs = (run for node in graph.nodes if len(node.sources) > 1 for run in members.lookalikes(node.sources))
    shared = (node for run in runs if len(run) > 1 for node in nodes.walk(run[0]))
    return any(isinstance(node, Forest | nodes.Distances | nodes.Nearest) for node in shared)


@dataclass(frozen=True)
class StoreAccess:
    """What one call wants of a store's folder, and the lease under which it may write there."""

    path: Location
    models: Mapping[str, tuple[PreparedModel, ReportInputs]]
    options: ScanOptions
    several: bool  # whether the folder is one of several models
    dry_run: bool
    lease: Lease | None  # without one, nothing is written

    @property
    def grid_and_rows(self) -> Attributes:
        """The attributes that all the models of a folder have in common."""
        _, inputs = next(iter(self.models.values()))
        return {
            "format_version": NEWEST_FORMAT if inputs.pair else inputs.grid.format_version,
            "grid": inputs.grid.to_records(),
            "data_fingerprint": inputs.data_fingerprint,
        }

    def confirm_lease(self) -> None:
        assert self.lease is not None
        self.lease.confirm()


class PersistentStore(Store):
    """One model's part of a store's folder."""

    path: Location

    def __init__(self, access: StoreAccess, name: str, path: Location) -> None:
        self._prepared, inputs = access.models[name]
        super().__init__(inputs)
        self.path, self._access, self._name = path, access, name
        self._identity = ModelIdentity(self._prepared, inputs.training)
        self._model_attributes = {
            "classes": inputs.classes,
            "reject_label": inputs.reject_label,
            "model_fingerprint": self._prepared.source_fingerprint,
        }

    @property
    def _kept_inputs(self) -> ReportInputs:
        return self.inputs if self._access.options.details else self.inputs.without_rows()


class _Context(msgspec.Struct):
    held_out: HeldOut | None
    notes: tuple[str, ...]
    checks: Checks
    pair: PairRecord | None = None


def context_of(inputs: ReportInputs, record: ModelRecord | None) -> Attributes:
    """A model's context: the small part of its report inputs, and its record, as JSON."""
    context = msgspec.to_builtins(_Context(inputs.held_out, inputs.notes, inputs.checks, inputs.pair))
    return context | {"verified_model": msgspec.to_builtins(record)}


def record_in(context: Attributes) -> ModelRecord | None:
    return msgspec.convert(context.get("verified_model"), ModelRecord | None)


def bare_inputs(attributes: Attributes) -> ReportInputs:
    """What the attributes alone say. A model that is still waiting for its turn has only its parent's."""
    grid, classes = Grid.from_records(attributes["grid"]), tuple(attributes.get("classes", ()))
    reject_label, rows = attributes.get("reject_label"), attributes["data_fingerprint"]
    return ReportInputs(grid, classes, reject_label, None, None, (), data_fingerprint=rows)


def stored_inputs(
    attributes: Attributes, context: Attributes, training: TrainingCells | None
) -> ReportInputs:
    """The report inputs that were stored, without their details. Raises ValueError if they do not fit together."""
    fields: dict[str, Any] = msgspec.structs.asdict(msgspec.convert(context, _Context))
    inputs = replace(bare_inputs(attributes), training=training, **fields)
    inputs.check()
    return inputs


def noted_if_unverified(
    inputs: ReportInputs, record: ModelRecord | None, engines: Iterable[str]
) -> ReportInputs:
    """The inputs of a report without the model. Only a note tells that a black box's gates were compiled."""
    if record is None and any("compiled" in text for text in (*engines, *inputs.notes)):
        return replace(inputs, notes=(*inputs.notes, _UNVERIFIED))
    return inputs
