"""Arithmetic on the tensors of one point, which builds nodes. Torch's and ONNX's rules both rest on it.

A traced tensor is a numpy array of objects, each a `Unit` or a number, so numpy does all broadcasting
and reshaping. A function raises ValueError where the result has no node.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import affine, picked, scaled

Tensor = np.ndarray
Axes = int | Sequence[int] | None
_HIGHEST_POWER = 8
# Rescalings that are the same on paper differ by less than this.
_SAME = 1e-15


class LogSoftmax(nodes.Softmax):
    """A log-softmax. It evaluates to the probabilities, not their logarithms, so it only ever stands last."""


@dataclass(frozen=True, slots=True)
class Unit:
    """One element of a node's output."""

    node: nodes.Node
    index: int


def is_traced(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and Unit in map(type, value.flat)


def require(condition: Any) -> None:
    if not condition:
        raise ValueError


def numbers(constant: Any) -> np.ndarray:
    require(not is_traced(constant))
    return np.array(constant, np.float64)


def units(node: nodes.Node, shape: Sequence[int] = (-1,)) -> Tensor:
    return np.array([Unit(node, index) for index in range(node.width)], object).reshape(shape)


def node_of(x: Tensor, last: bool = False) -> nodes.Node:
    """The node whose units are the tensor's, in C order. It is `last` if no other node will read it."""
    parts: list[nodes.Node] = []
    for source, run in itertools.groupby(x.flat, lambda each: each.node if isinstance(each, Unit) else None):
        if source is None:
            parts.append(nodes.Constant(numbers(list(run))))
            continue
        indices = [unit.index for unit in run]
        whole = indices == list(range(source.width))
        require(not isinstance(source, LogSoftmax) or (last and whole and x.size == source.width))
        parts.append(source if whole else picked(source, indices))
    return parts[0] if len(parts) == 1 else nodes.Concat(tuple(parts))


def rearranged(tensors: Sequence[Tensor], move: Callable[..., Sequence[np.ndarray]]) -> list[Tensor]:
    """The results of an operation that only moves elements, found by running it on their positions."""
    starts = np.cumsum([0, *(x.size for x in tensors)])
    positions = [np.arange(starts[i], starts[i + 1], 1.0).reshape(x.shape) for i, x in enumerate(tensors)]
    elements = np.concatenate([x.astype(object).ravel() for x in tensors])
    return [elements[moved.astype(int).ravel()].reshape(moved.shape) for moved in move(*positions)]


def along(x: Tensor, axes: Axes, build: Callable[[nodes.Node], nodes.Node], reduces: bool = False) -> Tensor:
    """Maps each vector along the axes (by default, all) to one as long or, if it `reduces`, of length 1."""
    chosen = np.arange(x.ndim) if axes is None else np.atleast_1d(axes)
    last = range(-len(chosen), 0)
    moved = np.moveaxis(x, chosen.tolist(), last)
    outer, inner = moved.shape[: -len(chosen)], moved.shape[-len(chosen) :]
    results = np.array([units(build(node_of(row))) for row in moved.reshape(-1, np.prod(inner))])
    shape = outer + ((1,) * len(inner) if reduces else inner)
    return np.moveaxis(results.reshape(shape), last, chosen.tolist())


def apply(x: Tensor, function: str, *arguments: float) -> Tensor:
    return units(nodes.Activation(node_of(x), function, tuple(map(float, arguments))), x.shape)


def rescale(x: Tensor, shift: Any = 0, scale: Any = 1) -> Tensor:
    """`(x - shift) * scale`, with constants."""
    x, shift, scale = np.broadcast_arrays(x, numbers(shift), numbers(scale))
    if not shift.any() and (scale == 1).all():
        return x.copy()
    return units(nodes.Rescale(node_of(x), shift.flatten(), scale.flatten()), x.shape)


def add(a: Any, b: Any) -> Tensor:
    a, b = (a, b) if is_traced(a) else (b, a)
    if not is_traced(b):
        return rescale(a, shift=-numbers(b)) if is_traced(a) else numbers(a) + numbers(b)
    a, b = np.broadcast_arrays(a, b)
    return units(nodes.Sum((node_of(a), node_of(b))), a.shape)


def multiply(a: Any, b: Any) -> Tensor:
    a, b = (a, b) if is_traced(a) else (b, a)
    if not is_traced(b):
        return rescale(a, scale=b) if is_traced(a) else numbers(a) * numbers(b)
    a, b = np.broadcast_arrays(a, b)
    return units(_product(node_of(a), node_of(b)), a.shape)


def negative(x: Any) -> Tensor:
    return multiply(x, -1)


def subtract(a: Any, b: Any) -> Tensor:
    return add(a, negative(b))


def divide(a: Any, b: Any) -> Tensor:
    return multiply(a, 1 / numbers(b))


def power(x: Any, exponent: Any) -> Tensor:
    (exponent,) = np.unique(numbers(exponent))
    require(exponent in range(1, _HIGHEST_POWER + 1))
    return units(nodes.Product((node_of(x),) * int(exponent)), x.shape)


def maximum(a: Any, b: Any) -> Tensor:
    a, b = (a, b) if is_traced(a) else (b, a)
    return add(b, apply(subtract(a, b), "relu"))


def minimum(a: Any, b: Any) -> Tensor:
    return negative(maximum(negative(a), negative(b)))


def matmul(a: Any, b: Any) -> Tensor:
    """A product with a constant matrix or vector, on either side."""
    if not is_traced(a):
        if b.ndim == 1:
            return matmul(b, numbers(a).T)
        product = matmul(b.swapaxes(-1, -2), numbers(a).T)
        return product if a.ndim == 1 else product.swapaxes(-1, -2)
    require(b.ndim <= 2)
    weights = numbers(b).reshape(a.shape[-1], -1)
    rows = a.reshape(-1, a.shape[-1])
    results = [units(affine(node_of(row), weights)) for row in rows]
    return np.array(results).reshape(a.shape[:-1] + b.shape[1:])


def reduced(kind: str, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    """The "sum", "mean" or Euclidean "norm" along the axes. No axes mean all of them."""

    def build(row: nodes.Node) -> nodes.Node:
        weights = np.full((row.width, 1), 1 / row.width if kind == "mean" else 1.0)
        return nodes.Norm(row) if kind == "norm" else affine(row, weights)

    chosen = tuple(range(x.ndim) if axes is None or np.size(axes) == 0 else np.ravel(axes).tolist())
    result = along(x, chosen, build, reduces=True)
    return result if keep else result.squeeze(chosen)


def _product(a: nodes.Node, b: nodes.Node) -> nodes.Node:
    """The product of two nodes. Exporters spell out SiLU, GELU and mish as products, which are fused again.

    One activation is cheaper than a product, and its bounds are far tighter.
    """
    return _fused(a, b) or _fused(b, a) or nodes.Product((a, b))


def _fused(x: nodes.Node, gate: nodes.Node) -> nodes.Node | None:
    """The product as one activation, if `gate` is the right function of a multiple of `x`."""
    function, height, offset = _unscaled(gate)
    match function:
        case nodes.Activation(z, "sigmoid") if not offset.any():
            whole = nodes.Activation(z, "silu")
        case nodes.Activation(nodes.Activation(z, "softplus"), "tanh") if not offset.any():
            whole = nodes.Activation(z, "mish")
        case nodes.Activation(z, "erf") if np.array_equal(offset, height):
            whole, height = nodes.Activation(scaled(z, sqrt(2)), "gelu"), height * sqrt(2)
        case _:
            return None
    (x_base, x_scale, x_offset), (z_base, z_scale, z_offset) = _unscaled(x), _unscaled(z)
    if x_base is z_base and z_scale.all() and np.allclose(x_offset * z_scale, z_offset * x_scale, _SAME, 0):
        return scaled(whole, height * x_scale / z_scale)
    return None


def _unscaled(node: nodes.Node) -> tuple[nodes.Node, np.ndarray, np.ndarray]:
    """The base, scale and offset that make the node `base * scale + offset`."""
    scale, offset = np.ones(node.width), np.zeros(node.width)
    while isinstance(node, nodes.Rescale):
        scale = scale * node.scale
        offset, node = offset - node.shift * scale, node.source
    return node, scale, offset
