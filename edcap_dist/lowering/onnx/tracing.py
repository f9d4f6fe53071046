"""ONNX models as graphs: follow one point through the operators. onnxruntime runs those that need no rule."""

from typing import Any

import numpy as np
import onnx
from onnx import inliner, numpy_helper

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks import tensors
from edcap_dist.lowering.blocks.basics import NotLowered, refuse_stand_ins
from edcap_dist.lowering.blocks.tensors import Tensor, is_traced, require
from edcap_dist.lowering.onnx import protos, rules
from edcap_dist.lowering.onnx.runtime import run_node

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# What these make of the batch's size changes smoothly with it, and so shows when the trace is checked.
_SMOOTH = rules.MOVES | {"Identity", "Cast", "ConstantOfShape", "Add", "Sub", "Mul", "Div", "Sqrt", "Pow"}


def trace(model: onnx.ModelProto, output: str, limits: np.ndarray, labels: bool) -> nodes.Node:
    """The node of an output of scores or, for one of `labels`, of the scores that they are chosen by.

    Above its limit, a feature stands for a missing value.
    """
    model = inliner.inline_local_functions(model) if model.functions else model
    chooser = _chooser(model.graph, output) if labels else None
    values = _values(protos.giving(model, chooser.input if chooser else [output]), len(limits))
    has_trees = chooser is not None and chooser.op_type == "TreeEnsembleClassifier"
    if has_trees and not _takes_float32(model):
        raise NotLowered("its trees do not take float32")
    if not has_trees:
        refuse_stand_ins(limits)
    scores = values[chooser.input[0] if chooser else output]
    try:
        require(is_traced(scores))
        return tensors.node_of(_compared(chooser, scores, limits=limits) if chooser else scores, last=True)
    except (LookupError, TypeError, ValueError) as error:
        raise NotLowered(f"its {chooser.op_type if chooser else 'output'} has no compiled form") from error


def _takes_float32(model: onnx.ModelProto) -> bool:
    casts = [protos.attributes(node)["to"] for node in model.graph.node if node.op_type == "Cast"]
    narrowed = onnx.TensorProto.FLOAT16 in casts
    return all(port.dtype == np.float32 for port in protos.ports(model.graph)) and not narrowed


def _chooser(graph: onnx.GraphProto, output: str) -> onnx.NodeProto:
    """The node that picks the label. What follows it only looks the label up and reshapes it."""
    made_by = protos.producers(graph)
    *_, node = None, *protos.chain(made_by, output)
    if node and protos.is_lookup(node, made_by):
        *_, node = protos.chain(made_by, node.input[1])
    if not node or node.op_type not in rules.CHOOSERS:
        raise NotLowered(f"ONNX's {node.op_type if node else 'output'} has no compiled form")
    return node


def _compared(chooser: onnx.NodeProto, x: Tensor, **settings: Any) -> Tensor:
    return rules.CHOOSERS[chooser.op_type](x, protos.attributes(chooser) | settings)


def _values(model: onnx.ModelProto, features: int) -> dict[str, Any]:
    """Every tensor of the graph, by name."""
    values: dict[str, Any] = {"": None}
    values |= {name: numpy_helper.to_array(each) for name, each in protos.constants(model.graph).items()}
    point, ports = tensors.units(nodes.Input(features)), protos.ports(model.graph)
    borders = np.cumsum([port.width for port in ports[:-1]], dtype=int)
    for port, columns in zip(ports, np.split(point, borders), strict=True):
        if port.dtype.kind != "f":
            raise NotLowered(f"its input {port.name} does not take real numbers")
        values[port.name] = columns.reshape((1,) * len(port.rows) + port.row_shape)
    _refuse_branches_on_size(model.graph, ports)
    for node in model.graph.node:
        if node.output[0] not in values:
            try:
                results = _results(node, model, [values[name] for name in node.input])
            except NotLowered:
                raise
            except Exception as error:  # onnxruntime's errors share no narrower base.
                raise NotLowered(f"its use of {node.op_type} has no compiled form") from error
            values.update(zip(node.output, results, strict=False))
    return values


def _refuse_branches_on_size(graph: onnx.GraphProto, ports: list[protos.Port]) -> None:
    """A trace of one point holds for a batch only if no test of a shape reaches the values."""
    varying, sizes, tests = {port.name for port in ports}, set[str](), set[str]()
    for node in graph.node if ports[0].rows == (-1,) else ():
        if varying.isdisjoint(node.input):
            if not sizes.isdisjoint(node.input):
                sizes.update(node.output)
                if node.op_type not in _SMOOTH or not tests.isdisjoint(node.input):
                    tests.update(node.output)
        elif node.op_type in rules.BLIND:
            sizes.update(node.output)
        elif node.op_type in ("Expand", "Reshape") or tests.isdisjoint(node.input):
            varying.update(node.output)
        else:
            raise NotLowered("its scores may depend on the size of the batch")


def _results(node: onnx.NodeProto, model: onnx.ModelProto, inputs: list[Any]) -> list[Any]:
    kind = node.op_type
    if node.domain in _DOMAINS and not kind.startswith(_RANDOM):
        if not any(map(is_traced, inputs)):
            return run_node(node, model, inputs)
        if kind in rules.BLIND:
            return run_node(node, model, [np.zeros(inputs[0].shape)])
        if kind in rules.MOVES:
            moving = len(inputs) if kind == "Concat" else 1
            require(not any(map(is_traced, inputs[moving:])))
            return tensors.rearranged(
                inputs[:moving], lambda *positions: run_node(node, model, [*positions, *inputs[moving:]])
            )
        if kind == "LinearClassifier":
            scores = _compared(node, inputs[0]).reshape(1, -1)
            transform = protos.attributes(node).get("post_transform", "NONE")
            return [None, rules.post_transformed(scores, transform)]
        if rule := rules.RULES.get(kind.lower()):
            return [rule(*inputs, **protos.attributes(node))]
    raise NotLowered(f"ONNX's {kind} has no compiled form")
