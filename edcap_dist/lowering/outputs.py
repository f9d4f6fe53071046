"""Turns what a model returns, labels or scores, into label indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import in_order, listed, plain
from edcap_dist.engines.base import MOST_CLASSES
from edcap_dist.graph import nodes
from edcap_dist.lowering.confidence import Answers, is_doubtful
from edcap_dist.lowering.heads import affine

_FEW_SCORES = 8


@dataclass(frozen=True)
class Decoder:
    outputs: tuple[Any, ...]  # the label of each score, in order; the reject label may be one of them
    reject_label: Any = None
    threshold: float | None = None
    confidence: float | None = None
    logits: bool = False  # whether the scores need a softmax before they are compared with the confidence

    def __post_init__(self) -> None:
        if not 0 < len(self.classes) <= MOST_CLASSES:
            raise InputError(
                f"There are {len(self.classes):,} classes; a scan takes from 1 to {MOST_CLASSES:,}."
            )
        if len(set(self.outputs)) < len(self.outputs):
            raise InputError(f"The classes repeat a label: {list(self.outputs)}.")

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return tuple(label for label in self.outputs if label != self.reject_label)

    @cached_property
    def index_of(self) -> dict[Any, int]:
        rejecting = {} if self.reject_label is None else {self.reject_label: len(self.classes)}
        return {label: index for index, label in enumerate(self.classes)} | rejecting

    @cached_property
    def score_labels(self) -> np.ndarray:
        """The label index that each score stands for. Below a threshold, a single class is rejected."""
        indices = [self.index_of[label] for label in self.outputs]
        return np.array(
            [len(self.classes), *indices] if self.threshold is not None and len(indices) == 1 else indices
        )

    @property
    def is_argmax(self) -> bool:
        return self.threshold is None and self.confidence is None

    def decode(self, returned: Any, rows: int) -> np.ndarray:
        chosen, scores = returned if isinstance(returned, Answers) else (returned, returned)
        labels = self._choose(chosen, rows)
        if self.confidence is not None:
            labels[is_doubtful(self._scores(scores, rows), self.logits, self.confidence)] = len(self.classes)
        return labels

    def decode_runs(self, returned: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The label and the length of each run of rows that agree.

        Neighbouring cells mostly do, and a fast model takes less time than looking each one up would.
        """
        shape = returned.shape if isinstance(returned, np.ndarray) else None
        if shape in ((rows,), (rows, 1)):
            answers, lengths = _runs(np.ravel(returned))
            return self.decode(answers, len(answers)), lengths
        if self.is_argmax and shape == (rows, len(self.outputs)):
            winners, lengths = _runs(_first_largest(self._scores(returned, rows)))
            return self.score_labels.take(winners), lengths
        return _runs(self.decode(returned, rows))

    def _choose(self, returned: Any, rows: int) -> np.ndarray:
        values = np.asarray(returned)
        if values.ndim not in (1, 2) or len(values) != rows:
            raise InputError(
                f"Given {rows} rows, the model returned shape {values.shape}: not a label or scores a row."
            )
        if self.threshold is None and values.size == rows:
            return self.index(values.ravel(), "The model predicted")
        scores = self._scores(values, rows)
        winners = (
            _first_largest(scores) if self.threshold is None else scores[:, 0] > np.float64(self.threshold)
        )
        return self.score_labels.take(winners)

    def _scores(self, returned: Any, rows: int) -> np.ndarray:
        scores = np.asarray(returned).reshape(rows, -1)
        self.check_width(scores.shape[1])
        if scores.dtype.kind not in "biuf" or np.isnan(scores).any():
            raise InputError("The model returned a score that is NaN, or not a number at all.")
        return scores

    def index(self, labels: np.ndarray, source: str) -> np.ndarray:
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
        for label in map(plain, distinct):
            if label not in self.index_of:
                shown = listed([repr(each) for each in self.classes])
                raise InputError(
                    f"{source} {label!r}, which is not one of the classes ({shown}). "
                    "If it means 'no class', give it as reject_label; to list the classes, give classes."
                )
        return np.array([self.index_of[plain(label)] for label in distinct], np.int64).take(codes)

    def check_width(self, width: int) -> None:
        if self.threshold is None and width == 1:
            raise InputError(
                "The model has a single output. Give threshold: 0.5 for a probability, 0 for a logit."
            )
        if self.threshold is not None and (width != 1 or len(self.outputs) > 2):
            raise InputError(
                f"threshold is for a single output and one or two classes, not {width} and {len(self.outputs)}."
            )
        if self.threshold is None and width != len(self.outputs):
            raise InputError(
                f"The model gives {width} scores, but there are {len(self.outputs)} classes. "
                "Give classes, with a label for each score."
            )

    def graph(self, scores: nodes.Node) -> nodes.Graph:
        """The graph that picks among these scores."""
        if self.threshold is not None:
            scores = nodes.Concat((nodes.Constant(np.array([self.threshold], np.float64)), scores))
        if np.any(np.diff(self.score_labels) < 0):
            # Choosing before "reject" moves last leaves exact ties as the model breaks them.
            scores = affine(nodes.Vote(scores), np.eye(scores.width)[self.score_labels])
        return nodes.Graph(scores, len(self.classes))


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run of equal values."""
    changes = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:-1])
    edges = np.flatnonzero(changes)
    return values[edges[:-1]], np.diff(edges)


def _first_largest(scores: np.ndarray) -> np.ndarray:
    """numpy's argmax pays for each row, which for a few scores is as much as a small network costs."""
    if scores.shape[1] > _FEW_SCORES:
        return scores.argmax(axis=1)
    columns = np.ascontiguousarray(scores.T)
    largest, behind, winners = (
        columns.max(axis=0),
        np.ones(len(scores), bool),
        np.zeros(len(scores), np.uint8),
    )
    for column in columns[:-1]:
        behind &= column != largest
        winners += behind
    return winners


def guess_outputs(
    returned: Any, y: Sequence[Any] | None, reject_label: Any, threshold: float | None
) -> list[Any]:
    """The labels of a model that does not state them, from the data or else from a sample of its answers."""
    values = np.asarray(returned)
    scores = values.shape[1] if values.ndim == 2 and values.shape[1] > 1 else 0
    if y is not None:
        labels = in_order(y)
        spare_score = scores == len(labels) + 1 and reject_label is not None and reject_label not in labels
        return [*labels, reject_label] if spare_score else labels
    if scores or threshold is not None:
        return list(range(scores or 2))
    if values.dtype.kind == "b":
        return [False, True]
    seen = in_order(values.ravel())
    if values.dtype.kind == "f" and not all(label.is_integer() for label in seen):
        raise InputError("The model returns fractions, not labels. If they are scores, give threshold.")
    if values.dtype.kind in "iu" and all(
        0 <= label < MOST_CLASSES for label in seen if label != reject_label
    ):
        return list(range(max([0, *(label for label in seen if label != reject_label)]) + 1))
    return seen
