"""Attacks on a table with missing numbers, text and levels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import edcap_dist as ed

NUMBERS, LEVELS = ["income", "age"], ["site", "beds"]


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(200, 2)), columns=NUMBERS)
    X = X.assign(site=pd.Categorical(random.choice(list("abc"), 200)), beds=random.choice([1.0, 2, 5], 200))
    y = X.income - X.age + (X.site == "a") > 0
    X = X.mask(random.random(X.shape) < 0.2)
    columns = make_column_transformer((SimpleImputer(add_indicator=True), NUMBERS), (OneHotEncoder(), LEVELS))
    return make_pipeline(columns, LogisticRegression()).fit(X, y), X, y


@pytest.mark.parametrize(
    "options",
    [
        {"method": "linf-pgd"},
        {"method": "l2-pgd", "objective": "paper"},
        {"method": "boundary", "steps": 20},
        {"method": "one-feature", "epsilons": [0.3]},
    ],
    ids=lambda options: options["method"],
)
def test_missing_values_and_levels_stay_as_they_are(table, options, tmp_path):
    model, X, y = table
    ed.attack(model, X, y, **options, save=tmp_path / "rows.parquet")
    saved = pd.read_parquet(tmp_path / "rows.parquet")
    moved, sources = saved[list(X)], X.iloc[saved["attack.row"]].reset_index(drop=True)
    pd.testing.assert_frame_equal(moved[LEVELS], sources[LEVELS])
    pd.testing.assert_frame_equal(moved.isna(), sources.isna())
    assert model.predict(moved).tolist() == saved["attack.answer"].tolist()
    fooled = (saved["attack.answer"] != saved["attack.label"]) & (
        model.predict(sources) == saved["attack.label"]
    )
    assert (fooled & sources[NUMBERS].isna().any(axis=1)).any()


@pytest.mark.parametrize(("method", "norm"), [("linf-pgd", 1), ("boundary", 2)])
def test_a_row_falls_where_its_margin_and_its_present_values_say(table, method, norm):
    X, y = table[1][NUMBERS], table[2]
    model = make_pipeline(SimpleImputer(), LogisticRegression()).fit(X, y)
    reach = 0.02 * np.linalg.norm(20 * model[1].coef_ * X.notna().to_numpy(), norm, axis=1)
    exact = np.mean(model.decision_function(X) * (2 * y - 1) < reach)
    found = ed.attack(model, X, y, method=method, epsilons=[0.02], bounds=(-10, 10), steps=100).incorrect[0]
    assert 1 - model.score(X, y) + 0.1 < exact - 0.005 <= found <= exact + 1e-12


@pytest.mark.parametrize("method", ["noise", "shuffled"])
def test_made_up_rows_have_the_levels_and_the_gaps_of_the_table(table, method, tmp_path):
    model, X, _ = table
    X = X.fillna({"age": 0})
    ed.attack(model, X, method=method, save=tmp_path / "rows.parquet")
    made = pd.read_parquet(tmp_path / "rows.parquet")[list(X)]
    assert made.isna().any().tolist() == [True, False, True, True]
    assert all(set(made[name].dropna()) == set(X[name].dropna()) for name in LEVELS)


def test_rows_without_a_number_are_refused(table):
    model, X, y = table
    with pytest.raises(ed.InputError, match="No feature can move"):
        ed.attack(model, X.assign(income=np.nan, age=np.nan), y, train=(X, y))
