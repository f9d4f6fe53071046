"""Default settings on held-out rows. `pytest -s` shows the figures that the docs give."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedShuffleSplit

import edcap_dist as ed


@pytest.fixture
def pendigits(shared):
    table = pd.concat(
        [pd.read_csv(shared / "tables" / f"pendigits.{part}") for part in ("tra", "tes")]
    ).to_numpy()
    return table[:, :-1], table[:, -1]


@pytest.fixture
def digits():
    return load_digits(return_X_y=True)


def splits(X, y):
    for train, test in StratifiedShuffleSplit(5, test_size=0.3, random_state=0).split(X, y):
        yield (X[train], y[train]), (X[test], y[test])


@pytest.mark.parametrize("data", ["seeds", "pendigits", "digits"])
@pytest.mark.parametrize("kind", ["RMAggNet", "Ensemble", "CCAT"])
def test_ninety_percent_at_the_most_permissive_threshold(kind, data, request):
    shares = []
    for train, test in splits(*request.getfixturevalue(data)):
        model = getattr(ed, kind)().fit(*train)
        shares.append((model.sweep(*test)["correct"].iloc[-1], model.score(*test)))
    permissive, default = np.mean(shares, axis=0)
    print(f"\n{kind} on {data}: {permissive:.1%} correct; {default:.1%} at the default threshold")
    assert permissive >= 0.9


def test_enae_keeps_most_held_out_seeds_and_little_of_their_box(seeds):
    X, y = seeds
    anywhere = np.random.default_rng(0).uniform(X.min(0), X.max(0), (20_000, 7))
    shares = []
    for train, test in splits(X, y):
        model = ed.EnAE().fit(*train)
        shares.append((model.score(*test), np.mean(model.predict(anywhere) != model.reject_label_)))
    correct, accepted = np.mean(shares, axis=0)
    print(f"\nEnAE on seeds: {correct:.1%} correct; {accepted:.2%} of the box accepted")
    assert correct > 0.75
    assert accepted < 0.02
