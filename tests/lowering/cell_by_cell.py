"""Compares a scan's stored labels with what a model says at every cell."""

import itertools

import numpy as np
from sklearn.datasets import load_iris

import edcap_dist as ed
from tests import oracles

X, Y = load_iris(return_X_y=True)
GRID = ed.Grid.from_data(X, [9, 7, 8, 6])


def assert_labels(model, label, folder, grid=GRID, engine_name="compiled", **options):
    """`label` gives the expected labels of an array of points."""
    report = ed.scan(model, grid=grid, store=folder / "labels.zarr", details=False, **options)
    assert report.engine.startswith(engine_name), report.notes
    expected = label(np.array(list(itertools.product(*(axis.centres for axis in grid.axes)))))
    names = np.array([*report.classes, report.reject_label], object)
    assert names[oracles.stored_labels(folder / "labels.zarr")].tolist() == expected.tolist()
    assert len(set(expected)) > 1
    return report


def assert_own_labels(model, folder, **options):
    return assert_labels(model, model.predict, folder, **options)
