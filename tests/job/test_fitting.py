"""A job's `estimator` is the same model in every run, so its store is continued."""

import json
import shutil

import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.store.scans import ScanStore

MODELS = """
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.neighbors import KNeighborsClassifier

class Noisy(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        noise = np.random.default_rng().normal(size=(3, 4))
        self.means_ = np.array([np.mean(X[y == label], axis=0) for label in self.classes_]) + noise / 3
        return self

    def predict(self, X):
        return self.classes_[((np.asarray(X)[:, None] - self.means_) ** 2).sum(axis=2).argmin(axis=1)]

forest, noisy, neighbours = ExtraTreesClassifier(3), Noisy(), KNeighborsClassifier()
"""
JOB = """
data = "sklearn:iris"
output = "out"
[models.own]
estimator = "unseeded.py:{name}"
[models.guarded]
guard = "own"
[scan]
cells = 8
shard_cells = 1024
details = {details}
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "unseeded.py").write_text(MODELS)

    def run(name, *flags, details="false"):
        (tmp_path / "job.toml").write_text(JOB.format(name=name, details=details))
        code, shown = main(["run", str(tmp_path / "job.toml"), "--json", *flags]), capsys.readouterr()
        return code, [json.loads(line)["per_class"] for line in shown.out.splitlines()], shown.err

    return run


@pytest.mark.parametrize("name", ["forest", "noisy"])
def test_an_unseeded_estimator_and_its_guard_continue(name, run, tmp_path, monkeypatch):
    record = ScanStore.record

    def record_one(keeper, shard):
        record(keeper, shard)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ScanStore, "record", record_one)
        assert run(name)[0] == 130
    assert ed.open_scan(tmp_path / "out/scan.zarr")["own"].shards == 1
    first, second = run(name), run(name)
    assert first[0] == second[0] == 0 and first[1] == second[1] and "being checked" not in second[2]


def test_a_pickle_from_elsewhere_needs_trust(run, tmp_path):
    _, expected, _ = run("noisy")
    shutil.rmtree(tmp_path / "home")
    code, _, shown = run("noisy")
    assert code == 2 and "--trust" in shown and "another model" in shown
    assert run("noisy", "--trust")[:2] == (0, expected)


def test_without_details_no_model_that_holds_rows_is_saved_and_the_page_goes(run, tmp_path):
    assert run("neighbours")[0] == 0 and not (tmp_path / "out/fitted").exists()
    assert run("neighbours", details="true")[0] == 0 and (tmp_path / "out/report.html").exists()
    assert run("neighbours")[0] == 0
    assert not [
        *tmp_path.rglob("report.html"),
        *tmp_path.rglob("details.json"),
        *tmp_path.glob("out/fitted/*"),
    ]
