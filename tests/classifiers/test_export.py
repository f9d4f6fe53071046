"""A guard's ONNX file, run in onnxruntime as a user would, against the guard itself."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn import preprocessing as steps
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import edcap_dist as ed
from edcap_dist.classifiers.export import formulas, rules
from edcap_dist.classifiers.export.tensors import Builder, Output
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.activations import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
NUMBERS, TEXTS = ["age", "income", "score", "rooms"], ["job", "grade"]
IRIS = load_iris(return_X_y=True)


def people(count, seed):
    random = np.random.default_rng(seed)
    age, job = random.integers(18, 80, count), random.choice(list("abcdefgh"), count)
    X = pd.DataFrame(
        {
            "age": age,
            "job": pd.Categorical(np.where(random.random(count) < 0.1, None, job), list("abcdefgh")),
            "income": np.where(random.random(count) < 0.1, np.nan, age * random.lognormal(6, 0.5, count)),
            "score": random.normal(size=count),
            "rooms": random.integers(0, 5, count),
            "grade": pd.Categorical(random.choice([10, 20, 30], count)),
        }
    )
    merit = (
        X.score + age / 40 + np.isin(job, list("adeg")) + X.income.isna() + (X.rooms == 2) + (X.grade == 20)
    )
    return X, np.digitize(merit + random.normal(0, 0.3, count), [2, 3])


def spoilt(X):
    """A bad value in every other row. Numbers move off any value that training had."""
    X, random = X.astype({"age": float, "rooms": float}), np.random.default_rng(0)
    X = X.assign(job=X.job.cat.add_categories("new"), grade=X.grade.cat.add_categories(40))
    bad = dict.fromkeys(NUMBERS, (np.nan, np.inf, -np.inf, -1, 1e308, 0.5)) | {
        "job": (None, "new"),
        "grade": (None, 40),
    }
    for row in range(0, len(X), 2):
        name = random.choice(X.columns)
        X.loc[row, name] = bad[name][random.integers(len(bad[name]))]
    return X


def run(path, X):
    session = onnxruntime.InferenceSession(path)
    kinds = {"tensor(string)": object, "tensor(double)": float}
    if isinstance(X, pd.DataFrame):
        feeds = {each.name: X[each.name].to_numpy(kinds[each.type]) for each in session.get_inputs()}
    else:
        feeds = {"X": X}
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_same(guard, X, path, has_model=True):
    written = guard.to_onnx(path)
    assert written.has_model == has_model, written.reason
    onnx.checker.check_model(path, full_check=True)
    found, accepted = run(path, X), guard.accepts(X)
    assert 0.1 < accepted.mean() < 0.99
    np.testing.assert_array_equal(found["accepted"], accepted)
    scores = found.get("score_", found.get("score"))
    np.testing.assert_allclose(scores.clip(min=-1e9), guard.score_samples(X).clip(min=-1e9), 1e-3)
    assert ("label" in found) == has_model
    if has_model:
        np.testing.assert_array_equal(found["label"], guard.predict(X))
    if "probabilities" in found:
        np.testing.assert_allclose(found["probabilities"], guard.predict_proba(X), atol=1e-5)
    return written


def prepared(*numeric, encoder=None):
    encoder = encoder or steps.OneHotEncoder(handle_unknown="ignore")
    numbers = make_pipeline(SimpleImputer(add_indicator=True), *numeric)
    return make_column_transformer((numbers, NUMBERS), (encoder, TEXTS))


def linear(*before):
    return make_pipeline(*before, LogisticRegression())


def by_column(*parts):
    return make_column_transformer(*parts, (steps.OneHotEncoder(), TEXTS))


MODELS = {
    "histogram booster": lambda: HistGradientBoostingClassifier(max_iter=8),
    "xgboost": lambda: XGBClassifier(n_estimators=8, enable_categorical=True, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1),
    "catboost": lambda: make_pipeline(
        make_column_transformer(("passthrough", NUMBERS), (steps.OneHotEncoder(), TEXTS)),
        CatBoostClassifier(iterations=8, depth=3, silent=True, allow_writing_files=False, thread_count=1),
    ),
    "forest": lambda: make_pipeline(
        prepared(steps.StandardScaler()), RandomForestClassifier(8, random_state=0)
    ),
    "booster behind a scaler": lambda: make_pipeline(
        prepared(steps.MinMaxScaler(clip=True), encoder=steps.OrdinalEncoder()),
        HistGradientBoostingClassifier(max_iter=5),
    ),
    "perceptron": lambda: make_pipeline(
        prepared(steps.RobustScaler()), MLPClassifier(8, max_iter=20, random_state=0)
    ),
    "svm behind pca": lambda: make_pipeline(prepared(steps.StandardScaler()), PCA(5), SVC()),
    "neighbours": lambda: make_pipeline(
        prepared(steps.MaxAbsScaler()), KNeighborsClassifier(weights="distance")
    ),
    "powers": lambda: linear(prepared(steps.PowerTransformer())),
    "nested": lambda: CalibratedClassifierCV(linear(prepared(steps.StandardScaler())), cv=2),
    "bins, logarithms and a marker": lambda: linear(
        by_column(
            (steps.KBinsDiscretizer(4), ["score"]),
            (make_pipeline(steps.FunctionTransformer(np.log1p), steps.StandardScaler()), ["age"]),
            (SimpleImputer(missing_values=0), ["rooms"]),
            (steps.OneHotEncoder(handle_unknown="ignore"), ["rooms"]),
        )
    ),
    "our own": lambda: make_pipeline(
        prepared(steps.StandardScaler(), encoder=steps.OrdinalEncoder(encoded_missing_value=-1)),
        ed.MLP(epochs=3),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_file_gives_the_guards_answers_on_clean_and_bad_rows(name, tmp_path):
    X, y = people(400, 0)
    model = MODELS[name]().fit(X, y)
    new = spoilt(people(600, 1)[0])[getattr(model, "feature_names_in_", X.columns)]
    written = assert_same(ed.Guard(model).fit(X, y), new, tmp_path / "guard.onnx")
    assert ("probabilities" in written.outputs) == hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    "gate", ["gaussian", "autoencoder", "svm", IsolationForest(n_estimators=5), EllipticEnvelope()], ids=str
)
def test_every_type_of_gate_that_has_a_graph(gate, tmp_path):
    X, y = (X := people(200, 0))[0], np.array(["low", "middle", "high"])[X[1]]
    new = spoilt(people(300, 1)[0])
    if isinstance(gate, EllipticEnvelope):
        X, y, new = X[NUMBERS], np.full(len(y), "one"), new[NUMBERS]
        y[::50] = "two"
    guard = ed.Guard(HistGradientBoostingClassifier(max_iter=3), gate=gate).fit(X, y)
    assert_same(guard, new, tmp_path / "guard.onnx")


def test_a_gate_without_a_graph_is_refused(tmp_path):
    guard = ed.Guard(DecisionTreeClassifier(), gate=LocalOutlierFactor(novelty=True)).fit(*IRIS)
    with pytest.raises(ed.InputError, match="cannot be exported: its LocalOutlierFactor gates"):
        guard.to_onnx(tmp_path / "guard.onnx")
    assert not (tmp_path / "guard.onnx").exists()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (linear(steps.QuantileTransformer(n_quantiles=20)), "QuantileTransformer has no ONNX form"),
        (
            linear(steps.StandardScaler(), steps.Binarizer(threshold=0.1)),
            "what it does to x1 has no ONNX form",
        ),
        (lambda rows: (rows[:, 2] > 2.5) * 1 + (rows[:, 3] > 1.7), "it is a function"),
    ],
)
def test_a_model_without_an_onnx_form_leaves_the_gates_alone_and_says_so(model, reason, tmp_path, caplog):
    new = IRIS[0] + np.random.default_rng(0).normal(0, 0.2, (150, 4))
    written = assert_same(ed.Guard(model).fit(*IRIS), new, tmp_path / "guard.onnx", has_model=False)
    assert written.reason == reason and f"the gates alone, because {reason}" in caplog.text


def test_catboost_with_its_own_categories(tmp_path):
    (X, y), new = people(400, 0), spoilt(people(600, 1)[0])
    X, new = (each.assign(job=each.job.astype(object).fillna("none")) for each in (X, new))
    settings = {"silent": True, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostClassifier(iterations=10, depth=4, cat_features=TEXTS, **settings).fit(X, y)
    assert_same(ed.Guard(model).fit(X, y), new, tmp_path / "guard.onnx")


def test_a_torch_module_on_images(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 3)
    images = IRIS[0].reshape(-1, 2, 2)
    guard = ed.Guard(torch.nn.Sequential(*layers)).fit(images, IRIS[1])
    assert_same(
        guard, images + np.random.default_rng(0).normal(0, 0.2, images.shape), tmp_path / "guard.onnx"
    )


def test_new_levels_pass_where_they_are_usual_and_the_model_may_know_more(tmp_path):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"town": [f"t{n}" for n in random.zipf(1.5, 1500)], "size": random.normal(size=1500)})
    y = X.town.str[-1].isin(list("13579"))
    encoder = make_column_transformer(
        (steps.OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, LogisticRegression(C=100)).fit(X, y)
    guard, new = ed.Guard(model).fit(X[:500], y[:500]), X[500:].reset_index(drop=True)
    new.loc[:20, "town"] = "nowhere"
    assert guard.accepts(new)[~new.town.isin(X.town[:500])].mean() > 0.5
    assert_same(guard, new, tmp_path / "guard.onnx")


def test_a_number_on_which_the_encoder_raises_is_rejected(tmp_path):
    X, y = people(400, 0)
    X = X[["score", "rooms"]].assign(rooms=lambda rows: rows.rooms * 2 + np.arange(400) % 3 * 10)
    guard = ed.Guard(
        linear(make_column_transformer((steps.OneHotEncoder(), ["rooms"]), remainder="passthrough"))
    )
    assert_same(guard.fit(X, y), X.assign(score=X.score * 1.5), tmp_path / "guard.onnx")
    assert run(tmp_path / "guard.onnx", pd.DataFrame({"score": [0.0], "rooms": [13]}))["label"].tolist() == [
        -1
    ]


def test_a_wrong_formula_or_gate_is_caught_before_the_file_is_written(tmp_path, monkeypatch):
    guard = ed.Guard(linear(steps.StandardScaler())).fit(*IRIS)
    monkeypatch.setitem(
        formulas._STEPS, "StandardScaler", lambda step: formulas._standardised(step.mean_, None)
    )
    assert "rows otherwise" in guard.to_onnx(tmp_path / "guard.onnx", IRIS[0]).reason
    monkeypatch.setitem(rules.RULES.rules, nodes.Norm, lambda _, x: (x * x).reduce("Sum"))
    with pytest.raises(ed.RunError, match="otherwise than the guard"):
        guard.to_onnx(tmp_path / "other.onnx")
    assert not (tmp_path / "other.onnx").exists()


def test_only_an_earlier_export_is_replaced_and_no_rows_are_fine(tmp_path):
    guard, path = ed.Guard(DecisionTreeClassifier()).fit(*IRIS), tmp_path / "model.onnx"
    guard.to_onnx(path)
    guard.at(0.5).to_onnx(path)
    assert run(path, IRIS[0])["accepted"].mean() < 0.7
    assert run(path, np.zeros((0, 4)))["label"].shape == (0,)
    path.write_text("mine")
    with pytest.raises(ed.InputError, match="is not an exported guard"):
        guard.to_onnx(path)


def test_every_activation():
    builder, x = Builder("#"), np.linspace(-30, 30, 241)[:, None]
    arguments = {"clip": (-1.0, 2.0), "leaky_relu": (0.1,)}
    root = nodes.Concat(tuple(nodes.Activation(nodes.Input(1), f, arguments.get(f, ())) for f in ACTIVATIONS))
    [found] = rules.written(builder.input("X", np.float64, (1,)).transposed, root)
    model = builder.trial([Output(found.transposed, np.float64, (root.width,))])
    [values] = run(model.SerializeToString(), x).values()
    np.testing.assert_allclose(values, reference.evaluate(x, root)[0], atol=1e-12)
