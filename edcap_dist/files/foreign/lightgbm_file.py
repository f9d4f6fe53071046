"""LightGBM's text files. It trusts their indices, and a malformed tree ends its process, so they are checked first."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import decode, naming, read_contents
from edcap_dist.files.foreign.checks import (
    UNCHECKED,
    is_tree,
    require_size,
    require_trust,
    require_valid_indices,
    within,
)
from edcap_dist.files.limits import MODEL_BYTES

_END = "end of trees\n"
_TREE = re.compile(r"Tree=[0-9]+\n(?:[a-z_]+=[-+. 0-9aefin]*\n)+\n+")
# LightGBM reads no more lines of a tree than this.
_MOST_LINES = 22
_FOR_EACH_SPLIT = ("left_child", "right_child", "split_feature", "decision_type", "threshold")
_STATISTICS_OF_SPLITS = ("split_gain", "internal_value", "internal_weight", "internal_count")
# The bit of a decision type that marks a split by category.
_BY_CATEGORY = 1


def load(path: Path, trust: bool) -> Any:
    with naming(path):
        text, _ = decode(read_contents(path, MODEL_BYTES))
    objective = check(text, path, trust)
    if objective not in ("binary", "cross_entropy", "multiclass", "multiclassova"):
        raise InputError(f"{path} is not a classifier: its objective is {objective}.")
    import lightgbm
    from sklearn.preprocessing import LabelEncoder

    # The parameters of training are left out: predicting needs none, and a malformed one ends the process.
    trees, _, rest = text.partition(_END)
    categories = re.findall(r"(?m)^pandas_categorical:.*\n?", rest)
    booster = lightgbm.Booster(model_str="".join([trees, _END, "\n", *categories[-1:]]))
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


def check(text: str, path: Path, trust: bool) -> str:
    """Refuses a model's text with an index out of range, and returns its objective."""
    if not text.startswith("tree\n"):
        raise InputError(f"{path} is not a LightGBM model.")
    body, ended, rest = text.partition(_END)
    if not ended or ("\nparameters:" in rest and "\nend of parameters" not in rest):
        raise InputError(f"{path} is incomplete: its end is missing.")
    start, *blocks = re.split(r"(?m)^(?=Tree=)", body)
    header, trees = _fields(start), list(map(_fields, blocks))
    outputs, (objective, *settings) = int(header["num_tree_per_iteration"]), header["objective"].split()
    features = int(header["max_feature_idx"]) + 1
    require_size(path, features, outputs)
    if any(tree.get("is_linear", "0") != "0" for tree in trees):
        require_trust(path, trust, UNCHECKED.format("linear models as leaves"))
    sizes = header["tree_sizes"].split(" ")
    for number, (block, tree) in enumerate(zip(blocks, trees, strict=True)):
        is_whole = _TREE.fullmatch(block) and block.count("=") == len(tree) <= _MOST_LINES + 1
        if not is_whole or sizes[number : number + 1] != [str(len(block))]:
            raise InputError(f"{path} is damaged or was edited: tree {number} is not as LightGBM writes one.")
    require_valid_indices(
        path,
        # LightGBM ends a line at either of these too.
        not re.search(r"[\r\0]", start)
        and len(sizes) == len(trees)
        and 0 < outputs == int(header["num_class"])
        and all(each == f"num_class:{outputs}" for each in settings if each.startswith("num_class"))
        and len(trees) % outputs == 0
        and all(_tree_is_valid(tree, features) for tree in trees),
    )
    return objective


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n") if line)


def _tree_is_valid(tree: dict[str, str], features: int) -> bool:
    def column(name: str, kind: type = np.int64) -> np.ndarray:
        return np.array(tree.get(name, "").split(), kind)

    leaves, sets = int(tree["num_leaves"]), int(tree["num_cat"])
    left, right, feature, kinds = map(column, _FOR_EACH_SPLIT[:4])
    thresholds, bounds = column("threshold", float), column("cat_boundaries")
    lengths = dict.fromkeys(_FOR_EACH_SPLIT, leaves - 1) | {"leaf_value": leaves, "shrinkage": 1}
    if leaves > 1:
        lengths |= {name: leaves - 1 for name in _STATISTICS_OF_SPLITS if name in tree}
        lengths |= {name: leaves for name in ("leaf_weight", "leaf_count") if name in tree}
    if any(len(column(name, float)) != length for name, length in lengths.items()):
        return False
    # Leaves are written as ~leaf. Here they follow the splits.
    left, right = (np.where(child < 0, leaves - 1 + ~child, child) for child in (left, right))
    left, right, feature = (np.pad(each, (0, leaves)) for each in (left, right, feature))
    return (
        is_tree(np.arange(2 * leaves - 1) < leaves - 1, left, right, feature, features)
        and within(thresholds[kinds & _BY_CATEGORY != 0], sets)
        and (sets == 0 or (len(bounds) == sets + 1 and bounds[-1] == len(column("cat_threshold"))))
        and within(bounds, len(column("cat_threshold")) + 1, np.r_[0, bounds][:-1])
    )
