"""Whole scans that prune: trained models of every kind, stores, resuming, and grids far too large to visit."""

import math

import numpy as np
import pytest
import torch
import zarr
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import SVC, OneClassSVM
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.engines.pruning import survey
from edcap_dist.scanning import plan, schedule, shortcuts
from tests import oracles

X, Y = load_iris(return_X_y=True)
X = X[:, 1:]
MODELS = {
    "enae": ed.EnAE(epochs=300, random_state=0),
    "rmaggnet": ed.RMAggNet(m=3, epochs=100, random_state=0),
    "ensemble": ed.Ensemble(n_members=4, epochs=100, random_state=0),
    "mlp": MLPClassifier((40, 40), solver="lbfgs", max_iter=40, random_state=0),
    "forest": RandomForestClassifier(10, random_state=0),
    "boosting": HistGradientBoostingClassifier(max_iter=10),
    "svc": SVC(),
    "one-class": OneClassSVM(nu=0.2),
}


def counts(report):
    return [*report.per_class.region_cells, report.rejected_cells]


def linear(weights, bias):
    module = torch.nn.Linear(len(weights), 1, dtype=torch.float64)
    module.load_state_dict({"weight": torch.tensor([weights]), "bias": torch.tensor([bias])})
    return module


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_gets_the_same_labels_pruned_and_visited(name, always_prune, tmp_path):
    model = MODELS[name].fit(X, Y)
    pruned, dense = (
        ed.scan(model, X, Y, cells=70, prune=on, store=tmp_path / str(on)) for on in (True, False)
    )
    assert (pruned.engine, dense.engine) == ("compiled and pruned (cpu)", "compiled (cpu)")
    np.testing.assert_array_equal(
        *(zarr.open_array(tmp_path / on / "labels", mode="r")[...] for on in ("True", "False"))
    )
    assert counts(pruned) == counts(dense) == counts(ed.scan(model, X, Y, cells=70))
    assert np.count_nonzero(counts(dense)) > 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataDimensionalityWarning")
def test_a_confidence_counts_the_classes_that_cannot_win(always_prune, tmp_path):
    model = make_pipeline(GaussianRandomProjection(40, random_state=0), GaussianNB(var_smoothing=1)).fit(
        X, Y == 2
    )
    report = ed.scan(model, X, Y == 2, cells=60, confidence=0.9, store=tmp_path / "s")
    shares = model.predict_proba(oracles.centres(list(zip(X.min(0), X.max(0), strict=True)), [60] * 3))
    expected = np.where(shares.max(axis=1) < 0.9, 2, shares.argmax(axis=1))
    assert report.engine == "compiled and pruned (cpu)" and 0.1 < np.mean(expected == 2) < 0.9
    np.testing.assert_array_equal(oracles.stored_labels(tmp_path / "s"), expected)


@pytest.mark.parametrize("on_ray", [False, True], ids=["in process", "on Ray"])
@pytest.mark.parametrize("way", ["merged", "pruned"])
def test_a_grid_of_1e21_cells_is_counted_exactly_by_default(way, on_ray, request, monkeypatch, tmp_path):
    if way == "pruned":
        monkeypatch.setattr(shortcuts, "_FEWEST_TO_MERGE", math.inf)
    rows = np.random.default_rng(0).random((200, 7))
    tree = DecisionTreeClassifier(max_depth=1).fit(rows, rows[:, 3] > 0.3)
    grid = ed.Grid([(0, 1)] * 7, 1000)
    above = int(np.sum(grid.axes[3].centres.astype(np.float32) > tree.tree_.threshold[0]))
    cluster = request.getfixturevalue("cluster") if on_ray else None
    report = ed.scan(tree, grid=grid, cluster=cluster, store=tmp_path / "s")
    assert counts(ed.open_scan(tmp_path / "s")) == counts(report)
    assert counts(report) == [(1000 - above) * 10**18, above * 10**18, 0] and report.shards < 1000
    assert report.engine == f"compiled and {way} (cpu)"


def test_a_scan_that_bounds_cannot_shorten_enough_is_refused_with_the_way_on():
    with pytest.raises(ed.InputError, match=r"would take about [\d,]+ days.*limit is 90 days.*ed\.estimate"):
        ed.scan(linear([1.0] * 7, -3.3), grid=ed.Grid([(0, 1)] * 7, 2000), threshold=0)


def test_pruning_steps_aside_where_bounds_prove_nothing(monkeypatch):
    monkeypatch.setattr(plan, "_SURVEY_SHARE", math.inf)
    torch.manual_seed(0)
    noise = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8, bias=False))
    report = ed.scan(noise, grid=ed.Grid([(-50, 50)] * 8, 8))
    assert report.engine == "compiled (cpu)"


@pytest.mark.parametrize("samples", [4096, 8], ids=["fine", "coarse"])
def test_shards_are_cut_by_their_work_and_a_stopped_scan_continues(
    samples, always_prune, monkeypatch, tmp_path
):
    """All of the work lies along a line across one corner. A coarse forecast is made again for its parts."""
    monkeypatch.setattr(survey, "_SAMPLED_CELLS", samples)
    monkeypatch.setattr(survey.Survey, "_seconds_a_cell", lambda *_: 1e-3)
    monkeypatch.setattr(plan, "_ENOUGH_SHARDS_A_SLOT", 30)
    options = {
        "grid": ed.Grid([(0, 1e5)] * 2, 100_000),
        "threshold": 0,
        "store": tmp_path / "s",
        "disk_budget_gb": 0,
    }
    model, finished, accept, tasks = linear([1.0, 1.0], -10_000.5), [], schedule.Schedule.accept, []
    forecast = schedule._finer_forecast
    monkeypatch.setattr(schedule, "_finer_forecast", lambda *given: tasks.append(given) or forecast(*given))

    def accept_ten(self, result):
        if len(finished) == 10:
            finished.append(None)
            raise KeyboardInterrupt
        finished.extend(filter(None, [shard := accept(self, result)]))
        return shard

    monkeypatch.setattr(schedule.Schedule, "accept", accept_ten)
    with pytest.raises(KeyboardInterrupt):
        ed.scan(model, **options)
    report, below = ed.scan(model, **options), 10_000 * 10_001 // 2
    assert counts(report) == [below, 10**10 - below, 0]
    sizes = [shard.box.cells for shard in filter(None, finished)]
    assert report.shards == len(sizes) > 40 and max(sizes) > 1000 * min(sizes)
    assert bool(tasks) == (samples == 8)
