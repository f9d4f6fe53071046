"""Default settings on held-out rows. `python -m benchmarks.training --tables` has more splits."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import edcap_dist as ed


@pytest.fixture
def pendigits(shared):
    table = np.loadtxt(shared / "tables" / "pendigits.tra", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]


@pytest.fixture
def digits():
    return load_digits(return_X_y=True)


def split(X, y):
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    return (X, y), (X_test, y_test)


@pytest.mark.parametrize(
    ("kind", "data"),
    [(kind, data) for kind in ("RMAggNet", "Ensemble") for data in ("seeds", "pendigits", "digits")]
    + [("CCAT", "pendigits")],
)
def test_ninety_percent_at_the_most_permissive_threshold(kind, data, request):
    train, test = split(*request.getfixturevalue(data))
    assert getattr(ed, kind)().fit(*train).sweep(*test)["correct"].iloc[-1] >= 0.9


@pytest.mark.parametrize("file", ["seeds_dataset.txt", "pima-indians-diabetes.csv", "winequality-red.csv"])
def test_enae_accepts_most_held_out_rows_and_little_of_their_box(file, shared):
    table = ed.read_table(shared / "tables" / file)
    train, (X_test, _) = split(table.X.to_numpy(float), table.y.to_numpy())
    anywhere = np.random.default_rng(0).uniform(train[0].min(0), train[0].max(0), (5000, X_test.shape[1]))
    model = ed.EnAE().fit(*train)
    assert np.mean(model.predict(X_test) != -1) > 0.93
    assert np.mean(model.predict(anywhere) != -1) < 0.2
