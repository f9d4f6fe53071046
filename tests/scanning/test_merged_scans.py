"""Scans that merge cells: against the model's own labels, against closed forms, and through stores and faults."""

import copy
import json
import math
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import edcap_dist as ed
from edcap_dist.core.box import MergedBox
from edcap_dist.engines.compiled import kernels
from edcap_dist.engines.merging import engine, merger, weighing
from edcap_dist.scanning import schedule, shortcuts
from tests import oracles

X, Y = load_iris(return_X_y=True)
CELLS = [21, 9, 30, 17]
FOREST = RandomForestClassifier(6, random_state=0).fit(X, Y)
MIXED = pd.DataFrame({"a": np.where(np.arange(150) % 7, X[:, 0], np.nan), "b": X[:, 2], "c": X[:, 1]})
MIXED["kind"] = pd.Categorical((X[:, 3] * 37).astype(int) % 9)
ON_ONE_COLUMN = make_pipeline(make_column_transformer(("passthrough", [1])), LogisticRegression())
CASES = {
    "a forest whose votes tie": (FOREST, X, {}),
    "a confidence": (XGBClassifier(n_estimators=8, n_jobs=1), X, {"confidence": 0.7}),
    "categories and missing values": (HistGradientBoostingClassifier(max_iter=6), MIXED, {}),
    "a vote with a linear model": (
        VotingClassifier([("f", FOREST), ("l", ON_ONE_COLUMN)], voting="soft"),
        X,
        {},
    ),
}


@pytest.fixture
def always_merge(monkeypatch):
    """Grids that a test can check cell by cell would be one leaf of the search, and not worth merging."""
    monkeypatch.setattr(merger, "batch_cells", lambda *_: 600)
    monkeypatch.setattr(merger, "_CELLS_A_START", 1)
    monkeypatch.setattr(shortcuts, "_FEWEST_TO_MERGE", 0)
    monkeypatch.setattr(shortcuts, "_LEAST_GAIN", {False: 1, True: 1})
    monkeypatch.setattr(shortcuts, "_TO_REPAY_PRUNING", math.inf)


def counts(report):
    return [*report.per_class.region_cells, report.rejected_cells]


def own_counts(model):
    centres = oracles.centres(list(zip(X.min(0), X.max(0), strict=True)), CELLS)
    return np.bincount(model.predict(centres), minlength=4).tolist()


def stop_after(shards, monkeypatch, *arguments, **options):
    accept, seen = schedule.Schedule.accept, []

    def accept_some(self, result):
        if len(seen) == shards:
            raise KeyboardInterrupt
        seen.extend(filter(None, [shard := accept(self, result)]))
        return shard

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schedule.Schedule, "accept", accept_some)
        ed.scan(*arguments, **options)


@pytest.mark.parametrize("name", CASES)
def test_counts_and_stored_labels_are_the_models_own(name, always_merge, monkeypatch, tmp_path):
    model, rows, options = CASES[name]
    arguments, options = (model.fit(rows, Y), rows, Y), options | {"cells": CELLS, "details": False}
    own = ed.scan(*arguments, engine="black-box", store=tmp_path / "own", **options)
    merged = ed.scan(*arguments, **options)
    monkeypatch.setattr(shortcuts, "_TO_REPAY_PRUNING", 0)
    pruned = ed.scan(*arguments, **options)
    monkeypatch.setattr("edcap_dist.scanning.plan._SURVEY_SHARE", math.inf)
    monkeypatch.setattr("edcap_dist.engines.pruning.survey._WORTH_IT", math.inf)
    stored = ed.scan(*arguments, store=tmp_path / "merged", **options)
    assert merged.engine == stored.engine == "compiled and merged (cpu)"
    assert pruned.engine == "compiled, merged and pruned (cpu)"
    assert counts(merged) == counts(pruned) == counts(stored) == counts(own)
    np.testing.assert_array_equal(*(oracles.stored_labels(tmp_path / each) for each in ("own", "merged")))


@pytest.mark.parametrize("most_weight", [3, 10**3, 10**6])
@pytest.mark.parametrize("kind", [np.uint8, np.int16])
def test_weights_add_up_exactly_past_64_bits(most_weight, kind):
    random = np.random.default_rng(most_weight)
    for _ in range(5):
        weights = [random.integers(1, most_weight, length) for length in random.integers(1, 6, 8)]
        box = MergedBox.between([np.cumsum([5, *each]) for each in weights])
        labels = random.choice([0, 2, 3], box.cells + weighing.LANES).astype(kind)
        expected = [0] * 5
        for label, cell in zip(labels.tolist(), np.ndindex(box.shape), strict=False):
            expected[label] += math.prod(int(each[index]) for each, index in zip(weights, cell, strict=True))
        found = np.bincount(labels[: box.cells], minlength=5)
        assert weighing.weighed(box, labels, found).tolist() == expected


def leaf_volumes(tree, grid):
    """A single tree's regions, as sums of its leaves' boxes."""
    inner, found = tree.tree_, [0] * (tree.n_classes_ + 1)
    pending = [(0, [axis.centres.astype(np.float32) for axis in grid.axes])]
    while pending:
        node, sides = pending.pop()
        if inner.children_left[node] < 0:
            found[inner.value[node].argmax()] += math.prod(map(len, sides))
            continue
        axis = inner.feature[node]
        left = sides[axis] <= inner.threshold[node]
        for child, kept in ((inner.children_left[node], left), (inner.children_right[node], ~left)):
            pending.append((child, [*sides[:axis], sides[axis][kept], *sides[axis + 1 :]]))
    return found


def wide_tree(features=80):
    rows = np.random.default_rng(0).random((300, features))
    y = (rows[:, :20].sum(axis=1) * 3).astype(int) % 3
    return DecisionTreeClassifier(random_state=0).fit(rows, y), rows, y


def test_1e240_cells_are_counted_exactly_and_reported(tmp_path):
    tree, rows, y = wide_tree()
    report = ed.scan(tree, rows, y, cells=1000, store=tmp_path / "s", details=False)
    stored = ed.open_scan(tmp_path / "s", verify=True)
    assert counts(report) == counts(stored) == leaf_volumes(tree, report.grid) and report.exact
    assert int(json.loads(json.dumps(stored.to_dict()))["per_class"][0]["region_cells"]) == counts(report)[0]
    assert report.excess == pytest.approx(sum(map(Fraction, counts(report), np.bincount(y).tolist())))
    assert re.search(r"\| \d\.\d{5}e\+23\d \|", repr(report))
    assert json.loads((tmp_path / "s/zarr.json").read_text())["attributes"]["format_version"] == 2


def test_a_grid_is_refused_for_its_work_and_not_for_its_cells():
    tree, rows, y = wide_tree()
    for model, options in ((RandomForestClassifier(20).fit(rows, y), {}), (tree, {"prune": False})):
        with pytest.raises(ed.InputError, match=r"cannot be scanned.*ed\.estimate"):
            ed.scan(model, rows, y, cells=1000, **options)


def test_the_default_audit_is_exact_where_that_is_quick(tmp_path):
    tree, rows, y = wide_tree(9)
    rows[:, 0] **= 9  # Skewed, so that the default grid is cut at quantiles.
    report, again = (ed.scan(tree, rows, y, store=tmp_path / "s", details=False) for _ in range(2))
    assert report.exact and counts(report) == counts(again) == leaf_volumes(tree, report.grid)
    assert not any("only if its size" in note for note in report.notes)
    forest = RandomForestClassifier(10, random_state=0).fit(rows, y)
    both = ed.compare({"tree": tree, "forest": forest}, rows, y)
    ed.estimate(tree, rows, y, store=tmp_path / "estimate", details=False)
    kept = ed.scan(tree, rows, y, store=tmp_path / "estimate", details=False)
    assert not any(each.exact for each in (*both.values(), kept))


@pytest.mark.parametrize(("first", "then"), [(True, True), (True, False), (False, True)])
def test_a_stopped_scan_continues_with_or_without_merging(first, then, always_merge, monkeypatch, tmp_path):
    """A store that was begun without merging has format version 1."""
    options = {
        "cells": CELLS,
        "store": tmp_path / "s",
        "disk_budget_gb": 0,
        "shard_cells": 9000,
        "details": False,
    }
    stop_after(4, monkeypatch, FOREST, X, Y, prune=first, **options)
    regions, final = ed.open_scan(tmp_path / "s").progress.regions, own_counts(FOREST)
    assert (regions.at_least <= final).all() and (regions.at_most >= final).all()
    report = ed.scan(FOREST, X, Y, prune=then, **options)
    assert counts(report) == final and ("compiled (cpu)" in report.engine) == (first != then)
    assert json.loads((tmp_path / "s/zarr.json").read_text())["attributes"]["format_version"] == 1 + first


def test_shards_that_were_cut_otherwise_are_refused(always_merge, monkeypatch, tmp_path):
    options = {"cells": CELLS, "store": tmp_path / "s", "disk_budget_gb": 0, "shard_cells": 9000}
    stop_after(3, monkeypatch, FOREST, X, Y, **options)
    monkeypatch.setattr(merger.SplitPartition, "cut", merger.Partition.cut)
    with pytest.raises(ed.InputError, match="cut into shards for another model"):
        ed.scan(FOREST, X, Y, **options)


@pytest.mark.expects_kernel_faults
@pytest.mark.parametrize("fault", ["a lost cut", "wrong weights"])
def test_a_fault_in_merging_is_caught_and_the_cells_are_visited(fault, always_merge, monkeypatch):
    part, weighed = merger.Merger.part, engine.weighed

    def blind(self, box):
        return (found := part(self, box))._replace(live=found.live[::2])

    def shifted(box, labels, found):
        return weighed(box, np.roll(labels, 1), found)

    kernels.forget()
    monkeypatch.setattr(
        *(merger.Merger, "part", blind) if fault == "a lost cut" else (engine, "weighed", shifted)
    )
    report = ed.scan(FOREST, X, Y, cells=CELLS)
    kernels.forget()
    assert counts(report) == own_counts(FOREST) and "merged" not in report.engine
    assert any("merging kernel" in note for note in report.notes)


def test_a_diff_merges_and_finds_a_tiny_change():
    tree, rows, y = wide_tree(9)
    new, inner = copy.deepcopy(tree), tree.tree_
    sizes = np.bincount(tree.apply(np.random.default_rng(1).random((50_000, 9))), minlength=inner.node_count)
    leaf = np.where(inner.children_left < 0, sizes, np.inf).argmin()
    new.tree_.value[leaf] = np.roll(inner.value[leaf], 1)
    change = ed.diff(tree, new, rows, y, cells=1000)
    moved = max(
        a - b for a, b in zip(*(leaf_volumes(each, change.grid) for each in (tree, new)), strict=True)
    )
    assert "merged" in change.engine and change.changed_cells == moved and 0 < change.changed_share < 1e-3
    assert len(change.examples(5)) == 5


def test_a_gpu_labels_the_merged_cells(emulator, always_merge, monkeypatch):
    monkeypatch.setattr(merger, "batch_cells", lambda *_: 5000)
    monkeypatch.setattr(shortcuts, "_TO_REPAY_PRUNING", 0)
    report = ed.scan(FOREST, X, Y, cells=CELLS, device="cuda")
    assert report.engine == "compiled, merged and pruned (cuda)" and counts(report) == own_counts(FOREST)
