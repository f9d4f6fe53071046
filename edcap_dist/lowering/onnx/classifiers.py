"""The operators that choose a label. Each rule gives the scores of which the label is the first largest."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering import tensors
from edcap_dist.lowering.onnx.rules import linear_scores
from edcap_dist.lowering.scikit.kernels import support_vectors
from edcap_dist.lowering.tensors import Tensor, numbers, require
from edcap_dist.lowering.trees.arrays import TreeArrays, at_most_in_float32, below_in_float32

Settings = dict[str, Any]


def _argmax(x: Tensor, settings: Settings) -> Tensor:
    require(x.shape[settings.get("axis", 0)] == x.size and not settings.get("select_last_index"))
    return x


def _linear(x: Tensor, settings: Settings) -> Tensor:
    scores = linear_scores(x, settings["coefficients"], settings.get("intercepts"))
    return np.append(0.0, scores) if scores.size == 1 else scores


def _machine(x: Tensor, settings: Settings) -> Tensor:
    """ONNX keeps libsvm's layout, as scikit-learn does."""
    counts, (gamma, offset, degree) = settings["vectors_per_class"], settings["kernel_params"]
    require(float(degree).is_integer())
    twin = SimpleNamespace(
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
    return tensors.units(support_vectors(twin, tensors.node_of(x)).scores)


def _forest(x: Tensor, settings: Settings) -> Tensor:
    """Only on the features themselves, since how a step before it rounds would decide which leaf is reached."""
    require(all(isinstance(unit, tensors.Unit) for unit in x.flat))
    (source,) = {unit.node for unit in x.flat}
    require(isinstance(source, nodes.Input))
    trees = np.array(settings["nodes_treeids"])
    require((np.diff(trees) >= 0).all())
    keys = np.column_stack([trees, settings["nodes_nodeids"]]).tolist()
    places = {(tree, node): place for place, (tree, node) in enumerate(keys)}
    arrays = _thicket(settings, places, np.array([unit.index for unit in x.flat]))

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


def _thicket(settings: Settings, places: dict[tuple[int, int], int], features: np.ndarray) -> TreeArrays:
    modes, trees = np.array(settings["nodes_modes"]), settings["nodes_treeids"]
    require(set(modes) <= {"LEAF", "BRANCH_LEQ", "BRANCH_LT"})
    _, starts, sizes = np.unique(trees, return_index=True, return_counts=True)
    splits = np.flatnonzero(modes != "LEAF")
    left, right = np.full((2, len(modes)), -1)
    for side, name in ((left, "nodes_truenodeids"), (right, "nodes_falsenodeids")):
        side[splits] = [places[trees[split], settings[name][split]] for split in splits]
        side[splits] -= starts.repeat(sizes)[splits]
    arrays = TreeArrays(sizes.tolist(), left, right, features[np.maximum(settings["nodes_featureids"], 0)])
    limits = numbers(settings["nodes_values"])[splits]
    at_most = modes[splits] == "BRANCH_LEQ"
    arrays.cut(splits, np.where(at_most, at_most_in_float32(limits), below_in_float32(limits)))
    return arrays


CHOOSERS: dict[str, Callable[[Tensor, Settings], Tensor]] = {
    "ArgMax": _argmax,
    "LinearClassifier": _linear,
    "SVMClassifier": _machine,
    "TreeEnsembleClassifier": _forest,
}
