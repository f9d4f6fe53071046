"""A Polars frame gives what the same frame of pandas gives, wherever rows are taken."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import edcap_dist as ed
from benchmarks.real_tables import one_hot

_RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"mass": _RANDOM.random(80), "soil": _RANDOM.choice(["clay", "sand"], 80)})
Y = pd.Series(np.where(X.mass > 0.5, "oak", "elm"))
MODEL = one_hot(LogisticRegression()).fit(X, Y)
OPTIONS = {"cells": 4, "engine": "black-box"}
CALLS = {
    "scan": lambda X, y: ed.scan(MODEL, X, y, test=(X[:40], y[:40]), **OPTIONS).per_class,
    "estimate": lambda X, y: ed.estimate(MODEL, X, y, samples=2000, **OPTIONS).per_class,
    "compare": lambda X, y: ed.compare({"a": MODEL}, X, y, **OPTIONS)["a"].per_class,
    "sweep": lambda X, y: (
        ed.sweep({"a": MODEL}, X, y, test=(X[:40], y[:40]), cells=[3, 4], engine="black-box").table
    ),
    "attack": lambda X, y: ed.attack(MODEL, X, y, method="noise"),
    "Guard": lambda X, y: ed.Guard(MODEL).fit(X, y).predict(X),
    "EnAE": lambda X, y: ed.EnAE(member="gaussian").fit(X, y).predict(X),
    "MLP": lambda X, y: ed.MLP(epochs=2).fit(X, y).predict_proba(X),
}


@pytest.mark.parametrize("name", CALLS)
def test_polars_gives_the_same(name):
    found, expected = CALLS[name](pl.from_pandas(X), pl.from_pandas(Y)), CALLS[name](X, Y)
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected))
