"""The layers that torch and ONNX share, on traced tensors, and the check of a finished trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edcap_dist.graph import nodes, reference
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks import basics, tensors
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.blocks.tensors import (
    Axes,
    LogSoftmax,
    Tensor,
    add,
    apply,
    multiply,
    numbers,
    rescale,
)

# Exporters write the largest float32 for a missing limit.
_NO_LIMIT = 1e38
_ROUNDOFF = 1e-15

_LEAST_SHARE_OF_SAME_LABELS = 0.99


def dense(x: Any, weights: Any, bias: Any, product_factor: float = 1, bias_factor: float = 1) -> Tensor:
    product = multiply(tensors.matmul(x, weights), product_factor)
    return product if bias is None else add(product, multiply(bias, bias_factor))


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Tensor:
    """Batch norm with stored statistics, which like the weights have one entry for each position on axis 1."""
    normalised = rescale(np.moveaxis(x, 1, -1), mean, 1 / np.sqrt(numbers(variance) + epsilon))
    return np.moveaxis(_weighted(normalised, weight, bias), -1, 1)


def layer_norm(x: Tensor, axes: Axes, weight: Any, bias: Any, epsilon: float) -> Tensor:
    def normalise(row: nodes.Node) -> nodes.Node:
        # As a matrix, the centring folds into the layer before it.
        centred = basics.affine(row, np.eye(row.width) - 1 / row.width)
        return basics.scaled(nodes.Normalise(centred, row.width * epsilon), np.sqrt(row.width))

    return _weighted(tensors.along(x, axes, normalise), weight, bias)


def _weighted(x: Tensor, weight: Any, bias: Any) -> Tensor:
    return add(multiply(x, 1 if weight is None else weight), 0 if bias is None else bias)


def softmax(x: Tensor, axes: Axes, logarithm: bool = False) -> Tensor:
    return tensors.along(x, axes, LogSoftmax if logarithm else nodes.Softmax)


def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = (None if end is None or (abs(numbers(end)) > _NO_LIMIT).all() else end for end in (low, high))
    if low is not None and high is not None and np.size(low) == np.size(high) == 1:
        return apply(x, "clip", numbers(low).item(), numbers(high).item())
    x = x if low is None else tensors.maximum(x, low)
    return x if high is None else tensors.minimum(x, high)


def leaky_relu(x: Tensor, slope: Any) -> Tensor:
    slopes = np.unique(numbers(slope))
    if len(slopes) == 1:
        return apply(x, "leaky_relu", slopes[0])
    return add(multiply(x, slope), multiply(apply(x, "relu"), 1 - numbers(slope)))


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """`scale * x` above 0, and `scale * alpha * (exp(input_scale * x) - 1)` below."""
    tensors.require(input_scale > 0)
    curve = multiply(apply(multiply(x, input_scale), "elu"), scale * alpha)
    missing_slope = scale * (1 - alpha * input_scale)
    return curve if abs(missing_slope) < _ROUNDOFF else add(curve, multiply(apply(x, "relu"), missing_slope))


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


def softplus(x: Tensor, beta: float = 1) -> Tensor:
    return multiply(apply(multiply(x, beta), "softplus"), 1 / beta)


def hardsigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    return clip(add(multiply(x, slope), offset), 0, 1)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return apply(x, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


# Operations that the two libraries name alike but for capitals, and that have no settings. Each library's own
# table has the rules that read settings.
COMMON: dict[str, Callable[..., Tensor]] = {
    **{name: partial(apply, function=name) for name in ACTIVATIONS},
    "abs": lambda x: leaky_relu(x, -1),
    "neg": tensors.negative,
    "pow": tensors.power,
    "add": add,
    "sub": tensors.subtract,
    "mul": multiply,
    "div": tensors.divide,
}


def check_trace(scores: nodes.Node, points: np.ndarray, own: np.ndarray, precision: np.dtype) -> None:
    """Compares a trace with the runtime's `own` `(n, outputs)` scores, or the `(n,)` positions that it chose."""
    with np.errstate(all="ignore"):
        traced = reference.evaluate(points, scores)[0]
        if own.ndim == 1:
            gap = traced.max(axis=1) - traced[np.arange(len(own)), own]
        elif own.shape == traced.shape:
            gap = abs(traced - (np.exp(own) if isinstance(scores, LogSoftmax) else own)).max(axis=1)
        else:
            raise NotLowered("it does not give one row of scores for each point")
        agree = gap <= 4 * np.sqrt(np.finfo(precision).eps) * abs(traced).max()
    # Rounding excuses only a few labels, but for a forest's, whose ties the runtime itself will settle.
    if own.ndim == 1 and not any(isinstance(node, Forest) for node in nodes.walk(scores)):
        same = traced.argmax(axis=1) == own
        agree &= same | (same.mean() >= _LEAST_SHARE_OF_SAME_LABELS)
    if not agree.all():
        raise NotLowered(f"its graph disagreed with it at {points[~agree][0].tolist()}")
