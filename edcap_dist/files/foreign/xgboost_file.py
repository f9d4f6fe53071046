"""XGBoost's JSON and UBJSON files. It trusts a model's indices, so these are checked before it loads one."""

import json
import re
from io import BytesIO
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

# A brace, and then the type of the first key's length.
_UBJSON = re.compile(rb"\{[iUIlL]")

_UBJSON_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_UBJSON_WORDS = {b"T": True, b"F": False, b"Z": None}


def load(path: Path, trust: bool) -> Any:
    with naming(path):
        contents = read_contents(path, MODEL_BYTES)
        text = None if _UBJSON.match(contents) else decode(contents)[0]
    document = parsed(contents) if text is None else json.loads(text)
    objective = check(document, path, trust)
    if text is not None:
        # XGBoost's own parser leaves escaped letters as they are, which would misname the features.
        contents = json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
    if not objective.startswith(("binary:", "multi:")):
        raise InputError(f"{path} is not a classifier: its objective is {objective}.")
    import xgboost

    model = xgboost.XGBClassifier()
    model.load_model(bytearray(contents))
    return model


def parsed(contents: bytes) -> Any:
    return _read_ubjson(BytesIO(contents)) if _UBJSON.match(contents) else json.loads(contents)


def check(document: Any, path: Path, trust: bool) -> str:
    """Refuses a model with an index out of range, and returns its objective."""
    learner = document.get("Model", document).get("learner") if isinstance(document, dict) else None
    if learner is None:
        raise InputError(f"{path} is not an XGBoost model, as save_model writes one.")
    settings, booster = learner["learner_model_param"], learner["gradient_booster"]
    features, outputs = int(settings["num_feature"]), max(1, int(settings["num_class"]))
    require_size(path, features, max(outputs, int(settings.get("num_target", 1))))
    model = booster.get("gbtree", booster)["model"]
    trees = model.get("trees", [])
    leaf_sizes = (int(tree["tree_param"]["size_leaf_vector"]) for tree in trees)
    if booster["name"] == "gblinear" or any(size > 1 for size in leaf_sizes):
        require_trust(path, trust, UNCHECKED.format("linear models or vectors as leaves"))
    elif any(map(len, model.get("cats", {}).values())):
        require_trust(path, trust, UNCHECKED.format("tables of categories"))
    else:
        rounds = np.array(model.get("iteration_indptr", [0]))
        require_valid_indices(
            path,
            len(trees) == int(model["gbtree_model_param"]["num_trees"])
            and sorted(tree["id"] for tree in trees) == list(range(len(trees)))
            and len(model["tree_info"]) == len(booster.get("weight_drop", trees)) == len(trees)
            and within(np.array(model["tree_info"]), outputs)
            and within(rounds, len(trees) + 1, np.r_[0, rounds[:-1]])
            and all(_tree_is_valid(tree, features) for tree in trees),
        )
    return learner["objective"]["name"]


def _tree_is_valid(tree: dict[str, Any], features: int) -> bool:
    names = "left_children", "right_children", "parents", "split_indices"
    left, right, parents, feature = (np.array(tree[name], np.int64) for name in names)
    starts, sizes, owners = (
        np.array(tree.get(f"categories_{name}", ()), np.int64) for name in ("segments", "sizes", "nodes")
    )
    inner, categories = left != -1, np.array(tree.get("categories", ()))
    return (
        len(left) == int(tree["tree_param"]["num_nodes"])
        and int(tree["tree_param"]["size_leaf_vector"]) >= 0
        and is_tree(inner, left, right, feature, features)
        # Prediction takes the right child to be the node after the left.
        and np.array_equal(right[inner], left[inner] + 1)
        and within(parents[1:], len(left))
        and np.array_equal(owners, np.flatnonzero(tree.get("split_type", ())))
        and len(starts) == len(sizes) == len(owners)
        and within(np.r_[starts, sizes, starts + sizes], len(categories) + 1)
        and within(categories, 2**24)
    )


def _read_ubjson(stream: BytesIO, marker: bytes | None = None) -> Any:
    """The next value in Universal Binary JSON, as far as XGBoost writes it. An array of numbers is numpy's."""
    marker = marker or stream.read(1)
    if marker in _UBJSON_WORDS:
        return _UBJSON_WORDS[marker]
    if marker in _UBJSON_NUMBERS:
        return _numbers(stream, marker, 1).item()
    if marker == b"S":
        return stream.read(_read_ubjson(stream)).decode()
    if marker == b"{":
        entries = {}
        while (marker := stream.read(1)) != b"}":
            key = stream.read(_read_ubjson(stream, marker)).decode()
            entries[key] = _read_ubjson(stream)
        return entries
    if marker == b"[":
        kind = stream.read(1) if (marker := stream.read(1)) == b"$" else None
        if (stream.read(1) if kind else marker) == b"#":
            count = _read_ubjson(stream)
            return _numbers(stream, kind, count) if kind else [_read_ubjson(stream) for _ in range(count)]
    raise ValueError(f"byte {stream.tell()} does not start a value")


def _numbers(stream: BytesIO, marker: bytes, count: int) -> np.ndarray:
    kind = np.dtype(_UBJSON_NUMBERS[marker])
    return np.frombuffer(stream.read(count * kind.itemsize), kind, count)
