"""Models that could be miscounted get the right labels, or an error that says what is wrong."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import edcap_dist as ed
from tests.lowering.cell_by_cell import GRID, X, Y, assert_labels, assert_own_labels

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
# So few random cells fall here that comparing a graph with its model would not show a change.
CORNER = np.array([axis.centres[-1] for axis in GRID.axes])


def in_the_corner(points):
    return (np.asarray(points) == CORNER).all(axis=1)


class Cornered(RidgeClassifier):
    def predict(self, X):
        return (super().predict(X) + in_the_corner(X)) % 3


class Squeezed(StandardScaler):
    def transform(self, X):
        return super().transform(X) * np.where(in_the_corner(X), -1, 1)[:, None]


def patched(model, method):
    """The fitted model, with a method that takes the corner for the first row."""
    original = getattr(model, method)
    setattr(model, method, lambda x, **more: original(np.where(in_the_corner(x)[:, None], X[0], x), **more))
    return model


def vote_with_a_patched_member():
    vote = VotingClassifier([("a", GaussianNB()), ("b", GaussianNB())], voting="soft", weights=[1, 3]).fit(
        X, Y
    )
    patched(vote.estimators_[1], "predict_proba")
    return vote


@pytest.mark.parametrize(
    ("build", "blamed"),
    [
        (lambda: Cornered().fit(X, Y), "Cornered"),
        (lambda: make_pipeline(FunctionTransformer(), Cornered()).fit(X, Y), "Cornered"),
        (lambda: make_pipeline(Squeezed(), SVC()).fit(X, Y), "Squeezed"),
        (lambda: make_pipeline(make_column_transformer((Squeezed(), slice(4))), SVC()).fit(X, Y), "Squeezed"),
        (lambda: VotingClassifier([("a", Cornered()), ("b", SVC())], weights=[2, 1]).fit(X, Y), "Cornered"),
        (lambda: patched(SVC().fit(X, Y), "predict"), "a patched SVC"),
        (lambda: patched(RidgeClassifier().fit(X, Y), "decision_function"), "a patched RidgeClassifier"),
        (lambda: patched(KNeighborsClassifier().fit(X, Y), "kneighbors"), "a patched KNeighborsClassifier"),
        (lambda: patched(make_pipeline(SVC()).fit(X, Y), "predict"), "a patched Pipeline"),
        (vote_with_a_patched_member, "a patched GaussianNB"),
    ],
)
def test_a_model_with_code_of_the_users_own_is_a_black_box(build, blamed, tmp_path):
    report = assert_own_labels(build(), tmp_path, engine_name="black box")
    assert f"because {blamed} has no compiled form" in report.notes[0]


def test_a_class_with_a_replaced_method_is_a_black_box(tmp_path, monkeypatch):
    model, original = RidgeClassifier().fit(X, Y), RidgeClassifier.predict
    monkeypatch.setattr(RidgeClassifier, "predict", lambda m, x: (original(m, x) + in_the_corner(x)) % 3)
    assert_own_labels(model, tmp_path, engine_name="black box")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_pipeline(FunctionTransformer(lambda x: x * x[:, :1]), SVC()), "FunctionTransformer"),
        (make_pipeline(OneHotEncoder(dtype=np.float32, handle_unknown="ignore"), SVC()), "less than float64"),
        (SVC(kernel=lambda a, b: a @ b.T), "kernel"),
        (KNeighborsClassifier(metric="chebyshev"), "only Euclidean and Manhattan"),
        (
            KNeighborsClassifier(weights=lambda distances: 1 / (1 + distances)),
            "weighed evenly or by distance",
        ),
    ],
)
def test_settings_without_a_compiled_form_are_black_boxes(model, reason, tmp_path):
    assert reason in assert_own_labels(clone(model).fit(X, Y), tmp_path, engine_name="black box").notes[0]


def test_a_model_that_lacks_a_setting_but_predicts(tmp_path):
    model = KNeighborsClassifier(metric="chebyshev").fit(X, Y)
    del model.leaf_size
    assert_own_labels(model, tmp_path, engine_name="black box")


def test_a_member_that_overwrites_what_the_next_one_reads(tmp_path):
    members = [("a", make_pipeline(StandardScaler(copy=False), GaussianNB())), ("b", LogisticRegression())]
    vote = VotingClassifier(members, voting="soft", weights=[1, 2]).fit(X.copy(), Y)
    assert "disagreed" in assert_own_labels(vote, tmp_path, engine_name="black box").notes[0]


def test_a_module_with_its_own_predict_is_refused_with_the_ways_out():
    class Careful(torch.nn.Linear):
        def predict(self, points):
            return self(points).argmin(1)

    with pytest.raises(ed.InputError, match=r"predict of its own.*Sequential"):
        ed.scan(Careful(4, 3), grid=GRID)
    assert ed.scan(torch.nn.Sequential(Careful(4, 3)), grid=GRID).engine.startswith("compiled")


@pytest.mark.parametrize(
    ("layer", "message"),
    [(torch.nn.Dropout(0.3), "asked twice"), (torch.nn.BatchNorm1d(3), "other cells in its batch")],
)
def test_a_function_around_a_module_in_training_mode(layer, message):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), layer).double().requires_grad_(False)
    with pytest.raises(ed.InputError, match=message):
        ed.scan(lambda points: module(torch.tensor(points)).numpy(), grid=GRID)


def test_noise_is_seen_even_if_it_changes_no_label_that_was_asked_for():
    random = np.random.default_rng(0)
    with pytest.raises(ed.InputError, match="asked twice"):
        ed.scan(lambda points: random.normal([0, 1], 0.01, (len(points), 2)), grid=GRID)


def test_noise_that_is_seeded_anew_on_each_call():
    with pytest.raises(ed.InputError, match="other cells in its batch"):
        ed.scan(lambda points: np.random.default_rng(0).integers(2, size=len(points)), grid=GRID)


@pytest.mark.parametrize("model", [GaussianNB(var_smoothing=0), LogisticRegression()])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_behind_predict_is_an_error(model):
    model = clone(model).fit(np.where(Y[:, None] == 1, X[50], X).round(), Y)
    if hasattr(model, "coef_"):
        model.coef_[1, 2] = np.nan
    with pytest.raises(ed.InputError, match="NaN"):
        ed.scan(model, grid=GRID)


def test_a_nan_score_at_a_single_cell_is_an_error():
    with pytest.raises(ed.InputError, match="NaN"):
        ed.scan(lambda points: np.where(in_the_corner(points)[:, None], np.nan, points), grid=GRID)


@pytest.mark.parametrize("model", [KNeighborsClassifier(), XGBClassifier(n_estimators=3, n_jobs=1)])
def test_several_targets_are_not_taken_for_scores(model):
    with pytest.raises(ed.InputError, match="several targets"):
        ed.scan(clone(model).fit(X, np.column_stack([Y == 1, Y == 2]) * 1), grid=GRID, engine="black-box")


def test_a_black_box_may_keep_and_overwrite_its_input(tmp_path):
    kept = []

    def model(points):
        labels = (points.sum(axis=1) > 14).astype(int)
        kept.append(points)
        points[:] = -len(kept)
        return labels

    assert_labels(model, model, tmp_path, engine_name="black box", shard_cells=200)
    assert all((points == -number).all() for number, points in enumerate(kept, 1))


def test_names_that_an_exporter_has_rewritten_still_match():
    table = pd.DataFrame(X, columns=["a (cm)", "b (cm)", "3 c", "d"])
    model = GaussianNB().fit(table.set_axis(["a__cm_", "b_(cm)", "_3_c", "d"], axis=1), Y)
    straight, turned = (ed.scan(model, rows, Y, cells=5).per_class for rows in (X, table.iloc[:, ::-1]))
    pd.testing.assert_frame_equal(straight, turned)


@pytest.mark.parametrize("engine", ["auto", "black-box"])
def test_a_pipeline_that_relies_on_the_callers_setting_for_tables(engine):
    table = pd.DataFrame(X.round(), columns=list("abcd"))
    by_name = make_column_transformer(("passthrough", ["a", "c"]))
    with sklearn.config_context(transform_output="pandas"):
        model = make_pipeline(StandardScaler(), by_name, KNeighborsClassifier(2)).fit(table, Y)
        report = ed.scan(model, table, Y, cells=8, threads=3, shard_cells=100, engine=engine)
        cells = pd.DataFrame(itertools.product(*(a.centres for a in report.grid.axes)), columns=list(table))
        assert report.per_class.region_cells.tolist() == np.bincount(model.predict(cells)).tolist()


def test_a_function_is_given_rows_of_the_input_shape():
    def brighter_row(images):
        return images.sum(axis=2).argmax(axis=1)

    report = ed.scan(
        brighter_row, grid=ed.Grid([(0, 1), (0, 1), (0, 1), (0.01, 1.01)], 2), input_shape=[2, 2]
    )
    assert report.per_class.region_cells.tolist() == [5, 11]
    with pytest.raises(ed.InputError, match=r"input_shape is \[3, 2\], but the grid has 4 axes"):
        ed.scan(brighter_row, grid=GRID, input_shape=[3, 2])


def test_other_libraries_load_only_when_their_model_appears():
    script = (
        "import sys, edcap_dist as ed; from sklearn.svm import SVC;"
        "ed.scan(SVC().fit([[0], [1]], [0, 1]), grid=ed.Grid([(0, 1)], 9), device='cpu');"
        "print(sorted({'torch', 'onnx', 'onnxruntime', 'xgboost', 'lightgbm', 'ray'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
