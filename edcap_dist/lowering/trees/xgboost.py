"""XGBoost, read from its JSON. It rounds a point to float32, goes left where it is below, and sums in float32."""

import itertools
import json
from dataclasses import replace
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, floats
from edcap_dist.lowering.blocks.columns import Columns, Source
from edcap_dist.lowering.trees.arrays import (
    TreeArrays,
    at_most_in_float32,
    before,
    below_in_float32,
    boosted,
    category_columns,
    coded,
)

_ROUNDOFF = 2.0**-24
# Dart adds the base to each leaf, takes it away again and multiplies, before it adds the leaf.
_DART_ROUNDINGS = 4
_LOGISTIC = ("binary:logistic", "reg:logistic")
_WITH_PROBABILITIES = (*_LOGISTIC, "multi:softprob", "multi:softmax")
# Where `predict` turns to the second class, for the objectives that give no probabilities.
_TURNING_POINTS = {"binary:hinge": 0.0, "binary:logitraw": 0.5}

Trees = list[dict[str, Any]]


def classifier(model: Any, x: Source) -> Heads:
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    if booster["name"] == "gblinear" or objective not in (*_WITH_PROBABILITIES, *_TURNING_POINTS):
        raise NotLowered(f"XGBoost's {booster['name']} with {objective} has no compiled form")
    parameters = learner["learner_model_param"]
    if int(parameters["num_target"]) > 1:
        raise InputError("The model predicts several targets; a scan takes one.")
    bias = np.zeros(max(1, int(parameters["num_class"])), np.float32)
    bias[:] = json.loads(parameters["base_score"])
    if objective in _LOGISTIC:
        bias = -np.log(1 / bias - 1)
    forest = _forest(model, booster, x, floats(bias) - _TURNING_POINTS.get(objective, 0.0))
    # The library's own logarithm may differ from numpy's in the last places.
    heads = boosted(replace(forest, blur=8 * _ROUNDOFF * float(abs(bias).max())))
    return replace(heads, decision=None) if objective in _WITH_PROBABILITIES else Heads(heads.scores)


def _forest(model: Any, booster: dict[str, Any], x: Source, bias: np.ndarray) -> Forest:
    stored = booster.get("gbtree", booster)["model"]
    # After early stopping, `predict` leaves out the rounds after the best.
    rounds = model._get_iteration_range(None)[1] or -1
    trees = stored["trees"][: stored["iteration_indptr"][rounds]]
    if not trees:
        raise NotLowered("it has no trees")

    sizes = [len(tree["left_children"]) for tree in trees]
    columns = (_joined(trees, name) for name in ("left_children", "right_children", "split_indices"))
    arrays = TreeArrays(sizes, *columns)
    _cut(arrays, trees, _missing_range(model, x))
    weights = np.array(booster.get("weight_drop", [1.0] * len(trees)), np.float32)
    values = _values(arrays, trees) * weights[arrays.trees, None]
    roundoff = _ROUNDOFF * (_DART_ROUNDINGS if "weight_drop" in booster else 1)
    units = stored["tree_info"][: len(trees)]
    return arrays.forest(coded(x, _levels(stored, x)), values, bias, units, roundoff=roundoff)


def _joined(trees: Trees, name: str, kind: type = np.int64) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(tree[name] for tree in trees), kind)


def _cut(arrays: TreeArrays, trees: Trees, missing: tuple[float, float] | None) -> None:
    by_category = arrays.is_split & (_joined(trees, "split_type") > 0)
    plain = np.flatnonzero(arrays.is_split & ~by_category)
    thresholds = below_in_float32(_joined(trees, "split_conditions", np.float32)[plain])
    arrays.cut(plain, thresholds)

    # The categories that a node lists go to the right. Pruning can leave a list at a leaf.
    roots = np.repeat(arrays.starts[:-1], [len(tree["categories_nodes"]) for tree in trees])
    owners = np.repeat(roots + _joined(trees, "categories_nodes"), _joined(trees, "categories_sizes"))
    owners, codes = owners[by_category[owners]], _joined(trees, "categories")[by_category[owners]]
    low, high = below_in_float32(codes), below_in_float32(codes + 1)
    arrays.cut(owners, low, high)

    arrays.missing_left = goes_left = _joined(trees, "default_left") > 0
    if missing:
        arrays.divert(plain, *missing, thresholds, goes_left[plain])
        listed = np.isin(np.arange(len(goes_left)), owners[(low < missing[1]) & (missing[1] <= high)])
        arrays.cut(np.flatnonzero(by_category & (listed == goes_left)), *missing)


def _values(arrays: TreeArrays, trees: Trees) -> np.ndarray:
    """A leaf has its value in place of a threshold or, if that is a vector, its number in place of a child."""
    span = int(trees[0]["tree_param"]["size_leaf_vector"])
    if span <= 1:
        return floats(_joined(trees, "split_conditions", np.float32))[:, None]
    if "leaf_weights" not in trees[0]:
        raise NotLowered("this version of XGBoost keeps its leaves' vectors in another way")
    values, leaves = np.zeros((len(arrays.trees), span)), np.flatnonzero(~arrays.is_split)
    order = np.lexsort((_joined(trees, "right_children")[leaves], arrays.trees[leaves]))
    values[leaves[order]] = _joined(trees, "leaf_weights", np.float32).reshape(-1, span)
    return values


def _missing_range(model: Any, x: Source) -> tuple[float, float] | None:
    """The cuts around the value that stands for "missing", if that is a number."""
    stated = np.nan if model.missing is None else float(np.float32(model.missing))
    if isinstance(x, Columns) and x.is_sparse and not x.stands_for_dense:
        # What a sparse matrix leaves out is missing, but a zero that it stores is not.
        if not np.isnan(stated) or x.table.count_nonzero() < x.table.nnz:
            raise NotLowered("its sparse input has both missing values and others that read as zero")
        return float(before(0)), 0.0
    return None if np.isnan(stated) else (float(below_in_float32(stated)), float(at_most_in_float32(stated)))


def _levels(stored: dict[str, Any], x: Source) -> list[list[Any]] | None:
    """The categories that it was trained on, which versions before 3.1 do not keep."""
    encodings = stored.get("cats", {}).get("enc")
    return [_names(encodings[column]) for column in category_columns(x)] if encodings else None


def _names(encoding: dict[str, Any]) -> list[Any]:
    values = encoding["values"]
    if "offsets" not in encoding:
        return values
    # XGBoost 3.2 measures names in characters but stores them as bytes, which garbles them.
    if min(values, default=0) < 0:
        raise NotLowered("XGBoost does not keep the names of categories that are not ASCII")
    return [bytes(values[start:stop]).decode() for start, stop in itertools.pairwise(encoding["offsets"])]


RULES = {"XGBClassifier": classifier, "XGBRFClassifier": classifier}
