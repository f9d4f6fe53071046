import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import compose, ensemble, linear_model, preprocessing, svm
from sklearn.decomposition import PCA
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from torch import nn

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from tests import oracles

onnx, onnxruntime, skl2onnx = map(pytest.importorskip, ("onnx", "onnxruntime", "skl2onnx"))
pytestmark = pytest.mark.filterwarnings("ignore")

BOUNDS, CELLS = [(-4, 4.1), (-3, 3.3), (-4.2, 4)], [7, 8, 9]
GRID, POINTS = ed.Grid(BOUNDS, CELLS), oracles.centres(BOUNDS, CELLS)
X = np.random.default_rng(0).normal(size=(90, 3)) * 2
Y = np.array(["pear", "apple", "fig"])[X.argmax(1)]
TABLE = pd.DataFrame(X, columns=["length (cm)", "2nd", "mass"])
SHAPES = {
    "W": (3, 6),
    "V": (6, 3),
    "U": (6, 6),
    "T": (6, 3),
    "K": (6, 1, 1, 3),
    "b": (6,),
    "c": (3,),
    "s": (6,),
}


def written(body, given="float[N,3] x", gives="float[N,3] y", opset=20):
    """A model from ONNX's text form, with random weights for the names in SHAPES."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph ({given}) => ({gives}) {{ {body} }}")
    for seed, (name, shape) in enumerate(SHAPES.items()):
        values = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(abs(values) if name == "s" else values, name)
        )
    return model


def around(layer, **settings):
    return written(f"h = Gemm(x, W, b) {layer} y = MatMul(g, V)", **settings)


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>() "


def scanned(model, tmp_path, grid=GRID, **options):
    report = ed.scan(model, grid=grid, store=tmp_path / "s", details=False, **options)
    return report, np.array([*report.classes, None])[oracles.stored_labels(tmp_path / "s")]


def answers(model, points=POINTS, output=0):
    """What onnxruntime gives for the unchanged model, one batch of the stated size at a time."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (port,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    batches = points.astype(np.float32).reshape(-1, *shape)
    found = np.array([session.run(None, {port.name: batch})[output] for batch in batches]).reshape(
        len(points), -1
    )
    return found[:, 0] if found.shape[1] == 1 else found.argmax(1)


ACTIVATIONS = (
    "Relu Tanh Sigmoid Abs Softplus Softsign Mish Erf Selu HardSwish HardSigmoid Gelu Softmax Dropout"
)
SETTINGS = ["Elu<alpha=0.4>", "Celu<alpha=2.0>", "LeakyRelu<alpha=0.3>", 'Gelu<approximate="tanh">']
DENSE = {name: around(f"g = {name}(h)") for name in [*ACTIVATIONS.split(), *SETTINGS]} | {
    "PRelu": around("g = PRelu(h, b)"),
    "Clip": around("top = Constant<value = float {0.5}>() g = Clip(h, , top)"),
    "old Clip": around("g = Clip<min=-1.0, max=2.0>(h)", opset=9),
    "Max": around("n = MatMul(h, U) g = Max(h, n, b)"),
    "batch norm": around("n = BatchNormalization<epsilon=0.1>(h, b, s, b, s) g = Relu(n)"),
    "layer norm": around("n = LayerNormalization<epsilon=0.1>(h, s, b) g = Relu(n)"),
    "residual": around("r = Relu(h) n = MatMul(r, U) g = Sum(h, n, b)"),
    "gated": around("r = Sigmoid(h) n = MatMul(h, U) g = Mul(r, n)"),
    "Gemm's settings": written("h = Gemm<transB=1, alpha=0.5, beta=2.0>(x, T, b) y = MatMul(h, V)"),
    "weights on the left": written("t = Transpose(x) h = MatMul(T, t) y = Gemm<transA=1>(h, V)"),
    "split": around("p, q = Split<axis=1, num_outputs=2>(h) r = Relu(p) g = Concat<axis=-1>(q, r)"),
    "computed shape": around(
        ints("rest", -1) + "n = Shape<end=1>(h) to = Concat<axis=0>(n, rest) g = Reshape(h, to)"
    ),
    "ArgMax": written("h = Add(x, c) y = ArgMax<axis=1>(h)", gives="int64[N,1] y"),
    "unused output": written("y = Add(x, c) z = Sin(x)", gives="float[N,3] y, float[N,3] z"),
    "dense as Conv": written(
        "k = Conv(x, K, b) r = Relu(k) f = Flatten(r) y = MatMul(f, V)", "float[1,1,1,3] x", "float[1,3] y"
    ),
    "batch of 4": around(ints("to", 4, 6) + "g = Reshape(h, to)", given="float[4,3] x", gives="float[4,3] y"),
    "no batch": written("h = MatMul(x, W) g = Relu(h) y = MatMul(g, V)", "float[3] x", "float[3] y"),
}
ONE = {"given": "float[1,3] x", "gives": "float[1,3] y"}
OTHERS = {
    "free": (around("g = Sin(h)"), True),
    "batch of 1": (around(ints("to", 1, -1) + "r = Reshape(h, to) g = Sin(r)", **ONE), True),
    "mean over the batch": (around("m = ReduceMean(h) r = Sub(h, m) g = Sin(r)", **ONE), False),
    "squeezed": (
        around(ints("first", 0) + "r = Squeeze(h, first) n = Sin(r) g = Unsqueeze(n, first)", **ONE),
        False,
    ),
    "softmax over all later axes": (
        written(
            ints("names", 0, 1, 2)
            + "h = Softmax<axis=1>(x) f = Flatten(h) n = ArgMax<axis=1>(f) y = Gather(names, n)",
            "float[N,1,3] x",
            "int64[N,1] y",
            opset=11,
        ),
        True,
    ),
    "test of the batch's size": (
        around(
            ints("many", 5000) + "n = Shape<end=1>(h) t = Greater(n, many) f = Cast<to=1>(t) g = Add(h, f)"
        ),
        True,
    ),
    "last of equal scores": (
        written("h = Relu(x) y = ArgMax<axis=1, select_last_index=1>(h)", gives="int64[N,1] y"),
        True,
    ),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_graphs_compile_to_onnxruntimes_labels(name, tmp_path):
    report, labels = scanned(DENSE[name], tmp_path)
    assert report.engine.startswith("compiled"), report.notes
    np.testing.assert_array_equal(labels, answers(DENSE[name]))
    assert len(set(labels)) > 1


@pytest.mark.parametrize("name", OTHERS)
def test_other_graphs_run_in_batches_only_where_that_changes_nothing(name, tmp_path):
    model, batched = OTHERS[name]
    report, labels = scanned(model, tmp_path)
    assert report.engine.startswith("black box")
    np.testing.assert_array_equal(labels, answers(model))
    labeller = pickle.loads(pickle.dumps(prepare(model, GRID, None, None, ScanOptions())[0].labeller))
    assert labeller.predict.takes_any_batch == batched
    np.testing.assert_array_equal(labeller.label_box(Box.whole(CELLS), True).labels, labels)


@pytest.mark.parametrize("name", ["batch of 4", "no batch", "dense as Conv"])
def test_a_fixed_batch_runs_as_a_black_box_too(name, tmp_path):
    np.testing.assert_array_equal(scanned(DENSE[name], tmp_path, engine="black-box")[1], answers(DENSE[name]))


def test_a_model_sees_its_features_in_float32(tmp_path):
    model = written("o = Constant<value = float {1e9}>() h = Sub(x, o) y = Add(h, c)")
    bounds = [(1e9 - 200, 1e9 + 200)] * 3
    _, labels = scanned(model, tmp_path, ed.Grid(bounds, CELLS))
    np.testing.assert_array_equal(labels, answers(model, oracles.centres(bounds, CELLS)))
    assert len(set(labels)) == 3


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 8), nn.Linear(6, 3)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.SiLU())

    def forward(self, x):
        hidden = self.first(x.view(x.size(0), -1) / 2)
        return self.last((hidden + self.block(hidden))[:, 1:7]).log_softmax(1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_what_torch_exports_compiles(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    module = Residual()
    module(torch.randn(20, 3))
    settings = {"verbose": False} if dynamo else {"opset_version": 13}
    torch.onnx.export(module.eval(), (torch.zeros(1, 3),), tmp_path / "m.onnx", dynamo=dynamo, **settings)
    report, labels = scanned(tmp_path / "m.onnx", tmp_path)
    assert report.engine.startswith("compiled"), report.notes
    np.testing.assert_array_equal(labels, module.double()(torch.tensor(POINTS)).argmax(1))


ESTIMATORS = {
    "MLP": (
        make_pipeline(preprocessing.MinMaxScaler(clip=True), MLPClassifier(9, "tanh", solver="lbfgs")),
        Y,
    ),
    "binary MLP": (MLPClassifier(9, solver="lbfgs"), (Y == "fig") * 5 - 2),
    "logistic": (make_pipeline(preprocessing.StandardScaler(), PCA(2), linear_model.LogisticRegression()), Y),
    "binary SVM": (svm.LinearSVC(), np.where(Y == "fig", "fig", "other")),
    "RBF SVC": (make_pipeline(preprocessing.StandardScaler(), svm.SVC()), Y),
    "binary polynomial SVC": (svm.SVC(kernel="poly", coef0=1), np.where(Y == "fig", "fig", "other")),
    "naive Bayes": (GaussianNB(), Y),
}


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_what_skl2onnx_exports_keeps_its_labels(name, engine, tmp_path):
    np.random.seed(0)
    estimator, y = ESTIMATORS[name]
    model = skl2onnx.to_onnx(estimator.fit(X, y), X[:1].astype(np.float32))
    report, labels = scanned(model, tmp_path, engine=engine)
    assert report.engine.startswith("compiled" if engine == "auto" else "black box"), report.notes
    np.testing.assert_array_equal(labels, estimator.predict(POINTS))


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize("name", ["MLP", "binary MLP", "logistic"])
def test_a_confidence_reads_the_probabilities_behind_zipmap(name, engine, tmp_path):
    np.random.seed(0)
    estimator, y = ESTIMATORS[name]
    model = skl2onnx.to_onnx(estimator.fit(X, y), X[:1].astype(np.float32))
    report, labels = scanned(model, tmp_path, engine=engine, confidence=0.9)
    assert report.engine.startswith("compiled" if engine == "auto" else "black box"), report.notes
    sure = estimator.predict_proba(POINTS).max(1) >= 0.9
    np.testing.assert_array_equal(labels, np.where(sure, estimator.predict(POINTS).astype(object), None))
    assert 0 < sure.mean() < 1


def boosted(library, y):
    tools, types = map(pytest.importorskip, ("onnxmltools", "onnxmltools.convert.common.data_types"))
    if library == "xgboost":
        estimator = pytest.importorskip(library).XGBClassifier(n_estimators=5, n_jobs=1)
    else:
        estimator = pytest.importorskip(library).LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)
    convert = getattr(tools, f"convert_{library}")
    return convert(estimator.fit(TENTHS, y), initial_types=[("x", types.FloatTensorType([None, 3]))])


def grown(estimator, y):
    return skl2onnx.to_onnx(estimator.fit(TENTHS, y), X[:1].astype(np.float32))


TENTHS, NOISY = (X / 2).round(1), np.where(np.arange(90) % 4, X.argmax(1), np.arange(90) % 3)
FORESTS = {
    "random forest": lambda y: grown(ensemble.RandomForestClassifier(10, random_state=0), y),
    "gradient boosting": lambda y: grown(ensemble.GradientBoostingClassifier(n_estimators=5), y),
    "xgboost": lambda y: boosted("xgboost", y),
    "lightgbm": lambda y: boosted("lightgbm", y),
}


@pytest.mark.parametrize("y", [NOISY, NOISY % 2], ids=["three classes", "two"])
@pytest.mark.parametrize("name", FORESTS)
def test_trees_keep_onnxruntimes_labels_on_thresholds_and_at_ties(name, y, tmp_path):
    model, bounds = FORESTS[name](y), [(-0.525, 0.525)] * 3
    report, labels = scanned(model, tmp_path, ed.Grid(bounds, 21))
    assert report.engine.startswith("compiled"), report.notes
    session = onnxruntime.InferenceSession(model.SerializeToString())
    points = oracles.centres(bounds, [21] * 3).astype(np.float32)
    np.testing.assert_array_equal(labels, session.run(None, {session.get_inputs()[0].name: points})[0])
    assert len(set(labels)) > 1


@pytest.mark.parametrize("text", [False, True])
def test_inputs_of_one_column_each_are_matched_by_name(text):
    table = TABLE.assign(
        year=np.arange(90) % 4 + 2000, **({"soil": np.where(X[:, 0] > 0, "a", "b")} if text else {})
    )
    steps = [(preprocessing.StandardScaler(), ["mass", "year", "2nd", "length (cm)"])]
    steps += [(preprocessing.OneHotEncoder(), ["soil"])] * text
    estimator = make_pipeline(compose.make_column_transformer(*steps), linear_model.LogisticRegression())
    model = skl2onnx.to_onnx(estimator.fit(table, Y), table.astype(dict.fromkeys(TABLE, np.float32)))
    report, expected = (ed.scan(each, table.iloc[:, ::-1], Y, cells=5) for each in (model, estimator))
    assert report.engine.startswith("black box" if text else "compiled"), report.notes
    pd.testing.assert_frame_equal(report.per_class, expected.per_class)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (written("y = Relu(x)", "float[N,4] x", "float[N,4] y"), "takes 4 features"),
        (written("y = Relu(missing)"), "cannot run the model"),
        (written("y = Relu(z) z = Relu(y)"), "cannot run the model"),
        (written("y = Sqrt(x)"), "NaN"),
        (written("n = RandomNormalLike(x) y = Add(x, n)"), "asked twice"),
        (written("n = RandomNormal<shape=[3]>() y = Add(x, n)"), "asked twice"),
        (written("n = Abs(x) y = Cast<to=1>(n)", "int64[N,3] x"), "whole numbers as x"),
    ],
)
def test_a_model_that_cannot_be_scanned_says_why(model, message):
    with pytest.raises(ed.InputError, match=message):
        ed.scan(model, grid=GRID)


def test_onnx_is_imported_only_for_its_models_and_brings_no_torch(tmp_path):
    onnx.save(DENSE["Relu"], tmp_path / "m.onnx")
    script = (
        "import sys, edcap_dist as ed, edcap_dist.files.models; grid = ed.Grid([(0, 1)] * 3, 3)\n"
        "for model in (lambda x: x, sys.argv[1]):\n"
        "    ed.scan(model, grid=grid); print([name for name in ('onnx', 'torch') if name in sys.modules])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx"], text=True)
    assert printed.split() == ["[]", "['onnx']"]


def test_acas_xu_compiles_to_the_labels_of_its_weights(shared, tmp_path):
    path = shared / "acasxu" / "ACASXU_run2a_2_7_batch_2000.onnx"
    bounds = [(0.6, 0.679857769), (-0.5, 0.5), (-0.5, 0.5), (0.45, 0.5), (-0.5, -0.45)]
    weights = [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    by_name = {
        each.name: value for each, value in zip(onnx.load(path).graph.initializer, weights, strict=True)
    }
    x = oracles.centres(bounds, [7] * 5) - by_name["input_AvgImg"].ravel()
    for layer in [f"Operation_{depth}" for depth in range(1, 7)]:
        x = np.maximum(x @ by_name[f"{layer}_MatMul_W"] + by_name[f"{layer}_Add_B"], 0)
    report, labels = scanned(path, tmp_path, ed.Grid(bounds, 7))
    assert report.engine.startswith("compiled"), report.notes
    np.testing.assert_array_equal(
        labels, (x @ by_name["linear_7_MatMul_W"] + by_name["linear_7_Add_B"]).argmax(1)
    )
