"""Turns what a model returns, labels or scores, into label indices, and rejects by confidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import in_order, listed, plain
from edcap_dist.engines.base import MOST_CLASSES

_FEW_SCORES = 8
# Probabilities in half precision sum to 1 within this.
_ROUNDING = 5e-3


class Answers(NamedTuple):
    """Both the labels and the scores of a model whose label need not be its likeliest class, such as an SVC."""

    labels: Any
    scores: Any


@dataclass(frozen=True)
class Decoder:
    """What a model's answers mean. The classes have the indices 0, 1, ..., and "rejected" the next."""

    outputs: tuple[Any, ...]  # the label of each score, in order; the reject label may be one of them
    reject_label: Any = None
    threshold: float | None = None
    confidence: float | None = None
    logits: bool = False  # whether the scores need a softmax before they are compared with the confidence
    numbered: bool = False  # whether the model gives 0, 1, ... in place of the outputs' labels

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
    def _index_of_answer(self) -> dict[Any, int]:
        if not self.numbered:
            return self.index_of
        return self.index_of | {number: self.index_of[label] for number, label in enumerate(self.outputs)}

    @cached_property
    def score_labels(self) -> np.ndarray:
        """The label index that each score stands for. Below a threshold, a single class is rejected."""
        indices = [self.index_of[label] for label in self.outputs]
        is_one_class = self.threshold is not None and len(indices) == 1
        return np.array([len(self.classes), *indices] if is_one_class else indices)

    @property
    def is_argmax(self) -> bool:
        return self.threshold is None and self.confidence is None

    def decode(self, returned: Any, rows: int) -> np.ndarray:
        chosen, scores = returned if isinstance(returned, Answers) else (returned, returned)
        labels = self._choose(chosen, rows)
        if self.confidence is not None:
            below = _is_below_confidence(self._scores(scores, rows), self.logits, self.confidence)
            labels[below] = len(self.classes)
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
            return self._looked_up(values.ravel(), self._index_of_answer, "The model predicted")
        scores = self._scores(values, rows)
        if self.threshold is None:
            return self.score_labels.take(_first_largest(scores))
        return self.score_labels.take(scores[:, 0] > np.float64(self.threshold))

    def _scores(self, returned: Any, rows: int) -> np.ndarray:
        scores = np.asarray(returned).reshape(rows, -1)
        self.check_width(scores.shape[1])
        if scores.dtype.kind not in "biuf" or np.isnan(scores).any():
            raise InputError("The model returned a score that is NaN, or not a number at all.")
        return scores

    def index(self, labels: np.ndarray, source: str) -> np.ndarray:
        """The indices of rows' labels."""
        return self._looked_up(labels, self.index_of_row, source)

    @cached_property
    def index_of_row(self) -> dict[Any, int]:
        """A numbered class goes by its number too, unless some name is one."""
        is_clear = self.index_of.keys().isdisjoint(range(len(self.outputs)))
        return self._index_of_answer if is_clear else self.index_of

    def _looked_up(self, labels: np.ndarray, index_of: dict[Any, int], source: str) -> np.ndarray:
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
        for label in map(plain, distinct):
            if label not in index_of:
                shown = listed([repr(each) for each in self.classes])
                raise InputError(
                    f"{source} {label!r}, which is not one of the classes ({shown}). "
                    "If it means 'no class', give it as reject_label; "
                    "to list the classes, or to name numbered ones, give classes."
                )
        return np.array([index_of[plain(label)] for label in distinct], np.int64).take(codes)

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


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run of equal values."""
    changes = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:-1])
    edges = np.flatnonzero(changes)
    return values[edges[:-1]], np.diff(edges)


def _first_largest(scores: np.ndarray) -> np.ndarray:
    """Each row's argmax. numpy's own pays for each row, which for a few scores costs as much as a small network."""
    if scores.shape[1] > _FEW_SCORES:
        return scores.argmax(axis=1)
    columns = np.ascontiguousarray(scores.T)
    largest = columns.max(axis=0)
    behind, winners = np.ones(len(scores), bool), np.zeros(len(scores), np.uint8)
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
    classes = [label for label in seen if label != reject_label]
    if values.dtype.kind in "iu" and all(0 <= label < MOST_CLASSES for label in classes):
        return list(range(max(classes, default=0) + 1))
    return seen


def answers(predict: Callable[[Any], Any], score: Callable[[Any], Any], points: Any) -> Answers:
    # A step with copy=False writes into what it is given.
    return Answers(predict(points.copy()), score(points))


def are_logits(scores: np.ndarray, threshold: float | None) -> bool:
    """Whether a sample of `(n, outputs)` scores needs a softmax. Logarithms of probabilities do."""
    if scores.dtype.kind != "f" or (threshold is None and scores.shape[1] == 1):
        raise InputError("confidence needs probabilities or logits, but the model gives labels alone.")
    if threshold is not None:
        return not (0 < threshold < 1 and _are_probabilities(scores))
    if _in_unit_range(scores) and not _are_probabilities(scores):
        raise InputError(
            "The model's scores lie between 0 and 1 but do not sum to 1, so confidence cannot tell whether "
            "they are probabilities or logits. End the model with a softmax, or divide them by their sum."
        )
    return not _in_unit_range(scores)


def _is_below_confidence(scores: np.ndarray, logits: bool, confidence: float) -> np.ndarray:
    """Which rows of the `(n, outputs)` scores are rejected. One output stands for the second of two classes."""
    if logits:
        from scipy.special import expit, softmax  # It takes a tenth of a second to import.

        finite = np.nan_to_num(scores.astype(np.float64), posinf=1e300, neginf=-1e300)
        scores = expit(finite) if scores.shape[1] == 1 else softmax(finite, axis=1)
    elif not _are_probabilities(scores):
        raise InputError("The model's scores were probabilities at the first cells, but are not at others.")
    return (np.maximum(scores, 1 - scores) if scores.shape[1] == 1 else scores).max(axis=1) < confidence


def _in_unit_range(scores: np.ndarray) -> bool:
    return bool(scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING)


def _are_probabilities(scores: np.ndarray) -> bool:
    return _in_unit_range(scores) and (scores.shape[1] == 1 or abs(scores.sum(axis=1) - 1).max() <= _ROUNDING)
