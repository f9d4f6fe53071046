"""scikit-learn's trees. All but the histogram booster round a point to float32, and go left where it is at most."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edcap_dist.lowering.blocks.basics import Heads, NotLowered, against_zero, floats, scaled
from edcap_dist.lowering.blocks.columns import Columns, Source
from edcap_dist.lowering.calling.library import library_name
from edcap_dist.lowering.trees.arrays import (
    TreeArrays,
    at_most_in_float32,
    before,
    boosted,
    members,
    tree_input,
)

# The histogram booster takes a negative code for a missing category.
_MISSING = -1.0


def are_trees(models: Sequence[Any]) -> bool:
    kinds = {type(model): model for model in models}.values()
    return all(library_name(model) in ("DecisionTreeClassifier", "ExtraTreeClassifier") for model in kinds)


def single_tree(model: Any, x: Source) -> Heads:
    return _averaged(_tree_arrays([model]), _values([model]), x)


def random_forest(model: Any, x: Source) -> Heads:
    return _averaged(_tree_arrays(model.estimators_), _values(model.estimators_), x)


def bagged_trees(model: Any, x: Source) -> Heads:
    """Each tree may know only some features and some classes."""
    classes = np.eye(len(model.classes_))
    shares = np.vstack([_values([tree]) @ classes[tree.classes_] for tree in model.estimators_])
    return _averaged(_tree_arrays(model.estimators_, model.estimators_features_), shares, x)


def gradient_boosting(model: Any, x: Source) -> Heads:
    start = model.init_
    if start != "zero" and (library_name(start) != "DummyClassifier" or start.strategy == "stratified"):
        raise NotLowered("its boosting starts from another model")
    trees, (rounds, width) = model.estimators_.ravel(), model.estimators_.shape
    arrays, bias = _tree_arrays(trees), model._raw_predict_init(np.zeros((1, model.n_features_in_)))[0]
    units = np.tile(np.arange(width), rounds)
    forest = arrays.forest(tree_input(x), model.learning_rate * _values(trees), bias, units)
    return boosted(forest, 2 if model.loss == "exponential" else 1)


def histogram_boosting(model: Any, x: Source) -> Heads:
    if model._preprocessor is not None:
        if not isinstance(x, Columns):
            raise NotLowered("it takes categories from a step that mixes columns")
        table = floats(x.through(model._preprocessor).table)
        x = replace(x, table=np.where(np.isnan(table) & model._is_categorical_remapped, _MISSING, table))
    trees = [tree for one_round in model._predictors for tree in one_round]
    rows = np.concatenate([tree.nodes for tree in trees])
    left = np.where(rows["is_leaf"], -1, rows["left"].astype(np.int64))
    arrays = TreeArrays([len(tree.nodes) for tree in trees], left, rows["right"], rows["feature_idx"])
    arrays.missing_left = rows["missing_go_to_left"]
    by_category = arrays.is_split & (rows["is_categorical"] > 0)
    plain, owners = np.flatnonzero(arrays.is_split & ~by_category), np.flatnonzero(by_category)
    arrays.cut(plain, rows["num_threshold"][plain])
    if len(owners):
        sets = zip(arrays.trees[owners], rows["bitset_idx"][owners], strict=True)
        goes_left = members(np.array([trees[tree].raw_left_cat_bitsets[index] for tree, index in sets]))
        holders, codes = np.nonzero(goes_left)
        arrays.cut(owners, np.where(rows["missing_go_to_left"][owners], before(0), -np.inf))
        arrays.cut(owners[holders], before(codes), before(codes + 1))
    bias = model._baseline_prediction.ravel()
    units = np.arange(len(trees)) % len(bias)
    return boosted(arrays.forest(tree_input(x), rows["value"][:, None], bias, units))


def adaptive_boosting(model: Any, x: Source) -> Heads:
    trees, classes = model.estimators_, len(model.classes_)
    if classes < 2 or not are_trees(trees) or getattr(model, "algorithm", None) == "SAMME.R":
        raise NotLowered("AdaBoost is compiled only where trees cast whole votes")
    if any(tree.classes_.tolist() != model.classes_.tolist() for tree in trees):
        raise NotLowered("one of its trees has other classes")
    # A tree adds its weight to one class, and takes as much from the others together.
    ballots = np.array([[-2.0], [2.0]]) if classes == 2 else (classes * np.eye(classes) - 1) / (classes - 1)
    arrays, weights = _tree_arrays(trees), model.estimator_weights_ / model.estimator_weights_.sum()
    values = ballots[_values(trees).argmax(axis=1)] * weights[arrays.trees, None]
    forest = arrays.forest(tree_input(x), values, np.zeros(values.shape[1]), blur=(len(trees) + 8) * 2.0**-51)
    return boosted(forest, 1 / (classes - 1))


def isolation_forest(model: Any, x: Source) -> Heads:
    """A point is an outlier where 2^(-depths / usual) is above -offset, which is where its depths are small."""
    from sklearn.ensemble._iforest import _average_path_length

    usual = len(model.estimators_) * float(_average_path_length([model._max_samples])[0])
    if not usual:
        raise NotLowered("it was fitted to one row")
    some_features = model._max_features != model.n_features_in_
    arrays = _tree_arrays(model.estimators_, model.estimators_features_ if some_features else None)
    depths = np.concatenate(model._decision_path_lengths)
    depths = depths + np.concatenate(model._average_path_length_per_tree)
    bias = [usual * np.log2(-model.offset_)]
    lead = arrays.forest(tree_input(x), depths[:, None] - 1.0, bias, blur=usual * 2.0**-48)
    return Heads(against_zero(lead, first=True))


def _averaged(arrays: TreeArrays, shares: np.ndarray, x: Source) -> Heads:
    """The heads of trees whose shares are averaged. Comparing the sums undivided keeps their ties exact."""
    forest = arrays.forest(tree_input(x), shares, np.zeros(shares.shape[1]))
    trees = len(forest.roots)
    denominator = round(trees / forest.grain) if forest.grain else None
    return Heads(forest, scaled(forest, 1 / trees), denominator=denominator)


def _tree_arrays(models: Sequence[Any], columns: Sequence[np.ndarray] | None = None) -> TreeArrays:
    """The trees' splits. `columns` has, for each tree, the features that it was given."""
    trees = [model.tree_ for model in models]
    left, right, features, thresholds, missing_left = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("children_left", "children_right", "feature", "threshold", "missing_go_to_left")
    )
    if columns is not None:
        pairs = zip(columns, trees, strict=True)
        features = np.concatenate([given[np.maximum(tree.feature, 0)] for given, tree in pairs])
    arrays = TreeArrays([tree.node_count for tree in trees], left, right, features)
    splits, arrays.missing_left = np.flatnonzero(arrays.is_split), missing_left
    arrays.cut(splits, at_most_in_float32(thresholds[splits]))
    return arrays


def _values(models: Sequence[Any]) -> np.ndarray:
    """`(nodes, classes)` shares, or a regressor's `(nodes, 1)` values."""
    return np.concatenate([model.tree_.value[:, 0] for model in models])


RULES = {
    "AdaBoostClassifier": adaptive_boosting,
    "DecisionTreeClassifier": single_tree,
    "ExtraTreeClassifier": single_tree,
    "ExtraTreesClassifier": random_forest,
    "GradientBoostingClassifier": gradient_boosting,
    "HistGradientBoostingClassifier": histogram_boosting,
    "IsolationForest": isolation_forest,
    "RandomForestClassifier": random_forest,
}
