"""LightGBM, read from its text. It works in float64, goes left where a point is at most, and flushes tiny values."""

from dataclasses import replace
from typing import Any

import numpy as np

from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, picked
from edcap_dist.lowering.blocks.columns import Source
from edcap_dist.lowering.trees.arrays import TreeArrays, before, boosted, coded, members

# Values no larger than this are 0.
_TINY = float(np.float32(1e-35))
# The bits of a split's decision type.
_BY_CATEGORY, _MISSING_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
# Settings that reach `predict` and change its sums.
_AT_PREDICTION = ("pred_early_stop", "start_iteration_predict", "num_iteration_predict")
# Where each class has its own logistic function, sums further apart than this may round to a tie.
_WORST_BLUR = 1e-3
_UNDERFLOW = -700

Fields = dict[str, str]


def classifier(model: Any, x: Source) -> Heads:
    if callable(model.objective_) or any(model.get_params().get(name) for name in _AT_PREDICTION):
        raise NotLowered("its objective is a function, or it stops early as it predicts")
    return _heads(model.booster_, x)


def booster(model: Any, x: Source) -> Heads:
    """A bare booster predicts probabilities: of two classes, only the second's, for a threshold to cut."""
    heads = _heads(model, x)
    if model.num_model_per_iteration() > 1:
        return heads
    return replace(heads, scores=picked(heads.method("predict_proba"), [1]))


def _heads(model: Any, x: Source) -> Heads:
    # Like `predict`, this leaves out the rounds after the best.
    text = model.model_to_string().partition("\nend of trees")[0]
    header, *trees = map(_fields, text.split("\nTree="))
    objective, *settings = header.get("objective", "function").split()
    if objective not in ("binary", "cross_entropy", "multiclass", "multiclassova"):
        raise NotLowered(f"LightGBM's {objective} has no compiled form")
    if not trees or any(tree.get("is_linear") == "1" for tree in trees):
        raise NotLowered("it has no trees, or their leaves are linear models")
    forest = _forest(header, trees, x, model.pandas_categorical)
    steepness = float(dict(setting.split(":") for setting in settings).get("sigmoid", 1))
    if objective != "multiclassova":
        return replace(boosted(forest, steepness), decision=None)
    # A tie takes two classes, so the second highest sum says how flat their curves can be there.
    flattest = steepness * max(np.sort(forest.high)[-2], 0.0)
    if flattest > np.log(_WORST_BLUR / forest.roundoff) or steepness * forest.low.max() < _UNDERFLOW:
        raise NotLowered("its probabilities may round to ties")
    blur = 16 * forest.roundoff * float(np.exp(flattest)) / steepness
    return Heads(replace(forest, blur=blur))


def _fields(block: str) -> Fields:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _forest(header: Fields, trees: list[Fields], x: Source, levels: list[list[Any]] | None) -> Forest:
    """Each tree's splits come first among its nodes, and then its leaves."""
    leaves = np.array([int(tree["num_leaves"]) for tree in trees])
    sizes, splits = 2 * leaves - 1, np.repeat(leaves - 1, 2 * leaves - 1)
    is_split = np.repeat(np.tile([True, False], len(trees)), np.column_stack([leaves - 1, leaves]).ravel())

    def spread(name: str, kind: type, where: np.ndarray = is_split) -> np.ndarray:
        column: np.ndarray = np.zeros(len(is_split), kind)
        column[where] = np.array(" ".join(tree[name] for tree in trees).split(), kind)
        return column

    children = spread("left_child", int), spread("right_child", int)
    left, right = (np.where(child < 0, splits + ~child, child) for child in children)
    arrays = TreeArrays(sizes.tolist(), np.where(is_split, left, -1), right, spread("split_feature", int))
    kinds, thresholds = spread("decision_type", int), spread("threshold", float)

    plain = np.flatnonzero(is_split & (kinds & _BY_CATEGORY == 0))
    arrays.cut(plain, thresholds[plain])
    zero_left = np.where(kinds & _ZERO_IS_MISSING, kinds & _MISSING_LEFT > 0, thresholds >= 0)
    arrays.divert(plain, float(before(-_TINY)), _TINY, thresholds[plain], zero_left[plain])
    # Where training saw no NaN, one is read as 0. Among categories, it always goes to the right.
    nan_left = np.where(kinds & _NAN_IS_MISSING, kinds & _MISSING_LEFT > 0, zero_left)
    arrays.missing_left = nan_left & (kinds & _BY_CATEGORY == 0)

    for node in np.flatnonzero(kinds & _BY_CATEGORY):
        codes = _categories(trees[arrays.trees[node]], int(thresholds[node]))
        # These go to the left. A value is cut down to a whole number, so all above -1 are 0.
        arrays.cut(np.array([node]), -np.inf)
        arrays.cut(np.full(len(codes), node), np.where(codes, before(codes), -1.0), before(codes + 1))

    width = int(header["num_tree_per_iteration"])
    averaged_rounds = len(trees) // width if "average_output" in header else 1
    values = spread("leaf_value", float, ~is_split) / averaged_rounds
    return arrays.forest(coded(x, levels), values[:, None], np.zeros(width), np.arange(len(trees)) % width)


def _categories(tree: Fields, number: int) -> np.ndarray:
    start, stop = map(int, tree["cat_boundaries"].split()[number : number + 2])
    return np.flatnonzero(members(np.array(tree["cat_threshold"].split()[start:stop], np.uint32)))


RULES = {"Booster": booster, "LGBMClassifier": classifier}
