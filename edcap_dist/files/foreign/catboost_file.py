"""CatBoost's binary and JSON files. It trusts a model's indices, so these are checked before it predicts."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import decode, naming, read_contents
from edcap_dist.files.foreign.checks import (
    UNCHECKED,
    require_size,
    require_trust,
    require_valid_indices,
    within,
)
from edcap_dist.files.limits import MODEL_BYTES
from edcap_dist.lowering.trees.cbm import EMPTY_SLOT, MAGIC, Cbm, Ctr

_LOSSES = (
    "Logloss",
    "CrossEntropy",
    "Focal",
    "MultiClass",
    "MultiClassOneVsAll",
    "PythonUserDefinedPerObject",
)
_SPLITS_A_BYTE, _MOST_DEPTH = 254, 16


def load(path: Path, trust: bool) -> Any:
    with naming(path):
        contents = read_contents(path, MODEL_BYTES)
    import catboost

    model = catboost.CatBoostClassifier()
    if contents.startswith(MAGIC):
        _check(Cbm(contents), path, trust)
        model.load_model(blob=contents)
    else:
        _check(Cbm(_from_json(model, contents, path)._serialize_model()), path, trust)
    # It reads its labels only when it is asked for them, which is when damaged ones show.
    require_size(path, 0, len(model.classes_))
    return model


def _from_json(model: Any, contents: bytes, path: Path) -> Any:
    with naming(path):
        text, _ = decode(contents)
    _check_json(json.loads(text), path)
    # It reads JSON only from a file, and only as UTF-8.
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "model.json")).write_text(text, "utf-8")
        return model.load_model(str(copy), "json")


def _check_json(document: Any, path: Path) -> None:
    if not isinstance(document, dict) or "features_info" not in document:
        raise InputError(f"{path} is not a CatBoost model, as save_model writes one.")
    if any(str(EMPTY_SLOT) in table["hash_map"] for table in document.get("ctr_data", {}).values()):
        raise InputError(
            f"CatBoost left some categories out when it wrote {path}, so the file predicts otherwise than the"
            " model did. Save the model as .cbm."
        )
    features = (each for kind in document["features_info"].values() for each in kind)
    count = sum(len(each.get("borders") or each.get("values") or ()) for each in features)
    splits = [split for tree in document.get("oblivious_trees", ()) for split in tree["splits"] or ()]
    waiting = list(document.get("trees", ()))
    while waiting:
        if "split" in (node := waiting.pop()):
            splits.append(node["split"])
            waiting += node["left"], node["right"]
    require_valid_indices(path, within(np.array([split["split_index"] for split in splits]), count))


def _check(parts: Cbm, path: Path, trust: bool) -> None:
    if parts.loss not in (*_LOSSES, None):
        raise InputError(f"{path} is not a classifier: its loss is {parts.loss}.")
    if parts.has_text:
        require_trust(path, trust, UNCHECKED.format("text or embedding features"))
        return
    columns = [*(number.column for number in parts.numbers.values()), *parts.columns.values()]
    require_size(path, max(columns, default=0) + 1, parts.width)
    counts = np.array(parts.split_counts)
    require_valid_indices(
        path,
        sorted(columns) == list(range(len(columns)))
        and all(list(kind) == list(range(len(kind))) for kind in (parts.numbers, parts.columns))
        and all(index in parts.columns for index, _ in parts.one_hot)
        and all(_is_valid(ctr, parts) for ctr in parts.ctrs)
        and within(parts.splits, max(1, counts.sum()))
        and within(parts.bytes_read, max(1, np.sum(-(-counts // _SPLITS_A_BYTE))))
        and len(parts.bytes_read) in (0, len(parts.splits))
        and _has_trees(parts),
    )


def _has_trees(parts: Cbm) -> bool:
    sizes, stops = parts.sizes.astype(np.int64), np.cumsum(parts.sizes)
    if parts.width < 1 or np.any(sizes < 0) or sizes.sum() != len(parts.splits):
        return False
    if not np.array_equal(parts.starts, stops - sizes):
        return False
    if not len(parts.steps):
        return within(sizes, _MOST_DEPTH + 1) and np.sum(1 << sizes) * parts.width == len(parts.values)
    if not len(parts.steps) == len(parts.leaves) == len(parts.splits) or not sizes.all():
        return False
    stays = np.arange(len(parts.steps)) + parts.steps.max(axis=1) < np.repeat(stops, sizes)
    return bool(stays.all()) and within(
        parts.leaves[~parts.steps.all(axis=1)], len(parts.values) - parts.width + 1
    )


def _is_valid(ctr: Ctr, parts: Cbm) -> bool:
    (categories, above, equal), is_used = ctr.combination, ctr.slots["key"] != EMPTY_SLOT
    one_hot = dict(parts.one_hot)
    return (
        # A search ends at an empty slot, and wraps around by a mask.
        not is_used.all()
        and len(is_used).bit_count() == 1
        and within(ctr.slots["row"][is_used], len(ctr.values) - 1)
        and set(categories) <= parts.columns.keys()
        and all(index in parts.numbers and border in parts.numbers[index].borders for index, border in above)
        and all(level in one_hot.get(index, ()) for index, level in equal)
    )
