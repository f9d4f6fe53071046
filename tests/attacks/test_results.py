"""The tables and saved rows of an attack, recounted with the model's own `predict`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_fscore_support
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import edcap_dist as ed
from edcap_dist.attacks.search import LInfinity

SHARES = ["correct", "rejected", "incorrect"]
X, Y = load_iris(return_X_y=True)
LINEAR = LogisticRegression(max_iter=500).fit(X, Y)


def features_of(saved):
    return saved.loc[:, ~saved.columns.str.startswith("attack.")]


@pytest.mark.parametrize(("method", "order", "epsilon"), [("linf-pgd", np.inf, 0.1), ("l2-pgd", 2, 0.5)])
def test_one_set_of_rows_serves_the_sweep_within_its_budget(
    digits, trained, tmp_path, method, order, epsilon
):
    (images, y, _), model, file = digits, trained["rmaggnet"], tmp_path / "rows.parquet"
    table = ed.attack(model, images, y, method=method, epsilons=[epsilon], sweep=True, save=file)
    saved = pd.read_parquet(file)
    rows = features_of(saved).to_numpy()
    sizes = np.linalg.norm(rows - images.reshape(len(y), -1), order, axis=1)
    assert sizes.max() == pytest.approx(epsilon, rel=1e-6) and sizes.max() <= epsilon + 1e-12
    assert rows.min() >= 0 and rows.max() <= 1 and np.allclose(saved["attack.distance"], sizes)
    assert saved["attack.answer"].fillna(-1).tolist() == model.predict(rows).tolist()
    for line in table.itertuples():
        answers = model.at(line.threshold).predict(rows)
        assert (line.correct, line.rejected) == (np.mean(answers == y), np.mean(answers == -1))
    assert table["threshold"].tolist() == [0, 1, 2, 3] and np.allclose(table[SHARES].sum(axis=1), 1)


def test_the_probe_counts_as_a_plain_loop_does():
    def model(rows):
        return np.where(LINEAR.predict_proba(rows).max(axis=1) < 0.6, -1, LINEAR.predict(rows))

    steps = [
        np.eye(4)[j] * np.ptp(X, axis=0) * each for j in range(4) for each in np.linspace(-0.05, 0.05, 10)
    ]
    answers = np.concatenate([model(X + step) for step in steps])
    truth, was_right = np.tile(Y, 40), np.tile(model(X) == Y, 40)
    by_class = ed.attack(model, X, Y, method="one-feature", reject_label=-1, per_class=True)
    expected = {
        "new_errors": was_right & (answers != truth) & (answers >= 0),
        "new_rejections": was_right & (answers < 0),
        "already_wrong": ~was_right & (answers != truth),
    }
    for name, chosen in expected.items():
        assert chosen.any() and by_class[name].tolist() == np.bincount(truth[chosen], minlength=3).tolist()
    scores = np.transpose(precision_recall_fscore_support(truth, answers, labels=[0, 1, 2])[:3])
    assert np.allclose(by_class[["precision", "recall", "f_score"]], scores)
    overall = ed.attack(model, X, Y, method="one-feature", reject_label=-1).iloc[0]
    assert overall["rows"] == 6000 and overall["f_score"] == pytest.approx(scores[:, 2].mean())


@pytest.mark.parametrize("ours", [False, True])
def test_a_table_keeps_its_levels_and_moves_by_shares_of_each_range(ours, tmp_path):
    table = pd.DataFrame({"time": 1e9 + X[:, 2], "tiny": X[:, 3] * 1e-6, "flag": X[:, 1] > 3, "same": 7})
    table["colour"], y = pd.Categorical(np.where(X[:, 0] > 6, "red", "blue")), np.array(list("abc"))[Y]
    encode = make_column_transformer((OneHotEncoder(), ["colour", "flag"]), remainder=StandardScaler())
    model = (
        ed.Ensemble(n_members=3, epochs=80) if ours else make_pipeline(encode, LogisticRegression())
    ).fit(table, y)
    result = ed.attack(model, table[table.columns[::-1]], y, epsilons=[0.15], save=tmp_path / "rows.parquet")
    rows = features_of(pd.read_parquet(tmp_path / "rows.parquet"))[table.columns]
    pd.testing.assert_frame_equal(rows.iloc[:, 2:], table.iloc[:, 2:])
    moved = (rows.iloc[:, :2] - table.iloc[:, :2]).abs().max() / np.ptp(table.iloc[:, :2], axis=0)
    assert np.allclose(moved, 0.15, atol=1e-6)
    assert (
        0.2
        < result["incorrect"][0]
        == np.mean(~np.isin(model.predict(rows), ["rejected"]) & (model.predict(rows) != y))
    )


def test_training_rows_set_the_ranges_of_a_few_rows(tmp_path):
    ed.attack(LINEAR, X[:1], Y[:1], train=(X, Y), epsilons=[0.01], save=tmp_path / "rows.parquet")
    assert np.allclose(
        abs(features_of(pd.read_parquet(tmp_path / "rows.parquet")) - X[0]), 0.01 * np.ptp(X, axis=0)
    )


def test_a_confidence_is_swept_for_any_model_with_probabilities():
    table = ed.attack(LINEAR, X, Y, method="clean", thresholds=[0.5, 0.9])
    assert table["rejected"].tolist() == [
        np.mean(LINEAR.predict_proba(X).max(axis=1) < each) for each in (0.5, 0.9)
    ]


def test_a_guards_recall_is_swept_whatever_its_model():
    guard = ed.Guard(RandomForestClassifier(3)).fit(X, Y)
    table = ed.attack(guard, X, Y, method="clean", sweep=True)
    assert table["threshold"].tolist() == [0.8, 0.9, 0.95, 0.97, 0.99] and table["rejected"].nunique() > 2
    assert table["rejected"].tolist() == [np.mean(~guard.at(each).accepts(X)) for each in table["threshold"]]
    with pytest.raises(ed.InputError, match="rests on trees"):
        ed.attack(guard, X, Y)


@pytest.mark.parametrize("method", ["noise", "shuffled"])
def test_any_answer_to_a_row_from_outside_is_incorrect(method, tmp_path):
    def near_the_data(rows):
        return np.where(abs(rows[:, 2] - 2.2 * rows[:, 3] - 1.1) < 1.5, LINEAR.predict(rows), -1)

    table = ed.attack(near_the_data, X, Y, method=method, reject_label=-1, save=tmp_path / "rows.parquet")
    rows = features_of(pd.read_parquet(tmp_path / "rows.parquet")).to_numpy()
    assert table["correct"][0] == 0 and 0.3 < table["rejected"][0] == np.mean(near_the_data(rows) < 0)
    assert np.isin(rows[:, 0], X[:, 0]).all() == (method == "shuffled")
    assert (rows >= X.min(axis=0)).all() and (rows <= X.max(axis=0)).all()


def test_a_few_rows_come_from_all_classes():
    assert ed.attack(LINEAR, X, Y, method="clean", rows=30, per_class=True)["rows"].tolist() == [10, 10, 10]


def test_a_search_that_overspends_is_caught(monkeypatch):
    monkeypatch.setattr(
        LInfinity, "within", lambda _, changes, epsilon: changes.clip(-1.01 * epsilon, 1.01 * epsilon)
    )
    with pytest.raises(ed.RunError, match="left its budget"):
        ed.attack(LINEAR, X, Y)


def test_the_rows_do_not_depend_on_the_workers(digits, tmp_path):
    X, y = np.tile(digits[0], 2), digits[1]
    model = ed.Ensemble(n_members=2, epochs=2).fit(X, y)
    for name, threads in {"one": 1, "two": 2}.items():
        ed.attack(model, X, y, steps=3, threads=threads, save=tmp_path / f"{name}.parquet")
    pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("one", "two")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "pgd"}, "method"),
        ({"epsilons": [-0.1]}, "epsilons"),
        ({"epsilons": [np.nan]}, "epsilons"),
        ({"epsilons": [0.1] * 101}, "epsilons"),
        ({"steps": 10**7}, "steps"),
        ({"method": "one-feature", "steps": 10**6, "save": "rows.parquet"}, "limit is 268,435,456"),
        ({"cells": 5}, "unknown field `cells`"),
        ({"method": "noise", "epsilons": [0.1]}, "takes no epsilons"),
        ({"method": "one-feature", "surrogate": LINEAR}, "no surrogate"),
        ({"objective": "paper", "restarts": 1}, "restarts"),
        ({"objective": "paper", "y": None}, "needs each row's class"),
        ({"bounds": (0, 1)}, "outside the bounds"),
        ({"bounds": [(0, 9)] * 3}, "3 pairs"),
        ({"thresholds": [2]}, "from 0 to 1"),
        ({"X": X[:1], "y": Y[:1]}, "No feature can move"),
        ({"X": X[:, :3]}, "takes 4 features"),
        ({"y": Y + 1}, "label 3"),
        ({"train": (X[:, :2], Y)}, "training rows 2"),
        ({"save": "rows.csv"}, "parquet"),
        ({"model": RandomForestClassifier(2).fit(X, Y)}, "rests on trees"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ed.InputError, match=message):
        ed.attack(**{"model": LINEAR, "X": X, "y": Y} | arguments)


def test_saving_replaces_nothing_unasked(tmp_path):
    (file := tmp_path / "rows.parquet").write_text("mine")
    with pytest.raises(ed.InputError, match="exists already"):
        ed.attack(LINEAR, X, Y, save=file)
    assert file.read_text() == "mine"
    ed.attack(LINEAR, X, Y, save=file, overwrite=True)
    assert len(pd.read_parquet(file)) == 3 * len(X)


@pytest.mark.parametrize("method", ["boundary", "one-feature"])
def test_a_result_says_how_the_rows_fared_before(method):
    def model(points):
        return np.where(points[:, 0] > 0.75, -1, points[:, 0] > 0.5)

    X = (np.arange(40)[:, None] + 0.5) / 40
    table = ed.attack(model, X, 1 * (X[:, 0] > 0.45), method=method, epsilons=[0.1], steps=2, reject_label=-1)
    [line] = table.itertuples()
    assert (line.clean_rejected, line.clean_incorrect) == (0.25, 0.05) and line.incorrect >= 0.1
    assert line.rows == 40 * (1 + (method == "one-feature"))
    assert table.attrs == {"method": method, "model": "model"}
