"""Copies of an ONNX model that are quicker to run, or take more."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edcap_dist.lowering.onnx import signature

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def giving(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """Without the nodes that these outputs do not need, which onnxruntime would run all the same."""
    model = copy.deepcopy(model)
    made_by, needed, order = signature.producers(model.graph), set(), []
    pending = [(name, False) for name in outputs]
    while pending:
        name, inputs_done = pending.pop()
        if inputs_done:
            order.append(copy.deepcopy(made_by[name]))
        elif name in made_by and name not in needed:
            needed.update(made_by[name].output)
            # A branch or a loop may read any tensor of the graph around it.
            inner = signature.messages(made_by[name], onnx.NodeProto)
            pending += [(name, True), *((read, False) for node in inner for read in node.input)]
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(order)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def with_real_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """An input of whole numbers that is only ever cast to floats takes floats, as cell centres need."""
    model = copy.deepcopy(model)
    nodes = list(signature.messages(model.graph, onnx.NodeProto))
    whole = {port.name for port in signature.ports(model.graph) if port.dtype.kind in "iu"}
    for value in model.graph.input:
        readers = [node for node in nodes if value.name in node.input] if value.name in whole else None
        if readers is not None and all(
            node.op_type == "Cast" and signature.attributes(node)["to"] in _FLOATS for node in readers
        ):
            value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model


def with_free_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """A guess at the same model for any number of points. It must be compared with the original before use."""
    model = copy.deepcopy(model)
    graph, ports = model.graph, {port.name: port for port in signature.ports(model.graph)}
    (rows,) = {port.rows for port in ports.values()}
    for value in graph.input:
        if port := ports.get(value.name):
            shape = [None if size < 0 else size for size in (-1, *port.row_shape)]
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    del graph.value_info[:]
    known, varying, steps = signature.constants(graph), set(ports), []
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
