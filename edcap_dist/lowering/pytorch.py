"""Torch modules as graphs: run the module once in float64, and record what it does to its input."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from edcap_dist.graph import nodes
from edcap_dist.lowering.protocol import NotLowered

# These tell a tensor's shape or type, and nothing about its values.
_QUESTIONS = {
    "shape",
    "size",
    "dim",
    "ndim",
    "dtype",
    "device",
    "is_floating_point",
    "is_cuda",
    "requires_grad",
    "__len__",
}
_CASTS = {"float", "double", "to", "type", "type_as"}


def trace(module: torch.nn.Module, points: np.ndarray) -> tuple[nodes.Node, np.ndarray]:
    """The node of the module's scores, and the float64 scores that the module itself gave the points."""
    scores, output = _record(module, points)
    # Noise, or the size of the batch, would be recorded as a constant.
    again, _ = _record(module, points[:7])
    if nodes.Graph(scores, 0).fingerprint != nodes.Graph(again, 0).fingerprint:
        raise NotLowered("it does something else on each call")
    return scores, output


def _record(module: torch.nn.Module, points: np.ndarray) -> tuple[nodes.Node, np.ndarray]:
    x = torch.tensor(points, dtype=torch.float64)
    recorder = _Recorder(x)
    try:
        with torch.no_grad(), recorder:
            output = module(x)
    except NotLowered:
        raise
    except Exception as error:
        raise NotLowered(f"it does not run in float64 ({error})") from error
    scores = recorder.node(output)
    if scores is None:
        raise NotLowered("its output could not be traced")
    # A last softmax never changes which score is largest.
    last_softmax = isinstance(scores, nodes.Softmax) and scores.width > 1
    return scores.sources[0] if last_softmax else scores, output.reshape(len(points), -1).numpy()


class _LogSoftmax(nodes.Softmax):
    """Right as to order only, so nothing may read it."""


class _Recorder(TorchFunctionMode):
    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self._rows = len(x)
        # By memory, so that a change in place shows through every view. Holding the tensor keeps its address.
        self._traced = {x.untyped_storage().data_ptr(): (x, nodes.Input(x.shape[1]))}

    def node(self, value: Any) -> nodes.Node | None:
        known = isinstance(value, torch.Tensor) and self._traced.get(value.untyped_storage().data_ptr())
        return known[1] if known else None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        read = [node for value in tree_leaves((args, kwargs)) if (node := self.node(value))]
        if not read or name in _QUESTIONS:
            return function(*args, **kwargs)
        operation = _ALIASES.get(name, name.strip("_"))
        if name in _CASTS and self.node(args[0]) and function(*args, **kwargs).is_floating_point():
            return args[0]
        if operation not in _RULES or any(isinstance(node, _LogSoftmax) for node in read):
            raise NotLowered(f"torch's {operation} has no compiled form")
        operands, keywords = tree_map(self._operand, (args, kwargs))
        try:
            node = _RULES[operation](*operands, **keywords)
        except (TypeError, ValueError, AttributeError) as error:
            raise NotLowered(f"its use of {operation} has no compiled form") from error
        args, kwargs = tree_map(_promoted, (args, kwargs))
        result = function(*args, **kwargs)
        if result.shape not in ((self._rows, node.width), *([(self._rows,)] if node.width == 1 else [])):
            raise NotLowered(f"its {operation} does not keep one row for each point")
        self._traced[result.untyped_storage().data_ptr()] = result, node  # type: ignore[assignment]
        return result

    def _operand(self, value: Any) -> Any:
        return self.node(value) or (
            value.detach().double().numpy().copy() if isinstance(value, torch.Tensor) else value
        )


def _promoted(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _row(x: nodes.Node, constant: Any) -> np.ndarray:
    return np.broadcast_to(np.asarray(constant, np.float64), (1, x.width))[0].copy()


def _scale(x: Any, factor: Any) -> nodes.Node:
    x, factor = (x, factor) if isinstance(x, nodes.Node) else (factor, x)
    return nodes.Rescale(x, np.zeros(x.width), _row(x, factor))


def _add(x: Any, other: Any) -> nodes.Node:
    x, other = (x, other) if isinstance(x, nodes.Node) else (other, x)
    if isinstance(other, nodes.Node) and other.width == x.width:
        return nodes.Sum((x, other))
    return nodes.Rescale(x, -_row(x, other), np.ones(x.width))


def _subtract(x: Any, other: Any) -> nodes.Node:
    return _add(x, _scale(other, -1) if isinstance(other, nodes.Node) else -other)


def _linear(x: nodes.Node, weight: np.ndarray, bias: np.ndarray | None = None) -> nodes.Node:
    weights = weight.T.reshape(x.width, -1)
    return nodes.Affine(x, weights, np.zeros(weights.shape[1]) + (0 if bias is None else bias))


def _batch_norm(
    x: nodes.Node, mean: Any, variance: Any, *, weight: Any, bias: Any, training: bool, eps: float, **_: Any
) -> nodes.Node:
    _require(not training)
    normalised = nodes.Rescale(x, _row(x, mean), 1 / np.sqrt(_row(x, variance) + eps))
    return _add(_scale(normalised, 1 if weight is None else weight), 0 if bias is None else bias)


def _require(condition: bool) -> Any:
    if not condition:
        raise ValueError


def _activation(name: str) -> Callable[..., nodes.Node]:
    return lambda x, inplace=False: nodes.Activation(x, name)


def _clip(x: nodes.Node, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> nodes.Node:
    return nodes.Activation(x, "clip", (float(min_val), float(max_val)))


def _across(kind: Callable[[Any], nodes.Node]) -> Callable[..., nodes.Node]:
    return lambda x, dim=None, _stacklevel=0, dtype=None: _require(dim in (1, -1, None)) or kind(x)


_ALIASES = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__radd__": "add", "__rmul__": "mul"}
_ALIASES |= {"__truediv__": "div", "__itruediv__": "div", "mm": "matmul", "concat": "cat"}
_RULES: dict[str, Callable[..., nodes.Node]] = {
    "linear": _linear,
    "matmul": lambda x, weights: _linear(x, weights.T),
    "batch_norm": _batch_norm,
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, other: _subtract(other, x),
    "mul": _scale,
    "div": lambda x, divisor: _scale(x, 1 / _row(x, divisor)),
    "neg": lambda x: _scale(x, -1),
    "cat": _across(
        lambda parts: _require(all(isinstance(p, nodes.Node) for p in parts)) or nodes.Concat(tuple(parts))
    ),
    "softmax": _across(nodes.Softmax),
    "log_softmax": _across(_LogSoftmax),
    "dropout": lambda x, p=0.5, training=True, inplace=False: _require(not training) or x,
    "elu": lambda x, alpha=1, inplace=False: _require(alpha == 1) or nodes.Activation(x, "elu"),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: nodes.Activation(
        x, "leaky_relu", (negative_slope,)
    ),
    "hardtanh": _clip,
    "relu6": lambda x, inplace=False: _clip(x, 0, 6),
    **{name: _activation(name) for name in ("relu", "sigmoid", "tanh", "silu")},
    # The check on the result's shape lets through only those of these that change nothing.
    **dict.fromkeys(
        ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach"),
        lambda x, *_, **__: x,
    ),
}
