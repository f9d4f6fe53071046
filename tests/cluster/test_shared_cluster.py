"""Someone else's cluster: the oldest supported Ray and our dependencies, without this package or a shared disk."""

import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import ray
from sklearn.datasets import load_iris

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.job.launcher import OLDEST_RAY
from tests import oracles
from tests.nodes import ADDRESS, HEAD, METRICS_PORT, ROOT, oldest_environment, open_site
from tests.processes import wait_for

X, Y = load_iris(return_X_y=True)
JOB = """
data = "sklearn:iris"
output = "out"
holdout = 0
[models.own]
file = "models/own.pkl"
[models.net]
recipe = "recipes/net.toml"
train_on_cluster = true
[scan]
cells = 12
shard_cells = 144
details = false
[cluster]
pip = ["wheels/petal_cuts-1-py3-none-any.whl"]
"""
# While the test holds it, a worker is slow, fails once, and waits after 50 of the 144 shards.
PETALS = """
import pathlib, time
import numpy as np, psutil

class ByPetal:
    classes_ = np.arange(3)

    def predict(self, rows):
        from petal_cuts import CUTS

        rows, site = np.asarray(rows), pathlib.Path.home()
        if "WorkerActor.run" in psutil.Process().cmdline()[0] and (site / "hold").exists():
            if not (site / "failed").exists():
                (site / "failed").touch()
                raise OSError("once")
            time.sleep(0.2)
            self.shards = getattr(self, "shards", 0) + 1
            while self.shards > 50 and (site / "hold").exists():
                time.sleep(0.1)
        return np.digitize(rows[:, 2], CUTS)
"""
NETWORK = """
from torch import nn

class Small(nn.Sequential):
    def __init__(self, shape, outputs):
        super().__init__(nn.Linear(*shape, 8), nn.Tanh(), nn.Linear(8, outputs))
"""
JOINING = f"""
import sys
sys.path[:0] = [{str(ROOT)!r}, sys.argv[1]]
import edcap_dist as ed, stripes

for runtime_env in ({{}}, {{"py_modules": [stripes.__file__]}}):
    try:
        cluster = ed.Cluster({ADDRESS!r}, workers=1, runtime_env=runtime_env)
        print(ed.scan(stripes.predict, grid=ed.Grid([(0, 1)], 10), cluster=cluster).per_class.region_cells.tolist())
    except ed.EdcapError as error:
        print(error)
"""


def write_wheel(file):
    about = {
        "METADATA": "Metadata-Version: 2.1\nName: petal-cuts\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr("petal_cuts.py", "CUTS = [2.5, 4.9]")
        for name, text in about.items():
            wheel.writestr(f"petal_cuts-1.dist-info/{name}", text)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    python = oldest_environment(tmp_path_factory.mktemp("environment"))
    with open_site(tmp_path_factory.mktemp("site"), jobs=True, python=python) as site:
        for name, text in {
            "iris.toml": JOB,
            "unmet.toml": JOB.replace("wheels/petal_cuts-1-py3-none-any.whl", "petal-cuts==2"),
            "petals.py": PETALS,
            "models/own.pkl": "cpetals\nByPetal\n)\x81.",
            "recipes/net.toml": 'kind = "ensemble"\nn_members = 1\nepochs = 5\nnetwork = "small:Small"',
            "recipes/small.py": NETWORK,
            "wheels/.gitignore": "*",
        }.items():
            (file := site.unshared / name).parent.mkdir(exist_ok=True)
            file.write_text(text, "latin-1")
        write_wheel(site.unshared / "wheels/petal_cuts-1-py3-none-any.whl")
        yield site


def metrics(site):
    script = f"import urllib.request as r; print(r.urlopen('http://{HEAD}:{METRICS_PORT}').read().decode())"
    text = subprocess.check_output(site.as_user("-c", script), env=site.environment, text=True)
    return {
        name: float(value) for name, value in re.findall(r"^ray_edcap_(\w+){.*} (\S+)$", text, re.MULTILINE)
    }


def test_a_job_with_its_own_code_is_stopped_submitted_again_and_fetched(site, tmp_path, monkeypatch, capsys):
    (site.folder / "hold").touch()
    code, output, log = site.command("submit", "iris.toml", "--trust", "--no-wait").ending()
    job = output.strip()
    assert code == 0 and re.fullmatch(r"iris-\w{8}", job) and "INFO" not in log, log

    def has_a_rate():
        logs = site.nodes[0].seen("/dev/shm/ray").glob(f"session_2*/logs/job-driver-{job}.log")
        text = "".join(each.read_text() for each in logs)
        assert "edcap-dist: " not in text and "Traceback" not in text, text
        return re.search(r"^own: .* left, on 2 workers", text, re.MULTILINE)

    wait_for(has_a_rate, seconds=240)
    _, shown, _ = site.command("status", job).ending()
    assert re.search(r"state +running for .*\nprogress +own: \d+%, .* cells/s, .* left, on 2 workers", shown)
    seen = metrics(site)
    assert 0 < seen["progress"] <= 1 and seen["workers"] == 2 and seen["failures_total"] >= 1
    assert seen["tasks_total"] > 0 and {"rate", "seconds_left"} <= set(seen)

    code, output, _ = site.command("stop", "out").ending()
    assert code == 0 and f"{job} has stopped" in output and not site.nodes[0].processes("edcap-job.toml")
    code, _, log = site.command("fetch", "iris", "-o", tmp_path / "early").ending()
    assert code == 0 and "marked as stopped" in log
    assert 0 < ed.open_scan(tmp_path / "early")["own"].scanned_cells < 12**4

    (site.folder / "hold").unlink()
    code, output, log = site.command("submit", "iris.toml", "--trust", "--json").ending()
    assert code == 0 and "already finished" in log and "Training" not in log and "Fetched" in log, log
    _, listed, _ = site.command("status", "--json").ending()
    jobs = [(each["name"], each["state"]) for each in map(json.loads, listed.splitlines())]
    assert jobs == [("iris", "stopped"), ("iris", "succeeded")]

    monkeypatch.syspath_prepend(site.unshared / "wheels/petal_cuts-1-py3-none-any.whl")
    capsys.readouterr()
    assert (
        main(["run", str(site.unshared / "iris.toml"), "--trust", "--json", "-o", str(tmp_path / "calm")])
        == 0
    )
    undisturbed = json.loads(capsys.readouterr().out.splitlines()[0])
    fetched = ed.open_scan(site.unshared / "out")
    assert (
        fetched["own"].to_dict()["per_class"]
        == undisturbed["per_class"]
        == json.loads(output.splitlines()[0])["per_class"]
    )
    centres = oracles.centres(list(zip(X.min(axis=0), X.max(axis=0), strict=True)), [12] * 4)
    net, calm = (
        ed.load_model(each / "net.safetensors", trust=True)
        for each in (site.unshared / "out", tmp_path / "calm")
    )
    rows = pd.DataFrame(centres, columns=net.feature_names_in_)
    np.testing.assert_allclose(net.member_outputs(rows), calm.member_outputs(rows), atol=1e-3)
    for name, labels in (
        ("own", np.digitize(centres[:, 2], [2.5, 4.9])),
        ("net", net.classes_.searchsorted(net.predict(rows))),
    ):
        assert fetched[name].per_class.region_cells.tolist() == np.bincount(labels, minlength=3).tolist()


def test_a_requirement_that_cannot_be_met_is_one_line(site):
    code, _, log = site.command("submit", "unmet.toml", "--dry-run").ending()
    assert code == 3 and "Traceback" not in log
    assert re.fullmatch(r"edcap-dist: Ray could not build .*petal-cuts==2.*", log.splitlines()[-1])


def join(site, python):
    (folder := site.nodes[0].seen(site.unshared) / "own").mkdir(exist_ok=True)
    (folder / "stripes.py").write_text("def predict(rows): return rows[:, 0] > 0.3")
    command = site.nodes[0].python("-c", JOINING, site.unshared / "own", python=python)
    return subprocess.run(command, env=site.environment | {"PYTHONPATH": ""}, capture_output=True, text=True)


def test_the_package_reaches_the_workers_and_the_error_says_how_a_module_does(site):
    lacking, counts = (run := join(site, site.python)).stdout.splitlines()
    assert f"runtime_env={{'py_modules': ['{site.unshared}/own/stripes.py']}}" in lacking
    assert (counts, run.stderr) == ("[3, 7]", "")


@pytest.mark.skipif(ray.__version__.startswith(OLDEST_RAY), reason="this Ray is the oldest too")
def test_another_version_of_ray_is_one_line_with_the_remedy(site):
    run = join(site, sys.executable)
    line = run.stdout.splitlines()[0]
    assert re.match(
        rf"The cluster has Ray {OLDEST_RAY}.* Ray {ray.__version__} .*pip install ray=={OLDEST_RAY}", line
    )
    assert (run.stdout, run.stderr) == (f"{line}\n" * 2, "")
