"""Jobs submitted to two nodes in network namespaces, by a user whose folder and S3 keys the nodes do not get."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.datasets import load_iris
from sklearn.svm import SVC

import edcap_dist as ed
from tests import oracles, s3
from tests.nodes import DASHBOARD, open_site
from tests.processes import wait_for

X, Y = load_iris(return_X_y=True)
CELLS = [12] * 4
JOB = """
data = "../data/iris.csv"
output = "{output}"
holdout = 0
include = ["cuts.txt"]
[models.rule]
file = "rules:by_petal"
[models.svm]
file = "svm.skops"
[models.ensemble]
recipe = "ensemble.toml"
train_on_cluster = true
[attacks.pgd]
models = ["ensemble"]
steps = 5
[scan]
cells = 12
shard_cells = 1000
[cluster]
address = "local"
"""
# Each node signs in, and waits near the end of the grid for as long as the test holds it.
RULES = """
import os, pathlib, time
import numpy as np, psutil
from petals import LENGTH
CUTS = np.loadtxt(pathlib.Path(__file__).with_name("cuts.txt"))

def by_petal(rows):
    rows, site = np.asarray(rows), pathlib.Path.home()
    if rows[:, 0].min() > 6.5 and "WorkerActor.run" in psutil.Process().cmdline()[0]:
        (site / f"{os.environ['NODE']}.node").touch()
        while (site / "hold").exists():
            time.sleep(0.01)
    return np.digitize(rows[:, LENGTH], CUTS)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with open_site(tmp_path_factory.mktemp("site"), jobs=True, s3=True) as site:
        (site.unshared / "data").mkdir()
        pd.DataFrame(X).add_prefix("x").assign(label=Y).to_csv(site.unshared / "data/iris.csv", index=False)
        (folder := site.unshared / "project").mkdir()
        skops.io.dump(SVC().fit(X, Y), folder / "svm.skops")
        for name, text in {
            "job.toml": JOB.format(output=f"{site.bucket}/iris"),
            "ensemble.toml": 'kind = "ensemble"\nn_members = 2\nepochs = 20\n',
            "small.toml": JOB.partition("[models.svm]")[0].format(output=site.folder / "small"),
            "rules.py": RULES,
            "petals.py": "LENGTH = 2",
            "cuts.txt": "2.5 4.9",
            ".gitignore": "*",
        }.items():
            (folder / name).write_text(text)
        yield site


def submit(site, *flags, job="job.toml", **variables):
    return site.command("submit", f"project/{job}", *flags, **variables)


def ending(command):
    return command.ending()


def test_a_job_trains_and_scans_into_a_bucket_and_continues_when_submitted_again(site, tmp_path):
    (site.folder / "hold").touch()
    first = submit(site)
    wait_for(lambda: len(list(site.folder.glob("*.node"))) == 2, first)
    wait_for(lambda: "/ledger/" in site.uploads(), first)
    [driver] = site.nodes[0].processes("run edcap-job.toml")
    driver.kill()
    code, _, killed_log = ending(first)
    assert code == 128 + signal.SIGKILL and "Plan for rule" in killed_log and "/member-" in site.uploads()

    (site.folder / "hold").unlink()
    code, output, log = ending(submit(site, "--json"))
    assert code == 0 and "already finished" in log and "2 Ray actors" in log and "Training" not in log

    copy = site.download(f"{site.bucket}/iris", tmp_path / "iris")
    assert not list(copy.glob(".*")), "The checkpoints are removed once the model is saved."
    centres = oracles.centres(list(zip(X.min(axis=0), X.max(axis=0), strict=True)), CELLS)
    trained = ed.load_model(copy / "ensemble.safetensors")
    expected = {
        "rule": np.digitize(centres[:, 2], [2.5, 4.9]),
        "svm": SVC().fit(X, Y).predict(centres),
        "ensemble": trained.predict(pd.DataFrame(centres).add_prefix("x")) % 4,
    }
    *scans, attacked = map(json.loads, output.splitlines())
    here = ed.attack(trained, pd.DataFrame(X).add_prefix("x"), Y, steps=5)
    for table in (pd.DataFrame(attacked["results"]), pd.read_parquet(copy / "tables/pgd.parquet")):
        pd.testing.assert_frame_equal(table[list(here)], here, check_dtype=False)
    for (name, labels), result in zip(expected.items(), scans, strict=True):
        np.testing.assert_array_equal(oracles.stored_labels(copy / "scan.zarr" / name), labels)
        assert [row["region_cells"] for row in result["per_class"]] == np.bincount(labels, minlength=3)[
            :3
        ].tolist()

    rays_files = [
        path for node in site.nodes for path in node.seen("/dev/shm").glob("ray/session_2*/logs/**/*")
    ]
    texts = [path.read_text("latin-1") for path in [*rays_files, *copy.rglob("*")] if path.is_file()]
    assert any("edcap-job.toml" in text for text in texts)
    secrets = (s3.ACCESS_KEY, s3.SECRET_KEY, s3.SESSION_TOKEN, site.environment["RAY_AUTH_TOKEN"])
    assert not [secret for secret in secrets for text in (*texts, killed_log, log) if secret in text]


def test_the_exit_code_is_the_jobs_and_the_flag_beats_the_environment(site):
    code, output, log = ending(
        submit(
            site,
            "--address",
            DASHBOARD,
            "--target",
            "nothing",
            job="small.toml",
            RAY_ADDRESS=f"{DASHBOARD}/elsewhere",
        )
    )
    assert (code, output) == (2, "") and "Submitted job" in log and "'nothing'" in log


def test_ctrl_c_stops_a_job_and_no_wait_leaves_it_running(site):
    records = site.folder / "small/scan.zarr/rule/records"
    flags = ["--cells", "12", "--shard-cells", "1000"]
    (site.folder / "hold").touch()
    followed = submit(site, *flags, job="small.toml")
    wait_for(lambda: list(records.glob("ledger/*.txt")), followed)
    followed.send_signal(signal.SIGINT)
    code, _, log = ending(followed)
    assert code == 130 and "Stopping job" in log and not site.nodes[0].processes("run edcap-job.toml")

    code, output, _ = ending(submit(site, "--no-wait", *flags, job="small.toml"))
    assert code == 0 and output.startswith("small-") and not (records / "results.parquet").exists()
    (site.folder / "hold").unlink()
    wait_for((records / "results.parquet").exists)


def test_a_wrong_token_is_named_and_not_shown(site):
    code, _, log = ending(submit(site, job="small.toml", RAY_AUTH_TOKEN="mistaken"))
    assert (
        code == 3
        and "Invalid authentication token" in log
        and "mistaken" not in log
        and "Traceback" not in log
    )
