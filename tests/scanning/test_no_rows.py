"""With details switched off, nothing that is written says where a row lies."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import edcap_dist as ed

X = np.random.default_rng(0).integers(4, size=(60, 3))
Y = (X.sum(axis=1) + np.arange(60) % 2) % 3
MODELS = {"ridge": RidgeClassifier().fit(X, Y), "logistic": LogisticRegression().fit(X, Y)}


def assert_has_no_rows(store):
    assert not list(store.rglob("details.json"))
    files = list(store.rglob("training_cells.parquet"))
    assert files
    for file in files:
        table = pd.read_parquet(file)
        assert list(table) == ["class", "label", "number"]
        assert table.label.is_monotonic_increasing and table.number.is_monotonic_increasing


@pytest.mark.parametrize("had_details", [False, True])
def test_a_store_without_rows_still_reports_and_resumes(had_details, tmp_path):
    expected = ed.scan(MODELS["ridge"], X, Y, cells=4)
    assert expected.per_class.shared_cells.any()
    for details in (had_details, False, False):
        ed.scan(MODELS["ridge"], X, Y, cells=4, store=tmp_path, details=details)
    assert_has_no_rows(tmp_path)
    stored = ed.open_scan(tmp_path)
    assert stored.per_class.equals(expected.per_class) and stored.any_class == expected.any_class
    ed.scan(MODELS["ridge"], X, Y, cells=4, store=tmp_path)
    assert ed.open_scan(tmp_path).details == expected.details


def test_what_is_kept_does_not_follow_the_order_of_the_cells(tmp_path):
    for name, rows in (("plain", X), ("turned", 3 - X[:, ::-1])):
        ed.scan(RidgeClassifier().fit(rows, Y), rows, Y, cells=4, store=tmp_path / name, details=False)
    first, second = map(pd.read_parquet, tmp_path.rglob("training_cells.parquet"))
    assert first.equals(second)


def test_the_other_models_of_a_store_lose_their_rows_too(tmp_path):
    first = ed.compare(MODELS, X, Y, cells=4, store=tmp_path / "scan")
    ed.compare({"ridge": MODELS["ridge"]}, X, Y, cells=4, store=tmp_path / "scan", details=False)
    assert_has_no_rows(tmp_path / "scan")
    assert ed.open_scan(tmp_path / "scan")["logistic"].per_class.equals(first["logistic"].per_class)
    options = {"cells": 4, "estimate": True, "store": tmp_path / "estimate"}
    ed.compare(MODELS, X, Y, **options)
    ed.compare({"ridge": MODELS["ridge"]}, X, Y, **options, details=False)
    entries = json.loads((tmp_path / "estimate/estimate.json").read_text())["estimates"]
    assert [entry["details"] for entry in entries.values()] == [None, None]


def test_a_page_shows_no_rows(tmp_path):
    for details in (True, False):
        ed.scan(MODELS["ridge"], X, Y, cells=4, details=details).to_html(tmp_path / "page.html")
        assert ('"volumes"' in (tmp_path / "page.html").read_text("utf-8")) == details
