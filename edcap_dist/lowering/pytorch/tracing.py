"""Torch modules as graphs: run the module on one point in float64, and record the operations that reach ATen.

At that level eager, scripted and exported modules look alike, and every view is an offset and strides.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks import layers, tensors
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.blocks.layers import check_trace
from edcap_dist.lowering.blocks.tensors import Tensor, multiply, require
from edcap_dist.lowering.pytorch.calls import (
    KINDS,
    SIZES,
    BatchBehaviour,
    CallLog,
    DispatchMode,
    leaves,
    name_of,
)

_ESCAPED = "it takes values out of torch"
# These read a tensor's shape or type, and nothing of its values.
_BLIND = {"_assert_tensor_metadata", "sym_size", "new_empty", "new_zeros", "new_ones", "new_full"}
_BLIND |= {"empty_like", "zeros_like", "ones_like", "full_like"}
# These only move the elements of their first argument.
_MOVES = {"cat", "stack", "index", "index_select", "gather", "flip", "roll", "repeat", "_unsafe_view"}
# Past this, torch's softplus is x, which is within 3e-9 of the function.
_SOFTPLUS_THRESHOLD = 20


def trace(module: torch.nn.Module, points: np.ndarray, behaviour: BatchBehaviour) -> nodes.Node:
    """The node of the module's scores, checked at the `(n, ...)` points."""
    if behaviour.escapes:
        raise NotLowered(_ESCAPED)
    try:
        module = copy.deepcopy(module).double()
        with torch.no_grad(), torch.jit.optimized_execution(False):
            scores, again = (_record(module, end(points, 0, keepdims=True)) for end in (np.min, np.max))
            with _Float64():
                traced = CallLog(module, torch.tensor(points[:1]))
                own = module(torch.tensor(points)).reshape(len(points), -1)
    except NotLowered:
        raise
    except Exception as error:
        raise NotLowered(f"it does not run on one point in float64 ({error})") from error
    # Noise would be recorded as a constant.
    if nodes.Graph(scores, 0).fingerprint != nodes.Graph(again, 0).fingerprint:
        raise NotLowered("it does something else on each call")
    check_trace(scores, points.reshape(len(points), -1), own.numpy(), np.dtype(np.float64))
    if sizes := behaviour.odd_sizes:
        raise NotLowered(f"it treats a batch of {sizes[0]:,} points otherwise than a single one")
    if not traced.repeats(behaviour.single):
        raise NotLowered("it does something else in float64")
    return scores


def measure(run: Callable[[torch.Tensor], Any], points: torch.Tensor) -> tuple[int, int]:
    """The most numbers that any one operation gives for these points, and the bits of the narrowest floats."""
    with _Measure() as measured:
        run(points)
    return measured.widest, min(measured.bits, 8 * points.itemsize)


def _record(module: torch.nn.Module, point: np.ndarray) -> nodes.Node:
    x, recorder = torch.tensor(point), _Recorder()
    recorder.write(x, tensors.units(nodes.Input(x.numel()), x.shape))
    with _NoEscape(recorder), recorder:
        output = module(x)
    if recorder.failure:
        raise recorder.failure
    if not recorder.follows(output):
        raise NotLowered("its output could not be traced")
    return tensors.node_of(recorder.read(output), last=True)


class _Measure(DispatchMode):
    widest, bits = 1, 64

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for each in [] if operation.is_view else leaves(result):
            if isinstance(each, torch.Tensor):
                self.widest = max(self.widest, each.numel())
                self.bits = min(self.bits, 8 * each.itemsize if each.is_floating_point() else 64)
        return result


class _Float64(DispatchMode):
    """Runs every operation in float64, whatever casts and constants the module has."""

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if operation.is_view:
            return operation(*args, **(kwargs or {}))
        written = int(operation._schema.is_mutable)
        others, keywords = map_aggregate((args[written:], kwargs or {}), _promoted)
        result = operation(*args[:written], *others, **keywords)
        return result if written else map_aggregate(result, _promoted)


def _promoted(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


class _Recorder(_Float64):
    """Runs a module's operations, and records what each traced element stands for."""

    def __init__(self) -> None:
        super().__init__()
        # What each element of a block of memory stands for, so that a change in place shows through every view.
        self._shadows: dict[torch.UntypedStorage, Tensor] = {}
        # The module may catch what is raised into it, and go on another way.
        self.failure: Exception | None = None

    def follows(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self._shadows

    def read(self, tensor: torch.Tensor) -> Tensor:
        if not self.follows(tensor):
            return tensor.detach().double().numpy().copy()
        return self._shadows[tensor.untyped_storage()][self._places(tensor)].reshape(tensor.shape)

    def write(self, tensor: torch.Tensor, value: Tensor) -> None:
        require(tensor.is_floating_point())
        memory = tensor.untyped_storage()
        if memory not in self._shadows:
            self._shadows[memory] = tensor.new_empty(0).set_(memory).numpy().astype(object)
        self._shadows[memory][self._places(tensor)] = np.broadcast_to(value, tensor.shape).ravel()

    @staticmethod
    def _places(tensor: torch.Tensor) -> np.ndarray:
        every = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
        return every.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).numpy().ravel()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._recorded(operation, types, args, kwargs or {})
        except Exception as error:
            self.failure = error
            raise

    def _recorded(self, operation: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__
        run = partial(super().__torch_dispatch__, operation, types, args, kwargs)
        views = operation.is_view or torch.Tag.inplace_view in operation.tags
        if views or name in _BLIND or not any(map(self.follows, leaves((args, kwargs)))):
            return run()
        name = name.strip("_") if name not in _MOVES else name
        if name not in _RULES and name not in _MOVES:
            raise NotLowered(f"torch's {name} has no compiled form")
        try:
            value = self._moved(operation, args) if name in _MOVES else self._computed(name, args, kwargs)
            result = run()
            self.write(leaves(result)[0], value)
        except (TypeError, ValueError) as error:
            raise NotLowered(f"its use of {name} has no compiled form") from error
        return result

    def _computed(self, name: str, args: Any, kwargs: Any) -> Tensor:
        def value_of(argument: Any) -> Any:
            return self.read(argument) if isinstance(argument, torch.Tensor) else argument

        operands, keywords = map_aggregate((args, kwargs), value_of)
        return _RULES[name](*operands, **keywords)

    def _moved(self, operation: Any, args: Any) -> Tensor:
        def move(*positions: np.ndarray) -> list[np.ndarray]:
            moving = list(map(torch.tensor, positions))
            return [operation(moving if isinstance(args[0], list) else moving[0], *args[1:]).numpy()]

        return tensors.rearranged([self.read(each) for each in leaves(args[0])], move)[0]


class _NoEscape(TorchFunctionMode):
    """Fails the trace where a function reads a tensor's memory outside ATen, and so gives no tensor."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        escapes = any(each is not None and not isinstance(each, torch.Tensor) for each in leaves(result))
        harmless = name_of(function) in KINDS | SIZES or result is NotImplemented
        if escapes and not harmless and any(map(self._recorder.follows, leaves((args, kwargs)))):
            self._recorder.failure = NotLowered(_ESCAPED)
        return result


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Tensor:
    *training, _, epsilon = settings
    require(not any(training))
    return layers.batch_norm(x, weight, bias, mean, variance, epsilon)


def _softplus(x: Tensor, beta: float = 1, threshold: float = _SOFTPLUS_THRESHOLD) -> Tensor:
    require(threshold >= _SOFTPLUS_THRESHOLD)
    return layers.softplus(x, beta)


def _rrelu(x: Tensor, _: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    require(not training)
    return layers.leaky_relu(x, (lower + upper) / 2)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = np.split(x, 2, dim)
    return multiply(values, tensors.apply(gates, "sigmoid"))


def _reduction(kind: str) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False, dtype=None: tensors.reduced(kind, x, dim, keepdim)


def _norm(x: Tensor, order: float = 2, *args: Any, **kwargs: Any) -> Tensor:
    require(order == 2)
    return _reduction("norm")(x, *args, **kwargs)


# By ATen's names, without the underscores that mark a private or in-place form.
_RULES: dict[str, Callable[..., Tensor]] = layers.COMMON | {
    "add": lambda a, b, alpha=1: tensors.add(a, multiply(b, alpha)),
    "sub": lambda a, b, alpha=1: tensors.add(a, multiply(b, -alpha)),
    "rsub": lambda a, b, alpha=1: tensors.add(b, multiply(a, -alpha)),
    "maximum": tensors.maximum,
    "minimum": tensors.minimum,
    "mm": tensors.matmul,
    "mv": tensors.matmul,
    "addmm": lambda bias, x, weights, beta=1, alpha=1: layers.dense(x, weights, bias, alpha, beta),
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "linalg_vector_norm": _norm,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_legit_no_training": _batch_norm,
    "native_layer_norm": lambda x, shape, *rest: layers.layer_norm(x, range(-len(shape), 0), *rest),
    "softmax": lambda x, dim, _: layers.softmax(x, dim),
    "log_softmax": lambda x, dim, _: layers.softmax(x, dim, logarithm=True),
    "clamp": layers.clip,
    "clamp_min": layers.clip,
    "clamp_max": lambda x, high: layers.clip(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: layers.clip(x, low, high),
    "hardsigmoid": layers.hardsigmoid,
    "leaky_relu": lambda x, slope=0.01: layers.leaky_relu(x, slope),
    "prelu_kernel": layers.leaky_relu,
    "rrelu_with_noise": _rrelu,
    "elu": layers.elu,
    "celu": layers.celu,
    "gelu": layers.gelu,
    "glu": _glu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: layers.softplus(x, -1),
    "clone": lambda x, **_: x,
    "to_copy": lambda x, **_: x,
    "copy": lambda _, x, non_blocking=False: x,
    "fill": lambda _, value: np.asarray(value),
}
