"""XGBoost, read from its JSON. It rounds a point to float32, goes left where it is below, and sums in float32."""

import itertools
import json
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.columns import Columns, Source
from edcap_dist.lowering.heads import Heads, floats
from edcap_dist.lowering.protocol import NotLowered
from edcap_dist.lowering.trees.tables import category_columns, coded
from edcap_dist.lowering.trees.thicket import Thicket, at_most_in_float32, before, below_in_float32, boosted

_ROUNDOFF = 2.0**-24
# Dart adds the base to each leaf, takes it away again and multiplies, before it adds the leaf.
_DART_ROUNDINGS = 4
_LOGISTIC = ("binary:logistic", "reg:logistic")
_WITH_PROBABILITIES = (*_LOGISTIC, "multi:softprob", "multi:softmax")
# Where `predict` turns to the second class, for the objectives that give no probabilities.
_TURNING_POINTS = {"binary:hinge": 0.0, "binary:logitraw": 0.5}


def classifier(model: Any, x: Source) -> Heads:
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    if booster["name"] == "gblinear" or objective not in (*_WITH_PROBABILITIES, *_TURNING_POINTS):
        raise NotLowered(f"XGBoost's {booster['name']} with {objective} has no compiled form")
    parameters = learner["learner_model_param"]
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

    def joined(name: str, kind: type = np.int64) -> np.ndarray:
        return np.fromiter(itertools.chain.from_iterable(tree[name] for tree in trees), kind)

    sizes = [len(tree["left_children"]) for tree in trees]
    thicket = Thicket(sizes, joined("left_children"), joined("right_children"), joined("split_indices"))
    conditions, missing = joined("split_conditions", np.float32), _missing_range(model, x)
    by_category, missing_left = joined("split_type") > 0, joined("default_left") > 0

    plain = np.flatnonzero(thicket.is_split & ~by_category)
    thresholds = below_in_float32(conditions[plain])
    thicket.cut(plain, thresholds)
    if missing:
        thicket.divert(plain, *missing, thresholds, missing_left[plain])

    # The categories that a node lists go to the right.
    sets = joined("categories_nodes") + np.repeat(
        thicket.starts[:-1], [len(t["categories_nodes"]) for t in trees]
    )
    owners, codes = np.repeat(sets, joined("categories_sizes")), joined("categories")
    owners, codes = owners[thicket.is_split[owners]], codes[thicket.is_split[owners]]
    low, high = below_in_float32(codes), below_in_float32(codes + 1)
    thicket.cut(owners, low, high)
    if missing:
        listed = np.isin(np.arange(len(conditions)), owners[(low < missing[1]) & (missing[1] <= high)])
        thicket.cut(np.flatnonzero(thicket.is_split & by_category & (listed == missing_left)), *missing)

    values = conditions[:, None]
    if int(trees[0]["tree_param"]["size_leaf_vector"]) > 1:
        values = joined("base_weights", np.float32).reshape(len(conditions), -1)
        if "leaf_weights" in trees[0]:
            leaves = np.flatnonzero(~thicket.is_split)
            order = np.lexsort((joined("right_children")[leaves], thicket.trees[leaves]))
            values[leaves[order]] = joined("leaf_weights", np.float32).reshape(len(leaves), -1)
    weights = np.array(booster.get("weight_drop", [1.0] * len(trees)), np.float32)
    return thicket.forest(
        coded(x, [_levels(stored, column) for column in category_columns(x)]),
        floats(values) * weights[thicket.trees, None],
        bias,
        stored["tree_info"][: len(trees)],
        roundoff=_ROUNDOFF * (_DART_ROUNDINGS if "weight_drop" in booster else 1),
    )


def _missing_range(model: Any, x: Source) -> tuple[float, float] | None:
    """The cuts around the value that stands for "missing", if that is a number."""
    stated = np.nan if model.missing is None else float(np.float32(model.missing))
    if not (isinstance(x, Columns) and issparse(x.table)):
        return (
            None if np.isnan(stated) else (float(below_in_float32(stated)), float(at_most_in_float32(stated)))
        )
    # What a sparse matrix leaves out is missing, but a zero that it stores is not.
    if not np.isnan(stated) or x.table.count_nonzero() < x.table.nnz:
        raise NotLowered("its sparse input has both missing values and others that read as zero")
    return float(before(0)), 0.0


def _levels(stored: dict[str, Any], column: int) -> list[Any] | None:
    """The categories that it was trained on, which versions before 3.1 do not keep."""
    encodings = stored.get("cats", {}).get("enc")
    if not encodings:
        return None
    values, offsets = encodings[column]["values"], encodings[column].get("offsets")
    if offsets is None:
        return values
    # XGBoost 3.2 measures names in characters but stores them as bytes, which garbles them.
    if min(values, default=0) < 0:
        raise NotLowered("XGBoost does not keep the names of categories that are not ASCII")
    return [bytes(values[start:stop]).decode() for start, stop in itertools.pairwise(offsets)]
