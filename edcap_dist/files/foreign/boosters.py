"""XGBoost's and LightGBM's own model files. Both trust a model's indices, so these are checked before it loads."""

import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from edcap_dist.errors import InputError
from edcap_dist.files.foreign import ubjson
from edcap_dist.files.foreign.trust import is_tree, require_sound, require_trust, within

_UNCHECKED = "has {}, whose indices are not checked"
# The bit of LightGBM's decision type that marks a split by category.
_BY_CATEGORY = 1


def load_xgboost(path: Path, trust: bool) -> Any:
    contents = path.read_bytes()
    objective = check_xgboost(contents, path, trust)
    if not objective.startswith(("binary:", "multi:")):
        raise InputError(f"{path} is not a classifier: its objective is {objective}.")
    import xgboost

    model = xgboost.XGBClassifier()
    model.load_model(bytearray(contents))
    return model


def load_lightgbm(path: Path, trust: bool) -> Any:
    text = path.read_text("utf-8", "replace")
    objective = check_lightgbm(text, path, trust)
    if objective not in ("binary", "cross_entropy", "multiclass", "multiclassova"):
        raise InputError(f"{path} is not a classifier: its objective is {objective}.")
    import lightgbm
    from sklearn.preprocessing import LabelEncoder

    booster = lightgbm.Booster(model_str=text)
    model: Any = lightgbm.LGBMClassifier(verbose=-1)
    classes, features = np.arange(max(2, booster.num_model_per_iteration())), booster.num_feature()
    # LightGBM has no public way to make a classifier of a booster. This is what `fit` sets.
    model.__dict__.update(
        _Booster=booster,
        _objective=objective,
        _le=LabelEncoder().fit(classes),
        _classes=classes,
        _n_classes=len(classes),
        _n_features=features,
        _n_features_in=features,
        _fitted_with_feature_names=booster.feature_name() != [f"Column_{n}" for n in range(features)],
        fitted_=True,
    )
    return model


def check_xgboost(contents: bytes, path: Path, trust: bool) -> str:
    """Refuses a model in JSON or UBJSON that points astray, and returns its objective."""
    is_text = re.match(rb'\s*\{\s*"', contents)
    document = json.loads(contents) if is_text else ubjson.read(io.BytesIO(contents))
    learner = document.get("Model", document).get("learner")
    if learner is None:
        raise InputError(f"{path} is not an XGBoost model.")
    settings, booster = learner["learner_model_param"], learner["gradient_booster"]
    model = booster.get("gbtree", booster)["model"]
    trees = model.get("trees", [])
    if booster["name"] == "gblinear" or any(
        int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees
    ):
        require_trust(path, trust, _UNCHECKED.format("linear models or vectors as leaves"))
    elif len(model.get("cats", {}).get("enc", ())):
        require_trust(path, trust, _UNCHECKED.format("tables of categories"))
    else:
        rounds = np.array(model.get("iteration_indptr", [0]))
        require_sound(
            path,
            sorted(tree["id"] for tree in trees) == list(range(int(model["gbtree_model_param"]["num_trees"])))
            and len(model["tree_info"]) == len(booster.get("weight_drop", trees)) == len(trees)
            and within(np.array(model["tree_info"]), max(1, int(settings["num_class"])))
            and within(rounds, len(trees) + 1, np.r_[0, rounds[:-1]])
            and all(_is_xgboost_tree(tree, int(settings["num_feature"])) for tree in trees),
        )
    return learner["objective"]["name"]


def _is_xgboost_tree(tree: dict[str, Any], features: int) -> bool:
    names = "left_children", "right_children", "parents", "split_indices"
    left, right, parents, feature = (np.array(tree[name], np.int64) for name in names)
    starts, sizes, owners = (
        np.array(tree.get(f"categories_{name}", ()), np.int64) for name in ("segments", "sizes", "nodes")
    )
    inner, categories = left != -1, np.array(tree.get("categories", ()))
    return (
        len(left) == int(tree["tree_param"]["num_nodes"])
        and is_tree(inner, left, right, feature, features)
        # Prediction takes the right child to be the node after the left.
        and np.array_equal(right[inner], left[inner] + 1)
        and within(parents[1:], len(left))
        and np.array_equal(owners, np.flatnonzero(tree.get("split_type", ())))
        and len(starts) == len(sizes) == len(owners)
        and within(np.r_[starts, sizes, starts + sizes], len(categories) + 1)
        and within(categories, 2**24)
    )


def check_lightgbm(text: str, path: Path, trust: bool) -> str:
    """Refuses a model's text that points astray, and returns its objective."""
    if not text.startswith("tree\n"):
        raise InputError(f"{path} is not a LightGBM model.")
    body, ended, _ = text.partition("end of trees\n")
    blocks = re.split(r"(?m)^(?=Tree=)", body)
    header, *trees = (dict(line.partition("=")[::2] for line in block.split("\n")) for block in blocks)
    outputs, (objective, *settings) = int(header["num_tree_per_iteration"]), header["objective"].split()
    if any(tree.get("is_linear", "0") != "0" for tree in trees):
        require_trust(path, trust, _UNCHECKED.format("linear models as leaves"))
    require_sound(
        path,
        # LightGBM ends a line at a carriage return too, and a tree at its first empty line.
        bool(ended)
        and not re.search(r"[\r\0]|\n\n(?!\n|Tree=|$)", body)
        and header["tree_sizes"].split() == [str(len(block.encode())) for block in blocks[1:]]
        and 0 < outputs == int(header["num_class"])
        and all(each == f"num_class:{outputs}" for each in settings if each.startswith("num_class"))
        and len(trees) % outputs == 0
        and all(_is_lightgbm_tree(tree, int(header["max_feature_idx"]) + 1) for tree in trees),
    )
    return objective


def _is_lightgbm_tree(tree: dict[str, str], features: int) -> bool:
    def column(name: str, kind: type = np.int64) -> np.ndarray:
        return np.array(tree.get(name, "").split(), kind)

    leaves, sets = int(tree["num_leaves"]), int(tree["num_cat"])
    left, right, feature, kinds = map(column, ("left_child", "right_child", "split_feature", "decision_type"))
    thresholds, bounds = column("threshold", float), column("cat_boundaries")
    if {len(each) + 1 for each in (left, right, feature, kinds, thresholds)} != {leaves}:
        return False
    # Leaves are written as ~leaf. Here they follow the splits.
    left, right, feature = (
        np.pad(each, (0, leaves))
        for each in (*(np.where(c < 0, leaves - 1 + ~c, c) for c in (left, right)), feature)
    )
    return (
        len(column("leaf_value", float)) == leaves
        and is_tree(np.arange(2 * leaves - 1) < leaves - 1, left, right, feature, features)
        and within(thresholds[kinds & _BY_CATEGORY != 0], sets)
        and (sets == 0 or len(bounds) == sets + 1)
        and within(bounds, len(column("cat_threshold")) + 1, np.r_[0, bounds][:-1])
    )
