"""A model joined to a grid: the definition of each cell's label."""

import threading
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
from edcap_dist.lowering.inputs import Feed
from edcap_dist.lowering.outputs import Decoder

# A batch is large enough to hide the cost of a call, and small enough that the model's arrays stay small.
_BATCH_VALUES, _MOST_BATCH_CELLS, _FEWEST_BATCH_CELLS = 1 << 22, 1 << 15, 1 << 9
# A call that takes this long whatever it is given, as a large forest's does, is worth larger batches.
_COSTLY_CALL_SECONDS, _MOST_COSTLY_BATCH_CELLS = 1e-3, 1 << 18
_TURN = threading.RLock()


def call(model: Callable[[Any], Any], points: Any) -> Any:
    try:
        return model(points)
    except EdcapError:
        raise
    except Exception as error:
        raise RunError(f"The model raised {type(error).__name__}: {error}") from error


@dataclass
class ModelLabeller(Labeller):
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


def one_at_a_time(own: ModelLabeller) -> ModelLabeller:
    """The labeller for a kernel's threads to share, whether or not its model may be called from several."""
    if own.thread_safe:
        return own
    return ModelLabeller(partial(_in_turn, own.predict), own.feed, own.decoder, True, own.widest)


def _in_turn(predict: Callable[[Any], Any], points: Any) -> Any:
    with _TURN:
        return predict(points)


# These two stand in for a lowered model, so that a worker needs neither the model nor its library.
def graph_scores(scores: nodes.Node, points: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return reference.evaluate(points, scores)[0]


def graph_labeller(graph: nodes.Graph, feed: Feed) -> ModelLabeller:
    indices = Decoder(tuple(range(graph.classes)), reject_label=graph.classes)
    return ModelLabeller(partial(reference.labels, graph), feed, indices, thread_safe=True)
