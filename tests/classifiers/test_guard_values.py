"""A guard takes missing values, and a bad value rejects its own row alone."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import edcap_dist as ed

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "length": RANDOM.normal(10, 1, 600),
        "weight": np.where(RANDOM.random(600) < 0.2, np.nan, RANDOM.normal(5, 1, 600)),
        "colour": RANDOM.choice(["red", "green"], 600),
        "soil": RANDOM.choice(np.array(["sand", "clay", None]), 600),
    }
)
LABELS = (TABLE.length > 10).astype(int)
GATES = ["auto", "gaussian"]


def fitted(gate):
    encoder = make_column_transformer((OrdinalEncoder(), ["colour", "soil"]), remainder="passthrough")
    model = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=3))
    return ed.Guard(model, gate=gate).fit(TABLE, LABELS)


@pytest.fixture(scope="module", params=GATES)
def guard(request):
    return fitted(request.param)


def test_usual_missing_values_are_accepted_and_reach_the_model(guard):
    for name in ("weight", "soil"):
        rows = TABLE[TABLE[name].isna()]
        accepted = guard.accepts(rows)
        assert accepted.mean() > 0.9
        np.testing.assert_array_equal(guard.predict(rows)[accepted], guard.estimator_.predict(rows[accepted]))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("length", np.inf),
        ("weight", -np.inf),
        ("length", np.nan),
        ("length", pd.NA),
        ("weight", "heavy"),
        ("length", 10**400),
        ("length", 1e308),
        ("colour", "pink"),
        ("colour", None),
        ("soil", 3),
        ("soil", ["sand"]),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_bad_value_rejects_its_own_row(guard, column, value):
    clean = TABLE[guard.accepts(TABLE)][:5].reset_index(drop=True)
    rows = clean.astype({column: object})
    rows.at[2, column] = value
    expected = guard.predict(clean)
    expected[2] = -1
    np.testing.assert_array_equal(guard.predict(rows), expected)
    np.testing.assert_array_equal(guard.strangeness(rows).min(axis=1) > guard.level, expected == -1)


def test_a_file_keeps_which_columns_may_be_missing(guard, tmp_path):
    ed.save_model(guard, tmp_path / "guard")
    rows = pd.concat([TABLE, TABLE.assign(length=np.nan)])
    loaded = ed.load_model(tmp_path / "guard", trust=True)
    np.testing.assert_array_equal(loaded.predict(rows), guard.predict(rows))


@pytest.mark.parametrize("gate", GATES)
def test_an_infinite_training_row_is_left_out(gate):
    rows = TABLE[["length", "weight"]].to_numpy(copy=True)
    rows[0, 0] = np.inf
    guard = ed.Guard(lambda points: (points[:, 0] > 10) * 1, gate=gate).fit(rows, LABELS)
    assert guard.predict([[np.inf, 5], [11, 5], [11, "?"], [30, 5], [9, None]]).tolist() == [-1, 1, -1, -1, 0]
