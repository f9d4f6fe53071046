"""A command gives a model the table that it was trained on, however that was read from the file."""

import os
import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.core.options import TableOptions
from edcap_dist.job.steps import read_rows

_RANDOM = np.random.default_rng(0)
CELLS = pd.DataFrame(
    {
        "job": _RANDOM.choice([" clerk", " nurse", " Nurse", " ?"], 200),
        "area": _RANDOM.choice(["NA", "EU", "AS", "None", ""], 200),
        "rooms": _RANDOM.choice(["1", "2", "?"], 200),
        "age": _RANDOM.integers(20, 60, 200),
        "kind": _RANDOM.integers(2, size=200),
    }
)
TEXTS = ["job", "area", "rooms"]
READERS = {
    "pandas": pd.read_csv,
    "cleaned": lambda path: pd.read_csv(path, na_values="?", skipinitialspace=True),
    "verbatim": lambda path: pd.read_csv(path, keep_default_na=False),
}


def one_hot(*before):
    encoder = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoder, TEXTS), remainder="passthrough")
    return make_pipeline(columns, DecisionTreeClassifier(random_state=0))


MODELS = {
    "one-hot": one_hot,
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=2),
    "lightgbm": lambda: lightgbm.LGBMClassifier(
        n_estimators=5, min_child_samples=2, min_data_per_group=2, n_jobs=1, verbose=-1
    ),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1),
}


@pytest.fixture
def path(tmp_path):
    CELLS.to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


def check(model, X, path):
    table = read_rows(str(path), TableOptions(), [model.fit(X, CELLS.kind)])
    np.testing.assert_array_equal(
        model.predict_proba(table.X.set_axis(X.columns, axis=1)), model.predict_proba(X)
    )
    return table


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_model_gets_the_rows_that_it_was_trained_on(path, reader, kind):
    X = READERS[reader](path).drop(columns="kind")
    X = X if kind == "one-hot" else X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    table = check(MODELS[kind](), X, path)
    pd.testing.assert_frame_equal(table.X.astype(object), X.astype(object))


def test_so_it_does_behind_an_imputer_and_without_a_header(path):
    X = READERS["verbatim"](path).drop(columns="kind")
    CELLS.to_csv(path, index=False, header=False)
    check(one_hot(SimpleImputer(missing_values="?", strategy="most_frequent")), X, path)


def test_so_it_does_if_polars_read_them(path):
    X = pl.read_csv(path).drop("kind")
    table = check(one_hot(), X, path)
    assert table.X.area.tolist() == X["area"].to_list()


def test_notes_name_kept_markers_and_unknown_levels(path, capsys):
    X = pd.read_csv(path).drop(columns="kind").replace("AS", "EU")
    read_rows(str(path), TableOptions(), [one_hot().fit(X, CELLS.kind)])
    notes = capsys.readouterr().err
    assert "In column 'job', '?' is a level" in notes and "'area', the model does not know 'AS'" in notes


def test_dropped_test_rows_are_counted():
    X = pd.DataFrame({"a": [0, 1, np.nan, 3, 4, np.nan]})
    y = [0, 0, 0, 1, 1, 1]
    report = ed.scan(lambda X: X[:, 0] > 2, X, y, test=(X[1:] + 0.5, y[1:]), cells=4, drop_missing=True)
    assert "2 of 5 test rows were dropped" in str(report)


def test_accented_names_in_an_ascii_locale(tmp_path):
    (tmp_path / "a.csv").write_bytes("espèce,größe\nété,0.5\nhiver,1.5\nété,0.75\nhiver,2.5\n".encode())
    (tmp_path / "m.py").write_text(
        "import numpy as np\nf = lambda X: np.where(np.asarray(X)[:, 0] < 1, '\\xe9t\\xe9', 'hiver')"
    )
    command = "-m edcap_dist scan a.csv m.py:f --target espèce --cells 4 --html a.html -o store"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=os.environ | locale, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert rb"\xe9t\xe9" in done.stdout and "été".encode() in (tmp_path / "a.html").read_bytes()
