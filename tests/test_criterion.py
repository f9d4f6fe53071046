import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.metrics import precision_recall_fscore_support
from sklearn.svm import OneClassSVM

import edcap_dist as ed
from tests import oracles


def nearest_within(X, y, radius, otherwise):
    def predict(points):
        distances = np.linalg.norm(points[:, None] - X, axis=2)
        return np.where(distances.min(axis=1) < radius, y[distances.argmin(axis=1)], otherwise)

    return predict


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    cells=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    classes=st.sampled_from([[7], [-5, 0, 30], ["a", "b"], list("uvwxyz")]),
    radius=st.sampled_from([0.01, 0.2, 9.0]),
    offset=st.sampled_from([0.0, 1e9]),
)
def test_every_measure_equals_brute_force(seed, cells, classes, radius, offset):
    random = np.random.default_rng(seed)
    X, y = offset + random.random((24, len(cells))), np.resize(classes, 24)
    reject = "none" if isinstance(classes[0], str) else -1
    predict = nearest_within(X, y, radius, reject)
    report = ed.scan(predict, X, y, cells=cells, reject_label=reject)
    per_class, any_class = oracles.edcap(predict, X, y, cells)

    assert report.per_class.index.tolist() == classes
    for label, expected in per_class.items():
        assert report.per_class.loc[label, list(expected)].to_dict() == pytest.approx(expected, nan_ok=True)
    del any_class["pref"]
    assert report.any_class == pytest.approx(any_class, nan_ok=True)
    worst = {"excess": np.sum, "deficit": np.max, "coating": np.min, "approx": np.min, "pref": np.max}
    for name, combine in worst.items():
        assert getattr(report, name) == pytest.approx(
            combine([row[name] for row in per_class.values()]), nan_ok=True
        )
    assert report.rejected_cells == math.prod(cells) - any_class["region_cells"]


def test_test_rows_score_as_in_scikit_learn_with_rejections_as_misses():
    X, y = load_iris(return_X_y=True)
    predict = nearest_within(X[::2], y[::2], 0.4, -1)
    report = ed.scan(predict, X[::2], y[::2], cells=3, reject_label=-1, test=(X[1::2], y[1::2]))
    expected = np.array(
        precision_recall_fscore_support(y[1::2], predict(X[1::2]), labels=[0, 1, 2], average=None)[:3]
    )
    np.testing.assert_allclose(report.per_class[["precision", "recall", "f_score"]].T, expected)
    assert [report.precision, report.recall, report.f_score] == pytest.approx(expected.mean(axis=1))
    assert report.recall < 0.9


def test_an_empty_region_makes_approx_undefined_overall():
    X, y = load_iris(return_X_y=True)
    report = ed.scan(lambda points: np.zeros(len(points), int), X, y, cells=3)
    assert math.isnan(report.approx)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["approx"] is None
    assert "No cell has the classes 1 and 2" in repr(report) and "Never rejects" in repr(report)


@pytest.mark.parametrize("labels", [None, "species"])
def test_a_one_class_model_needs_no_labels(labels):
    X, y = load_iris(return_X_y=True)
    model = OneClassSVM(gamma=1, nu=0.1).fit(X)
    report = ed.scan(model, X, y if labels else None, cells=6)
    expected = oracles.edcap(model.predict, X, np.ones(len(X), int), [6] * 4)[0][1]
    assert report.per_class.loc[1, list(expected)].to_dict() == pytest.approx(expected)


def test_without_data_there_are_region_volumes_alone():
    report = ed.scan(lambda x: (x[:, 0] > 0.75).astype(int), grid=ed.Grid([(0, 1)] * 3, 8))
    assert report.per_class.to_dict() == {"region_cells": {0: 384, 1: 128}}
    assert report.excess is None and report.any_class is None


def test_rows_outside_a_given_grid_are_left_out_and_counted():
    X, y = np.array([[0.1], [0.9], [5.0]]), np.array([0, 1, 1])
    report = ed.scan(lambda x: (x[:, 0] > 0.5).astype(int), X, y, grid=ed.Grid([(0, 1)], 4))
    assert report.per_class.training_cells.tolist() == [1, 1]
    assert "1 of 3 rows lie outside the grid and are left out." in report.notes
