import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, OneClassSVM

import edcap_dist as ed
from edcap_dist.lowering.calling.labellers import ModelLabeller
from edcap_dist.lowering.prepared import PreparedModel
from tests.lowering import zoo
from tests.lowering.cell_by_cell import GRID, X, Y, assert_labels

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LINEAR = LogisticRegression(C=0.1).fit(X, Y)
ENGINES = {"auto": "compiled", "black-box": "black box"}


def rejecting(model, confidence, reject_label=-1):
    return lambda x: np.where(model.predict_proba(x).max(axis=1) < confidence, reject_label, model.predict(x))


def module(weights, bias, *last):
    layer = torch.nn.Linear(4, len(bias)).double()
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return torch.nn.Sequential(layer, *last)


@pytest.mark.parametrize(
    "name",
    [
        "SVC with probabilities",
        "neighbours by distance",
        "QDA",
        "MLP",
        "soft vote",
        "calibrated SVC",
        "stack",
    ],
)
def test_estimators_reject_on_the_fast_path(name, tmp_path):
    model = clone(zoo.CLASSIFIERS[name]).fit(X, Y)
    assert assert_labels(model, rejecting(model, 0.8), tmp_path, confidence=0.8).rejected_cells


def test_our_own_mlp_rejects_too(tmp_path):
    model = ed.MLP(epochs=60, random_state=0).fit(X, Y)
    assert assert_labels(model, rejecting(model, 0.6), tmp_path, confidence=0.6).rejected_cells


@pytest.mark.parametrize("model", [zoo.KNN(5), RandomForestClassifier(5, random_state=0)])
def test_a_confidence_that_votes_meet_exactly_needs_no_second_opinion(model, tmp_path, monkeypatch):
    model, asked = clone(model).fit(X + np.random.default_rng(0).normal(0, 0.01, X.shape), Y), []
    grid, label_cells = ed.Grid.from_data(X, 20), ModelLabeller.label_cells
    monkeypatch.setattr(
        ModelLabeller, "label_cells", lambda m, at: asked.append(len(at)) or label_cells(m, at)
    )
    # The sample behind a scan's outlook may go to the model too, whatever the kernel doubts.
    monkeypatch.setattr(PreparedModel, "label_cells", lambda self, cells: np.zeros(len(cells), int))
    report = assert_labels(model, rejecting(model, 0.8), tmp_path, grid, confidence=0.8)
    assert report.rejected_cells and sum(asked) < grid.cells / 100


def test_the_label_stays_that_of_predict_where_another_class_is_likelier(tmp_path):
    model = zoo.platt().fit(X, Y)
    points = X.mean(axis=0) + np.random.default_rng(0).normal(0, 1, (2000, 4))
    assert (model.predict(points) != model.predict_proba(points).argmax(axis=1)).any()
    assert_labels(
        model, rejecting(model, 0.4), tmp_path, engine_name="black box", engine="black-box", confidence=0.4
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("last", [[], [torch.nn.Softmax(1)], [torch.nn.LogSoftmax(1)]])
def test_a_modules_logits_and_probabilities_mean_the_same(last, engine, tmp_path):
    network = module(LINEAR.coef_, LINEAR.intercept_, *last)
    assert_labels(
        network, rejecting(LINEAR, 0.7), tmp_path, GRID, ENGINES[engine], engine=engine, confidence=0.7
    )


@pytest.mark.parametrize("form", [lambda s, axis: s, softmax, log_softmax])
def test_a_functions_logits_and_probabilities_mean_the_same(form, tmp_path):
    def function(points):
        return form(LINEAR.decision_function(points), axis=1)

    report = assert_labels(function, rejecting(LINEAR, 0.7), tmp_path, GRID, "black box", confidence=0.7)
    assert ("read as logits" in report.notes[0]) == (form is not softmax)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("last", "threshold"), [([], 0), ([torch.nn.Sigmoid()], 0.5)])
def test_a_single_output(last, threshold, engine, tmp_path):
    binary = LogisticRegression().fit(X, Y // 2)
    network, options = (
        module(binary.coef_, binary.intercept_, *last),
        {"threshold": threshold, "engine": engine},
    )
    assert_labels(network, rejecting(binary, 0.9), tmp_path, GRID, ENGINES[engine], confidence=0.9, **options)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_onnx_file_with_labels_and_probabilities(engine, tmp_path):
    from skl2onnx import to_onnx

    exported = to_onnx(LINEAR, X[:1])
    assert_labels(
        exported, rejecting(LINEAR, 0.7), tmp_path, GRID, ENGINES[engine], engine=engine, confidence=0.7
    )


@pytest.mark.parametrize(
    ("labels", "given", "expected"),
    [
        ([-2, -1, 5], None, -3),
        (["a", "rejected", "z"], None, "rejected_"),
        ([0, 1, 2], 9, 9),
        ([0, 1, 2], 0, 0),
    ],
)
def test_the_reject_label_is_no_class(labels, given, expected, tmp_path):
    model = LogisticRegression(C=0.1).fit(X, np.array(labels)[Y])
    report = assert_labels(
        model, rejecting(model, 0.7, expected), tmp_path, confidence=0.7, reject_label=given
    )
    assert report.reject_label == expected and expected not in report.classes


def test_test_rows_are_rejected_like_cells():
    report = ed.scan(LINEAR, X, Y, cells=4, test=(X, Y), confidence=0.7)
    right = rejecting(LINEAR, 0.7)(X) == Y
    assert report.recall == pytest.approx(right.mean()) and right.mean() < LINEAR.score(X, Y)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_store_is_for_one_confidence(engine, tmp_path):
    model, options = GaussianNB().fit(X, Y), {"grid": GRID, "store": tmp_path / "s", "engine": engine}
    ed.scan(model, confidence=0.5, **options)
    with pytest.raises(ed.InputError, match="another model"):
        ed.scan(model, confidence=0.5000001, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVC().fit(X, Y), "gives labels alone"),
        (SVC().fit(X, Y * 1.0), "gives labels alone"),
        (lambda points: points[:, 0] > 6, "gives labels alone"),
        (OneClassSVM().fit(X), "two or more classes"),
        (lambda points: expit(points - 3), "do not sum to 1"),
        (lambda points: softmax(points, axis=1) * (1 + (len(points) > 2000)), "are not at others"),
    ],
)
def test_scores_that_are_no_probabilities_are_refused(model, message):
    with pytest.raises(ed.InputError, match=message):
        ed.scan(model, grid=ed.Grid.from_data(X, 30), confidence=0.7)
