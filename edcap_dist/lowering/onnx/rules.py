"""ONNX's operators on traced tensors.

One of `RULES` takes the inputs in order, and the attributes by name. One of `CHOOSERS` is for an operator that
chooses a label, and gives the scores of which that label is the first largest.
"""

from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx import TensorProto

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks import layers, tensors
from edcap_dist.lowering.blocks.tensors import Tensor, apply, multiply, numbers, require
from edcap_dist.lowering.scikit.kernels import support_vectors
from edcap_dist.lowering.trees.arrays import TreeArrays, TreeInput, at_most_in_float32, below_in_float32

# These only move the elements of their first input, and Concat those of all.
MOVES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather"}
MOVES |= {"ArrayFeatureExtractor", "Expand", "Tile"}
# These read their input's shape, and nothing of its values.
BLIND = {"Shape", "Size"}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875

Settings = dict[str, Any]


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


def post_transformed(scores: Tensor, post_transform: str) -> Tensor:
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
    "linearregressor": lambda x, targets=1, post_transform="NONE", **weights: post_transformed(
        linear_scores(x, **weights), post_transform
    ),
}


def _argmax(x: Tensor, settings: Settings) -> Tensor:
    require(x.shape[settings.get("axis", 0)] == x.size and not settings.get("select_last_index"))
    return x


def _linear(x: Tensor, settings: Settings) -> Tensor:
    scores = linear_scores(x, settings["coefficients"], settings.get("intercepts"))
    return np.append(0.0, scores) if scores.size == 1 else scores


def _support_vectors(x: Tensor, settings: Settings) -> Tensor:
    """An SVM, by scikit-learn's rule, since both keep libsvm's layout."""
    counts, (gamma, offset, degree) = settings["vectors_per_class"], settings["kernel_params"]
    require(float(degree).is_integer())
    svc = SimpleNamespace(
        classes_=range(len(counts)),
        n_support_=counts,
        support_vectors_=np.reshape(settings["support_vectors"], (-1, x.size)),
        _dual_coef_=np.reshape(settings["coefficients"], (len(counts) - 1, -1)),
        _intercept_=settings["rho"],
        kernel=settings.get("kernel_type", "LINEAR").lower(),
        _gamma=gamma,
        coef0=offset,
        degree=int(degree),
        decision_function_shape="ovo",
        break_ties=False,
    )
    return tensors.units(support_vectors(svc, tensors.node_of(x)).scores)


def _forest(x: Tensor, settings: Settings) -> Tensor:
    """Trees that read the features themselves. After another step, its rounding would decide the leaf."""
    require(all(isinstance(unit, tensors.Unit) for unit in x.flat))
    (point,) = {unit.node for unit in x.flat}
    require(isinstance(point, nodes.Input))
    source, trees = TreeInput(point, settings.get("limits")), np.array(settings["nodes_treeids"])
    require((np.diff(trees) >= 0).all())
    keys = np.column_stack([trees, settings["nodes_nodeids"]]).tolist()
    places = {(tree, node): place for place, (tree, node) in enumerate(keys)}
    arrays = _tree_arrays(settings, places, np.array([unit.index for unit in x.flat]))

    classes = len(settings.get("classlabels_strings") or settings["classlabels_int64s"])
    owners, weights = np.array(settings["class_ids"]), numbers(settings["class_weights"])
    leaves = [places[key] for key in zip(settings["class_treeids"], settings["class_nodeids"], strict=True)]
    values, stated = np.zeros((2, len(trees), classes))
    values[leaves, owners], stated[leaves, owners] = weights, 1
    require(stated.sum() == len(weights))
    bias, rounding = numbers(settings.get("base_values", [])), {"roundoff": 2.0**-24}
    if classes == 2:
        # onnxruntime reads the one sum as a probability if no weight is negative, and else as a logit.
        (owner,) = set(owners)
        require(len(bias) == 0 or (len(bias) == 1 and owner == 0))
        lead = arrays.forest(source, values[:, [owner]], [bias.sum()], **rounding)
        limit = nodes.Constant(np.array([0.5 if weights.min() >= 0 else 0.0]))
        return tensors.units(nodes.Concat((limit, lead)))
    # onnxruntime passes over a class that no leaf has spoken for, which matters only if its 0 could win.
    speakers = arrays.starts[:-1]
    always_stated = np.minimum.reduceat(stated + arrays.is_split[:, None], speakers).any(axis=0).all()
    require(len(bias) or always_stated or (weights.min() >= 0 and values[~arrays.is_split].any(axis=1).all()))
    bias, spoken_for = bias if len(bias) else np.zeros(classes), np.maximum.reduceat(stated, speakers)
    if (spoken_for.sum(axis=1) == 1).all():
        one_each = values.sum(axis=1, keepdims=True)
        return tensors.units(arrays.forest(source, one_each, bias, spoken_for.argmax(axis=1), **rounding))
    return tensors.units(arrays.forest(source, values, bias, **rounding))


def _tree_arrays(settings: Settings, places: dict[tuple[int, int], int], features: np.ndarray) -> TreeArrays:
    modes, trees = np.array(settings["nodes_modes"]), settings["nodes_treeids"]
    require(set(modes) <= {"LEAF", "BRANCH_LEQ", "BRANCH_LT"})
    _, starts, sizes = np.unique(trees, return_index=True, return_counts=True)
    splits = np.flatnonzero(modes != "LEAF")
    left, right = np.full((2, len(modes)), -1)
    for side, name in ((left, "nodes_truenodeids"), (right, "nodes_falsenodeids")):
        side[splits] = [places[trees[split], settings[name][split]] for split in splits]
        side[splits] -= starts.repeat(sizes)[splits]
    arrays = TreeArrays(sizes.tolist(), left, right, features[np.maximum(settings["nodes_featureids"], 0)])
    arrays.missing_left = np.array(settings.get("nodes_missing_value_tracks_true") or np.zeros(len(modes)))
    limits = numbers(settings["nodes_values"])[splits]
    at_most = modes[splits] == "BRANCH_LEQ"
    arrays.cut(splits, np.where(at_most, at_most_in_float32(limits), below_in_float32(limits)))
    return arrays


CHOOSERS: dict[str, Callable[[Tensor, Settings], Tensor]] = {
    "ArgMax": _argmax,
    "LinearClassifier": _linear,
    "SVMClassifier": _support_vectors,
    "TreeEnsembleClassifier": _forest,
}
