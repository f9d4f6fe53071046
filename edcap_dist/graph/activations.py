"""Elementwise functions. A new one is a row here, under the name that torch, ONNX or scikit-learn gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import e, erfc, exp, log2, pi, sqrt
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

LOG2_E = log2(e)
_LOGISTIC_CURVATURE = 0.09623 / LOG2_E**2
# Beyond these, the normal distribution's tail and an exponential are within a float64's roundoff of 0.
_NORMAL_END, _EXPONENTIAL_END = 8.5, 41.0
# GELU's tanh form is x * sigmoid(linear * x + cubic * x^3).
_GELU_LINEAR, _GELU_CUBIC = sqrt(8 / pi), 0.044715 * sqrt(8 / pi)


@dataclass(frozen=True)
class Function:
    """An activation, with the facts that bounds need. Each callable takes the node's `arguments` last."""

    exact: Callable[..., np.ndarray]
    # The same function of one `engines.codegen.vectors.Vector`.
    traced: Callable[..., Any]
    steepest: Callable[..., float] = lambda *_: 1.0
    # Bound on the traced form's error, in unit roundoffs of max(1, |result|).
    roundoffs: float = 0.0
    # Where the function stops falling and starts to rise, if it is not monotone.
    lowest_at: float | None = None
    # For pruning: the largest |second derivative|, and each place where the slope jumps.
    curvature: Callable[..., float] = lambda *_: 0.0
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
        curvature=lambda: _LOGISTIC_CURVATURE * a * a * abs(b),
        as_logistic2=(a, b, c),
    )


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return _logistic2(-LOG2_E * x)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return ndtr(x)


@cache
def _interpolant(function: Callable[[float], float], degree: int) -> list[float]:
    """The terms, highest first, of the polynomial that meets the function at Chebyshev's points of [-1, 1]."""
    points = chebyshev.chebpts1(degree + 1)
    return chebyshev.cheb2poly(chebyshev.chebfit(points, list(map(function, points)), degree))[::-1].tolist()


def _approximated(function: Callable[[float], float], u: Any, degrees: dict[int, int]) -> Any:
    """A smooth function of a vector in [-1, 1], as a polynomial of the degree given for the float's width."""
    highest, following, *others = _interpolant(function, degrees[u.program.config.bits])
    total = u.multiply_add(highest, following)
    for term in others:
        total = total.multiply_add(u, term)
    return total


def _shifted_log(u: float) -> float:
    return np.log1p((u + 1) / 2)


def _traced_softplus(x: Any) -> Any:
    u = (abs(x) * -LOG2_E).exp2().multiply_add(2, -1)
    return x.maximum(0) + _approximated(_shifted_log, u, {32: 8, 64: 19})


# The tail divided by its exponential is nearly a polynomial in u = _TAIL_SCALE / (distance + 4) - _TAIL_SHIFT.
_TAIL_SCALE = 2 / (1 / 4 - 1 / (_NORMAL_END + 4))
_TAIL_SHIFT = _TAIL_SCALE / 4 - 1


def _scaled_tail(u: float) -> float:
    distance = _TAIL_SCALE / (u + _TAIL_SHIFT) - 4
    return erfc(distance / sqrt(2)) / 2 * exp(distance**2 / 2)


def _traced_tail(x: Any) -> tuple[Any, Any]:
    """|x| up to _NORMAL_END, and the chance that a standard normal value is above that."""
    distance = abs(x).minimum(_NORMAL_END)
    u = (distance + 4).reciprocal().multiply_add(_TAIL_SCALE, -_TAIL_SHIFT)
    decay = (distance * distance * (-LOG2_E / 2)).exp2(bounded=True)
    return distance, decay * _approximated(_scaled_tail, u, {32: 8, 64: 18})


def _traced_gelu(x: Any) -> Any:
    distance, tail = _traced_tail(x)
    return x.maximum(0) - distance * tail


def _traced_erf(x: Any) -> Any:
    size = _traced_tail(x * sqrt(2))[1].multiply_add(-2, 1)
    return x.compare("<", 0.0).choose(size * -1, size)


def _traced_gelu_tanh(x: Any) -> Any:
    x = x.maximum(-_NORMAL_END)
    near = x.minimum(_NORMAL_END)
    return x * ((near * near).multiply_add(-LOG2_E * _GELU_CUBIC, -LOG2_E * _GELU_LINEAR) * near).logistic2()


def _traced_mish(x: Any) -> Any:
    x = x.maximum(-_EXPONENTIAL_END)
    power = (x.minimum(_EXPONENTIAL_END / 2) * LOG2_E).exp2(bounded=True)
    grown = power * (power + 2)
    return x * (grown * (grown + 2).reciprocal())


ACTIVATIONS = {
    "logistic2": Function(
        _logistic2,
        lambda x: x.logistic2(),
        lambda: 1 / (4 * LOG2_E),
        roundoffs=6,
        curvature=lambda: _LOGISTIC_CURVATURE,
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
        curvature=lambda: 1.0,
    ),
    "silu": Function(
        lambda x: x * _sigmoid(x),
        lambda x: x.maximum(-60) * (x * -LOG2_E).logistic2(),
        lambda: 1.1,
        roundoffs=12,
        curvature=lambda: 0.5,
        lowest_at=-1.2784645427610738,
    ),
    "softplus": Function(lambda x: np.logaddexp(x, 0), _traced_softplus, roundoffs=8, curvature=lambda: 0.25),
    "softsign": Function(
        lambda x: x / (1 + abs(x)),
        lambda x: x * (abs(x) + 1).reciprocal(),
        roundoffs=5,
        curvature=lambda: 2.0,
    ),
    "erf": Function(
        lambda x: 2 * _normal_cdf(x * sqrt(2)) - 1,
        _traced_erf,
        lambda: 1.1284,
        roundoffs=16,
        curvature=lambda: 0.968,
    ),
    "gelu": Function(
        lambda x: x * _normal_cdf(x),
        _traced_gelu,
        lambda: 1.129,
        roundoffs=8,
        lowest_at=-0.7517915246935645,
        curvature=lambda: 0.798,
    ),
    "gelu_tanh": Function(
        lambda x: x * _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)),
        _traced_gelu_tanh,
        lambda: 1.13,
        roundoffs=12,
        lowest_at=-0.7524614220710163,
        curvature=lambda: 0.798,
    ),
    "mish": Function(
        lambda x: x * np.tanh(np.logaddexp(x, 0)),
        _traced_mish,
        lambda: 1.089,
        roundoffs=12,
        lowest_at=-1.1924312145154952,
        curvature=lambda: 0.645,
    ),
    "hardswish": Function(
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        lambda x: x * x.multiply_add(1 / 6, 0.5).maximum(0).minimum(1),
        lambda: 1.5,
        roundoffs=4,
        lowest_at=-1.5,
        curvature=lambda: 1 / 3,
        kinks=lambda: (-3.0, 3.0),
    ),
}
