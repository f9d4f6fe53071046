"""A diff's table is the cross-tabulation of the two models' own `predict` at every cell, however it is scanned."""

import itertools
import json
import pickle
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import xgboost
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.engines.compiled import emitter, kernels
from edcap_dist.scanning.worker import Worker
from tests import oracles
from tests.forced_pruning import force_pruning

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = make_classification(240, 4, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
BOUNDS, CELLS = list(zip(X.min(axis=0), X.max(axis=0), strict=True)), [13, 12, 14, 11]
GRID, POINTS = ed.Grid(BOUNDS, CELLS), oracles.centres(BOUNDS, CELLS)


class Opaque:
    """A black box, whose classes are in another order."""

    classes_ = np.array([2, 0, 1])

    def predict(self, points):
        return (np.asarray(points) @ [1.0, -0.7, 0.4, 0.9] // 3 % 3).astype(int)


MODELS = {
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=8, n_jobs=1).fit(X, Y),
    "forest": lambda: RandomForestClassifier(6, random_state=0).fit(X, Y),
    "network": lambda: make_pipeline(StandardScaler(), MLPClassifier((8,), max_iter=60, random_state=0)).fit(
        X, Y
    ),
    "two classes": lambda: LogisticRegression().fit(X[Y > 0], Y[Y > 0]),
    "enae": lambda: ed.EnAE(member="gaussian").fit(X, Y),
    "guard": lambda: ed.Guard(model("forest"), gate="gaussian").fit(X, Y),
    "onnx": lambda: to_onnx(model("network"), X[:1].astype(np.float32), options={"zipmap": False}),
    "black box": Opaque,
}
PAIRS = [("xgboost", "network"), ("guard", "enae"), ("two classes", "guard"), ("network", "onnx")]


@cache
def model(name):
    return MODELS[name]()


def predicted(name, points=POINTS):
    if name == "onnx":
        session = onnxruntime.InferenceSession(model(name).SerializeToString())
        return session.run(None, {"X": np.asarray(points, np.float32)})[0].astype(object)
    labels = model(name).predict(np.asarray(points, float)).astype(object)
    return np.where(labels == -1, "rejected", labels)


def check(change, old, new):
    before, after = predicted(old), predicted(new)
    assert change.exact and change.changed_cells == np.count_nonzero(before != after)
    assert change.changed_share == np.mean(before != after)
    counts = {pair: cells for pair, cells in change.table.stack().items() if cells}
    assert counts == pd.Series(list(zip(before, after, strict=True))).value_counts().to_dict()
    assert change.table.index[-1] == change.table.columns[-1] == "rejected"


@pytest.mark.parametrize(("old", "new"), [*PAIRS, ("black box", "xgboost"), ("guard", "black box")])
def test_the_table_is_that_of_the_two_predicts(old, new):
    change = ed.diff(model(old), model(new), X, Y, cells=CELLS, prune=False)
    check(change, old, new)
    assert ("black box" in change.engine) == ("black box" in (old, new)) and "compiled" in change.engine
    before, after = predicted(old, X), predicted(new, X)
    assert change.rows["row"].tolist() == np.flatnonzero(before != after).tolist()
    assert change.to_dict()["rows"]["training"]["fixed"] == np.sum((before != Y) & (after == Y))
    if len(examples := change.examples(100)):
        points = examples.iloc[:, :4]
        assert (predicted(old, points) == examples.old).all() and (
            predicted(new, points) == examples.new
        ).all()
        assert (examples.old != examples.new).all()
    assert len(examples) >= min(10, change.changed_cells)


@pytest.mark.parametrize(("old", "new"), PAIRS[:3])
def test_so_it_is_when_pruned_and_stored(old, new, monkeypatch, tmp_path):
    force_pruning(monkeypatch, leaf_cells=16)
    change = ed.diff(model(old), model(new), grid=GRID, store=tmp_path / "s", details=False)
    assert "pruned" in change.engine
    check(change, old, new)
    check(ed.open_scan(tmp_path / "s", verify=True), old, new)
    stored = np.array(change.pairs, object)[oracles.stored_labels(tmp_path / "s")]
    assert stored.T.tolist() == [predicted(old).tolist(), predicted(new).tolist()]


@pytest.mark.parametrize(("old", "new"), [PAIRS[0], ("black box", "xgboost")])
def test_so_it_is_when_resumed(old, new, monkeypatch, tmp_path):
    def call(first=old, second=new):
        return ed.diff(
            model(first), model(second), X, Y, cells=CELLS, store=tmp_path / "s", shard_cells=2000, threads=1
        )

    def interrupting(worker, shard, labels=None, *rest):
        if labels is not None and next(shards) == 5:
            raise KeyboardInterrupt
        return run(worker, shard, labels, *rest)

    run, shards = Worker.run, itertools.count()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Worker, "run", interrupting)
        call()
    part = ed.open_scan(tmp_path / "s")
    assert 0 < part.scanned_cells < part.cells and part.table is part.changed_cells is None
    assert "Unfinished" in repr(part) and part.to_dict()["progress"]["share"] < 1
    assert "No cell differs" not in repr(part) and not part.gate(max_changed=1)
    with pytest.raises(ed.InputError, match="another model"):
        call(old, "forest")
    check(change := call(), old, new)
    assert ed.open_scan(tmp_path / "s").rules.equals(change.rules)


@pytest.mark.expects_kernel_faults
def test_a_faulty_kernel_for_the_pair_is_done_without(monkeypatch):
    def swapped(pair, *rest):
        label, slack = emit_pair(pair, *rest)
        return pair.width - 1.0 - label, slack

    emit_pair = emitter._emit_pair
    monkeypatch.setattr(emitter, "_emit_pair", swapped)
    kernels.forget()
    change = ed.diff(model("xgboost"), model("forest"), grid=GRID)
    kernels.forget()
    check(change, "xgboost", "forest")
    assert any("failed a check" in note for note in change.notes)


def test_a_pair_runs_on_a_gpu(emulator, monkeypatch):
    force_pruning(monkeypatch)
    change = ed.diff(model("two classes"), model("enae"), grid=GRID, device="cuda")
    assert change.engine == "compiled and pruned (cuda)"
    check(change, "two classes", "enae")


def test_an_estimates_interval_holds_the_exact_share():
    exact = np.mean(predicted("xgboost") != predicted("forest"))
    options = {"grid": GRID, "estimate": True, "samples": 6000}
    changes = [ed.diff(model("xgboost"), model("forest"), **options, random_state=n) for n in range(10)]
    intervals = np.array([each.changed_interval for each in changes])
    assert np.sum((intervals[:, 0] <= exact) & (exact <= intervals[:, 1])) >= 9
    assert np.ptp(intervals, axis=1).max() < exact / 2 and not changes[0].exact


def test_only_an_exact_diff_says_that_no_cell_differs():
    same = model("forest"), pickle.loads(pickle.dumps(model("forest")))
    exact, sampled = (
        ed.diff(*same, X, Y, cells=CELLS),
        ed.diff(*same, X, Y, cells=100, estimate=True, samples=2000),
    )
    assert "No cell differs" in repr(exact) and exact.gate(max_changed=0) and exact.examples().empty
    assert "No cell differs" not in repr(sampled) and "cannot prove" in repr(sampled)
    assert sampled.changed_cells == 0 and not sampled.gate(max_changed=0) and sampled.gate(max_changed=0.05)


def test_the_gate():
    change = ed.diff(model("xgboost"), model("network"), X, Y, cells=CELLS, outliers=X[:9] * 50)
    for name, share in {
        "max_changed": change.changed_share,
        "max_changed_rows": change.changed_rows / len(X),
    }.items():
        assert change.gate(**{name: share}) and not change.gate(**{name: share * 0.999})
    assert "9 outliers" in repr(change)
    with pytest.raises(ed.InputError, match="needs max_changed"):
        change.gate()


def test_rows_that_change_between_the_cells_fail_a_gate_of_zero():
    rows = np.array([[0.0], [0.52], [1.0]])
    change = ed.diff(lambda x: x[:, 0] > 0.5, lambda x: x[:, 0] > 0.54, rows, cells=4)
    assert (change.changed_cells, change.changed_rows) == (0, 1) and "do differ" in repr(change)
    assert not change.gate(max_changed=0)


def test_a_float32_network_is_its_runtime_and_not_its_weights():
    """The two differ only where rounding decides, which is just what a conversion is compared for."""
    import torch

    wide = torch.nn.Linear(2, 2).double()
    wide.weight.data, wide.bias.data = (
        torch.tensor([[0.8137, 0.3719], [0.2951, 0.9173]]).double(),
        torch.zeros(2).double(),
    )
    narrow, bounds = pickle.loads(pickle.dumps(wide)).float(), [(0.5, 1.5)] * 2
    points = torch.tensor(oracles.centres(bounds, [1000, 1000]))
    wide.bias.data[1] = (wide(points[500_475]) @ torch.tensor([1.0, -1.0]).double()).float()
    narrow.bias.data = wide.bias.data.float()
    expected = (wide(points).argmax(1) != narrow(points.float()).argmax(1)).sum().item()
    assert ed.diff(wide, narrow, grid=ed.Grid(bounds, 1000)).changed_cells == expected > 0


def test_models_may_use_other_columns_and_have_other_classes():
    frame = pd.DataFrame(X[:, :3], columns=["a", "b", "c"]).assign(soil=np.where(X[:, 3] > 0, "clay", "sand"))
    names = np.array(["ash", "elm", "oak"])[Y]
    old = LogisticRegression().fit(frame[["b", "a"]][Y > 0], names[Y > 0])
    new = ed.EnAE(member="gaussian").fit(frame[["c", "soil", "a"]], names)
    for engine in ("auto", "black-box"):
        change = ed.diff(old, new, frame, names, cells=8, engine=engine)
        points = pd.MultiIndex.from_product(
            [axis.centres for axis in change.grid.axes], names=frame.columns
        ).to_frame()
        expected = pd.crosstab(old.predict(points[["b", "a"]]), new.predict(points[["c", "soil", "a"]]))
        assert (
            change.table.loc[expected.index, expected.columns].to_numpy().tolist()
            == expected.to_numpy().tolist()
        )
    assert "EnAE has the class 'ash', which LogisticRegression lacks" in repr(
        change
    ) and "does not read 'c' and 'soil'" in repr(change)


def test_numbered_classes_need_their_names():
    names = np.array(["ash", "elm", "oak"])
    tree = DecisionTreeClassifier(random_state=0).fit(X, names[Y])
    with pytest.raises(ed.InputError, match="no class in common"):
        ed.diff(model("xgboost"), tree, X, names[Y])
    change = ed.diff(model("xgboost"), tree, X, names[Y], cells=CELLS, classes=names)
    assert change.changed_cells == np.sum(names[model("xgboost").predict(POINTS)] != tree.predict(POINTS))
    json.dumps(change.to_dict(), allow_nan=False)


def test_a_model_that_changed_since_is_not_asked_for_examples():
    changing = LogisticRegression().fit(X, Y)
    change = ed.diff(changing, model("forest"), grid=GRID)
    changing.fit(X[::2], Y[::2])
    with pytest.raises(ed.InputError, match="has changed since"):
        change.examples()
