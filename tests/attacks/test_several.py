"""Each of several models is also tried on the points that were found against the others."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

import edcap_dist as ed

ROWS, LABELS = load_wine(return_X_y=True)
X, Y = ROWS[1::2], LABELS[1::2]
FEATURES = [f"x{number}" for number in range(1, 14)]


@pytest.fixture(scope="module")
def models():
    mlp = ed.MLP(epochs=60).fit(ROWS[::2], LABELS[::2])
    return {"mlp": mlp, "guarded": ed.Guard(mlp).fit(ROWS[::2], LABELS[::2])}


def fooled(model, saved):
    answers = model.predict(saved[FEATURES].to_numpy())
    return (answers != Y[saved["attack.row"]]) & (answers != -1)


@pytest.mark.parametrize("options", [{"method": "l2-pgd"}, {"method": "boundary", "steps": 30}])
def test_a_guard_is_never_fooled_more_than_the_model_inside(options, models, tmp_path):
    options = options | {"epsilons": [0.3, 0.45, 0.5]}
    table = ed.attack(models, X, Y, save=tmp_path / "all.parquet", **options)
    together, alone = pd.read_parquet(tmp_path / "all.parquet"), {}
    for name, model in models.items():
        ed.attack(model, X, Y, save=tmp_path / f"{name}.parquet", **options)
        alone[name] = pd.read_parquet(tmp_path / f"{name}.parquet")
    assert (fooled(models["guarded"], alone["guarded"]) > fooled(models["mlp"], alone["mlp"])).any()
    for name, saved in together.groupby("attack.model"):
        by_any = np.any([fooled(models[name], each) for each in alone.values()], axis=0).reshape(3, -1)
        expected = np.logical_or.accumulate(by_any)
        np.testing.assert_array_equal(fooled(models[name], saved), expected.ravel())
        np.testing.assert_allclose(table[table.model == name].incorrect, expected.mean(axis=1))
        answers = models[name].predict(saved[FEATURES].to_numpy())
        assert saved["attack.answer"].fillna(-1).tolist() == answers.tolist()
        distances = np.linalg.norm((saved[FEATURES] - X[saved["attack.row"]]) / np.ptp(X, axis=0), axis=1)
        np.testing.assert_allclose(distances, saved["attack.distance"], atol=1e-12)
        assert (distances <= saved["attack.epsilon"] + 1e-9).all()


def test_the_order_holds_over_a_sweep_and_several_batches_and_threads(models):
    rows, labels = np.tile(X, (3, 1)), np.tile(Y, 3)
    options = {"method": "l2-pgd", "epsilons": [0.45, 0.5], "steps": 10, "sweep": True, "per_class": True}
    one, two = (ed.attack(models, rows, labels, threads=threads, **options) for threads in (1, 2))
    pd.testing.assert_frame_equal(one, two)
    worst = one.groupby(["model", "epsilon", "class"]).incorrect.max()
    assert (worst["guarded"] <= worst["mlp"]).all() and worst["guarded"].min() > 0


def test_the_papers_attack_keeps_each_models_own_points(models):
    other = {"mlp": models["mlp"], "other": ed.MLP(epochs=20, random_state=1).fit(X, Y)}
    table = ed.attack(other, X, Y, objective="paper")
    for name, model in other.items():
        own = ed.attack(model, X, Y, objective="paper")
        assert table[table.model == name].incorrect.tolist() == own.incorrect.tolist()
