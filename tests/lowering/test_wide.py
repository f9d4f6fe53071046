"""Thousands of one-hot levels and very long axes, in memory that grows with the levels and not their square."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import edcap_dist as ed
from edcap_dist.core.axis import Axis
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.blocks.columns import AxisTracer
from edcap_dist.lowering.prepared import prepare
from tests import oracles
from tests.lowering.tree_zoo import lgbm, xgb

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def fitted(classifier, levels, sparse):
    """A few common codes decide much, so that trees split on them. One code is missing."""
    random = np.random.default_rng(0)
    codes = np.append(np.arange(levels), random.integers(12, size=600) * 7)
    X = pd.DataFrame({"size": random.random(len(codes)), "code": np.where(codes == 7, np.nan, codes)})
    y = np.where(codes % 3 == 1, 2, (X["size"] > 0.5) ^ (codes % 2))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=sparse)
    steps = make_column_transformer(
        (StandardScaler(), ["size"]), (encoder, ["code"]), sparse_threshold=float(sparse)
    )
    # The grid lacks two of the levels, and has one that is unknown.
    axes = [Axis.between("size", (0, 1), 3), Axis.at("code", [-5.0, *np.arange(2.0, levels), None])]
    return make_pipeline(steps, classifier).fit(X, y), ed.Grid.from_axes(axes)


@pytest.mark.parametrize(
    ("classifier", "sparse"),
    [
        (LogisticRegression(max_iter=10), False),
        (MLPClassifier(6, max_iter=4, learning_rate_init=0.1, random_state=0), True),
        (RandomForestClassifier(3, max_depth=30, random_state=0), False),
        (xgb(), True),
        (xgb().set_params(n_estimators=2), False),
        (lgbm(), True),
        (BernoulliNB(), True),
    ],
    ids=["linear", "network", "forest", "XGBoost", "dense XGBoost", "LightGBM", "no lookup"],
)
def test_looked_up_levels_get_the_models_labels(classifier, sparse, tmp_path):
    model, grid = fitted(classifier, 1100, sparse)
    report = ed.scan(model, grid=grid, store=tmp_path / "store", details=False)
    cells = pd.MultiIndex.from_product([axis.centres for axis in grid.axes], names=grid.names)
    expected = model.predict(cells.to_frame())
    assert report.engine.startswith("compiled") and len(set(expected)) > 1
    assert np.array_equal(oracles.stored_labels(tmp_path / "store"), expected)


@pytest.mark.parametrize(
    "classifier", [LogisticRegression(max_iter=3), RandomForestClassifier(2, max_depth=5)]
)
def test_no_table_is_levels_by_levels(classifier):
    model, grid = fitted(classifier, 30_000, sparse=True)
    tracemalloc.start()
    try:
        prepared, _ = prepare(model, grid, None, None, ScanOptions())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(prepared.lowered.features.axes) <= 6 and peak < 100e6


def test_a_long_axis_is_run_through_once():
    grid = ed.Grid([(0, 1)] * 40, [3] * 7 + [10_000] + [2] * 32)
    tracer = AxisTracer(grid)
    steps = tracer.cells[:, ::-1] > np.array(grid.shape)[::-1] - 2
    assert len(tracer.cells) < 10_100 and tracer.features_of(steps * 1.0).axes == tuple(range(40))[::-1]
