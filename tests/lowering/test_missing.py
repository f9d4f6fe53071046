"""Grids with cells for missing values, against the models' own `predict` on rows that are built apart."""

import itertools

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.core.axis import Axis
from tests import oracles
from tests.lowering import tree_zoo
from tests.lowering.cell_by_cell import assert_labels, assert_own_labels

COLUMNS = {
    "str": pd.Series(["a", "b", None], dtype="str"),
    "None": pd.Series(["a", "b", None], dtype=object),
    "NaN": pd.Series(["a", "b", np.nan], dtype=object),
    "category": pd.Series(["a", "b", None], dtype="category"),
    "numbered category": pd.Series(pd.Categorical([3, 7, None], categories=[3, 7])),
    "whole": pd.Series([3, 7, np.nan]),
    "Int64": pd.Series([3, 7, None], dtype="Int64"),
    "bool": pd.Series([False, True, np.nan], dtype=object),
    "boolean": pd.Series([False, True, None], dtype="boolean"),
}


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_missing_level_reaches_the_model_as_the_rows_had_it(kind, engine):
    first, second = np.array(list(itertools.product(range(3), range(3))) * 4).T
    X = pd.DataFrame({"level": COLUMNS[kind].array.take(first), "size": np.array([1, 2, np.nan])[second]})
    X["level"] = X.level.astype(COLUMNS[kind].dtype).where(X.level.notna(), COLUMNS[kind].iloc[-1])
    y = 3 * first + second
    model = make_pipeline(OneHotEncoder(), DecisionTreeClassifier()).fit(X, y)
    report = ed.scan(model, X, y, engine=engine)
    assert report.grid.shape == (3, 3) and report.deficit == 0 and report.excess == 0


def test_an_array_of_objects_keeps_its_none():
    X = np.array([["a", 1], ["b", 2], [None, 1]] * 4, object)
    model = make_pipeline(OneHotEncoder(), DecisionTreeClassifier()).fit(X, y := [0, 1, 2] * 4)
    assert ed.scan(model, X, y).deficit == 0


def _gapped():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["age", "income", "debt"])
    return X.assign(income=X.income.mask(X.index == 5), debt=X.debt.mask(X.index == 9)), X.age > 0


@pytest.mark.parametrize("kind", ["scikit-learn", "torch", "onnx", "confidence"])
def test_a_model_that_cannot_take_missing_values_is_refused_by_column(kind):
    X, y = _gapped()
    model = LogisticRegression().fit(X.fillna(0), y.astype(int))
    if kind == "torch":
        model = torch.nn.Linear(3, 2)
    elif kind == "onnx":
        model = to_onnx(model, np.zeros((1, 3), np.float32))
    options = {"cells": 4, "confidence": 0.6 if kind == "confidence" else None}
    with pytest.raises(
        ed.InputError, match=r"missing values in income and debt\. Put an imputer.*drop_missing"
    ):
        ed.scan(model, X, y.astype(int), **options)
    assert ed.scan(model, X, y.astype(int), drop_missing=True, **options).cells == 64


def test_only_the_column_that_is_not_imputed_is_named():
    X, y = _gapped()
    steps = make_column_transformer((SimpleImputer(), ["income"]), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression()).fit(X.fillna(0), y)
    with pytest.raises(ed.InputError, match=r"missing values in debt\."):
        ed.scan(model, X, y, cells=300)


def test_missing_values_in_the_test_rows_alone_are_named_too():
    X, y = _gapped()
    with pytest.raises(ed.InputError, match=r"missing values in income and debt\. Put an imputer"):
        ed.scan(LogisticRegression().fit(X.fillna(0), y), X.fillna(0), y, test=(X, y), cells=4)


@pytest.mark.parametrize("gate", ["gaussian", "table"])
def test_a_guard_keeps_missing_values_from_a_model_that_cannot_take_them(gate, tmp_path):
    guard = ed.Guard(LogisticRegression(), gate=gate).fit(*tree_zoo.data(2))
    assert_own_labels(guard, tmp_path, grid=GRID)


def test_another_fault_is_not_blamed_on_missing_values():
    with pytest.raises(ed.InputError, match=r"^The model raised ZeroDivisionError"):
        ed.scan(lambda rows: 1 / 0, *_gapped(), cells=4)


def _with_holes(classes):
    """A missing value says much about the label. The count has none in training."""
    X, y = tree_zoo.data(classes)
    random = np.random.default_rng(1)
    for column in (0, 1, tree_zoo.CODE):
        X[random.random(len(X)) < np.where(y == column % classes, 0.4, 0.05), column] = np.nan
    return X, y


AXES = [
    Axis.between("x0", (-2, 2), 9),
    Axis.cut_at("x1", [-3e4, -1e4, -2e3, 0, 1, 5e3]),
    Axis.at("x2", [-2, -1, 0, 1, 2]),
    Axis.at("x3", [40, 0, 1, 2, 3, 4, 5, 7]),
]
GRID = ed.Grid.from_axes([axis.with_missing() for axis in AXES])
NO_NAN = "AdaBoost", "gradient boosting", "boosting from zero"
TREES = {
    name: model for name, model in tree_zoo.MODELS.items() if name not in NO_NAN and "stopped" not in name
}
TREES["LightGBM without missing"] = tree_zoo.lgbm(use_missing=False)
del TREES["LightGBM without splits"]


@pytest.mark.parametrize(("name", "classes"), [(name, 2 + at % 2) for at, name in enumerate(TREES)])
def test_trees_send_missing_values_their_own_way(name, classes, tmp_path):
    settings = {"categorical_feature": [tree_zoo.CODE]} if name == "LightGBM categories" else {}
    model = clone(TREES[name]).set_params(random_state=0).fit(*_with_holes(classes), **settings)
    assert_own_labels(model, tmp_path, grid=GRID)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_onnx_trees_send_missing_values_their_own_way(library, tmp_path):
    tools, types = map(pytest.importorskip, ("onnxmltools", "onnxmltools.convert.common.data_types"))
    model = (tree_zoo.xgb() if library == "xgboost" else tree_zoo.lgbm()).fit(*_with_holes(3))
    graph = getattr(tools, f"convert_{library}")(
        model, initial_types=[("x", types.FloatTensorType([None, 4]))]
    )
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    assert_labels(graph, lambda points: session.run(None, {"x": points.astype("f")})[0], tmp_path, grid=GRID)


@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression()],
        [StandardScaler(), make_union(SimpleImputer(), MissingIndicator(features="all")), PCA(5), SVC()],
        [StandardScaler(), RandomForestClassifier(4, random_state=0)],
        [
            make_column_transformer(
                (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan), [3]),
                remainder="passthrough",
            ),
            tree_zoo.lgbm(),
        ],
        [
            make_column_transformer(
                (OneHotEncoder(handle_unknown="ignore"), [3]), remainder="passthrough", sparse_threshold=1
            ),
            tree_zoo.xgb(),
        ],
        [ed.Guard(RandomForestClassifier(4, random_state=0))],
    ],
    ids=["indicator", "union", "scaled", "unknown levels", "sparse", "guard"],
)
def test_steps_fill_missing_values_or_hand_them_on(steps, tmp_path):
    assert_own_labels(make_pipeline(*steps).fit(*_with_holes(3)), tmp_path, grid=GRID)


@pytest.mark.parametrize(
    "model",
    [HistGradientBoostingClassifier(max_iter=6), tree_zoo.xgb(enable_categorical=True), tree_zoo.lgbm()],
    ids=["histogram", "XGBoost", "LightGBM"],
)
def test_pandas_categories_may_be_missing(model, tmp_path):
    X, y = _with_holes(3)
    X = pd.DataFrame(
        {"size": X[:, 0], "word": pd.Series(X[:, 3]).map("w{}".format, "ignore").astype("category")}
    )
    report = ed.scan(model.fit(X, y), X, y, cells=40, store=tmp_path / "store", details=False)
    cells = pd.DataFrame(itertools.product(*(axis.centres for axis in report.grid.axes)), columns=X.columns)
    assert report.engine.startswith("compiled") and report.grid.shape == (41, 8)
    assert np.array_equal(oracles.stored_labels(tmp_path / "store"), model.predict(cells.astype(X.dtypes)))
