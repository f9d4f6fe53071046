"""The user's own modules: behind a pickle, and as a recipe's network."""

import json
import pickle
import runpy
import subprocess
import sys

import cloudpickle
import joblib
import pytest
import torch

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.files.foreign.pickled_modules import own_modules

RULE = """
import numpy as np
class Rule:
    classes_ = [0, 1, 2]
    def __init__(self):
        self.table = np.arange(1000)
    def predict(self, rows):
        return (np.asarray(rows)[:, 2] > {cut}).astype(int)
"""
NETWORK = """
from torch import nn
def make(shape, outputs):
    return nn.Sequential(nn.Linear(*shape, {width}), nn.Linear({width}, outputs))
"""
RECIPE = 'kind = "ensemble"\nn_members = 2\nepochs = 2\nnetwork = "own_net:make"'
JOB = 'data = "sklearn:iris"\noutput = "out"\n[scan]\ncells = 4\ndetails = false\n[models.own]\n'


@pytest.fixture(autouse=True)
def _forgotten_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("own_rule", "own_net"):
        sys.modules.pop(name, None)


def write(file, text):
    file.parent.mkdir(exist_ok=True, parents=True)
    file.write_text(text)


def pickled_rule(folder, file, cut=2.5, dump=joblib.dump):
    write(folder / "own_rule.py", RULE.format(cut=cut))
    file.parent.mkdir(exist_ok=True)
    with runpy._TempModule("own_rule") as made:
        exec(RULE.format(cut=cut), vars(made.module))
        dump(made.module.Rule(), file)


@pytest.mark.parametrize(
    ("name", "dump"),
    [
        *(("m.pkl", lambda model, file, n=n: file.write_bytes(pickle.dumps(model, n))) for n in (0, 2, 5)),
        *(
            ("m.joblib", lambda model, file, how=how: joblib.dump(model, file, how))
            for how in (0, 3, "gzip", "bz2", "xz")
        ),
        ("m.pt", torch.save),
    ],
)
def test_a_pickles_own_modules_are_found_without_running_it(name, dump, tmp_path):
    pickled_rule(tmp_path, file := tmp_path / "models" / name, dump=dump)
    write(tmp_path / "table.py", "")  # the name of an attribute
    assert own_modules(file, tmp_path) == {"own_rule": tmp_path}
    assert "own_rule" not in sys.modules


def test_a_module_beside_the_job_is_found_from_any_folder_and_only_with_trust(tmp_path, capsys):
    pickled_rule(tmp_path / "job", tmp_path / "job/models/rule.pkl")
    write(tmp_path / "job/job.toml", f'{JOB}file = "models/rule.pkl"')
    assert main(["run", "job/job.toml"]) == 2 and "own_rule" not in sys.modules
    with pytest.raises(ed.InputError, match=r"own_rule.*beside this file"):
        ed.load_model("job/models/rule.pkl", trust=True)
    assert main(["run", "job/job.toml", "--trust"]) == 0, capsys.readouterr().err


def test_pickles_with_modules_of_one_name_keep_their_own_and_travel_with_them(tmp_path):
    for cut in (1, 5):
        pickled_rule(tmp_path / str(cut), tmp_path / f"{cut}/rule.pkl", cut)
    models = [ed.load_model(f"{cut}/rule.pkl", trust=True) for cut in (1, 5)]
    script = (
        "import pickle, sys; print([m.predict([[0, 0, 3]]).item() for m in pickle.load(sys.stdin.buffer)])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(models))
        == b"[1, 0]\n"
    )


def test_train_takes_the_network_beside_its_recipe(tmp_path, capsys):
    write(tmp_path / "recipes/own.toml", RECIPE)
    assert main(["train", "sklearn:iris", "recipes/own.toml", "-o", "m.safetensors"]) == 2
    assert "own.toml: Cannot import own_net" in capsys.readouterr().err
    write(tmp_path / "recipes/own_net.py", NETWORK.format(width=5))
    assert main(["train", "sklearn:iris", "recipes/own.toml", "-o", "m.safetensors"]) == 0
    with pytest.raises(ed.InputError, match="trust"):
        ed.load_model("m.safetensors")
    assert ed.load_model("m.safetensors", trust=True).members_[0].weights["module.0.weight"].shape == (5, 4)


def test_a_job_keeps_its_own_network_without_trust_until_its_code_changes(tmp_path, capsys):
    write(tmp_path / "job/own_net.py", NETWORK.format(width=5))
    write(tmp_path / "job/job.toml", f"{JOB}[models.own.recipe]\n{RECIPE}")
    runs = []
    for _ in range(2):
        assert main(["run", "job/job.toml", "--json"]) == 0
        runs.append(capsys.readouterr())
    assert "Training" in runs[0].err and "Training" not in runs[1].err
    assert json.loads(runs[0].out)["per_class"] == json.loads(runs[1].out)["per_class"]
    del sys.modules["own_net"]
    write(tmp_path / "job/own_net.py", NETWORK.format(width=12))
    assert main(["run", "job/job.toml"]) == 2 and "another recipe" in capsys.readouterr().err
