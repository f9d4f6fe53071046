"""Tells whether a store's results are of the model at hand, and how certain that is."""

from enum import Enum, auto
from functools import cached_property

import msgspec
import numpy as np

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.graph import members, nodes
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.calling.state import State
from edcap_dist.lowering.prepared import PreparedModel

_EXERCISING_CELLS, _MOST_CHANGING_PARTS = 64, 256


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
        before = State(labeller.predict)
        # A guard asks the model inside it only near the rows.
        labeller.label_cells(
            np.vstack([cells, self._training.indices[: len(cells)]]) if self._training else cells
        )
        after = State(labeller.predict)
        return after, tuple(after.changed_since(before)[:_MOST_CHANGING_PARTS])


def _was_misread(graph: nodes.Graph) -> bool:
    """Whether look-alike members share a node with arrays, which unverified kernels could read past the end of."""
    runs = (run for node in graph.nodes if len(node.sources) > 1 for run in members.lookalikes(node.sources))
    shared = (node for run in runs if len(run) > 1 for node in nodes.walk(run[0]))
    return any(isinstance(node, Forest | nodes.Distances | nodes.Nearest) for node in shared)
