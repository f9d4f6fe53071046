"""Guard around models of every kind: as an estimator, in scans and in files."""

import pickle
import re

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import xarray
from lightgbm import LGBMClassifier
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, load_iris
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main

X, Y = load_iris(return_X_y=True)
NAMES = load_iris().target_names[Y]
TABLE = load_iris(as_frame=True).data.assign(soil=np.where(X[:, 1] > 3, "sand", "löss"), depth=2.0)
AROUND = np.vstack([X + np.random.default_rng(0).normal(0, spread, X.shape) for spread in (0.05, 0.2, 1)])
LDA = LinearDiscriminantAnalysis().fit(X, Y)
FOREST = RandomForestClassifier(10, random_state=0).fit(X, Y)


def by_petals(rows):
    return np.digitize(rows[:, 2], [2.5, 4.9])


def module():
    layer = torch.nn.Linear(4, 3)
    layer.weight.data, layer.bias.data = torch.tensor(LDA.coef_).float(), torch.tensor(LDA.intercept_).float()
    return layer


def encoded(model):
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["soil"]), remainder="passthrough"), model)


# Each with its rows, the engine of its scan, and whether its file loads only on trust.
CASES = {
    "forest": (lambda: ed.Guard(FOREST), X, "compiled", False),
    "module": (lambda: ed.Guard(module(), gate="svm"), X, "compiled", True),
    "onnx": (lambda: ed.Guard(to_onnx(LDA, X[:1])), X, "compiled", False),
    "rejecting": (lambda: ed.Guard(ed.Ensemble(n_members=3, agreement=1, epochs=9)), X, "compiled", False),
    "twice": (lambda: ed.Guard(ed.Guard(LDA, recall=0.8), gate="autoencoder"), X, "compiled", False),
    "text": (lambda: ed.Guard(encoded(DecisionTreeClassifier())), TABLE, "compiled", False),
    "function": (lambda: ed.Guard(by_petals), X, "black box", True),
    "lambda": (
        lambda: ed.Guard(make_pipeline(FunctionTransformer(lambda rows: rows**2), clone(LDA))),
        X,
        "black box",
        True,
    ),
    "isolation": (lambda: ed.Guard(LDA, gate=IsolationForest(n_estimators=3)), X, "compiled", False),
    "density": (lambda: ed.Guard(LDA, gate=LocalOutlierFactor(novelty=True)), X, "black box", False),
}


def assert_scan_is_predict(model, rows, engine, store):
    report = ed.scan(model, rows, Y, cells=9, store=store, details=False)
    assert report.engine.startswith(engine), report.notes
    cells = pd.MultiIndex.from_product([axis.centres for axis in report.grid.axes], names=report.grid.names)
    cells = cells.to_frame(index=False)
    cells = cells.astype(rows.dtypes) if isinstance(rows, pd.DataFrame) else cells.to_numpy()
    expected = model.predict(cells)
    assert set(expected) == {-1, 0, 1, 2}
    np.testing.assert_array_equal(
        xarray.open_zarr(store, consolidated=False).labels.values.ravel(), expected % 4
    )
    return report


@pytest.mark.parametrize("name", CASES)
def test_a_guard_is_saved_and_scanned_as_it_predicts(name, tmp_path):
    build, rows, engine, needs_trust = CASES[name]
    model, path = build().fit(rows, Y), tmp_path / "guard.safetensors"
    ed.save_model(model, path)
    if needs_trust:
        with pytest.raises(ed.InputError, match="--trust"):
            ed.load_model(path)
    loaded, tried = ed.load_model(path, trust=needs_trust), rows if rows is TABLE else AROUND
    np.testing.assert_array_equal(loaded.predict(tried), model.predict(tried), strict=True)
    assert loaded.at(0.9).level == model.at(0.9).level
    assert_scan_is_predict(loaded, rows, engine, tmp_path / "scan")


@pytest.mark.parametrize(
    ("steps", "inner", "engine"),
    [
        ([StandardScaler(), PCA(3)], LogisticRegression(), "compiled"),
        ([StandardScaler()], KNeighborsClassifier(p=3), "black box"),
    ],
)
def test_a_guard_at_the_end_of_a_pipeline(steps, inner, engine, tmp_path):
    assert_scan_is_predict(make_pipeline(*steps, ed.Guard(inner)).fit(X, Y), X, engine, tmp_path / "scan")


@parametrize_with_checks([ed.Guard(DecisionTreeClassifier(random_state=0), recall=1 - 1e-12)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_accepted_rows_get_the_fitted_models_own_answer():
    swapped = LinearDiscriminantAnalysis().fit(X, 2 - Y)
    model = ed.Guard(swapped).fit(X, Y)
    accepted = model.accepts(AROUND)
    assert model.estimator_ is swapped
    assert accepted[:150].mean() > 0.9 > 0.1 > accepted[300:].mean()
    np.testing.assert_array_equal(model.predict(AROUND), np.where(accepted, swapped.predict(AROUND), -1))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(AROUND), model.predict(AROUND))
    assert model.predict(X[:2] + 100).tolist() == [-1, -1]
    assert (
        clone(model).fit(X, Y).score(X, Y)
        > 0.9
        > clone(ed.Guard(FrozenEstimator(swapped))).fit(X, Y).score(X, Y)
    )


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, lambda layer: torch.export.export(layer, (torch.zeros(2, 4),))],
    ids=["script", "export"],
)
def test_a_converted_module_can_travel_to_workers_and_files(convert, tmp_path):
    model = ed.Guard(convert(module())).fit(X, Y)
    for number, each in enumerate((model, pickle.loads(cloudpickle.dumps(model)))):
        ed.save_model(each, path := tmp_path / str(number))
        np.testing.assert_array_equal(ed.load_model(path, trust=True).predict(AROUND), model.predict(AROUND))


def test_a_search_reaches_the_model_and_the_gates():
    inner = LogisticRegression(max_iter=500)
    choices = {"recall": np.array([0.5, 0.99]), "estimator__C": [1e-5, 1]}
    search = GridSearchCV(ed.Guard(inner), choices, cv=3, error_score="raise").fit(X, NAMES)
    assert search.best_params_ == {"recall": 0.99, "estimator__C": 1}
    assert search.predict(X[:1] + 100).tolist() == ["rejected"]
    assert not hasattr(inner, "coef_")


def test_a_new_level_or_a_moved_constant_is_rejected():
    model = ed.Guard(encoded(DecisionTreeClassifier())).fit(TABLE, NAMES)
    row = TABLE[:1]
    rows = pd.concat([row, row.assign(soil="clay"), row.assign(depth=2.01)])
    assert model.predict(rows).tolist() == ["setosa", "rejected", "rejected"]


def test_columns_go_to_the_model_by_name_and_its_classes_are_the_guards():
    table = TABLE.iloc[:, :4]
    backwards = LinearDiscriminantAnalysis().fit(table.iloc[:, ::-1], NAMES)
    model = ed.Guard(backwards, reject_label="?").fit(table[:100], NAMES[:100])
    assert model.classes_.tolist() == backwards.classes_.tolist()
    assert model.predict(table.iloc[[0, 60, 117]]).tolist() == ["setosa", "versicolor", "?"]
    report = ed.scan(model, table[:100], NAMES[:100], cells=6)
    assert report.engine.startswith("compiled")


@pytest.mark.parametrize(
    "booster",
    [LGBMClassifier(n_estimators=5, verbose=-1), XGBClassifier(n_estimators=5, enable_categorical=True)],
)
def test_categories_keep_their_type_for_a_booster(booster, tmp_path):
    table = TABLE.set_axis([*"abcdef"], axis=1).astype({"e": "category"})
    ed.save_model(ed.Guard(booster).fit(table, Y), tmp_path / "model")
    model = ed.load_model(tmp_path / "model", trust=True)
    assert model.score(table, Y) > 0.9
    assert_scan_is_predict(model, table, "", tmp_path / "scan")


def test_a_black_box_is_asked_only_about_accepted_cells_and_is_known_by_more_than_them(tmp_path):
    asked = []

    def counting(rows):
        asked.append(len(rows))
        return by_petals(rows)

    model = ed.Guard(counting).fit(X, Y)
    report = ed.scan(model, X, Y, cells=40)
    assert "Its gates are compiled" in " ".join(report.notes)
    assert report.cells - report.rejected_cells <= sum(asked) < report.cells / 5
    far = {"grid": ed.Grid([(20, 21)] * 4, 3), "store": tmp_path, "details": False}
    assert ed.scan(model, **far).accepted_share == 0
    for other in (model.at(0.9), ed.Guard(by_petals).fit(X, Y)):
        with pytest.raises(ed.InputError, match="model"):
            ed.scan(other, **far)


def test_the_command_guards_a_model_file_and_prints_the_curve(tmp_path, capsys):
    named = LinearDiscriminantAnalysis().fit(TABLE.iloc[:, :4], Y)
    skops.io.dump(named, tmp_path / "lda.skops")
    np.savetxt(tmp_path / "rows.csv", np.c_[X, Y], "%g", ",")
    rows, model, saved = (str(tmp_path / name) for name in ("rows.csv", "lda.skops", "guard.safetensors"))
    command = ["guard", rows, model, "-o", saved, "--no-log-scale", "--recall"]
    assert main([*command, "1.5"]) == 2
    assert main([*command, "0.93", "--curve", "--cells", "7", "--test", rows]) == 0
    guard = ed.load_model(saved)
    assert (guard.recall, guard.log_scale) == (0.93, False)
    [line] = (line for line in capsys.readouterr().out.splitlines() if re.match(r"\W*0.93", line))
    assert float(re.findall(r"[\d.]+", line)[1]) == pytest.approx(ed.scan(guard, X, Y, cells=7).excess, 0.01)
    assert main([*command, "0.9"]) == 2, "the file exists"


def test_a_single_output_takes_a_threshold():
    model = ed.Guard(lambda rows: rows[:, 2] / 5, threshold=0.5).fit(X, Y > 0)
    assert model.predict(np.vstack([X[[0, 60]], X[0] + 9])).tolist() == [0, 1, -1]


def test_images_reach_the_model_in_their_shape():
    images, digits = load_digits().images[:400], load_digits().target[:400]
    model = ed.Guard(lambda rows: (rows[:, 4, 4] > 8) * 1).fit(images[:300], digits[:300] % 2)
    assert model.accepts(images[:300]).mean() > 0.9
    assert set(model.predict(images[:20].reshape(20, -1))) >= {0, 1}
    assert set(model.predict(16 - images)) == {-1}


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (ed.Guard(LDA, recall=1), Y, "recall cannot be 1"),
        (ed.Guard(LDA, gate="forest"), Y, "gate cannot be 'forest'.*'gaussian'"),
        (ed.Guard(LDA, gate=LocalOutlierFactor()), Y, "novelty=True"),
        (ed.Guard(LDA, reject_label=2), Y, "one of the classes"),
        (ed.Guard(LDA), Y + 1, "y has the label 3"),
        (ed.Guard("forest.skops"), Y, "not a str"),
        (ed.Guard(LinearDiscriminantAnalysis().fit(X[:, :2], Y)), Y, "takes 2 features"),
        (ed.Guard(lambda rows: rows[:, 9]), Y, "IndexError"),
        (ed.Guard(torch.nn.Linear(4, 2)), Y, "2 scores, but there are 3 classes"),
    ],
)
def test_what_does_not_fit_is_named(model, labels, message):
    with pytest.raises(ed.InputError, match=message):
        model.fit(X, labels)


def test_the_curve_has_each_recalls_scan():
    model = ed.Guard(LDA).fit(X[::2], Y[::2])
    held_out = X[1::2], Y[1::2]
    curve = ed.recall_curve(model, X[::2], Y[::2], [0.99, 0.7], cells=7, test=held_out)
    assert curve.index.tolist() == [0.7, 0.99]
    assert (curve.diff().loc[0.99, ["excess", "accepted_share", "test_recall"]] > 0).all()
    assert curve.excess[0.7] == ed.scan(model.at(0.7), X[::2], Y[::2], cells=7).excess
    assert curve.test_recall[0.99] == pytest.approx(model.at(0.99).score(*held_out))
    assert model.recall == ed.Guard(LDA).recall
    with pytest.raises(ed.InputError, match="fitted Guard"):
        ed.recall_curve(LDA, X, Y, cells=7)
