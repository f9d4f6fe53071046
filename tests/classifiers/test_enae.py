"""EnAE on rows with gaps and bad values, and on classes that overlap."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import edcap_dist as ed


def overlapping(count, seed):
    """A tight common class within a wide rare one, which is the less strange to most of its rows."""
    random = np.random.default_rng(seed)
    y = random.choice(3, count, p=[0.6, 0.3, 0.1])
    return random.normal(size=(count, 3)) * np.array([1, 1, 2.5])[y, None] + np.eye(3)[y] * 1.5, y


def with_gaps(count, seed):
    X, y = overlapping(count, seed)
    random = np.random.default_rng(seed)
    table = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(kind=random.choice(["p", "q", None], count))
    return table.assign(a=table.a.mask(random.random(count) < 0.1)), y


@pytest.fixture(scope="module")
def model():
    return ed.EnAE(member="gaussian").fit(*overlapping(600, 0))


def test_overlapping_classes_are_told_apart_and_the_same_rows_are_accepted(model):
    X, y = overlapping(3000, 1)
    labels, strangeness = model.predict(X), model.strangeness(X)
    accepted = np.maximum(strangeness[:, 0], strangeness[:, 1:].min(axis=1)) <= model.level
    np.testing.assert_array_equal(labels != -1, accepted)
    peer = (LogisticRegression().fit(*overlapping(600, 0)).predict(X) == y)[accepted].mean()
    assert (strangeness[:, 1:].argmin(axis=1) == y)[accepted].mean() < peer - 0.1
    assert (labels == y)[accepted].mean() > peer - 0.01


def test_a_refit_on_classes_that_lie_apart_has_no_referee():
    model = ed.EnAE(member="gaussian").fit(*with_gaps(300, 0))
    assert model.referee_ is not None and model.fills_
    model.fit(*load_iris(return_X_y=True))
    assert model.referee_ is None and not model.fills_


@pytest.mark.parametrize("parameters", [{"member": "gaussian"}, {"synthesis": False, "epochs": 20}])
def test_a_bad_value_rejects_its_row_alone_also_after_saving(parameters, tmp_path):
    X, y = with_gaps(300, 0)
    X.loc[0, "b"] = np.inf
    fitted = ed.EnAE(**parameters).fit(X, y)
    ed.save_model(fitted, tmp_path / "enae.safetensors")
    model = ed.load_model(tmp_path / "enae.safetensors")
    rows = [[0, 0, "p"], [None, 0, None], [0, None, "p"], [np.inf, 0, "p"], ["x", 0, "p"], [0, 0, "new"]]
    assert (model.predict(pd.DataFrame(rows, columns=X.columns)) == -1).tolist() == [False] * 2 + [True] * 4
    np.testing.assert_array_equal(model.predict(X), fitted.predict(X))


def test_it_compiles_with_gaps_and_a_referee():
    X, y = with_gaps(300, 0)
    model = ed.EnAE(member="gaussian").fit(X, y)
    compiled, called = (ed.scan(model, X, y, cells=40, engine=engine) for engine in ("auto", "black-box"))
    assert compiled.engine.startswith("compiled") and compiled.grid.axes[0].missing
    assert compiled.per_class.region_cells.tolist() == called.per_class.region_cells.tolist()
    assert compiled.rejected_cells > 0 and compiled.per_class.region_cells.all()


def test_gradients_follow_the_referee(model):
    X, y = overlapping(60, 1)
    found = ed.attack(model, X, y, epsilons=[0, 0.2])
    assert found.correct.iloc[0] == pytest.approx((model.predict(X) == y).mean())
    assert found.incorrect.iloc[-1] > 0.9
