"""Every kind of model on its fast path, against its own `predict` at every cell."""

import itertools

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import edcap_dist as ed
from tests import oracles
from tests.lowering import zoo
from tests.lowering.cell_by_cell import X, Y, assert_labels, assert_own_labels

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
# Whole numbers, and a centre at each whole and half: on every split, and as far from one row as from another.
ROWS = np.round(
    MinMaxScaler((0, 5)).fit_transform(X) + np.random.default_rng(0).normal(0, 0.4, X.shape)
).clip(0, 5)
ON_TIES = ed.Grid([(-0.25, 5.75)] * 4, 12)


def tree():
    return DecisionTreeClassifier(random_state=0)


def papers_vote(voting):
    return ensemble.VotingClassifier(zoo.named(zoo.platt("linear"), tree(), zoo.KNN()), voting=voting)


WITH_TREES = {
    "tree": tree(),
    "random forest": zoo.scaled(ensemble.RandomForestClassifier(10, random_state=0)),
    "extra trees after PCA": make_pipeline(PCA(3), ensemble.ExtraTreesClassifier(6, random_state=0)),
    "gradient boosting": ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
    "histogram boosting": ensemble.HistGradientBoostingClassifier(max_iter=10),
    "XGBoost": XGBClassifier(n_estimators=10, n_jobs=1),
    "LightGBM": LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1),
    "the paper's vote": papers_vote("soft"),
    "the paper's vote, hard": papers_vote("hard"),
    "vote of trees in pipelines": ensemble.VotingClassifier(
        zoo.named(zoo.scaled(tree()), make_pipeline(MinMaxScaler(), XGBClassifier(n_estimators=5, n_jobs=1))),
        voting="soft",
    ),
}
MODELS = zoo.CLASSIFIERS | zoo.MULTICLASS | zoo.BINARY | zoo.DETECTORS | WITH_TREES


def test_the_grid_has_centres_on_splits_and_on_ties():
    splits = tree().fit(ROWS, Y).tree_
    assert set(splits.threshold[splits.feature >= 0]) <= set(ON_TIES.axes[0].centres)
    distances, _ = zoo.KNN(6).fit(ROWS, Y).kneighbors(oracles.centres([(-0.25, 5.75)] * 4, [12] * 4))
    assert (distances[:, 4] == distances[:, 5]).mean() > 0.2


@pytest.mark.parametrize("name", MODELS)
def test_on_splits_and_ties(name, tmp_path):
    model = clone(MODELS[name]).fit(ROWS, Y // 2 if name in zoo.BINARY else Y)
    assert_own_labels(model, tmp_path, grid=ON_TIES)


@pytest.mark.parametrize(
    "name",
    [
        "RBF SVC",
        "narrow RBF SVC",
        "neighbours by brute force",
        "QDA",
        "nearest centroid",
        "PCA",
        "random forest",
    ],
)
def test_far_from_the_origin_with_two_text_classes(name, tmp_path):
    rows = X + 1e4
    model = clone(MODELS[name]).fit(rows, np.where(Y == 2, "yes", "no"))
    assert_own_labels(model, tmp_path, grid=ed.Grid.from_data(rows, 11))


@pytest.mark.parametrize("name", ["MLP", "LDA"])
def test_onnx_exports(name, tmp_path):
    model = clone(MODELS[name]).fit(ROWS, Y)
    assert_labels(to_onnx(model, ROWS[:1]), model.predict, tmp_path, ON_TIES)


@pytest.mark.parametrize("name", ["RBF SVC", "random forest", "extra trees after PCA"])
def test_twenty_classes(name, tmp_path):
    assert_own_labels(clone(MODELS[name]).fit(X, np.arange(len(X)) * 20 // len(X)), tmp_path)


def test_a_kernel_that_never_decays(tmp_path):
    vote = ensemble.VotingClassifier(zoo.named(zoo.SVC(gamma=0), zoo.LDA()))
    assert_own_labels(vote.fit(X[20:], Y[20:]), tmp_path)


def test_a_class_that_means_rejected_keeps_the_ties_that_it_wins(tmp_path):
    assert_own_labels(zoo.KNN(2).fit(X, Y), tmp_path, reject_label=1)


@pytest.mark.parametrize("name", ["RBF SVC", "4 neighbours", "Gaussian Bayes", "XGBoost", "the paper's vote"])
def test_text_columns_through_encoders(name, tmp_path):
    table = pd.DataFrame(
        {"size": X[:, 2], "soil": np.array(["sand", "clay", "loam"])[(Y + (X[:, 0] > 6)) % 3]}
    )
    table = table.assign(wet=X[:, 1] > 3, side=np.where(X[:, 3] > 1, "north", "south"), unused=X[:, 0])
    encoder = make_column_transformer(
        (OneHotEncoder(), ["soil"]),
        (OrdinalEncoder(), ["side", "wet"]),
        (TargetEncoder(cv=2), ["soil"]),
        (zoo.Standard(), ["size"]),
    )
    model, turned = make_pipeline(encoder, clone(MODELS[name])).fit(table, Y), table.iloc[:, ::-1]
    report = ed.scan(model, turned, Y, cells=20, store=tmp_path / "s", details=False)
    cells = pd.DataFrame(
        itertools.product(*(a.levels or a.centres for a in report.grid.axes)), columns=list(turned)
    )
    assert report.engine.startswith("compiled"), report.notes
    np.testing.assert_array_equal(oracles.stored_labels(tmp_path / "s"), model.predict(cells[list(table)]))
