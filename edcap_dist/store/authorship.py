"""Which model a store's results are of, and how far that is certain."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from edcap_dist.graph import members, nodes
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.calling.state import State
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store.inputs import ReportInputs

_EXERCISING_CELLS, _MOST_CHANGING_PARTS = 64, 256
_UNVERIFIED = (
    "These figures were not verified: an earlier version of edcap-dist stored them, and its kernels gave some models"
    " wrong labels. Run the same call again with the model, which checks the store and replaces what is wrong."
)


class ModelRecord(msgspec.Struct, frozen=True):
    """A store has one only if its kernels were verified at run time, or its results have been checked since."""

    fingerprint: str
    state: str | None = None  # of a black box
    changing: tuple[str, ...] = ()  # the parts that its state leaves out, such as counters and caches


class Match(Enum):
    SAME = auto()
    LIKELY = auto()  # nothing speaks against it, but not all can be seen
    DOUBTFUL = auto()  # only the labels can tell
    OTHER = auto()


class Author:
    """The model at hand, to compare with the one that a store records."""

    def __init__(self, prepared: PreparedModel, inputs: ReportInputs) -> None:
        self._prepared, self._training = prepared, inputs.training

    @cached_property
    def record(self) -> ModelRecord:
        if self._prepared.lowered is not None:
            return ModelRecord(self._prepared.fingerprint)
        state, changing = self._observed
        return ModelRecord(self._prepared.fingerprint, state.digest(changing), changing)

    def match(self, stored: ModelRecord | None, source_fingerprint: str) -> Match:
        lowered = self._prepared.lowered
        if stored is None:
            is_same_graph = lowered and source_fingerprint == self._prepared.source_fingerprint
            return (
                Match.LIKELY
                if lowered and is_same_graph and not _was_misread(lowered.graph)
                else Match.DOUBTFUL
            )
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
        """The model has run by now, so what it loads on first use is there. New cells show what it keeps changing."""
        labeller, cells = self._prepared.labeller, self._prepared.grid.sample(_EXERCISING_CELLS, seed=1)
        before = State(labeller.predict)
        # A guard asks the model inside it only near the rows.
        labeller.label_cells(
            np.vstack([cells, self._training.indices[: len(cells)]]) if self._training else cells
        )
        after = State(labeller.predict)
        return after, tuple(after.changed_since(before)[:_MOST_CHANGING_PARTS])


def record_in(context: dict[str, Any]) -> ModelRecord | None:
    return msgspec.convert(context.get("verified_model"), ModelRecord | None)


def with_record(context: dict[str, Any], record: ModelRecord | None) -> dict[str, Any]:
    return context | {"verified_model": msgspec.to_builtins(record)}


def noted_if_unverified(
    inputs: ReportInputs, record: ModelRecord | None, engines: Iterable[str]
) -> ReportInputs:
    """For a report without the model. Only a note tells that a black box's gates were compiled."""
    if record is None and any("compiled" in text for text in (*engines, *inputs.notes)):
        return replace(inputs, notes=(*inputs.notes, _UNVERIFIED))
    return inputs


def _was_misread(graph: nodes.Graph) -> bool:
    """Whether look-alike members share a node with arrays, which unverified kernels could read past the end of."""
    runs = (run for node in graph.nodes if len(node.sources) > 1 for run in members.lookalikes(node.sources))
    shared = (node for run in runs if len(run) > 1 for node in nodes.walk(run[0]))
    return any(isinstance(node, Forest | nodes.Distances | nodes.Nearest) for node in shared)
