"""Grids with cells for missing values, against the models' own `predict` on rows that are built apart."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed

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


def test_another_fault_is_not_blamed_on_missing_values():
    with pytest.raises(ed.InputError, match=r"^The model raised ZeroDivisionError"):
        ed.scan(lambda rows: 1 / 0, *_gapped(), cells=4)
