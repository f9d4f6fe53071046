"""Reads what an ONNX model takes and gives, and makes copies of it that run faster or take more."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edcap_dist.core.errors import InputError

# A label passes through these unchanged on its way to the output.
PASSING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
LOOKUPS = {"ArrayFeatureExtractor", "Gather"}
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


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
    is_first_largest = node.op_type == "ArgMax" and not attributes(node).get("select_last_index")
    return is_first_largest or node.op_type == "ZipMap"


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


def giving(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with only these outputs and the nodes that they need, since onnxruntime would run all."""
    model = copy.deepcopy(model)
    made_by, needed, order = producers(model.graph), set(), []
    pending = [(name, False) for name in outputs]
    while pending:
        name, inputs_done = pending.pop()
        if inputs_done:
            order.append(copy.deepcopy(made_by[name]))
        elif name in made_by and name not in needed:
            needed.update(made_by[name].output)
            # A branch or a loop may read any tensor of the graph around it.
            inner = messages(made_by[name], onnx.NodeProto)
            pending += [(name, True), *((read, False) for node in inner for read in node.input)]
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(order)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def with_real_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each integer input that is only ever cast to floats takes floats, as centres need."""
    model = copy.deepcopy(model)
    nodes = list(messages(model.graph, onnx.NodeProto))
    whole = {port.name for port in ports(model.graph) if port.dtype.kind in "iu"}
    for value in model.graph.input:
        readers = (node for node in nodes if value.name in node.input)
        casts = (node.op_type == "Cast" and attributes(node)["to"] in _FLOATS for node in readers)
        if value.name in whole and all(casts):
            value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model


def with_free_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """A guess at the same model for any number of points. It must be compared with the original before use."""
    model = copy.deepcopy(model)
    graph, inputs = model.graph, {port.name: port for port in ports(model.graph)}
    (rows,) = {port.rows for port in inputs.values()}
    for value in graph.input:
        if port := inputs.get(value.name):
            shape = [None if size < 0 else size for size in (-1, *port.row_shape)]
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    del graph.value_info[:]
    known, varying, steps = constants(graph), set(inputs), []
    for node in graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)
            if node.op_type == "Reshape" and node.input[1] in known:
                steps += _freed_reshape(node, numpy_helper.to_array(known[node.input[1]]), rows)
        steps.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(steps)
    return model


def _freed_reshape(node: onnx.NodeProto, shape: np.ndarray, rows: tuple[int, ...]) -> list[onnx.NodeProto]:
    """Points the node at a shape without the batch's size, and returns the constant that holds it."""
    if tuple(shape[:1]) != rows:
        return []
    # -1 takes what is left, and 0 keeps the input's size, once `allowzero` is gone.
    freed = np.array([0 if -1 in shape else -1, *shape[1:]], np.int64)
    node.input[1] = f"{node.output[0]}/free shape"
    del node.attribute[:]
    return [helper.make_node("Constant", [], [node.input[1]], value=numpy_helper.from_array(freed))]
