"""The papers' jobs, and the keys of a job file that they need."""

import gzip
import io
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from PIL import Image

from edcap_dist.cli.main import main
from edcap_dist.files.contents import read_toml
from edcap_dist.job.bundle import Bundle
from edcap_dist.job.definition import build_recipes, load_job
from edcap_dist.report.formatting import markdown
from edcap_dist.store.locations import store_path

ROOT = Path(__file__).parents[2]
JOB = """
data = "sklearn:iris"
output = "results"
[models.net]
recipe = { kind = "ensemble", n_members = 3, epochs = 30 }
[attacks.pgd]
epsilons = [0.1]
steps = 5
"""


def run(capsys, *arguments):
    code = main(list(map(str, arguments)))
    return code, *capsys.readouterr()


@pytest.fixture
def papers(tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("*.safetensors"))
    return shutil.copytree(
        ROOT / "jobs/papers", tmp_path / "jobs/papers", ignore=shutil.ignore_patterns("data")
    )


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", ["plane", "iris", "seeds", "codes", "mnist", "emnist", "cifar10"])
def test_every_job_loads_with_its_recipes(name, quick):
    job = load_job(ROOT / f"jobs/papers/{name}.toml", quick)
    assert build_recipes(job) and job.attacks and job.output.endswith("-quick") == quick


def test_iris_gives_its_tables_over_splits_and_its_figure(papers, capsys, tmp_path):
    text = (job := papers / "iris.toml").read_text().replace("10_000", "30")
    job.write_text(text.replace("on = ", "rows = 6\non = "))
    code, shown, _ = run(capsys, "run", job, "--quick", "--splits", 2)
    output = tmp_path / "out/papers/iris-quick"
    scans, probes = (pd.read_parquet(output / f"tables/{name}.parquet") for name in ("edcap", "probe"))
    assert code == 0 and (output / "tables/edcap.md").read_text().strip() in shown
    svm = scans[scans["model"] == "svm"]
    assert (
        svm["split"].tolist() == [0, 1] and svm["excess"].between(65, 100).all() and svm["excess"].is_unique
    )
    assert set(probes["rows"]) == {6 * 4 * 10}
    assert len(Image.open(output / "figures/probe.png").convert("RGB").getcolors(1 << 20)) > 100


def test_emnist_runs_on_made_up_images(papers, capsys, tmp_path):
    """Each class is a bright row, which the file holds as a column."""
    (folder := papers / "data/emnist").mkdir(parents=True)
    random = np.random.default_rng(0)
    for part, rows in {"train": 200, "test": 20}.items():
        labels, images = np.arange(rows, dtype=np.uint8) % 4, random.integers(0, 60, (rows, 8, 8), np.uint8)
        images[np.arange(rows), :, labels] = 255
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"emnist-balanced-{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    keys = read_toml(job := papers / "emnist.toml")
    for name, attack in keys["attacks"].items():
        attack |= {"steps": 3, "epsilons": [0.3], "sweep": name == "linf-aware"} if name != "clean" else {}
    for model in keys["quick"]["models"].values():
        model["parameters"] |= {"layers": [16], "learning_rate": 0.03, "epochs": 10}
    job.write_text(tomli_w.dumps(keys))
    assert run(capsys, "run", job, "--quick")[0] == 0
    output = tmp_path / "out/papers/emnist-quick"
    clean = pd.read_parquet(output / "tables/clean.parquet")
    assert (clean.groupby("model")["correct"].max() > 0.9).all()
    assert clean[clean["model"] == "rmaggnet"]["threshold"].tolist() == list(range(8))
    assert (
        len(list(output.glob("tables/*.md"))) == 7 and (output / "figures/linf-aware.thresholds.png").exists()
    )


def test_a_finished_attack_is_kept_until_it_changes(capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB)
    _, first, shown = run(capsys, "run", job, "--json")
    assert "linf-pgd on net" in shown and json.loads(first)["results"][0]["epsilon"] == 0.1
    _, again, shown = run(capsys, "run", job, "--json")
    assert again == first and "linf-pgd on net" not in shown
    job.write_text(JOB.replace("[0.1]", "[0.3]"))
    changed = json.loads(run(capsys, "run", job, "--json")[1])
    assert changed["results"][0]["incorrect"] > json.loads(first)["results"][0]["incorrect"]


def test_tables_figures_and_finished_attacks_go_to_a_bucket(bucket, capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB.replace("results", f"{bucket}/out") + "sweep = true")
    code, first, _ = run(capsys, "run", job, "--json")
    output = store_path(f"{bucket}/out")
    table = pd.read_parquet(io.BytesIO((output / "tables" / "pgd.parquet").read()))
    assert code == 0 and np.allclose(
        table["incorrect"], pd.DataFrame(json.loads(first)["results"])["incorrect"]
    )
    assert Image.open(io.BytesIO((output / "figures" / "pgd.thresholds.png").read())).width > 100
    _, again, shown = run(capsys, "run", job, "--json")
    assert again == first and "pgd is finished already" in shown
    model, saved = f"{bucket}/out/net.safetensors", f"{bucket}/rows.parquet"
    codes = [run(capsys, "attack", "sklearn:iris", model, "--steps", 2, "-o", saved)[0] for _ in range(2)]
    assert codes == [0, 2] and len(pd.read_parquet(io.BytesIO(store_path(saved).read()))) == 3 * 150


def test_a_job_takes_rows_of_no_class_and_sends_them_along(capsys, tmp_path):
    (tmp_path / "rows.csv").write_text(
        "a,b,kind\n" + "".join(f"{n / 7},{n % 11 / 3},{'xy'[n < 20]}\n" for n in range(40))
    )
    (tmp_path / "far.csv").write_text("b,a\n90.5,-70.5\n-80.5,60.5\n")
    (job := tmp_path / "job.toml").write_text(
        'data = "rows.csv"\noutput = "results"\nmodels.gate.recipe = { kind = "enae", epochs = 20 }\n'
        'attacks.far = { method = "clean", data = "far.csv" }'
    )
    assert json.loads(run(capsys, "run", job, "--json")[1])["results"][0]["rejected"] == 1
    assert set(Bundle(load_job(job), tmp_path).files) == {"rows.csv", "far.csv"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 5", 'surrogate = "other"', "not one of the models"),
        ("steps = 5", "step = 5", "unknown field `step`"),
        ("attacks.pgd", 'attacks."../pgd"', "attacks"),
        ("[attacks", "parameters = { member = 2 }\n[attacks", "no parameter 'member'"),
        ("[models", 'holdout = "test"\n[models', "Only images"),
    ],
)
def test_a_wrong_key_is_named_before_any_work(old, new, message, capsys, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB.replace(old, new))
    code, _, shown = run(capsys, "run", job)
    assert code == 2 and message in shown and list(tmp_path.iterdir()) == [job]


def test_markdown_gives_the_spread_and_keeps_names_as_text():
    table = pd.DataFrame({"model": "a|<b>", "correct": np.linspace(0, 1, 21), "split": range(21)})
    assert markdown(table).splitlines()[2] == r"| a\|\<b\> | 50.00 [5.00, 95.00] |"
