"""What is sent with a job, and what is refused before anything is sent."""

import re
import shutil
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from edcap_dist.cli.main import main
from edcap_dist.job import launcher, remote
from edcap_dist.job.bundle import JOB_FILE, LAUNCHER
from edcap_dist.job.definition import load_job

JOB = """
data = "../rows.csv"
output = "~/results"
include = ["weights"]
[models.rule]
file = "rules:predict"
[models.twin]
file = "../other/kit/rules.py:predict"
[models.installed]
file = "a.package:predict"
[models.kept]
file = "s3://lab/m.skops"
[models.mlp]
recipe = "mlp.toml"
[models.pickled]
file = "models/own.pkl"
[models.net]
recipe = "../other/net.toml"
[scan]
cells = 5
[cluster]
pip = ["xgboost>=2", "more.txt"]
"""
FILES = {
    "rows.csv": "1,2",
    "private.txt": "",
    "other/kit/__init__.py": "from .shared import *",
    "other/kit/shared.py": "",
    "other/kit/rules.py": "def predict(rows): ...",
    "job/job.toml": JOB,
    "job/mlp.toml": "kind = 'mlp'",
    "job/rules.py": "import numpy\nraise SystemExit\ndef predict(rows):\n    from parts import used",
    "job/parts/used.py": "",
    "job/parts/unused.py": "",
    "job/weights/first layer.npy": "",
    "job/models/own.pkl": "cown\nModel\n.",
    "job/own.py": "raise SystemExit",
    "job/more.txt": "lightgbm",
    "other/net.toml": "kind = 'ccat'\nnetwork = 'cnn:make'",
    "other/cnn.py": "raise SystemExit",
    "job/.env": "",
    "job/.gitignore": "*",
}


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The archives that reach Ray."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    archives = []

    def submit(name, command, runtime_env, output):
        archives.append(Path(runtime_env["working_dir"]).rename(tmp_path / f"{len(archives)}.zip"))
        archives[-1].with_suffix(".pip").write_text("\n".join(runtime_env["pip"]))
        return SimpleNamespace(id="1")

    monkeypatch.setattr(remote, "RayJobs", lambda address: SimpleNamespace(submit=submit))
    monkeypatch.chdir(tmp_path)
    return archives


def test_the_files_that_a_job_needs_are_sent_and_no_others(sent, tmp_path):
    for _ in range(2):
        assert main(["submit", "job/job.toml", "--no-wait", "--step", "0.5", "--workers", "3"]) == 0
    assert sent[0].read_bytes() == sent[1].read_bytes()
    zipfile.ZipFile(sent[0]).extractall(there := tmp_path / "there")
    names = {str(path.relative_to(there)) for path in there.rglob("*") if path.is_file()}
    assert names == {
        *(JOB_FILE, "mlp.toml", "rules.py", "parts/used.py", "weights/first layer.npy"),
        *(LAUNCHER, launcher.REQUIREMENTS, "models/own.pkl", "own.py", "more.txt"),
        *("elsewhere/2/net.toml", "elsewhere/2/cnn.py"),
        *(
            "elsewhere/1/rows.csv",
            *(f"elsewhere/2/kit/{name}.py" for name in ("__init__", "shared", "rules")),
        ),
    }
    job = load_job(there / JOB_FILE)
    assert job.data == f"{there}/elsewhere/1/rows.csv"
    assert [entry.file for entry in job.models.values()] == [
        *(f"{there}/rules.py:predict", f"{there}/elsewhere/2/kit/rules.py:predict"),
        *("a.package:predict", "s3://lab/m.skops", None, f"{there}/models/own.pkl", None),
    ]
    assert job.models["net"].parameters == {"network": f"{there}/elsewhere/2/cnn.py:make"}
    assert (job.scan.cells, job.scan.step, job.cluster.address, job.cluster.workers) == (None, 0.5, "auto", 3)
    assert tomllib.loads((there / JOB_FILE).read_text())["output"] == "~/results"


def test_a_changed_file_of_requirements_gives_another_environment(sent, tmp_path):
    for text in ("lightgbm", "catboost"):
        (tmp_path / "job/more.txt").write_text(text)
        assert main(["submit", "job/job.toml", "--no-wait"]) == 0
    first, second = (each.with_suffix(".pip").read_text().splitlines() for each in sent)
    assert (
        first[:2] == ["xgboost>=2", "-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/./more.txt"] and first != second
    )


def test_an_output_on_this_machine_keeps_its_place_on_the_head_until_it_is_deleted(sent, tmp_path):
    for turn in range(3):
        assert main(["submit", "job/job.toml", "--no-wait", "-o", "here"]) == 0
        if turn == 1:
            shutil.rmtree(tmp_path / "here")
    jobs = [tomllib.loads(zipfile.ZipFile(each).read(JOB_FILE).decode()) for each in sent]
    assert jobs[0]["output"] == jobs[1]["output"] != jobs[2]["output"]
    assert jobs[0]["output"].startswith("~/") and jobs[0]["scan"]["disk_budget_gb"] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("~/results", "weights", "weights holds other files"),
        ("xgboost>=2", "--index-url https://me:hunter2@lab/simple", "holds a password"),
        ("more.txt", "absent.whl", "no .*absent.whl"),
        ("~/results", "s3://key:hunter2@lab/x", "no password"),
        ("s3://lab/m", "s3://key:hunter2@lab/m", "no password"),
        ("../rows.csv", "https://lab/rows.csv?key=hunter2", "s3://"),
        ("../rows.csv", "missing.csv", "no .*missing.csv"),
        ("../rows.csv", "../large.csv", "at most 100 MiB.*large.csv"),
        ("cells = 5", "cells = 5.5", "scan.cells"),
        ('"mlp.toml"', '{ kind = "mlp", epoch = 1 }', "epoch"),
    ],
)
def test_a_job_that_cannot_work_is_not_sent(old, new, message, sent, tmp_path, capsys):
    (tmp_path / "job/job.toml").write_text(JOB.replace(old, new))
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(100 << 20)
    assert main(["submit", "job/job.toml"]) == 2 and not sent
    shown = capsys.readouterr().err
    assert re.search(message, shown) and "hunter2" not in shown


def test_a_job_that_was_submitted_by_other_means_loses_no_output(tmp_path, capsys):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    (folder / "job.toml").write_text(JOB.replace("~/results", "results"))
    assert main(["run", str(folder / "job.toml")]) == 2 and "would be lost" in capsys.readouterr().err
