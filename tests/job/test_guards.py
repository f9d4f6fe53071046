import json

import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main

JOB = """
data = "sklearn:iris"
output = "out"
scan = { cells = 7, details = false }
models.plain.recipe = { kind = "mlp", epochs = 50 }
models.guarded = { guard = "plain", parameters = { recall = 0.9 } }
"""


def test_a_job_guards_one_of_its_models(tmp_path, capsys):
    (job := tmp_path / "job.toml").write_text(JOB)
    for _ in range(2):
        assert main(["run", str(job), "--json"]) == 0
        plain, guarded = map(json.loads, capsys.readouterr().out.splitlines())
        assert guarded["excess"] < plain["excess"] / 10
    saved = ed.load_model(tmp_path / "out" / "guarded.guard.safetensors")
    assert (saved.recall, type(saved.estimator_)) == (0.9, ed.MLP)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('guard = "plain"', 'guard = "guarded"', "models before it"), ("recall", "recal", "mean 'recall'")],
)
def test_a_wrong_guard_is_named_before_any_work(old, new, message, tmp_path, capsys):
    (job := tmp_path / "job.toml").write_text(JOB.replace(old, new))
    assert main(["run", str(job)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
