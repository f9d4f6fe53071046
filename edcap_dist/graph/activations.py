"""Elementwise functions. A new activation is one row here and one in each lowering that knows it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, log2
from typing import Any

import numpy as np

LOG2_E = log2(e)
_LOGISTIC_BEND = 0.09623 / LOG2_E**2


@dataclass(frozen=True)
class Function:
    """Each callable takes the node's `arguments` last."""

    exact: Callable[..., np.ndarray]
    # The same function of one `engines.kernel.vectors.Vector`.
    traced: Callable[..., Any]
    steepest: Callable[..., float] = lambda *_: 1.0
    # Bound on the traced form's error, in unit roundoffs of max(1, |result|).
    roundoffs: float = 0.0
    # Where the function stops falling and starts to rise, if it is not monotone.
    lowest_at: float | None = None
    # For pruning: the largest |second derivative|, and each place where the slope jumps.
    bend: Callable[..., float] = lambda *_: 0.0
    kinks: Callable[..., tuple[float, ...]] = lambda *_: ()
    # (a, b, c) where the function is b * logistic2(a * x) + c; kernels fold them into the weights.
    as_logistic2: tuple[float, float, float] | None = None


def _logistic2(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp2(np.minimum(x, 1000)))


def _scaled_logistic2(exact: Callable[..., np.ndarray], a: float, b: float, c: float) -> Function:
    return Function(
        exact,
        lambda x: (x * a).logistic2() * b + c,
        lambda: abs(a * b) / (4 * LOG2_E),
        roundoffs=8 * abs(b),
        bend=lambda: _LOGISTIC_BEND * a * a * abs(b),
        as_logistic2=(a, b, c),
    )


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return _logistic2(-LOG2_E * x)


ACTIVATIONS = {
    "logistic2": Function(
        _logistic2,
        lambda x: x.logistic2(),
        lambda: 1 / (4 * LOG2_E),
        roundoffs=6,
        bend=lambda: _LOGISTIC_BEND,
    ),
    "sigmoid": _scaled_logistic2(_sigmoid, -LOG2_E, 1, 0),
    "tanh": _scaled_logistic2(np.tanh, -2 * LOG2_E, 2, -1),
    "relu": Function(lambda x: np.maximum(x, 0), lambda x: x.maximum(0), kinks=lambda: (0.0,)),
    "clip": Function(
        np.clip,
        lambda x, low, high: x.maximum(low).minimum(high),
        roundoffs=1,
        kinks=lambda low, high: (low, high),
    ),
    "leaky_relu": Function(
        lambda x, slope: np.maximum(x, 0) + np.minimum(x, 0) * slope,
        lambda x, slope: x.maximum(0) + x.minimum(0) * slope,
        lambda slope: max(1, abs(slope)),
        roundoffs=2,
        lowest_at=0.0,
        kinks=lambda _: (0.0,),
    ),
    "elu": Function(
        lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
        lambda x: x.maximum(0) + ((x.minimum(0) * LOG2_E).exp2() - 1),
        roundoffs=10,
        bend=lambda: 1.0,
    ),
    "silu": Function(
        lambda x: x * _sigmoid(x),
        lambda x: x.maximum(-60) * (x * -LOG2_E).logistic2(),
        lambda: 1.1,
        roundoffs=12,
        bend=lambda: 0.5,
        lowest_at=-1.2784645427610738,
    ),
}
