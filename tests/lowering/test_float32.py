"""A network that works in less than float64 has its own runtime's labels at all but 1 cell in 10,000."""

import io
import pickle

import numpy as np
import pytest
import torch
from sklearn import discriminant_analysis, linear_model, naive_bayes, neighbors, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from tests import oracles

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_prune")]
BOUNDS, CELLS = [(-4, 4)] * 3, [40, 41, 42]
TIMES = [(1.7e9, 1.7e9 + 20_000), *BOUNDS[1:]]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(*head, gain=1.0, shift=0.0, outputs=3):
    torch.manual_seed(3)
    module = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, outputs), *head).requires_grad_(False)
    module[2].weight *= gain
    module[2].bias += shift
    return module


def dense(weights, bias):
    layer = nn.Linear(len(weights[0]), len(weights)).requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.tensor(weights), torch.tensor(bias)
    return layer


def of_times():
    module = network(gain=3)
    module[0].weight[:, 0] *= 4e-4
    module[0].bias -= module[0].weight[:, 0] * (1.7e9 + 10_000)
    return module


def in_a_corner():
    """Its second and third scores lead, and saturate together, in about 1 cell in 1,000."""
    layer = dense(
        [[0.0123, 0.0456, -0.0321], [31.417, 29.731, 30.529], [33.173, 30.219, 29.337]], [0.3, -290, -293]
    )
    return nn.Sequential(layer, nn.Sigmoid())


def two_softmaxes():
    members = Function(lambda z: z[:, :3].softmax(1) / 2 + z[:, 3:].softmax(1) / 2)
    return network(members, gain=40, outputs=6)


COMPILED, BLACK_BOX = "compiled", "black box"
# The module, its options, and the engine that it must get, if that is certain.
CASES = {
    "sigmoid": (lambda: network(nn.Sigmoid(), gain=25, shift=12), {}, BLACK_BOX),
    "sigmoid in a corner": (in_a_corner, {}, COMPILED),
    "tanh": (lambda: network(nn.Tanh(), gain=20, shift=3), {}, COMPILED),
    "ELU": (lambda: network(nn.ELU(), gain=10, shift=-20), {}, ""),
    "sigmoid, then softmax": (lambda: network(nn.Sigmoid(), nn.Softmax(1), gain=25, shift=8), {}, ""),
    "mean of softmaxes": (two_softmaxes, {}, ""),
    "confidence of 1": (lambda: network(nn.Softmax(1), gain=25), {"confidence": 1}, BLACK_BOX),
    "confidence near 1": (lambda: network(nn.Softmax(1), gain=9), {"confidence": 1 - 3e-7}, COMPILED),
    "threshold near 1": (lambda: network(nn.Sigmoid(), gain=60, outputs=1), {"threshold": 1 - 1e-9}, ""),
    "timestamps": (of_times, {"bounds": TIMES}, BLACK_BOX),
    "large offset": (lambda: network(Function(lambda z: z + 1e5)), {}, ""),
    "round weights": (lambda: dense([[0.1, 0.1, 0], [0, 0.3, 0.1]], [0, 0]), {"cells": [40] * 3}, COMPILED),
    "float16": (lambda: network().half(), {}, BLACK_BOX),
    "bfloat16": (lambda: network().bfloat16(), {}, BLACK_BOX),
    "float16 inside": (lambda: network(Function(lambda z: z.half().float()), shift=4), {}, BLACK_BOX),
    "float32 inside": (lambda: network(Function(lambda z: z.float().sigmoid()), gain=50).double(), {}, ""),
}


def own_labels(scores, confidence=None, threshold=None):
    if threshold is not None:
        return (scores[:, 0].astype(np.float64) > threshold).astype(int)
    return np.where(scores.max(1) >= (confidence or -np.inf), scores.argmax(1), scores.shape[1])


def scores_of(module, points):
    scores = module(torch.tensor(points).to(next(module.parameters()).dtype))
    return (scores.float() if scores.dtype == torch.bfloat16 else scores).numpy()


def assert_agrees(model, expected, grid, folder, engine, **options):
    for prune in (False, True)[: 1 + (engine == COMPILED)]:
        report = ed.scan(model, grid=grid, store=folder / f"{prune}", details=False, prune=prune, **options)
        assert report.engine.startswith(engine) and ("pruned" in report.engine) == prune, report.notes
        assert np.mean(oracles.stored_labels(folder / f"{prune}") != expected) <= 1e-4
    assert len(set(expected)) > 1


@pytest.mark.parametrize("name", CASES)
def test_a_module_keeps_its_own_labels(name, tmp_path):
    build, options, engine = CASES[name]
    options, module = dict(options), build()
    bounds, cells = options.pop("bounds", BOUNDS), options.pop("cells", CELLS)
    grid = ed.Grid(bounds, cells)
    expected = own_labels(scores_of(module, oracles.centres(bounds, cells)), **options)
    assert_agrees(module, expected, grid, tmp_path, engine, **options)
    listed = prepare(module, grid, None, None, ScanOptions(**options))[0].label_cells
    assert np.mean(listed(np.indices(cells).reshape(3, -1).T) != expected) <= 1e-4


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "confidence of 1", "timestamps", "float16 inside"])
def test_an_onnx_model_keeps_onnxruntimes_labels(name, tmp_path):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    build, options, engine = CASES[name]
    options, file = dict(options), io.BytesIO()
    bounds, rows = options.pop("bounds", BOUNDS), {"x": {0: "rows"}}
    torch.onnx.export(build(), (torch.zeros(1, 3),), file, input_names=["x"], dynamic_axes=rows, dynamo=False)
    points = oracles.centres(bounds, CELLS).astype(np.float32)
    (scores,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": points})
    model, expected = onnx.load_from_string(file.getvalue()), own_labels(scores, **options)
    assert_agrees(model, expected, ed.Grid(bounds, CELLS), tmp_path, engine, **options)


def test_a_guarded_module_keeps_its_own_labels_in_a_small_region(tmp_path):
    module, rows = in_a_corner(), np.random.default_rng(0).normal(3.5, 0.15, (200, 3))
    guard = ed.Guard(module).fit(rows, np.arange(200) % 3)
    points = oracles.centres(BOUNDS, CELLS)
    expected = np.where(guard.accepts(points), own_labels(scores_of(module, points)), 3)
    assert 20 < np.sum(expected < 3) < 1000
    assert_agrees(guard, expected, ed.Grid(BOUNDS, CELLS), tmp_path, COMPILED)


def test_the_runtime_settles_ties_on_a_worker(cluster):
    module = CASES["tanh"][0]()
    report = ed.scan(module, grid=ed.Grid(BOUNDS, CELLS), cluster=cluster, details=False)
    expected = np.bincount(own_labels(scores_of(module, oracles.centres(BOUNDS, CELLS))))
    assert report.engine.startswith(COMPILED)
    assert abs(report.per_class.region_cells - expected).sum() <= 2


@pytest.mark.parametrize(
    ("module", "options", "same"),
    [
        (network(), {}, True),
        (network(nn.Softmax(1), gain=25), {"confidence": 0.99}, True),
        (network(gain=25), {"confidence": 1}, True),
        (network(nn.Sigmoid(), gain=60, outputs=1), {"threshold": 0.5}, True),
        (network(nn.Sigmoid(), gain=0.3), {}, True),
        (in_a_corner(), {}, False),
        (network(nn.Softmax(1), gain=25), {"confidence": 1}, False),
    ],
)
def test_a_module_shares_its_float64_copys_identity_only_if_that_stands_for_it(module, options, same):
    copies = module, pickle.loads(pickle.dumps(module)).double()
    own, wide = (prepare(m, ed.Grid(BOUNDS, CELLS), None, None, ScanOptions(**options))[0] for m in copies)
    assert (own.fingerprint == wide.fingerprint) == same


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(),
        svm.SVC(),
        neural_network.MLPClassifier(8, max_iter=50, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_an_estimator_fitted_on_float32_timestamps_keeps_its_own_labels(estimator, tmp_path):
    unit, cells = np.random.default_rng(0).random((90, 3)), [20, 21, 22]
    low, high = np.transpose(TIMES)
    model = make_pipeline(StandardScaler(), estimator)
    model.fit((low + unit * (high - low)).astype(np.float32), unit.argmax(1))
    assert_agrees(model, model.predict(oracles.centres(TIMES, cells)), ed.Grid(TIMES, cells), tmp_path, "")
