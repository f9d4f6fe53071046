"""Rejection by confidence: a cell has no class where the model's largest probability is below a threshold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes
from edcap_dist.lowering.heads import affine, against_zero, scaled, with_complement

# Probabilities in half precision sum to 1 within this.
_ROUNDING = 5e-3


class Answers(NamedTuple):
    """From a model whose label need not be its likeliest class, such as an SVC."""

    labels: Any
    scores: Any


def answers(predict: Callable[[Any], Any], score: Callable[[Any], Any], points: Any) -> Answers:
    # A step with copy=False writes into what it is given.
    return Answers(predict(points.copy()), score(points))


def are_logits(scores: np.ndarray, threshold: float | None) -> bool:
    """Whether a sample of `(n, outputs)` scores needs a softmax. Logarithms of probabilities do."""
    if threshold is not None:
        return not (0 < threshold < 1 and _are_probabilities(scores))
    if scores.shape[1] == 1:
        raise InputError("confidence needs probabilities or logits, but the model gives labels alone.")
    if _in_unit_range(scores) and not _are_probabilities(scores):
        raise InputError(
            "The model's scores lie between 0 and 1 but do not sum to 1, so confidence cannot tell whether "
            "they are probabilities or logits. End the model with a softmax, or divide them by their sum."
        )
    return not _in_unit_range(scores)


def is_doubtful(scores: np.ndarray, logits: bool, confidence: float) -> np.ndarray:
    """Which rows of the `(n, outputs)` scores are rejected. One output stands for the second of two classes."""
    if logits:
        from scipy.special import expit, softmax  # It takes a tenth of a second to import.

        finite = np.nan_to_num(scores.astype(np.float64), posinf=1e300, neginf=-1e300)
        scores = expit(finite) if scores.shape[1] == 1 else softmax(finite, axis=1)
    elif not _are_probabilities(scores):
        raise InputError("The model's scores were probabilities at the first cells, but are not at others.")
    return (np.maximum(scores, 1 - scores) if scores.shape[1] == 1 else scores).max(axis=1) < confidence


def probabilities_of(scores: nodes.Node, logits: bool) -> nodes.Node:
    if scores.width == 1:
        return nodes.Softmax(against_zero(scores)) if logits else with_complement(scores)
    return nodes.Softmax(scores) if logits else scores


def doubt(probabilities: nodes.Node, confidence: float) -> nodes.Node:
    """A gate: above 0 where every probability is below the confidence."""
    below = nodes.Step(scaled(probabilities, -1, confidence))
    return affine(below, np.ones((below.width, 1)), 0.5 - below.width)


def _in_unit_range(scores: np.ndarray) -> bool:
    return bool(scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING)


def _are_probabilities(scores: np.ndarray) -> bool:
    return _in_unit_range(scores) and (scores.shape[1] == 1 or abs(scores.sum(axis=1) - 1).max() <= _ROUNDING)
