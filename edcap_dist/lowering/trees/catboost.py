"""CatBoost. It rounds a number to float32, goes right where it is above a border, and sums in float64.

The trees read bins: how many of its borders a number or a CTR lies above. Where a bin follows one axis, it is a
feature. The bins of a CTR on several columns come from a first forest, which looks them up.
"""

import json
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import Heads, NotLowered, floats
from edcap_dist.lowering.blocks.columns import Columns, Source
from edcap_dist.lowering.trees.arrays import TreeArrays, TreeInput, at_most_in_float32, boosted
from edcap_dist.lowering.trees.cbm import EMPTY_SLOT, Cbm, Combination, Ctr
from edcap_dist.lowering.trees.lookups import Lookup, lookup_forest

_MULTIPLIER = np.uint64(0x4906BA494954CB65)
# Its probabilities come from an exponential of its own.
_BLUR = 1e-9
# Of the levels of all combinations together.
_MOST_COMBINED_LEVELS = 1 << 26


def classifier(model: Any, x: Source) -> Heads:
    parts = Cbm(model._serialize_model())
    if parts.has_text or not len(parts.sizes):
        raise NotLowered("it reads text or embeddings, or has no trees")
    source, units, cuts = _Bins(parts, x).splits() if isinstance(x, Columns) else _mixed(parts, x)
    sizes, children, splits, rows = _uneven(parts) if len(parts.steps) else _symmetric(parts)
    arrays = TreeArrays(sizes, children[:, 0], children[:, 1], units[splits])
    arrays.cut(inner := np.flatnonzero(arrays.is_split), cuts[splits[inner]])
    scale, bias = model.get_scale_and_bias()
    bias = np.zeros(parts.width) + bias
    if parts.width == 1:
        threshold = model.get_probability_threshold()
        if not 0 < threshold < 1:
            raise NotLowered("its threshold is at an end of the probabilities")
    values = scale * parts.values.reshape(-1, parts.width)[rows]
    heads = boosted(arrays.forest(TreeInput(source), values, bias, blur=_BLUR))
    if parts.width == 1 and threshold != 0.5:
        turning_point = nodes.Constant(np.array([math.log(threshold / (1 - threshold))]))
        heads = replace(heads, scores=nodes.Concat((turning_point, heads.method("decision_function"))))
    has_softmax = parts.width == 1 or parts.loss == "MultiClass"
    return Heads(heads.scores, heads.probabilities if has_softmax else None)


def _mixed(parts: Cbm, x: nodes.Node) -> tuple[nodes.Node, np.ndarray, np.ndarray]:
    """As `_Bins.splits`, behind a step that mixes columns."""
    if parts.columns:
        raise NotLowered("it takes categories from a step that mixes columns")
    numbers = parts.numbers.values()
    units = np.repeat([number.column for number in numbers], parts.split_counts)
    return x, units, at_most_in_float32(np.concatenate([number.borders for number in numbers]))


class _Bins:
    """The bins of a model's features, at the cells of a traced table."""

    def __init__(self, parts: Cbm, x: Columns) -> None:
        self._parts, self._tracer = parts, x.tracer
        table = pd.DataFrame(floats(x.table) if x.is_sparse else x.table)
        self._features: list[np.ndarray] = []
        self._numbers = {}
        for index, (column, borders, missing_is_high) in parts.numbers.items():
            with np.errstate(over="ignore"):
                values = table.iloc[:, column].to_numpy(np.float32, na_value=np.nan)
            bins = np.where(np.isnan(values), missing_is_high * len(borders), borders.searchsorted(values))
            self._numbers[index] = self._added(bins)
        levels = {index: pd.factorize(table.iloc[:, column]) for index, column in parts.columns.items()}
        self._codes = {index: codes for index, (codes, _) in levels.items()}
        known = _hashes([level for _, distinct in levels.values() for level in distinct])
        self._hashes = {
            index: np.array([known[str(level)] for level in distinct], np.uint32).view(np.int32)
            for index, (_, distinct) in levels.items()
        }
        self._code_units: dict[int, int] = {}
        self._level_units: dict[tuple[int, int], int] = {}
        self._combined_levels = 0

    def splits(self) -> tuple[nodes.Node, np.ndarray, np.ndarray]:
        """The node that the trees read, and each split's unit and cut."""
        parts = self._parts
        for index, levels in parts.one_hot:
            for level in levels.tolist():
                self._level_units[index, level] = self._added(
                    self._hashes[index][self._codes[index]] == level
                )
        combined: dict[Combination, list[int]] = {}
        ctr_units = np.zeros(len(parts.ctrs), np.int64)
        for number, ctr in enumerate(parts.ctrs):
            if sum(map(len, ctr.combination)) > 1:
                combined.setdefault(ctr.combination, []).append(number)
            else:
                codes = self._codes[ctr.combination.categories[0]]
                ctr_units[number] = self._added(_looked_up(ctr, self._keys(ctr.combination))[codes])
        lookups = [self._lookup([parts.ctrs[n] for n in numbers]) for numbers in combined.values()]
        source = self._tracer.input_for(floats(self._features).T)
        if lookups:
            first = lookup_forest(source, lookups)
            for unit, numbers in zip(first.units, combined.values(), strict=True):
                ctr_units[numbers] = source.width + unit + np.arange(len(numbers))
            source = nodes.Concat((source, first))
        units = [*self._numbers.values(), *self._level_units.values(), *ctr_units]
        counts = [len(number.borders) for number in parts.numbers.values()] + [1] * len(self._level_units)
        counts += [len(ctr.borders) for ctr in parts.ctrs]
        return source, np.repeat(units, counts), np.concatenate([np.arange(count) + 0.5 for count in counts])

    def _added(self, feature: np.ndarray) -> int:
        self._features.append(feature)
        return len(self._features) - 1

    def _lookup(self, ctrs: Sequence[Ctr]) -> Lookup:
        """The bins of CTRs that share a combination."""
        categories, above, equal = combination = ctrs[0].combination
        levels = [len(self._hashes[index]) for index in categories] + [2] * (len(above) + len(equal))
        self._combined_levels += math.prod(1 << (count - 1).bit_length() for count in levels)
        if self._combined_levels > _MOST_COMBINED_LEVELS:
            raise NotLowered(f"its CTRs combine more than {_MOST_COMBINED_LEVELS:,} levels of categories")
        for index in set(categories) - self._code_units.keys():
            self._code_units[index] = self._added(self._codes[index])
        sides = [(self._code_units[index], 0) for index in categories]
        sides += [(self._numbers[i], int(self._parts.numbers[i].borders.searchsorted(at))) for i, at in above]
        sides += [(self._level_units[pair], 0) for pair in equal]
        keys = self._keys(combination)
        return Lookup(sides, np.stack([_looked_up(ctr, keys) for ctr in ctrs], axis=-1))

    def _keys(self, combination: Combination) -> np.ndarray:
        """The key of every combination of levels, with a dimension for each category and then each split."""
        elements = [self._hashes[index].astype(np.uint64) for index in combination.categories]
        elements += [np.arange(2, dtype=np.uint64)] * (len(combination.above) + len(combination.equal))
        keys = np.zeros((), np.uint64)
        for element in elements:
            keys = _MULTIPLIER * (keys[..., None] + _MULTIPLIER * element)
        return keys


def _looked_up(ctr: Ctr, keys: np.ndarray) -> np.ndarray:
    slots = ctr.slots[ctr.slots["key"] != EMPTY_SLOT]
    rows = np.append(slots["row"].astype(np.int64), -1)[pd.Index(slots["key"]).get_indexer(keys.ravel())]
    return ctr.borders.searchsorted(ctr.values).astype(np.int16)[rows].reshape(keys.shape)


def _hashes(levels: list[Any]) -> dict[str, int]:
    """CatBoost's hash of each level's text. It tells them only in the export of a model, so a tiny one is made."""
    if not levels:
        return {}
    catboost, rows = sys.modules["catboost"], [[float(row), level] for row, level in enumerate(levels * 2)]
    pool = catboost.Pool(rows, np.arange(len(rows)) % 2, cat_features=[1], thread_count=1)
    settings = {"iterations": 1, "depth": 1, "thread_count": 1, "ignored_features": [1]}
    tiny = catboost.CatBoostRegressor(**settings, silent=True, allow_writing_files=False).fit(pool)
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_model(str(file := Path(folder, "model.json")), "json", pool=pool)
        listed = json.loads(file.read_bytes())["features_info"]["cat_features_hash"]
    hashes = {each["value"]: each["hash"] % 2**32 for each in listed}
    if hashes.keys() != set(map(str, levels)):
        raise NotLowered("CatBoost spells some of its categories in a way of its own")
    return hashes


# Each tree's number of nodes, and each node's children, split and row of values.
_Nodes = tuple[list[int], np.ndarray, np.ndarray, np.ndarray]


def _symmetric(parts: Cbm) -> _Nodes:
    """Full trees in breadth-first order. The root has a tree's last split, which is the highest bit of a leaf."""
    leaves = 1 << parts.sizes.astype(np.int64)
    sizes = 2 * leaves - 1
    trees = np.repeat(np.arange(len(sizes)), sizes)
    node = np.arange(len(trees)) - (np.cumsum(sizes) - sizes)[trees]
    leaf, depth = node + 1 - leaves[trees], np.frexp(node + 1)[1]
    children = np.where(leaf[:, None] < 0, 2 * node[:, None] + [1, 2], -1)
    splits = np.append(parts.splits, 0)[np.where(leaf < 0, (parts.starts + parts.sizes)[trees] - depth, -1)]
    return sizes.tolist(), children, splits, (np.cumsum(leaves) - leaves)[trees] + leaf.clip(min=0)


def _uneven(parts: Cbm) -> _Nodes:
    """A step of 0 ends at the node's own values, so a split with one such step gets a leaf straight after it."""
    is_split, ends = parts.steps.any(axis=1), parts.steps == 0
    copies = 1 + (is_split & ends.any(axis=1))
    places, origins = np.cumsum(copies) - copies, np.repeat(np.arange(len(copies)), copies)
    targets = places[np.arange(len(places))[:, None] + parts.steps] + ends
    children = np.full((len(origins), 2), -1)
    children[places[is_split]] = (targets - np.repeat(places[parts.starts], parts.sizes)[:, None])[is_split]
    rows = np.where(ends.any(axis=1), parts.leaves // parts.width, 0)
    return np.add.reduceat(copies, parts.starts).tolist(), children, parts.splits[origins], rows[origins]


RULES = {"CatBoostClassifier": classifier}
