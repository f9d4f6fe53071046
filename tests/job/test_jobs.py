import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.files.recipes import build_estimator
from edcap_dist.job.definition import load_job
from edcap_dist.report.progress import Meter
from edcap_dist.store.locations import store_path
from tests.oracles import files_in

JOBS = Path(__file__).parents[2] / "jobs"
JOB = """
data = "sklearn:iris"
output = "results"
[models.enae]
recipe = { kind = "enae", epochs = 30 }
[scan]
cells = 5
"""


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_job_loads_with_its_recipes(path):
    models = load_job(path).models.values()
    assert all(entry.guard or build_estimator(entry.recipe).kind for entry in models)


def run(capsys, *arguments):
    code = main(["run", *map(str, arguments), "--json"])
    captured = capsys.readouterr()
    return code, [json.loads(line) for line in captured.out.splitlines()], captured.err


def check_demo_job(output, shown):
    enae, mlp, *others = ed.open_scan(output / "scan.zarr").to_dicts()
    assert "Ray actors" in shown
    assert {(each["cells"], each["engine"][:8]) for each in (enae, mlp, *others)} == {(12**7, "compiled")}
    assert enae["excess"] < mlp["excess"] / 5 and mlp["recall"] > 0.8 and enae["recall"] > 0.6
    assert "Never rejects" in (output / "report.html").read_text() and "report.html" in shown
    return enae["excess"]


def test_the_seeds_job_compares_its_models_on_ray(shared, capsys, tmp_path):
    data = shared / "tables/seeds_dataset.txt"
    code, lines, shown = run(capsys, JOBS / "seeds.toml", "-o", tmp_path, "--data", data)
    assert code == 0 and lines[0]["excess"] == check_demo_job(tmp_path, shown)


def test_the_demo_scans_on_ray_and_ends_in_ten_lines(capsys, tmp_path):
    runpy.run_path(JOBS / "demo.py")["main"](tmp_path)
    printed = capsys.readouterr()
    check_demo_job(tmp_path / "wine", printed.err)
    assert len(printed.out.strip().splitlines()) == 10
    for finding in ("35,831,808 cells", "Never rejects", "mean radius is 136.8", "The label changes in"):
        assert finding in printed.out
    assert {page.name for page in tmp_path.glob("cancer/*.html")} == {"report.html", "change.html"}


def test_a_job_continues_and_never_takes_up_a_stale_model(capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB)
    assert "not trained yet" in run(capsys, job, "--dry-run")[2] and list(tmp_path.iterdir()) == [job]
    _, [first], _ = run(capsys, job)
    before = files_in(tmp_path / "results")
    _, [again], shown = run(capsys, job)
    assert again["per_class"] == first["per_class"] and "Training" not in shown
    job.write_text(JOB.replace("30", "31"))
    code, _, shown = run(capsys, job)
    assert code == 2 and "another recipe" in shown and files_in(tmp_path / "results") == before


def test_training_continues_from_a_bucket_wherever_the_job_is_run(bucket, capsys, tmp_path, monkeypatch):
    """A submitted job gets a new folder each time."""
    checkpoints, first_epochs = store_path(f"{bucket}/out/.enae.safetensors.checkpoints"), []

    def stop_at_a_checkpoint(meter, done, total):
        if done % 400 == 0 and any((checkpoints / name).names() for name in checkpoints.names()):
            raise KeyboardInterrupt

    def stop_at_once(meter, done, total):
        first_epochs.append(done)
        raise KeyboardInterrupt

    for folder, update in ((tmp_path / "a", stop_at_a_checkpoint), (tmp_path / "b", stop_at_once)):
        folder.mkdir()
        (folder / "job.toml").write_text(JOB.replace("30", "1_000_000").replace("results", f"{bucket}/out"))
        monkeypatch.setattr(Meter, "update", update)
        assert run(capsys, folder / "job.toml")[0] == 130
    assert first_epochs[0] > 400


def test_a_job_may_estimate_a_python_model_on_images(capsys, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", x_train=images, y_train=(images[:, 0, 0] > 127).astype(int))
    (tmp_path / "corner.py").write_text("def bright(images): return (images[:, 0, 0, 0] > 0.5).astype(int)")
    models = "[models.corner]\nfile = 'corner:bright'\n[models.mlp]\nrecipe = { kind = 'mlp', epochs = 2 }"
    (tmp_path / "job.toml").write_text(f"data = 'images.npz'\noutput = 'out'\n{models}")
    code, (corner, mlp), _ = run(capsys, tmp_path / "job.toml", "--estimate", "--cells", 4, "--samples", 5000)
    assert code == 0 and corner["cells"] == mlp["cells"] == 4**16 and not corner["exact"]
    assert corner["per_class"][0]["region_cells"] == pytest.approx(4**16 / 2, rel=0.05)
    assert list(ed.open_scan(tmp_path / "out/estimate")) == ["corner", "mlp"]


def test_flags_override_the_file(capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB, encoding="utf-16")
    assert run(capsys, job, "--step", "0.5", "--features", "1,3")[1][0]["cells"] == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cells = 5", "cell = 5", "unknown field `cell` - at `scan`"),
        ("cells = 5", 'cells = "five"', "scan.cells"),
        ("epochs", "epoch", "epoch"),
        ('output = "results"', "", "`output`"),
        ("[scan]", 'file = "m.skops"\n[scan]', "either `recipe` or `file`"),
    ],
)
def test_a_wrong_key_is_named_before_any_work(old, new, message, capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB.replace(old, new))
    code, _, shown = run(capsys, job)
    assert code == 2 and message in shown and list(tmp_path.iterdir()) == [job]
