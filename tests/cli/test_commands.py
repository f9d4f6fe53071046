import json
import os
import pickle
import pty
import subprocess
import sys

import pandas as pd
import pytest
import skops.io
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.store.locations import store_path

IRIS = load_iris(as_frame=True)
X, Y = IRIS.data, IRIS.target.map(dict(enumerate(IRIS.target_names))).rename("species")
RIDGE = RidgeClassifier().fit(X, Y)
COMMAND = [sys.executable, "-m", "edcap_dist"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.concat([X, Y], axis=1).to_csv("iris.csv", index=False)
    skops.io.dump(RIDGE, "ridge.skops")
    (tmp_path / "quick.toml").write_text('kind = "enae"\nepochs = 50\n')

    def run(line, code=0):
        assert main(line.split()) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_train_scan_and_report(run, tmp_path):
    run("train iris.csv quick.toml -o enae.safetensors")
    scanned = run("scan iris.csv enae.safetensors ridge.skops --cells 7 -o s.zarr --test iris.csv")
    assert all(
        word in scanned.err
        for word in ("150 rows", "cells   7^4", "shards", "compiled (cpu)", "disk", "time", "100%")
    )
    assert (
        "versicolor" in scanned.out and "Plan" not in scanned.out and run("report s.zarr").out == scanned.out
    )
    enae, ridge = map(json.loads, run("report s.zarr --json").out.splitlines())
    assert enae["excess"] == ed.scan("enae.safetensors", X, Y, cells=7).excess
    assert ridge["recall"] == pytest.approx(RIDGE.score(X, Y))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        ["iris.csv", "ridge.skops", "quick.toml", "enae.safetensors", "s.zarr"]
    )


def test_a_closed_pipe_and_a_crash_are_not_taken_for_a_failed_gate(run, tmp_path):
    run("scan iris.csv ridge.skops --no-details -o s.zarr")
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run([*COMMAND, "report", "s.zarr"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (0, b"")
    broken = "from edcap_dist.cli import main; main.main = lambda: 1 / 0; main.run()"
    assert subprocess.run([sys.executable, "-c", broken], capture_output=True).returncode == 3


def test_a_dry_run_shows_the_plan_and_writes_nothing(run, tmp_path):
    shown = run("scan iris.csv ridge.skops --cells 100,200,300,400 -o s.zarr --address local --dry-run")
    assert "2,400,000,000 cells" in shown.err and "2.4GB" in shown.err and not shown.out
    assert not (tmp_path / "s.zarr").exists()


@pytest.mark.parametrize("saved", ["no header", "other order with extras", "R export"])
def test_the_table_is_read_as_the_model_expects(saved, run):
    table = pd.concat([X, Y], axis=1)
    if saved == "no header":
        table.to_csv("other.csv", index=False, header=False, sep=";", decimal=",")
    elif saved == "R export":
        table.set_axis(range(1, 151)).to_csv("other.csv")
    else:
        table.iloc[:, ::-1].assign(price=X.sum(axis=1)).to_csv("other.csv", index=False)
    target = " --target species" if "extras" in saved else ""
    result = json.loads(run(f"scan other.csv ridge.skops --step 0.14 --json{target}").out)
    assert result["excess"] == ed.scan(RIDGE, X, Y, cells=7).excess


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("scan iris.csv ridge.skops --cells 3 --step 0.1", "either cells"),
        ("scan iris.csv ridge.skops --cells many", "cells"),
        ("scan missing.csv ridge.skops --cells 3", "no such file"),
        ("scan iris.csv ridge.skops --cells 3 --features 1,2", "missing petal length"),
        ("scan iris.csv ridge.skops --cells 3 --workers 2", "needs an address"),
        ("scan iris.csv ridge.skops --cells 3 -o iris.csv", "not an edcap-dist store"),
        ("train iris.csv enae -o iris.csv", "--overwrite"),
        ("train iris.csv forest -o m.safetensors", "built-in names"),
        ("train iris.csv mlp --unlabelled --features 1,2 -o m.safetensors", "needs labels"),
        ("report nowhere", "no scan"),
        ("run iris.csv", "not valid TOML"),
    ],
)
def test_bad_input_exits_with_2(line, message, run):
    assert message in run(line, code=2).err


def test_pickles_need_trust(run, tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(RIDGE))
    assert "--trust" in run("scan iris.csv m.pkl --cells 3", code=2).err
    assert "setosa" in run("scan iris.csv m.pkl --cells 3 --trust").out


class Talkative(RidgeClassifier):
    def predict(self, X):
        print("thinking")
        return super().predict(X)


def test_results_alone_reach_standard_output(run, monkeypatch):
    monkeypatch.setattr("edcap_dist.job.steps.load_from", lambda *_: Talkative().fit(X, Y))
    shown = run("scan iris.csv talkative.pkl --cells 3 --json")
    assert json.loads(shown.out)["cells"] == 81 and "thinking" in shown.err


def test_a_failed_run_exits_with_3(run):
    assert "Could not write" in run("scan iris.csv ridge.skops --cells 3 -o iris.csv/s.zarr", code=3).err


def test_verification_finds_a_damaged_shard_and_the_next_run_redoes_it(run, tmp_path):
    line = "scan iris.csv ridge.skops --cells 12 -o s.zarr --shard-cells 4000 --json"
    whole = json.loads(run(line).out)["per_class"]
    run("report s.zarr --verify")
    chunk = max(tmp_path.glob("s.zarr/labels/c.*"))
    intact = chunk.read_bytes()
    chunk.write_bytes(intact[:-1])
    assert json.loads(run("report s.zarr --verify --json", code=1).out)["damaged_shards"] == 1
    assert json.loads(run(line).out)["per_class"] == whole and chunk.read_bytes() == intact


def test_tables_models_and_stores_may_be_in_a_bucket(run, bucket, tmp_path):
    store_path(f"{bucket}/iris.csv").write((tmp_path / "iris.csv").read_bytes())
    run(f"train {bucket}/iris.csv quick.toml -o {bucket}/m.safetensors")
    assert "--overwrite" in run(f"train iris.csv quick.toml -o {bucket}/m.safetensors", code=2).err
    assert "no file at s3://" in run(f"scan iris.csv {bucket}/n.safetensors --cells 5", code=2).err
    scanned = run(f"scan {bucket}/iris.csv {bucket}/m.safetensors --cells 5 -o {bucket}/s.zarr")
    assert run(f"report {bucket}/s.zarr --verify").out.startswith(scanned.out[:200])
    assert sorted(store_path(bucket).names()) == ["iris.csv", "m.safetensors", "s.zarr"]


def test_a_terminal_gets_a_bar(run):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "scan", "iris.csv", "ridge.skops", "--cells", "9"]
    subprocess.run(
        command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"}
    )
    shown = os.read(ours, 1 << 16).decode()
    assert "━" in shown and "cells/s" in shown


TABLES = {
    "seeds_dataset.txt": (7, ""),
    "banknote_authentication.csv": (4, ""),
    "pima-indians-diabetes.csv": (8, ""),
    "glass.data": (9, ""),
    "haberman.csv": (3, ""),
    "winequality-red.csv": (11, ""),
    "pendigits.tes": (16, ""),
    "penguins.csv": (7, "--target species --drop-missing"),
}


@pytest.mark.parametrize("name", TABLES)
def test_real_tables_train_and_scan(name, shared, run):
    table, (features, flags) = shared / "tables" / name, TABLES[name]
    run(f"train {table} quick.toml -o m.safetensors {flags}")
    result = json.loads(run(f"scan {table} m.safetensors --cells 2 --json {flags}").out)
    assert len(result["grid"]) == features and result["engine"].startswith("compiled")


def test_a_baseline_supplies_its_grid(run, tmp_path):
    pd.concat([X, Y], axis=1)[::2].to_csv("train.csv", index=False)
    pd.concat([X, Y], axis=1)[1::2].to_csv("test.csv", index=False)
    scan = "scan train.csv ridge.skops --test test.csv --json"
    (tmp_path / "baseline.json").write_text(run(f"{scan} --cells 9").out)
    again = json.loads(run(f"{scan} --baseline baseline.json").out)
    assert again["cells"] == 9**4 and "The grid is that of the baseline." in again["notes"]
