import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.linear_model import LogisticRegression, Perceptron, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import RadiusNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import SVC, LinearSVC

import edcap_dist as ed
from edcap_dist.lowering.blocks.basics import scaled
from edcap_dist.lowering.scikit import estimators, linear
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = load_iris(return_X_y=True)
CELLS = [9, 7, 8, 6]


def mlp(activation, layers=(9, 5)):
    return MLPClassifier(layers, activation=activation, max_iter=60, learning_rate_init=0.03, random_state=0)


COMPILED = {
    "relu": lambda: make_pipeline(StandardScaler(), mlp("relu", (100,))),
    "tanh": lambda: make_pipeline(MinMaxScaler(), mlp("tanh")),
    "logistic": lambda: make_pipeline(RobustScaler(), mlp("logistic")),
    "identity": lambda: make_pipeline(StandardScaler(with_std=False), MaxAbsScaler(), mlp("identity")),
    "clipped": lambda: make_pipeline(MinMaxScaler((-1, 2), clip=True), LogisticRegression()),
    "nested": lambda: Pipeline(
        [("a", make_pipeline(StandardScaler())), ("b", "passthrough"), ("c", LinearSVC())]
    ),
    "ridge": RidgeClassifier,
    "lda": LinearDiscriminantAnalysis,
    "sgd": lambda: make_pipeline(StandardScaler(), SGDClassifier(random_state=0)),
    "perceptron": lambda: make_pipeline(StandardScaler(), Perceptron(fit_intercept=False)),
    "search": lambda: GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {}, cv=2),
    "ours": lambda: make_pipeline(StandardScaler(), ed.EnAE(epochs=100)),
}


def assert_own_labels(model, X, y, store, engine, **options):
    report = ed.scan(model, X, y, cells=CELLS, store=store, details=False, **options)
    expected = model.predict(oracles.centres(zip(X.min(axis=0), X.max(axis=0), strict=True), CELLS))
    assert report.engine.startswith(engine), report.notes
    assert (
        np.array([*report.classes, report.reject_label])[oracles.stored_labels(store)].tolist()
        == expected.tolist()
    )
    assert len(set(expected)) > 1
    return report


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("data", ["three classes", "two text classes", "near 1e9"])
def test_compiled_labels_are_the_models_own(name, data, tmp_path):
    rows, y = X + 1e9 * (data == "near 1e9"), np.where(Y == 2, "yes", "no") if "two" in data else Y * 10 - 10
    assert_own_labels(COMPILED[name]().fit(rows, y), rows, y, tmp_path / "s", "compiled")


@pytest.mark.parametrize(
    "model", [GaussianProcessClassifier(optimizer=None), RadiusNeighborsClassifier(9.0, weights="distance")]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_other_models_are_black_boxes(model, threads, tmp_path):
    report = assert_own_labels(
        model.fit(X, Y), X, Y, tmp_path / "s", "black box", threads=threads, shard_cells=400
    )
    assert f"{type(model).__name__} has no compiled form" in report.notes[0]


def test_the_users_own_code_is_called_from_one_thread():
    callers = set()

    def step(rows):
        callers.add(threading.get_ident())
        return rows

    nested = make_column_transformer((FunctionTransformer(step), [0]), remainder="passthrough")
    ed.scan(make_pipeline(nested, SVC()).fit(X, Y), X, Y, cells=8, threads=4, shard_cells=100)
    assert callers == {threading.get_ident()}


def test_tied_scores_go_to_the_models_own_choice(tmp_path):
    model = LogisticRegression(max_iter=500).fit(X, Y)
    model.coef_, model.intercept_ = np.array([[1.0, 0, 0, 0], [0, 2, 0, 0], [0, 2, 0, 0]]), np.zeros(3)
    assert assert_own_labels(model, X, Y, tmp_path / "s", "compiled").per_class.region_cells[2] == 0


def test_a_class_can_mean_rejected(tmp_path):
    report = assert_own_labels(RidgeClassifier().fit(X, Y), X, Y, tmp_path / "s", "compiled", reject_label=0)
    assert report.classes == [1, 2] and report.rejected_cells > 0


def test_a_subclass_with_its_own_predict_is_not_lowered(tmp_path):
    class Shifted(RidgeClassifier):
        def predict(self, X):
            return (super().predict(X) + 1) % 3

    assert_own_labels(Shifted().fit(X, Y), X, Y, tmp_path / "s", "black box")


def test_a_graph_that_disagrees_with_its_model_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setitem(
        estimators._RULES, "RidgeClassifier", lambda model, x: linear.plain(model, scaled(x, 1, 0.2))
    )
    model = make_pipeline(StandardScaler(), RidgeClassifier()).fit(X, Y)
    assert "disagreed" in assert_own_labels(model, X, Y, tmp_path / "s", "black box").notes[0]


@pytest.mark.parametrize("model", [RidgeClassifier(), SVC(), ed.MLP(epochs=20)])
@pytest.mark.parametrize("names", [["a", "b", "c", "d"], ["x3", "x1", "x2", "x4"]])
def test_columns_are_matched_by_name(model, names):
    table = pd.DataFrame(X, columns=names)
    model.fit(table, Y)
    straight = ed.scan(model, table, Y, cells=6, test=(table, Y)).per_class
    for rows, test in [(table[sorted(names)], table), (table.iloc[:, ::-1], table), (X, X)]:
        pd.testing.assert_frame_equal(ed.scan(model, rows, Y, cells=6, test=(test, Y)).per_class, straight)
    with pytest.raises(ed.InputError, match=f"missing {names[3]}; unexpected e"):
        ed.scan(model, table.rename(columns={names[3]: "e"}), Y, cells=6)


@pytest.mark.parametrize("ours", [False, True])
def test_text_boolean_and_integer_columns_reach_the_model_as_they_were(ours, tmp_path):
    import xarray

    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": X[:, 2], "soil": np.array(["sand", "clay", "loam"])[(Y + (X[:, 0] > 6)) % 3]}
    )
    table = table.assign(wet=X[:, 1] > 3, floor=random.choice([1, 2, 9], len(X)))
    encoder = make_column_transformer((OneHotEncoder(), ["soil", "floor"]), remainder="passthrough")
    model = (ed.MLP(epochs=50) if ours else make_pipeline(encoder, LogisticRegression())).fit(table, Y)
    report = ed.scan(model, table, Y, cells=10, store=tmp_path / "s", details=False)
    cells = xarray.open_zarr(tmp_path / "s").labels.to_dataframe().reset_index()
    assert report.grid.shape == (10, 3, 2, 3) and report.engine.startswith("compiled")
    np.testing.assert_array_equal(cells.labels, model.predict(cells[list(table)]))
