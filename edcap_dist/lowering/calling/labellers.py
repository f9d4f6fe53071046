"""Labellers, which give the cells of a grid a model's own labels, and the interface of a network."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from timeit import repeat, timeit
from typing import Any, Self

import numpy as np
import pandas as pd

from edcap_dist.core.box import Box
from edcap_dist.core.errors import EdcapError, RunError
from edcap_dist.engines.base import Labelled, Labeller, label_type
from edcap_dist.graph import nodes, reference
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.outputs import Decoder

# A batch is large enough to hide the cost of a call, and small enough that the model's arrays stay small.
_BATCH_VALUES, _MOST_BATCH_CELLS, _FEWEST_BATCH_CELLS = 1 << 22, 1 << 15, 1 << 9
# A call that takes this long whatever it is given, as a large forest's does, is worth larger batches.
_COSTLY_CALL_SECONDS, _MOST_COSTLY_BATCH_CELLS = 1e-3, 1 << 18
# A GPU batch holds a few tensors of the widest layer at once, and shares the card with other workers.
_SHARE_OF_FREE_MEMORY = 1 / 16
_LEAST_WIDTH, _MOST_GPU_BATCH_CELLS = 64, 1 << 22
_LOCK = threading.RLock()


def call(model: Callable[[Any], Any], points: Any) -> Any:
    """The model's answer. An exception that it raises becomes a `RunError`."""
    try:
        return model(points)
    except EdcapError:
        raise
    except Exception as error:
        raise RunError(f"The model raised {type(error).__name__}: {error}") from error


@dataclass
class ModelLabeller(Labeller):
    """A model with its feed and its decoder. It defines the label of each cell."""

    predict: Callable[[Any], Any]
    feed: Feed
    decoder: Decoder
    thread_safe: bool
    widest: int = 1  # about how many numbers the model holds for each row

    def __post_init__(self) -> None:
        self.classes = len(self.decoder.classes)
        self.batch_cells = self._fitting(_MOST_BATCH_CELLS)

    def fit_batch_to_call(self, cells: np.ndarray) -> None:
        """Enlarge the batch if a call for one cell takes a good part of the time that all these take."""
        fixed = min(repeat(lambda: self.label_cells(cells[:1]), number=1, repeat=2))
        if fixed > _COSTLY_CALL_SECONDS and 2 * fixed > timeit(lambda: self.label_cells(cells), number=1):
            self.batch_cells = self._fitting(_MOST_COSTLY_BATCH_CELLS)

    def odd_batches(self, cells: np.ndarray) -> tuple[int, ...]:
        """The sizes of the batches that the model may treat differently, at cells such as these."""
        return ()

    def on(self, device: str) -> Self:
        """The labeller with its model resident on that device, if it can move."""
        return self

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._in_batches(len(indices), lambda batch: self.feed.at(indices[batch]))

    def label_rows(self, table: pd.DataFrame) -> np.ndarray:
        return self._in_batches(len(table), lambda batch: self.feed.rows(table.iloc[batch]))

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        labels, lengths = self.decoder.decode_runs(call(self.predict, self.feed.within(box)), box.cells)
        kept = labels.astype(label_type(self.classes)).repeat(lengths) if keep_labels else None
        return Labelled(np.bincount(labels, lengths, self.classes + 1).astype(np.int64), kept)

    def _fitting(self, most_cells: int) -> int:
        fitting = _BATCH_VALUES // max(len(self.feed.order), self.classes, self.widest)
        return min(most_cells, max(_FEWEST_BATCH_CELLS, fitting))

    def _in_batches(self, count: int, points: Callable[[slice], Any]) -> np.ndarray:
        batches = (slice(start, start + self.batch_cells) for start in range(0, count, self.batch_cells))
        return np.concatenate([np.empty(0, np.int64), *(self._label(points(batch)) for batch in batches)])

    def _label(self, points: Any) -> np.ndarray:
        return self.decoder.decode(call(self.predict, points), len(points))


def with_lock(own: ModelLabeller) -> ModelLabeller:
    """A labeller that a kernel's threads may share, because they call the model one at a time."""
    if own.thread_safe:
        return own
    return ModelLabeller(partial(_locked, own.predict), own.feed, own.decoder, True, own.widest)


def _locked(predict: Callable[[Any], Any], points: Any) -> Any:
    with _LOCK:
        return predict(points)


# These two stand in for a lowered model, so that a worker needs neither the model nor its library.
def scores_labeller(scores: nodes.Node, feed: Feed, decoder: Decoder) -> ModelLabeller:
    return ModelLabeller(partial(_evaluated, scores), feed, decoder, thread_safe=True)


def graph_labeller(graph: nodes.Graph, feed: Feed) -> ModelLabeller:
    indices = Decoder(tuple(range(graph.classes)), reject_label=graph.classes)
    return ModelLabeller(partial(reference.labels, graph), feed, indices, thread_safe=True)


def _evaluated(scores: nodes.Node, points: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return reference.evaluate(points, scores)[0]


class Network(ABC):
    """A torch or ONNX model: weights, and a runtime that scores points with them.

    It has `classes_`, `n_features_in_` and `feature_names_in_` where its file states them.
    """

    bits: int  # of the narrowest floats that its runtime computes in, once it has a labeller
    can_use_gpu: bool

    @abstractmethod
    def __call__(self, points: Any) -> np.ndarray:
        """The runtime's `(n, outputs)` scores, or its `(n,)` labels."""

    @abstractmethod
    def trace(self, points: np.ndarray, limits: np.ndarray | float = np.inf) -> nodes.Node:
        """The scores as a node, checked against the runtime at the `(n, features)` points.

        Above its limit, a feature stands for a missing value.
        """

    @abstractmethod
    def labeller(self, feed: Feed, decoder: Decoder) -> ModelLabeller:
        """The network as a black box."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the weights."""

    def scoring(self) -> "Network":
        """The same network, giving scores even where it has labels too."""
        return self


@dataclass
class NetworkLabeller(ModelLabeller):
    """The labeller of a network that runs as a black box. Its batches follow the device's free memory."""

    def fit_batch_to(self, device: str, item_bytes: int) -> None:
        import torch

        free_bytes, _ = torch.cuda.mem_get_info(device)
        row_bytes = max(_LEAST_WIDTH, self.widest) * item_bytes
        fitting = int(free_bytes * _SHARE_OF_FREE_MEMORY / row_bytes)
        self.batch_cells = min(_MOST_GPU_BATCH_CELLS, max(1, fitting))

    @abstractmethod
    def is_out_of_memory(self, error: BaseException | None) -> bool: ...

    def within_memory(self, label: Callable[[Box, bool], Labelled], box: Box, keep_labels: bool) -> Labelled:
        """Labels the box in batches, which halve for good whenever memory runs out."""
        while True:
            try:
                parts = [label(batch, keep_labels) for batch, _ in box.slabs(self.batch_cells)]
            except Exception as error:
                if not (self.is_out_of_memory(error) or self.is_out_of_memory(error.__cause__)):
                    raise
                if min(self.batch_cells, box.cells) == 1:
                    raise RunError("The model runs out of memory on a single cell.") from error
                self.batch_cells = min(self.batch_cells, box.cells) // 2
            else:
                kept = [part.labels for part in parts if part.labels is not None]
                counts = np.sum([part.counts for part in parts], axis=0)
                return Labelled(counts, np.concatenate(kept) if kept else None)
