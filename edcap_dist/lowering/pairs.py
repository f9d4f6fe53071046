"""Two prepared models as one classifier whose labels are pairs.

Two graphs become one. Where either model is a black box, each keeps its own engine, and their labels are joined.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.box import Box
from edcap_dist.core.errors import InputError
from edcap_dist.engines.base import MOST_CLASSES, Engine, Labelled, label_type
from edcap_dist.engines.compiled.engine import obstacle
from edcap_dist.engines.faults import KernelFault
from edcap_dist.graph import nodes, rounding
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.basics import rewired
from edcap_dist.lowering.calling.labellers import ModelLabeller
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.lower import Lowered
from edcap_dist.lowering.prepared import PreparedModel

_MOST_BATCH_CELLS = 1 << 20


@dataclass(frozen=True)
class PairCoding:
    """A pair's index is `old * len(self.new) + new`. None stands for "rejected", and so does a pair of None."""

    old: tuple[Any, ...]
    new: tuple[Any, ...]

    @staticmethod
    def of(*decoders: Decoder) -> "PairCoding":
        def answers(decoder: Decoder) -> tuple[Any, ...]:
            can_reject = decoder.reject_label is not None or len(decoder.classes) == 1
            return decoder.classes + (None,) * can_reject

        coding = PairCoding(*map(answers, decoders))
        if (count := len(coding.old) * len(coding.new)) > MOST_CLASSES:
            raise InputError(
                f"The models have {count:,} pairs of labels; a diff takes up to {MOST_CLASSES:,}."
            )
        return coding

    @cached_property
    def decoder(self) -> Decoder:
        pairs = tuple(product(self.old, self.new))
        return Decoder(pairs, pairs[-1] if pairs[-1] == (None, None) else None)

    def joined(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return old * len(self.new) + new

    def joined_boxes(self, old: Labelled, new: Labelled, keep_labels: bool) -> Labelled:
        assert old.labels is not None and new.labels is not None
        classes = len(self.decoder.classes)
        labels = self.joined(*(each.astype(label_type(classes)) for each in (old.labels, new.labels)))
        return Labelled(np.bincount(labels, minlength=classes + 1), labels if keep_labels else None)


class PairLabeller(ModelLabeller):
    """Asks both models."""

    def __init__(self, coding: PairCoding, old: ModelLabeller, new: ModelLabeller) -> None:
        super().__init__(
            partial(_answers, old.predict, new.predict),
            old.feed,
            coding.decoder,
            old.thread_safe & new.thread_safe,
        )
        self.coding, self.models = coding, (old, new)
        self.batch_cells = min(old.batch_cells, new.batch_cells)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self.coding.joined(*(each.label_cells(indices) for each in self.models))

    def label_rows(self, table: pd.DataFrame) -> np.ndarray:
        return self.coding.joined(*(each.label_rows(table) for each in self.models))

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        old, new = (each.label_box(box, True) for each in self.models)
        return self.coding.joined_boxes(old, new, keep_labels)


def _answers(old: Callable[[Any], Any], new: Callable[[Any], Any], points: Any) -> tuple[Any, Any]:
    return old(points), new(points)


class PairEngine(Engine):
    def __init__(self, coding: PairCoding, old: Engine, new: Engine) -> None:
        self.name = old.name if old.name == new.name else f"{old.name} and {new.name}"
        self.device, self.classes = max(old.device, new.device), len(coding.decoder.classes)
        # A kernel's launch is worth more cells than a black box takes at once.
        self.batch_cells = min(max(old.batch_cells, new.batch_cells), _MOST_BATCH_CELLS)
        self.thread_safe, self._coding, self._both = old.thread_safe and new.thread_safe, coding, (old, new)

    @property
    def compile_seconds(self) -> float:
        return sum(each.compile_seconds for each in self._both)

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        def whole(engine: Engine) -> Labelled:
            counts, labels = zip(
                *(engine.label(part, True) for part, _ in box.slabs(engine.batch_cells)), strict=True
            )
            return Labelled(np.sum(counts, axis=0), np.concatenate(labels))

        old, new = map(whole, self._both)
        return self._coding.joined_boxes(old, new, keep_labels)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._coding.joined(*(each.label_cells(indices) for each in self._both))


@dataclass(frozen=True, kw_only=True)
class PreparedPair(PreparedModel):
    """Without a graph of its own, it runs on the engines of its two models."""

    labeller: PairLabeller
    models: tuple[PreparedModel, ...]

    @property
    def black_box(self) -> Any:
        return [each.black_box for each in self.models if each.lowered is None]

    def engine(self, on_gpu: bool) -> Engine:
        if self.lowered is not None:
            return super().engine(on_gpu)
        return PairEngine(
            self.labeller.coding, *(each.engine(on_gpu and each.can_use_gpu) for each in self.models)
        )

    def without(self, fault: KernelFault) -> PreparedModel:
        """A fault does not say whose kernel it was, so both models do without theirs."""
        if self.lowered is None:
            return pair_of(
                [each.without(fault) for each in self.models], self.labeller.coding, may_join=False
            )
        return super().without(fault)


def pair_of(models: Sequence[PreparedModel], coding: PairCoding, may_join: bool = True) -> PreparedPair:
    old, new = models
    lowered = _joined(old.lowered, new.lowered, coding) if may_join and old.lowered and new.lowered else None
    return PreparedPair(
        grid=old.grid,
        labeller=PairLabeller(coding, old.labeller, new.labeller),
        lowered=lowered,
        fingerprint=_digest(old.fingerprint, new.fingerprint),
        can_use_gpu=old.can_use_gpu and new.can_use_gpu if lowered else old.can_use_gpu or new.can_use_gpu,
        notes=(),
        source_fingerprint=_digest(old.source_fingerprint, new.source_fingerprint),
        row_cells=old.row_cells if new.row_cells is None else new.row_cells,
        models=(old, new),
    )


def _digest(*fingerprints: str) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()


def _joined(old: Lowered, new: Lowered, coding: PairCoding) -> Lowered | None:
    """None where one kernel could not hold both."""
    features = old.features
    if new.features.fingerprint != features.fingerprint:
        features = Features(features.axes + new.features.axes, features.values + new.features.values)
    point = nodes.Input(len(features.axes))
    halves = _reading(old.graph, point, 0), _reading(new.graph, point, point.width - len(new.features.axes))
    pair = nodes.Pair.of(*halves, (len(coding.old), len(coding.new)))
    graph = nodes.Graph(pair, len(coding.decoder.classes), in_float32=any(each.in_float32 for each in halves))
    overflows = graph.in_float32 and rounding.model_bounds(graph, *features.hull) is None
    return None if overflows or obstacle(graph, features) else Lowered(graph, features)


def _reading(graph: nodes.Graph, point: nodes.Input, first: int) -> nodes.Graph:
    """The graph with its features from `first` on. A forest is painted only behind a single slice."""
    moved: dict[nodes.Node, nodes.Node] = {}
    for node in graph.nodes:
        match node:
            case nodes.Input(width):
                moved[node] = point if width == point.width else nodes.Slice(point, first, first + width)
            case nodes.Slice(nodes.Input(), start, stop):
                moved[node] = nodes.Slice(point, first + start, first + stop)
    return rewired(graph, moved)
