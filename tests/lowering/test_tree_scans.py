"""Whole scans of trees, cell by cell against the model's own predict."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import compose, decomposition, ensemble, linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import edcap_dist as ed
from edcap_dist.core.axis import Axis
from edcap_dist.engines.compiled.verifier import Verifier
from edcap_dist.lowering.calling.labellers import ModelLabeller
from edcap_dist.lowering.prepared import PreparedModel
from tests import oracles
from tests.lowering.cell_by_cell import assert_labels, assert_own_labels
from tests.lowering.tree_zoo import MODELS, ONLY, around, data, fitted, lgbm, thresholds, xgb

X, Y = data(3)
COUNTS, CODES = Axis.at("x2", [-2, -1, -0.5, 0, 0.5, 1, 2]), Axis.at("x3", [0, 1, 2, 3, 4, 5, 7, 40])
GRID = ed.Grid.from_axes([Axis.between("x0", (-2, 2), 15), Axis.between("x1", (-2e4, 2e4), 9), COUNTS, CODES])
SCANNED = [(name, 2 + position % 2) for position, name in enumerate(MODELS)]
SCANNED += [(name, classes) for classes in ONLY for name in ONLY[classes]]


@pytest.mark.parametrize(("name", "classes"), SCANNED)
def test_centres_on_and_beside_thresholds_get_the_models_labels(name, classes, tmp_path):
    model, rng = fitted(name, classes), np.random.default_rng(0)
    found = np.unique([*thresholds(model), 0.3, 100])
    near = (around(rng.permutation(part)[:4]) for part in (found[abs(found) < 2], found[abs(found) > 50]))
    # The levels are in no order, so a leaf is not one run of cells.
    axes = [Axis.at(f"x{axis}", rng.permutation(levels)) for axis, levels in enumerate(near)]
    grid = ed.Grid.from_axes([*axes, COUNTS, CODES])
    report = ed.scan(model, grid=grid, store=tmp_path / "labels.zarr", details=False)
    expected = model.predict(np.array(list(itertools.product(*(axis.centres for axis in grid.axes)))))
    names = np.array([*report.classes, report.reject_label])
    assert report.engine.startswith("compiled"), report.notes
    assert np.array_equal(names[oracles.stored_labels(tmp_path / "labels.zarr")], expected)


@pytest.mark.parametrize("name", ["random forest", "nearly pure forest"])
def test_ties_between_pure_leaves_are_settled_without_the_model(name, tmp_path, monkeypatch):
    model, asked, label_cells = fitted(name, 2), [], ModelLabeller.label_cells
    monkeypatch.setattr(
        ModelLabeller, "label_cells", lambda *given: asked.append(len(given[1])) or label_cells(*given)
    )
    # A kernel's spot checks ask the model too, about cells that the kernel has settled.
    monkeypatch.setattr(Verifier, "compare", lambda self, check, cells, labels: set(labels.tolist()))
    # So does the sample behind a scan's outlook.
    monkeypatch.setattr(PreparedModel, "label_cells", lambda self, cells: np.zeros(len(cells), int))
    assert_own_labels(model, tmp_path, grid=GRID)
    points = np.array(list(itertools.product(*(axis.centres for axis in GRID.axes))))
    ties = np.count_nonzero(model.predict_proba(points)[:, 0] == 0.5)
    assert ties > 300 and sum(asked[1:]) < ties / 10


@pytest.mark.parametrize(
    ("name", "confidence"),
    [
        ("random forest", 4 / 6),
        ("shallow forest", 0.6),
        ("AdaBoost", 0.36),
        ("XGBoost", 0.5),
        ("LightGBM", 0.4),
    ],
)
def test_a_confidence_rejects_as_the_models_probabilities_do(name, confidence, tmp_path):
    model = fitted(name, 3)

    def label(points):
        return np.where(model.predict_proba(points).max(axis=1) >= confidence, model.predict(points), -1)

    assert assert_labels(model, label, tmp_path, grid=GRID, confidence=confidence).rejected_cells


def one_hot(**settings):
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    return compose.make_column_transformer((encoder, [3]), remainder="passthrough", **settings)


def forest():
    return ensemble.RandomForestClassifier(6, random_state=0)


def members():
    return [("forest", make_pipeline(one_hot(), forest())), ("xgb", xgb()), ("lgbm", lgbm())]


COMPOSED = {
    "behind a scaler": lambda: make_pipeline(preprocessing.StandardScaler(), forest()),
    "behind PCA": lambda: make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(3), xgb()),
    "sparse zeros are missing": lambda: make_pipeline(one_hot(sparse_threshold=1), xgb()),
    "sparse zeros are zeros": lambda: make_pipeline(one_hot(sparse_threshold=1), lgbm()),
    "hard vote": lambda: ensemble.VotingClassifier(members()),
    "soft vote": lambda: ensemble.VotingClassifier(members(), voting="soft"),
    "stack": lambda: ensemble.StackingClassifier(members(), linear_model.LogisticRegression(), cv=2),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_trees_compose_with_other_steps(name, tmp_path):
    assert_own_labels(COMPOSED[name]().fit(X, Y), tmp_path, grid=GRID)


def with_categories(words):
    """The second table lists its categories in another order, and lacks one."""
    table = pd.DataFrame(
        {"size": X[:, 0], "count": X[:, 2].astype(int), "word": pd.Series(X[:, 3]).map(words)}
    )
    table = table.astype({"count": "category", "word": "category"})
    later = table[table.word != words[1]]
    return table, later.assign(word=later.word.cat.set_categories(sorted(set(later.word), reverse=True)))


CATEGORICAL = {
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6),
    "XGBoost": lambda: xgb(enable_categorical=True),
    "LightGBM": lgbm,
}


@pytest.mark.parametrize("name", CATEGORICAL)
@pytest.mark.parametrize("first_word", ["ant", "añu"])
def test_pandas_categories_keep_their_meaning(name, first_word, tmp_path):
    table, later = with_categories(dict(zip(np.unique(X[:, 3]), [first_word, *"bcdefg"], strict=True)))
    model, rows = CATEGORICAL[name]().fit(table, Y), table if first_word == "añu" else later
    report = ed.scan(model, rows, Y[rows.index], cells=40, store=tmp_path / "labels.zarr", details=False)
    cells = itertools.product(*(axis.levels or axis.centres for axis in report.grid.axes))
    expected = model.predict(pd.DataFrame(cells, columns=table.columns).astype(rows.dtypes))
    assert np.array_equal(oracles.stored_labels(tmp_path / "labels.zarr"), expected)
    assert report.engine.startswith("black box" if (name, first_word) == ("XGBoost", "añu") else "compiled")


def test_a_bare_lightgbm_booster_is_compiled(tmp_path):
    three, two = fitted("LightGBM", 3), fitted("LightGBM", 2).booster_
    assert_labels(three.booster_, three.predict, tmp_path / "three", grid=GRID)
    assert_labels(
        two, lambda points: (two.predict(points) > 0.45) * 1, tmp_path / "two", grid=GRID, threshold=0.45
    )


def test_a_booster_of_several_targets_is_refused():
    with pytest.raises(ed.InputError, match="several targets"):
        ed.scan(xgb().fit(X, np.column_stack([Y == 0, Y == 1])), grid=GRID)


def test_the_boosters_libraries_are_not_imported_for_other_models():
    code = "import sys, edcap_dist.lowering.trees; sys.exit(bool({'xgboost', 'lightgbm'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
