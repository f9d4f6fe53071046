"""ONNX's operators on traced tensors. A rule takes the inputs in order, and the attributes by name."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from onnx import TensorProto

from edcap_dist.graph import nodes
from edcap_dist.lowering import layers, tensors
from edcap_dist.lowering.tensors import Tensor, apply, multiply, numbers, require

# These only move the elements of their first input, and Concat those of all.
MOVES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather"}
MOVES |= {"ArrayFeatureExtractor", "Expand", "Tile"}
# These read their input's shape, and nothing of its values.
BLIND = {"Shape", "Size"}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def _gemm(a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, **flags: int) -> Tensor:
    return layers.dense(a.T if flags.get("transA") else a, b.T if flags.get("transB") else b, c, alpha, beta)


def _convolution(x: Tensor, kernels: Any, bias: Any = None, *, group: int = 1, **settings: Any) -> Tensor:
    """A kernel as large as its input, which is how MATLAB writes a dense layer."""
    plain = not any(settings.get("pads", ())) and settings.get("auto_pad", "VALID") in ("VALID", "NOTSET")
    require(plain and group == 1 and kernels.shape[1:] == x.shape[1:])
    result = layers.dense(x.reshape(len(x), -1), kernels.reshape(len(kernels), -1).T, bias)
    return result.reshape(result.shape + (1,) * (x.ndim - 2))


def _batch_norm(x: Tensor, *weights: Any, epsilon: float = 1e-5, training_mode: int = 0, **_: Any) -> Tensor:
    require(not training_mode)
    weight, bias, mean, variance = weights
    return layers.batch_norm(x, weight, bias, mean, variance, epsilon)


def _layer_norm(
    x: Tensor, *weights: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    weight, bias = (*weights, None)[:2]
    return layers.layer_norm(x, range(axis % x.ndim, x.ndim), weight, bias, epsilon)


def _dropout(x: Tensor, _: Any = None, training: Any = False, **__: Any) -> Tensor:
    require(not training)
    return x


def _cast(x: Tensor, *, to: int, **_: Any) -> Tensor:
    require(to in _FLOATS)
    return x


def _reduction(kind: str) -> Callable[..., Tensor]:
    def rule(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        require(not noop_with_empty_axes or (axes is not None and len(axes)))
        return tensors.reduced(kind, x, axes, bool(keepdims))

    return rule


def _normalizer(x: Tensor, *, norm: str) -> Tensor:
    """Probabilities add up to 1 already."""
    require(norm == "L1" and isinstance(tensors.node_of(x), nodes.Softmax))
    return x


def linear_scores(x: Tensor, coefficients: list[float], intercepts: list[float] | None = None) -> Tensor:
    return layers.dense(x, numbers(coefficients).reshape(-1, x.shape[-1]).T, intercepts)


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    require(post_transform in ("NONE", "SOFTMAX", "LOGISTIC"))
    if post_transform == "NONE":
        return scores
    return layers.softmax(scores, -1) if post_transform == "SOFTMAX" else apply(scores, "sigmoid")


# By the operator's name in lower case.
RULES: dict[str, Callable[..., Tensor]] = layers.COMMON | {
    "identity": lambda x: x,
    "cast": _cast,
    "dropout": _dropout,
    "sum": lambda *parts: reduce(tensors.add, parts),
    "mean": lambda *parts: multiply(reduce(tensors.add, parts), 1 / len(parts)),
    "max": lambda *parts: reduce(tensors.maximum, parts),
    "min": lambda *parts: reduce(tensors.minimum, parts),
    "matmul": tensors.matmul,
    "gemm": _gemm,
    "conv": _convolution,
    "reducesum": _reduction("sum"),
    "reducemean": _reduction("mean"),
    "reducel2": _reduction("norm"),
    "batchnormalization": _batch_norm,
    "layernormalization": _layer_norm,
    # Before opset 13 these ran over all later axes at once, which is the same where the axis is the last.
    "softmax": lambda x, axis=-1: layers.softmax(x, axis),
    "logsoftmax": lambda x, axis=-1: layers.softmax(x, axis, logarithm=True),
    "clip": lambda x, min=None, max=None: layers.clip(x, min, max),
    "leakyrelu": lambda x, alpha=0.01: layers.leaky_relu(x, alpha),
    "prelu": layers.leaky_relu,
    "elu": layers.elu,
    "celu": layers.celu,
    "selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: layers.elu(x, alpha, gamma),
    "gelu": layers.gelu,
    "swish": lambda x, alpha=1: multiply(apply(multiply(x, alpha), "silu"), 1 / alpha),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: layers.hardsigmoid(x, alpha, beta),
    "scaler": lambda x, offset=0, scale=1: tensors.rescale(x, offset, scale),
    "normalizer": _normalizer,
    "linearregressor": lambda x, targets=1, post_transform="NONE", **weights: transformed(
        linear_scores(x, **weights), post_transform
    ),
}
