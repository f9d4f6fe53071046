"""The command is stopped in the middle of a scan, and then run again."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from tests.faults.held import Held, assert_undisturbed
from tests.nodes import ROOT
from tests.processes import command_line, wait_for

SCAN = "scan corners.csv held_model:model --cells 30,40,50 --shard-cells 2000 -o s.zarr --json"
LIBRARY = """
import os, signal, time, edcap_dist as ed, ray
driver = os.getpid()
try:
    with ed.Cluster("local", 1):
        ray.get(ray.remote(lambda: (os.kill(driver, signal.SIGTERM), time.sleep(60))).remote())
except KeyboardInterrupt:
    print(signal.getsignal(signal.SIGTERM).name, ray._raylet.AuthenticationTokenLoader.instance().get_raw_token())
"""


@pytest.mark.parametrize("workers", [0, 2], ids=["in process", "on Ray"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_the_same_command_continues(stop, workers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corners.csv").write_text("a,b,c,class\n0,0,0,0\n1,1,1,1\n0.5,0.5,0.5,2\n")
    (tmp_path / "held_model.py").write_text("from tests.faults.held import Held\nmodel = Held('.')\n")
    model, flags = Held(tmp_path), ["--address", "local", "--workers", str(workers)] if workers else []
    # Not a pipe, which would stay open for as long as any of Ray's processes lives.
    with open("errors", "w") as log:
        driver = subprocess.Popen(
            [sys.executable, "-m", "edcap_dist", *SCAN.split(), *flags],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_for(
            lambda: len(model.actors()) == max(1, workers) and ed.open_scan("s.zarr").scanned_cells, driver
        )
        assert main(["report", "s.zarr"]) == 0 and "Running" in capsys.readouterr().out
        assert main(SCAN.split()) == 2 and "Another run is writing" in capsys.readouterr().err
        others = psutil.Process(driver.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group of processes.
        (os.killpg if stop == signal.SIGINT else os.kill)(driver.pid, stop)
        driver.wait()
    finally:
        driver.kill()
        model.let_go()
    if stop != signal.SIGKILL:
        errors = (tmp_path / "errors").read_text()
        assert driver.returncode == 130 and errors.endswith(
            "Run the same command to continue.\nInterrupted.\n"
        )
        assert "Traceback" not in errors and "***" not in errors
    # Two idle agents of Ray's outlive a killed driver for a while, and then end by themselves.
    lingering = "Agent" if stop == signal.SIGKILL else "nothing"
    wait_for(lambda: all(not line or lingering in line for line in map(command_line, others)), seconds=30)
    assert main(["report", "s.zarr"]) == 0 and "Unfinished" in capsys.readouterr().out
    assert main(SCAN.split()) == 0
    resumed = capsys.readouterr()
    assert "already finished" in resumed.err
    assert_undisturbed(
        [row["region_cells"] for row in json.loads(resumed.out)["per_class"]], tmp_path / "s.zarr"
    )


def test_sigterm_inside_ray_acts_as_ctrl_c_and_the_users_handler_and_token_return():
    environment = os.environ | {"RAY_AUTH_TOKEN": "mine"}
    run = subprocess.run([sys.executable, "-c", LIBRARY], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "SIG_DFL mine\n") and "***" not in run.stderr
