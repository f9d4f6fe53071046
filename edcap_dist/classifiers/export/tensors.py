"""Arithmetic that writes an ONNX graph.

Numbers are float64 of the shape `(units, rows)`, so that picking units copies whole runs. An array of one axis has
a value for each unit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import log
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML = "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": 19, ML: 4}, 9


class Builder:
    """Collects operations. Its tensors are numbered after a prefix that no column's name starts with."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}

    def input(self, name: str, kind: type, row_shape: tuple[int, ...] = ()) -> "Tensor":
        self._inputs.append(_port(name, kind, row_shape))
        return Tensor(self, name)

    def op(self, kind: str, *inputs: Any, domain: str = "", output: int = 0, **attributes: Any) -> "Tensor":
        """An operation's output of this number. Inputs that are no tensors become constants."""
        names = [f"{self._prefix}{len(self._nodes)}.{each}" for each in range(output + 1)]
        self._nodes.append(helper.make_node(kind, list(map(self._name, inputs)), names, domain=domain))
        self._nodes[-1].attribute.extend(map(_attribute, attributes, attributes.values()))
        return Tensor(self, names[-1])

    def model(self, outputs: Mapping[str, "Output"], **fields: Any) -> onnx.ModelProto:
        """The model with these outputs, and only the operations that they need."""
        nodes = [helper.make_node("Identity", [each.tensor.name], [name]) for name, each in outputs.items()]
        needed = {each.tensor.name for each in outputs.values()}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        ports = [_port(name, each.kind, each.row_shape) for name, each in outputs.items()]
        constants = [each for each in self._constants.values() if each.name in needed]
        graph = helper.make_graph(nodes[::-1], "guard", self._inputs, ports, constants)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, **fields)

    def trial(self, outputs: list["Output"]) -> onnx.ModelProto:
        """A model with outputs that need no names."""
        return self.model({f"{self._prefix}output{at}": each for at, each in enumerate(outputs)})

    def _name(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value)
        key: tuple[Any, ...] = array.dtype, array.shape, array.tobytes()
        if key not in self._constants or array.dtype == object:
            key += (len(self._constants),) * (array.dtype == object)
            self._constants[key] = numpy_helper.from_array(array, f"{self._prefix}c{len(self._constants)}")
        return self._constants[key].name


def _port(name: str, kind: Any, row_shape: tuple[int | str, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type(kind), ["rows", *row_shape])


def _type(kind: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(kind))


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if not isinstance(value, np.ndarray):
        return helper.make_attribute(name, value)
    if value.dtype.kind == "f":
        return helper.make_attribute(name, numpy_helper.from_array(value))
    # The helper looks at each item's type, which for a large forest takes seconds.
    return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS, ints=value.tolist())


def _operand(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value, np.float64)
    # onnxruntime has faster loops for a single number.
    if array.size and (array == array.flat[0]).all() and array.ndim == 1:
        return array[0]
    return array[:, None] if array.ndim == 1 else array


def _binary(kind: str, neutral: float | None = None) -> Callable[["Tensor", Any], "Tensor"]:
    def apply(x: "Tensor", other: Any) -> "Tensor":
        other = _operand(other)
        return x if isinstance(other, float) and other == neutral else x.op(kind, other)

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph. It has the methods that the activations' traced forms ask of a vector."""

    builder: Builder
    name: str

    program: ClassVar[Any] = SimpleNamespace(config=SimpleNamespace(bits=64))

    __add__, __sub__ = _binary("Add", 0), _binary("Sub", 0)
    __mul__, __truediv__ = _binary("Mul", 1), _binary("Div", 1)
    __lt__, __gt__, __le__, equals = map(_binary, ("Less", "Greater", "LessOrEqual", "Equal"))
    maximum, minimum = _binary("Max"), _binary("Min")

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Tensor":
        return self.builder.op(kind, self, *others, **attributes)

    def __abs__(self) -> "Tensor":
        return self.op("Abs")

    def reciprocal(self) -> "Tensor":
        return self.op("Reciprocal")

    def multiply_add(self, factor: Any, term: Any) -> "Tensor":
        return self * factor + term

    def exp2(self, bounded: bool = False) -> "Tensor":
        return (self * log(2)).op("Exp")

    def logistic2(self) -> "Tensor":
        return (self.exp2() + 1).reciprocal()

    def compare(self, sign: str, other: Any) -> "Tensor":
        return {"<": Tensor.__lt__, ">": Tensor.__gt__}[sign](self, other)

    def choose(self, chosen: Any, otherwise: Any) -> "Tensor":
        return self.op("Where", _operand(chosen), _operand(otherwise))

    def cast(self, kind: type = np.float64) -> "Tensor":
        return self.op("Cast", to=_type(kind))

    def reduce(self, how: str, keep: bool = True) -> "Tensor":
        """The "Sum", "Min" or "Max" over the units."""
        return self.op(f"Reduce{how}", [0], keepdims=int(keep))

    def units(self, which: Any) -> "Tensor":
        """These units. A single number gives the shape `(rows,)`."""
        return self.op("Gather", np.asarray(which, np.int64))

    def look_up(self, table: np.ndarray) -> "Tensor":
        """The table's entry for each of these indices."""
        return self.builder.op("Gather", table, self)

    def mapped(self, matrix: np.ndarray) -> "Tensor":
        """`matrix @ self`."""
        return self.builder.op("MatMul", matrix.astype(np.float64), self)

    @property
    def transposed(self) -> "Tensor":
        return self.op("Transpose")


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Output:
    tensor: Tensor
    kind: Any
    row_shape: tuple[int | str, ...] = ()
