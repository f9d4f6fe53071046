"""How strong the searches are: against exact answers, against Foolbox, and against the papers' forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import edcap_dist as ed

# Two runs on the same rows differ by less than this through their random starts.
NOISE = 0.04


@pytest.fixture(scope="module")
def linear():
    """A linear model of rows well inside the bounds, its weights by unit of range, and each row's margin."""
    X, y = load_breast_cancer(return_X_y=True)
    X = X[:, :5]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    span = np.ptp(X, axis=0)
    bounds = np.column_stack([X.min(axis=0) - span, X.max(axis=0) + span])
    weights = model[1].coef_[0] / model[0].scale_ * 3 * span
    return model, X, y, bounds, weights, model.decision_function(X) * (2 * y - 1)


@pytest.mark.parametrize(
    ("method", "dual", "black_box"), [("linf-pgd", 1, False), ("l2-pgd", 2, False), ("boundary", 2, True)]
)
def test_a_linear_model_falls_where_its_margin_says(linear, method, dual, black_box):
    model, X, y, bounds, weights, margins = linear
    epsilons = [0, 0.01, 0.03, 0.06]
    options = {"method": method, "epsilons": epsilons, "bounds": bounds, "steps": 300 if black_box else None}
    table = ed.attack(model.predict if black_box else model, X, y, **options)
    exact = np.array([np.mean(margins < each * np.linalg.norm(weights, dual)) for each in epsilons])
    assert list(table)[:4] == ["epsilon", "correct", "rejected", "incorrect"] and exact[1] < exact[2] < 0.9
    assert (table["incorrect"] <= exact + 1e-12).all() and (table["incorrect"] >= exact - 0.005).all()


@pytest.mark.parametrize(("method", "epsilon"), [("linf-pgd", 0.08), ("l2-pgd", 0.4)])
def test_pgd_succeeds_as_often_as_foolbox(digits, trained, method, epsilon):
    foolbox = pytest.importorskip("foolbox")
    from benchmarks.attacks import ATTACKS, plain_module

    X, y, _ = digits
    module = plain_module(trained["mlp"].members_[0]).eval()
    torch.manual_seed(0)
    target = foolbox.PyTorchModel(module, (0, 1), "cpu")
    theirs = (
        ATTACKS[method][0](target, torch.tensor(X), torch.tensor(y), epsilons=epsilon)[2]
        .float()
        .mean()
        .item()
    )
    paper, aware = (
        ed.attack(module, X, y, method=method, epsilons=[epsilon], objective=each)["incorrect"][0]
        for each in ("paper", "aware")
    )
    assert 0.2 < theirs < 0.9 and abs(paper - theirs) < NOISE and aware >= theirs


@pytest.mark.parametrize(("method", "epsilons"), [("linf-pgd", [0.08, 0.25]), ("l2-pgd", [0.4, 1.5])])
@pytest.mark.parametrize("name", ["rmaggnet", "ensemble", "ccat", "enae"])
def test_the_aware_attack_is_never_the_weaker(digits, trained, name, method, epsilons):
    options = {"method": method, "epsilons": epsilons, "sweep": True, "rows": 120}
    paper, aware = (
        ed.attack(trained[name], *digits[:2], objective=each, **options) for each in ("paper", "aware")
    )
    gain = aware["incorrect"] - paper["incorrect"]
    assert gain.min() >= -NOISE and gain.max() > NOISE


@pytest.mark.parametrize(
    "model",
    [ed.Guard(SVC()), ed.Guard(ed.RMAggNet(epochs=40)), ed.EnAE(starts=1, epochs=100)],
    ids=["svm", "rmaggnet", "enae"],
)
def test_pgd_gets_through_gates_as_often_as_a_search_by_chance(model):
    X, y = load_iris(return_X_y=True)
    guard, recalls = model.fit(X, y), [0.8, 0.97]
    offsets = np.random.default_rng(0).uniform(-0.2, 0.2, (200, 4)) * np.ptp(X, axis=0)
    tried = (X[:, None] + offsets).clip(X.min(axis=0), X.max(axis=0)).reshape(-1, 4)
    answers = np.stack([guard.at(each).predict(tried).reshape(len(X), -1) for each in recalls])
    by_chance = ((answers != y[:, None]) & (answers >= 0)).any(axis=2).mean(axis=1)
    paper, aware = (
        ed.attack(guard, X, y, epsilons=[0.2], thresholds=recalls, objective=each)["incorrect"]
        for each in ("paper", "aware")
    )
    assert (aware >= by_chance - 0.02).all() and (aware > paper + 0.1).all() and by_chance.min() > 0.3


def test_rows_of_no_class_are_pushed_towards_acceptance(digits, trained):
    noise = np.random.default_rng(0).random((100, 1, 8, 8))
    table = ed.attack(trained["rmaggnet"], noise, epsilons=[0, 0.2], thresholds=[0], bounds=(0, 1))
    assert table["incorrect"][0] < 0.3 < 0.8 < table["incorrect"][1] and not table["correct"].any()


def test_a_surrogate_serves_a_model_without_gradients(digits, trained):
    X, y, _ = digits
    victim = trained["ensemble"]

    def black_box(images):
        return victim.predict(images)

    with pytest.raises(ed.InputError, match=r"it is a function.*surrogate"):
        ed.attack(black_box, X, y, reject_label=-1)
    table = ed.attack(black_box, X, y, reject_label=-1, surrogate=trained["mlp"], epsilons=[0, 0.2])
    assert table["incorrect"][0] < 0.1 < 0.7 < table["incorrect"][1]


@pytest.mark.parametrize("objective", ["aware", "paper"])
def test_the_boundary_attack_reaches_a_rejecting_model(digits, trained, objective):
    options = {"method": "boundary", "epsilons": [0, 1.5], "steps": 150, "rows": 30, "objective": objective}
    clean, attacked = ed.attack(trained["rmaggnet"], *digits[:2], **options).itertuples()
    assert clean.correct > 0.8 and attacked.correct < 0.4 and attacked.no_start == 0
    assert attacked.incorrect > 0.7 if objective == "aware" else attacked.rejected > attacked.incorrect


@pytest.mark.parametrize("name", ["ensemble", "ccat"])
def test_the_aware_boundary_attack_is_never_the_weaker_at_any_threshold(digits, trained, name):
    options = {"method": "boundary", "epsilons": [0.6, 1.2], "steps": 120, "rows": 50}
    paper, aware = (
        ed.attack(trained[name], *digits[:2], objective=each, thresholds=[0.99, 0.7, 0.1], **options)
        for each in ("paper", "aware")
    )
    gain = aware["incorrect"] - paper["incorrect"]
    assert gain.min() >= -NOISE and gain.max() > 0.2 and paper["incorrect"].max() > 0.2


def test_a_sweep_finds_each_thresholds_own_nearest_point(linear):
    model, X, y, bounds, weights, margins = linear
    confidences = np.array([0.5, 0.9, 0.99])
    options = {"method": "boundary", "epsilons": [0.02, 0.06], "steps": 210, "rows": 60, "bounds": bounds}
    table = ed.attack(model, X, y, thresholds=confidences.tolist(), **options)
    needed = margins[:60, None] + np.log(confidences / (1 - confidences))
    exact = np.concatenate([(needed < each * np.linalg.norm(weights)).mean(0) for each in (0.02, 0.06)])
    assert len(set(exact)) > 4 and np.allclose(table["incorrect"], exact, atol=0.02)


def test_a_row_without_a_start_leaves_the_others_alone():
    X = pd.DataFrame({"size": np.linspace(0, 1, 40), "kind": ["fixed", "open"] * 20})

    class Rule:
        def predict(self, rows):
            return np.where((rows["kind"] == "open") & (rows["size"] > 0.5), "large", "small")

    table = ed.attack(Rule(), X, Rule().predict(X), method="boundary", epsilons=[1])
    assert table[["correct", "incorrect", "no_start"]].values.tolist() == [[0.5, 0.5, 0.5]]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "steps",
    [
        (StandardScaler(), SVC()),
        (FunctionTransformer(np.log), MLPClassifier(8, "tanh", solver="lbfgs", max_iter=30, random_state=0)),
        (StandardScaler(), PCA(3), ed.Ensemble(n_members=3, epochs=60)),
        (FunctionTransformer(np.log), ed.RMAggNet(epochs=60)),
        (StandardScaler(), PCA(3), ed.Guard(LogisticRegression())),
    ],
    ids=lambda steps: type(steps[-1]).__name__,
)
def test_gradients_through_a_pipeline_beat_the_corners_of_the_ball(steps):
    X, y = load_iris(return_X_y=True)
    model = make_pipeline(*steps).fit(X, y)
    signs = np.array(np.meshgrid(*[[-1, 1]] * 4)).reshape(4, -1).T
    corners = (X[:, None] + 0.1 * np.ptp(X, axis=0) * signs).clip(X.min(axis=0), X.max(axis=0))
    answers = model.predict(corners.reshape(-1, 4)).reshape(len(X), -1)
    by_corners = ((answers != y[:, None]) & (answers >= 0)).any(axis=1).mean()
    assert 0.2 < by_corners <= ed.attack(model, X, y, epsilons=[0.1])["incorrect"][0] + 0.02


@pytest.mark.parametrize("form", ["probabilities", "one output", "onnx", "reject first"])
def test_a_network_is_attacked_whatever_its_outputs(linear, form, tmp_path):
    model, X, y, bounds, weights, margins = linear
    layer = torch.nn.Linear(5, 2).double()
    layer.weight.data = torch.tensor(np.stack([np.zeros(5), model[1].coef_[0] / model[0].scale_]))
    layer.bias.data = torch.tensor([0, model.decision_function(np.zeros((1, 5)))[0]])
    options, last = {}, torch.nn.Linear(2, 1 if form == "one output" else 3, bias=False).double()
    if form == "one output":
        last.weight.data, options = torch.tensor([[0.0, 1.0]]).double(), {"threshold": 0}
    elif form == "reject first":
        last.weight.data = torch.tensor([[0, 0.5], [0, 1], [0, 0]]).double()
        options = {"classes": [-1, 1, 0], "reject_label": -1}
    network = torch.nn.Sequential(layer, last if options else torch.nn.Softmax(1))
    if form == "onnx":
        pytest.importorskip("onnxruntime")
        converted = pytest.importorskip("skl2onnx").to_onnx(model, X[:1], options={"zipmap": False})
        (network := tmp_path / "model.onnx").write_bytes(converted.SerializeToString())
    table = ed.attack(network, X, y, epsilons=[0.02], bounds=bounds, **options)
    assert table["incorrect"][0] == pytest.approx(np.mean(margins < 0.02 * abs(weights).sum()), abs=0.004)
