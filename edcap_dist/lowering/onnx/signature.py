"""What an ONNX model takes and gives, as its file states it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edcap_dist.core.errors import InputError

# A label passes through these unchanged on its way to the output.
PASSING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
LOOKUPS = {"ArrayFeatureExtractor", "Gather"}


@dataclass(frozen=True)
class Port:
    """One of the model's inputs."""

    name: str
    dtype: np.dtype
    rows: tuple[int, ...]  # (-1,) for any number of points, (n,) for exactly n, () for one without an axis
    row_shape: tuple[int, ...]  # (-1,) where the file leaves it open

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


def ports(graph: onnx.GraphProto) -> list[Port]:
    # Old exporters list the weights as inputs too.
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not inputs or not all(value.type.HasField("tensor_type") for value in inputs):
        raise InputError("An ONNX model must take one or more tensors.")
    found = [_port(value, alone=len(inputs) == 1) for value in inputs]
    if len(found) > 1 and (len({port.rows for port in found}) > 1 or any(port.width < 0 for port in found)):
        raise InputError("The ONNX model's inputs must share one batch size, and state their other sizes.")
    return found


def _port(value: onnx.ValueInfoProto, alone: bool) -> Port:
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in value.type.tensor_type.shape.dim)
    if alone and len(sizes) == 1 and sizes[0] > 1:
        return Port(value.name, dtype, (), sizes)
    if sizes[1:].count(-1) > 1:
        raise InputError(f"The ONNX model leaves several sizes of {value.name} open, so a row has no shape.")
    sizes = sizes or (-1, -1)
    return Port(value.name, dtype, sizes[:1], sizes[1:])


def outputs(graph: onnx.GraphProto) -> tuple[str, str]:
    """The names of the first tensor of labels, and of the first of scores; "" where there is none.

    A ZipMap counts as the scores that it reads, and so does an ArgMax whose position is not looked up.
    """
    made_by = producers(graph)
    labels: list[str] = []
    scores: list[str] = []
    for value in graph.output:
        if read := [node.input[0] for node in chain(made_by, value.name) if _presents_scores(node)]:
            scores += read
        elif value.type.HasField("tensor_type"):
            kind = np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)).kind
            (scores if kind == "f" else labels).append(value.name)
    if not labels and not scores:
        raise InputError("The ONNX model gives neither labels nor scores.")
    return next(iter(labels), ""), next(iter(scores), "")


def _presents_scores(node: onnx.NodeProto) -> bool:
    return node.op_type == "ZipMap" or (
        node.op_type == "ArgMax" and not attributes(node).get("select_last_index")
    )


def stated_classes(graph: onnx.GraphProto) -> list[Any] | None:
    """The label of each score, where a classifier, a ZipMap or a lookup by ArgMax lists them."""
    made_by, known = producers(graph), constants(graph)
    for value in graph.output:
        for node in chain(made_by, value.name):
            listed = [each for name, each in attributes(node).items() if name.startswith("classlabels_")]
            if is_lookup(node, made_by) and node.input[0] in known:
                listed = [numpy_helper.to_array(known[node.input[0]]).ravel().tolist()]
            if listed:
                return listed[0]
    return None


def is_lookup(node: onnx.NodeProto, made_by: dict[str, onnx.NodeProto]) -> bool:
    return node.op_type in LOOKUPS and any(each.op_type == "ArgMax" for each in chain(made_by, node.input[1]))


def chain(made_by: dict[str, onnx.NodeProto], name: str) -> Iterator[onnx.NodeProto]:
    """The nodes that lead to a tensor, backwards, as far as the first that changes its values."""
    # The count ends the walk in a graph that has a cycle.
    for _ in made_by:
        if name not in made_by:
            return
        yield (node := made_by[name])
        if node.op_type not in PASSING:
            return
        name = node.input[0]


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    written = {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    return written | {tensor.name: tensor for tensor in graph.initializer}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _decoded(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def _decoded(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], bytes):
        return [each.decode() for each in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def external_locations(model: onnx.ModelProto) -> list[str]:
    """The files that the model names for weights that it does not hold."""
    outside = [each for each in messages(model, onnx.TensorProto) if each.data_location == each.EXTERNAL]
    return [{entry.key: entry.value for entry in each.external_data}.get("location", "") for each in outside]


def messages(root: Any, kind: type) -> Iterator[Any]:
    """Every message of that kind within a protobuf message, at any depth."""
    if isinstance(root, kind):
        yield root
    for field in root.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(root, field.name)
            single = hasattr(value, "DESCRIPTOR")
            for child in [value] * root.HasField(field.name) if single else value:
                yield from messages(child, kind)
