"""Times scans, estimates and training through each interface, on small, usual and larger inputs.

python -m benchmarks.interfaces [WORD ...]   # only the cases with one of these words in their titles
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import edcap_dist as ed

COLUMNS = ("Python", "Python, Ray running", "command", "its peak MB", "job", "command, starting Ray")
# The sizes whose further work falls to Ray, and not to the calling process.
ON_RAY = ("tiny", "usual", "10x cells", "10x models", "1,000 shards", "10x samples")
LAYERS, EPOCHS = (16,), 20


@dataclass(frozen=True)
class Case:
    """By default, the usual input."""

    step: str
    size: str
    rows: int = 10_000
    features: int = 7
    classes: int = 10
    cells: int = 10
    models: int = 1  # or, in training, an ensemble's members
    shard_cells: int | None = None
    samples: int = 10**6

    @property
    def title(self):
        return f"{self.step}, {self.size}"

    @property
    def options(self):
        given = {"cells": self.cells, "shard_cells": self.shard_cells}
        given |= {"estimate": True, "samples": self.samples} if self.step == "estimate" else {}
        return {name: value for name, value in given.items() if value}

    @property
    def recipe(self):
        return {"n_members": self.models, "layers": list(LAYERS), "epochs": EPOCHS, "batch_size": 256}


TINY = {"rows": 100, "features": 4, "classes": 3}
ESTIMATE, TRAIN = Case("estimate", "usual", features=20), Case("train", "usual", models=4)
CASES = [
    Case("scan", "tiny", **TINY),
    Case("scan", "usual"),
    Case("scan", "10x cells", cells=14),
    Case("scan", "10x rows", rows=100_000),
    Case("scan", "10x classes", classes=100),
    Case("scan", "10x models", models=10),
    Case("scan", "1,000 shards", shard_cells=10_000),
    Case("scan", "1e6 rows, 1,000 classes", rows=10**6, classes=1000),
    Case("estimate", "tiny", **TINY, cells=100, samples=10_000),
    ESTIMATE,
    replace(ESTIMATE, size="10x samples", samples=10**7),
    replace(ESTIMATE, size="10x rows", rows=100_000),
    replace(ESTIMATE, size="10x classes", classes=100),
    Case("train", "tiny", **TINY, models=4),
    TRAIN,
    replace(TRAIN, size="10x rows", rows=100_000),
    replace(TRAIN, size="10x members", models=40),
]


def prepare(case, folder):
    """Writes a table of Gaussian blobs, the models to scan, a recipe and a job."""
    import numpy as np
    import pandas as pd
    import tomli_w

    rng, y = np.random.default_rng(CASES.index(case)), np.arange(case.rows) % case.classes
    X = 3 * rng.normal(size=(case.classes, case.features))[y] + rng.normal(size=(case.rows, case.features))
    X = pd.DataFrame(X).add_prefix("feature ")
    folder.mkdir()
    X.assign(label=y).to_parquet(folder / "rows.parquet")
    recipe = {"kind": "ensemble", **case.recipe}
    job = {"data": "rows.parquet", "output": "by job", "holdout": 0, "table": {"target": "label"}}
    if case.step == "train":
        job |= {"models": {"m": {"recipe": recipe}}, "scan": {"cells": 2}}
    else:
        job |= {
            "models": {f"m{n}": {"file": f"m{n}.safetensors"} for n in range(case.models)},
            "scan": case.options,
        }
        for seed, entry in enumerate(job["models"].values()):
            model = ed.MLP(layers=LAYERS, epochs=5, batch_size=256, learning_rate=0.03, random_state=seed)
            ed.save_model(model.fit(X[:10_000], y[:10_000]), folder / entry["file"])
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    (folder / "job.toml").write_text(tomli_w.dumps(job))


def run(words, folder):
    """The seconds of the command in a fresh process, and its peak memory in MB."""
    command, began = [sys.executable, "-m", "edcap_dist", *words], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed: {errors}")
    return time.perf_counter() - began, round(usage.ru_maxrss / 1024)


def by_commands(case, folder):
    if case.step == "train":
        words = ["train", "rows.parquet", "recipe.toml"]
    else:
        words = ["scan", "rows.parquet", *(file.name for file in folder.glob("m*.safetensors"))]
        for name, value in case.options.items():
            words.append(f"--{name.replace('_', '-')}" + f"={value}" * (value is not True))
    words += ["--target", "label", "-o"]
    ending = ".safetensors" * (case.step == "train")
    figures = dict(zip(COLUMNS[2:], run([*words, f"by command{ending}"], folder), strict=False))
    # These add a fixed cost to the command's.
    if case.size == "tiny":
        figures["job"] = run(["run", "job.toml"], folder)[0]
        figures["command, starting Ray"] = run([*words, f"on Ray{ending}", "--address", "local"], folder)[0]
    return figures


def by_python(case, folder, cluster=None):
    import pandas as pd

    X = pd.read_parquet(folder / "rows.parquet")
    y, models = X.pop("label"), {file.stem: ed.load_model(file) for file in folder.glob("m*.safetensors")}
    with tempfile.TemporaryDirectory() as store:
        began = time.perf_counter()
        if case.step == "train":
            ed.Ensemble(**case.recipe).fit(X, y, cluster=cluster)
        else:
            ed.compare(models, X, y, store=store, cluster=cluster, **case.options)
        return time.perf_counter() - began


def measure(cases, root):
    folders = {case: root / case.title for case in cases}
    # Elsewhere, and the commands first, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(prepare, folders, folders.values()))
    table = {case: by_commands(case, folder) for case, folder in folders.items()}
    for case, folder in folders.items():
        if case.size == "tiny":
            by_python(case, folder)  # Loads the libraries.
        table[case]["Python"] = by_python(case, folder)
    with ed.Cluster("local") as cluster:
        for case, folder in folders.items():
            if case.size in ON_RAY and not (case.step == "train" and case.size == "tiny"):
                table[case]["Python, Ray running"] = by_python(case, folder, cluster)
    return table


def main(words):
    # As in an installed package.
    compileall.compile_dir(Path(ed.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as root:
        print(f"--help takes {run(['--help'], root)[0]:.2f} s. The others, in seconds:\n")
        table = measure([case for case in CASES if any(word in case.title for word in words)], Path(root))
    print("| |", " | ".join(COLUMNS), "|\n|" + "---|" * (len(COLUMNS) + 1))
    for case, figures in table.items():
        cells = (figures.get(name, "") for name in COLUMNS)
        print(f"| {case.title} |", *(f"{x:.2f} |" if isinstance(x, float) else f"{x} |" for x in cells))


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
