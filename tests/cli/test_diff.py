"""A diff from the command, from a job and on a cluster is the one that Python gives."""

import json
from pathlib import Path

import joblib
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main

X, Y = load_iris(return_X_y=True, as_frame=True)
OLD = DecisionTreeClassifier(max_depth=1, random_state=0).fit(X, Y)
NEW = DecisionTreeClassifier(max_depth=2, random_state=0).fit(X, Y)
DIFF = "diff iris.csv old.joblib new.joblib --trust --cells 10"
JOB = """
data = "iris.csv"
output = "out"
holdout = 0
scan.cells = 10
models.old.file = "old.joblib"
models.new.file = "new.joblib"
diffs.deeper = { old = "old", new = "new", max_changed = 0.2 }
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X.assign(kind=Y).to_csv("iris.csv", index=False)
    joblib.dump(OLD, "old.joblib")
    joblib.dump(NEW, "new.joblib")

    def run(line, code=0):
        assert main(line.split()) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_the_command_and_its_store(run):
    expected = ed.diff(OLD, NEW, X, Y, cells=10).to_dict()
    found = json.loads(run(f"{DIFF} --json -o store --html a.html --examples a.csv --max-changed 0.3").out)
    assert all(found[key] == expected[key] for key in ("changed_cells", "table", "rows", "rules"))
    assert expected["rules"][0]["where"] in Path("a.html").read_text() and Path("a.csv").stat().st_size
    assert "The gate is FAILED" in run("report store --max-changed 0.29", code=1).out
    assert "holds a diff" in run("report store --min-recall 0.5", code=2).err
    assert "other classes" in run("scan iris.csv old.joblib --trust --cells 10 -o store", code=2).err
    assert "old to new: Finished" in run("status store").out
    assert not run(f"{DIFF} --dry-run").out


def test_the_command_reads_the_columns_of_both_models(run):
    joblib.dump(DecisionTreeClassifier(max_depth=1).fit(X.iloc[:, 2:3], Y), "old.joblib")
    assert json.loads(run(f"{DIFF} --json").out)["cells"] == 10**4


def test_a_table_without_a_header_takes_the_models_names(run):
    X.assign(kind=Y).to_csv("iris.csv", index=False, header=False)
    assert "petal width (cm) at least 1.8: class 1 to class 2" in run(f"{DIFF} --test iris.csv").out


def test_a_jobs_diff(run):
    Path("job.toml").write_text(JOB)
    assert "old to new: the changed share is 0.3" in run("run job.toml --trust", code=1).out
    assert (
        ed.open_scan("out/diffs/deeper.zarr").changed_cells == 3000 and Path("out/diffs/deeper.html").exists()
    )
    Path("job.toml").write_text(JOB.replace('new = "new"', 'new = "newer"'))
    assert "`newer`, which is not one of the models" in run("run job.toml --trust", code=2).err


def test_a_cluster_finds_the_one_changed_cell(cluster):
    def old(points):
        return points[:, 0] > 0.5

    def new(points):
        return old(points) | (abs(points - [0.125, 0.625, 0.875]) < 0.001).all(axis=1)

    change = ed.diff(old, new, grid=ed.Grid([(0, 1)] * 3, 100), cluster=cluster)
    np.testing.assert_allclose(change.examples().iloc[:, :3], [[0.125, 0.625, 0.875]])
