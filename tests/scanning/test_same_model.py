"""A store serves the black box that it was made with, in any process, and no other."""

import functools
import subprocess
import sys
from types import ModuleType

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import edcap_dist as ed
from edcap_dist.lowering.calling import state
from edcap_dist.lowering.calling.state import State
from edcap_dist.scanning import rechecking
from tests import oracles

GRID = ed.Grid([(0, 1)] * 3, 60)
ROWS = np.random.default_rng(0).random((40, 3))
SOURCE = """
import functools, numpy as np
RADIUS = {radius}
def predict(x):
    {remark}
    return np.array([1 if "a" in {{"a", "b", "c"}} else 0]) * (abs(x - 0.725).max(axis=1) < RADIUS)
"""


def ball(x, radius):
    """One cell at a radius of 0.01, and 27 at 0.02. No fixed sample of the grid meets them."""
    return (abs(x - 0.725).max(axis=1) < radius) * 1


def compiled(radius, remark=""):
    module = ModuleType("rules")
    exec(SOURCE.format(radius=radius, remark=remark), vars(module))
    return module


class Holder:
    def __init__(self, held, read=float):
        self.held, self.read = held, read

    def predict(self, x):
        return ball(x, self.read(self.held))


class Slotted:
    __slots__ = ("radius",)

    def __init__(self, radius):
        self.radius = radius

    def __call__(self, x):
        return ball(x, self.radius)


class Fitted(ClassifierMixin, BaseEstimator):
    def fit(self, radius, y=None):
        self.radius_, self.classes_ = np.array([radius]), np.arange(2)
        return self

    def predict(self, x):
        return ball(x, self.radius_)


def through_a_module(radius):
    rules = compiled(radius)
    return eval("lambda x: rules.predict(x)", {"rules": rules})


HOLDING = {
    "closure": lambda radius: lambda x: ball(x, radius),
    "default": lambda radius: lambda x, radius=radius: ball(x, radius),
    "global": lambda radius: compiled(radius).predict,
    "module": through_a_module,
    "constant": lambda radius: eval(f"lambda x: ball(x, {radius})"),
    "partial": lambda radius: functools.partial(ball, radius=radius),
    "attribute": Holder,
    "bound": lambda radius: Holder(radius).predict,
    "class attribute": lambda radius: type("Own", (), {"r": radius, "predict": lambda s, x: ball(x, s.r)})(),
    "slot": Slotted,
    "tensor": lambda radius: Holder(torch.tensor(radius)),
    "frame": lambda radius: Holder(pd.DataFrame({"r": [radius], "s": "a"}), lambda frame: frame.r[0]),
    "long list": lambda radius: Holder([0] * 500 + [radius], max),
    "estimator": lambda radius: Fitted().fit(radius),
    "step": lambda radius: make_pipeline(FunctionTransformer(), Fitted().fit(radius)),
}


def scan(model, store, **options):
    return ed.scan(
        model, grid=GRID, classes=[0, 1], store=store, shard_cells=20_000, details=False, **options
    )


@pytest.fixture
def rechecked(monkeypatch):
    """The shards that were scanned again to check a store."""
    shards, all_agree = [], rechecking.all_agree
    monkeypatch.setattr(rechecking, "all_agree", lambda *given: shards.extend(given[1]) or all_agree(*given))
    return shards


@pytest.mark.parametrize("kind", HOLDING)
def test_a_change_anywhere_in_a_model_has_its_store_refused(kind, tmp_path, rechecked):
    model = HOLDING[kind]
    scan(model(0.01), tmp_path)
    assert scan(model(0.01), tmp_path).per_class.region_cells[1] == 1 and not rechecked
    before = oracles.files_in(tmp_path)
    with pytest.raises(ed.InputError, match="another model"):
        scan(model(0.02), tmp_path)
    assert oracles.files_in(tmp_path) == before


def test_counts_alone_and_estimates_are_refused_too(tmp_path):
    scan(Holder(0), tmp_path / "counts", disk_budget_gb=0)
    with pytest.raises(ed.InputError, match="another model"):
        scan(Holder(0.01), tmp_path / "counts")
    estimate = functools.partial(
        ed.estimate, grid=GRID, classes=[0, 1], samples=10_000, store=tmp_path / "estimate", details=False
    )
    estimate(Holder(0.01))
    estimate(Holder(0.01))
    with pytest.raises(ed.InputError, match="another model"):
        estimate(Holder(0.02))


def test_a_region_that_moved_within_its_shard_is_noticed(tmp_path):
    def at(place):
        return lambda x: ball(x + np.array([0, 0, place]), 0.01)

    scan(at(0), tmp_path)
    with pytest.raises(ed.InputError, match="another model"):
        scan(at(1 / 60), tmp_path)


def test_samples_meet_a_rare_label_where_the_model_shows_no_change(tmp_path, monkeypatch):
    def outside(x):
        import os

        return ball(x, float(os.environ["RADIUS"]))

    for budget in (0, 1):
        monkeypatch.setenv("RADIUS", "0.01")
        scan(outside, tmp_path / str(budget), disk_budget_gb=budget)
        monkeypatch.setenv("RADIUS", "0")
        with pytest.raises(ed.InputError, match="other labels"):
            scan(outside, tmp_path / str(budget))


def test_another_model_with_the_same_labels_gets_none_of_the_old_test_scores(tmp_path, rechecked):
    rows = np.array([[0.725] * 3, [0.1] * 3]), [1, 0]
    test = np.array([[0.734] * 3, [0.2] * 3]), [1, 0]
    assert scan(Holder(0.01), tmp_path, X=rows[0], y=rows[1], test=test).recall == 1
    again = scan(Holder(0.005), tmp_path, X=rows[0], y=rows[1])
    assert again.recall is None is ed.open_scan(tmp_path).recall and len(rechecked) == again.shards


class Busy:
    """Counts, logs and caches as it runs, and loads its radius on first use."""

    def __init__(self, radius):
        self.load, self.stats, self.log, self.cache = lambda: radius, {"calls": 0}, [], {}

    def predict(self, x):
        self.radius = getattr(self, "radius", None) or self.load()
        self.stats["calls"] += 1
        self.log.append(len(x))
        return self.cache.setdefault(x.tobytes(), ball(x, self.radius))


def test_counters_caches_and_comments_cost_no_check(tmp_path, rechecked):
    model = Busy(0.01)
    for each in (model, model, Busy(0.01)):
        assert scan(each, tmp_path / "busy").per_class.region_cells[1] == 1
    for remark in ("", "# A comment.\n\n", '"""A docstring."""'):
        assert scan(compiled(0.01, remark).predict, tmp_path / "text").per_class.region_cells[1] == 1
    assert not rechecked
    with pytest.raises(ed.InputError, match="another model"):
        scan(Busy(0.02), tmp_path / "busy")


def test_the_state_is_the_same_in_another_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    script = SOURCE.format(radius=0.01, remark="")
    script += f"from {state.__name__} import State; print(State(predict).digest())"
    there = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert there.stdout.strip() == State(compiled(0.01).predict).digest()


@pytest.mark.parametrize(
    "make",
    [
        lambda: xgboost.XGBClassifier(n_estimators=2),
        lambda: lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=2, verbose=-1),
        lambda: RandomForestClassifier(3, random_state=0),
    ],
)
def test_native_models_are_seen_whole(make):
    first, same, other = (State(Holder(make().fit(ROWS, ROWS[:, axis] > 0.5))) for axis in (0, 0, 1))
    assert first.complete and first.digest() == same.digest() != other.digest()


def test_a_model_too_large_to_see_has_its_shards_checked(tmp_path, monkeypatch, rechecked):
    monkeypatch.setattr(state, "_MOST_PARTS", 3)
    scan(Holder(0), tmp_path)
    with pytest.raises(ed.InputError, match="another model"):
        scan(Holder(0.01), tmp_path)
    assert rechecked
