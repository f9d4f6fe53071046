"""`status`, `stop`, `fetch` and `report` on stores and outputs, and the forecast of a dry run."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.job import results
from edcap_dist.job.results import Copy, Results
from edcap_dist.scanning.worker import Worker
from edcap_dist.store.locations import lease, store_path
from tests import oracles
from tests.processes import wait_for

JOB = """
data = "sklearn:iris"
output = "out"
[models.rule]
file = "slow:predict"
[scan]
cells = 12
shard_cells = 144
"""
SLOW = """
import os, time, numpy as np
def predict(rows):
    time.sleep(0.2 * (len(rows) == 144 and os.path.exists("slowly")))
    return np.digitize(np.asarray(rows)[:, 2], [2.5, 4.9])
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "slow.py").write_text(SLOW)

    def run(*arguments, code=0):
        found, shown = main(list(map(str, arguments))), capsys.readouterr()
        assert found == code, shown.err
        return shown.out or shown.err

    yield run
    sys.modules.pop("slow", None)


def test_a_job_is_watched_stopped_and_fetched_by_its_output(run, tmp_path):
    (tmp_path / "slowly").touch()
    ignoring_ctrl_c = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}  # as under nohup
    with subprocess.Popen([sys.executable, "-m", "edcap_dist", "run", "job.toml"], **ignoring_ctrl_c) as job:
        holder = lambda: lease.holder_of(store_path("out/scan.zarr"))  # noqa: E731
        wait_for(lambda: "left" in (getattr(holder(), "progress", None) or ""), job)
        shown = run("status", "out/scan.zarr")
        assert re.search(
            rf"running\ndriver +process {job.pid} .*\nprogress +rule: \d+%.* cells/s, .* left", shown
        )
        assert json.loads(run("status", "out", "--json"))["models"][0]["progress"]["share"] < 1
        assert "Stopped" in run("stop", "out")
    assert job.returncode == 130 and "No run" in run("stop", "out")
    assert re.search(r"state +stopped\nmodel +rule: .*\d+%", run("status", "out"))
    run("fetch", "out", "-o", "copy")

    (tmp_path / "slowly").unlink()
    record = json.loads(run("run", "job.toml", "--json", "--no-details"))
    assert "finished" in run("status", "out/scan.zarr") and not list(tmp_path.glob("out/.*"))
    run("fetch", "copy")
    assert json.loads(run("report", "copy", "--json", "--verify"))["per_class"] == record["per_class"]
    np.testing.assert_array_equal(
        *(oracles.stored_labels(tmp_path / each / "scan.zarr/rule") for each in ("copy", "out"))
    )
    (tmp_path / "out/estimate").mkdir()
    assert "Name one" in run("report", "out", code=2)


def test_a_scan_in_another_thread_is_stopped_without_interrupting_the_program(store, monkeypatch, run):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)
    begun = threading.Event()

    def slow(points):
        if len(points) == 10:
            begun.set()
            time.sleep(0.05)
        return points[:, 0] > 0.5

    with ThreadPoolExecutor(1) as pool:
        scan = pool.submit(ed.scan, slow, grid=ed.Grid([(0, 1)], 20_000), store=store, shard_cells=10)
        assert begun.wait(60)
        run("stop", store)
        with pytest.raises(ed.RunError, match="asked to stop"):
            scan.result()


def test_large_parts_stay_behind_and_are_named(tmp_path, monkeypatch):
    for name, size in {
        "a/zarr.json": 10,
        "a/labels/c.0": 50,
        "a/labels/c.1": 50,
        "big": 200,
        "z.md": 10,
    }.items():
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_bytes(bytes(size))
    monkeypatch.setattr(results, "MOST_BYTES", 100)
    found = Results.from_log(f"Running\n{Results.of(store_path(tmp_path / 'out')).as_line()}\n")
    assert set(found.files) == {"a/zarr.json", "z.md"}
    assert "stay in out: big, a/labels/." in Copy(tmp_path / "copy").save("out", found)


def test_a_copy_replaces_only_what_was_fetched_from_the_same_output(tmp_path):
    Copy(tmp_path).save("out", Results({"old": b"", "kept": b"1"}))
    (tmp_path / "notes").touch()
    Copy(tmp_path).save("out", Results({"kept": b"2"}))
    assert {each.name: each.read_text() for each in tmp_path.glob("[!.]*")} == {"kept": "2", "notes": ""}
    with pytest.raises(ed.InputError, match="holds other files"):
        Copy(tmp_path).save("another", Results({"kept": b"3"}))
    for name in ("../beside", "a\\..\\..\\beside", str(tmp_path / "absolute")):
        with pytest.raises(ed.RunError, match="outside"):
            Copy(tmp_path).save("out", Results({name: b""}))
    with pytest.raises(ed.RunError, match="no results at x"):
        Results.from_log("Running\nThere are no results at x.")


def test_a_dry_run_forecasts_for_so_many_workers(run, monkeypatch, tmp_path):
    monkeypatch.setattr(Worker, "sampled_rate", lambda *_: 1e6)
    flags = ["--dry-run", "--cells", 1000, "--no-details"]
    (tmp_path / "job.toml").write_text(JOB.partition("shard_cells")[0])
    # 10^12 cells at a million a second are 278 hours of one core.
    for command in (["run", "job.toml"], ["scan", "sklearn:iris", "slow:predict"]):
        plan = run(*command, *flags, "--workers", 64)
        assert "64 Ray actors, each with a core" in plan and "about 4.3 h, which is 278 worker-hours" in plan
    # The driver hands out 1,667 shards a second.
    plan = run("run", "job.toml", *flags, "--workers", 10_000, "--shard-cells", 10**6)
    assert "about 10 min, which is 1,667 worker-hours" in plan and not (tmp_path / "out").exists()
