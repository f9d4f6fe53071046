"""Times one scan through each interface, each in a fresh process, start-up included.

python -m benchmarks.interfaces            # Python, the command, Ray and a job, on a small and a large grid
python -m benchmarks.interfaces --actors   # a module that does not compile, with one or two actors a GPU
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import edcap_dist as ed

COMMAND = [sys.executable, "-m", "edcap_dist"]
AFTER_IMPORTS = """
import time
from sklearn.datasets import load_iris
from edcap_dist import load_model, scan
model, (X, y) = load_model("m.safetensors"), load_iris(return_X_y=True)
began = time.perf_counter()
scan(model, X, y, cells={cells})
print(time.perf_counter() - began)
"""
JOB = 'data = "sklearn:iris"\noutput = "."\n[models.m]\nfile = "m.safetensors"\n'


def run(command, folder):
    """The seconds, the process's peak memory in MB, and what it printed."""
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def interfaces():
    with tempfile.TemporaryDirectory() as folder:
        # Trained in another process, since a child's peak memory starts from its parent's.
        run([*COMMAND, "train", "sklearn:iris", "enae", "-o", "m.safetensors"], folder)
        Path(folder, "job.toml").write_text(JOB)
        print(f"--help: {median(run([*COMMAND, '--help'], folder)[0] for _ in range(3)):.2f} s")
        for cells in (7, 100, 300):
            python = [sys.executable, "-W", "ignore", "-c", AFTER_IMPORTS.format(cells=cells)]
            print(
                f"{cells}^4\n  Python, after imports  {median(float(run(python, folder)[2]) for _ in range(3)):6.2f} s"
            )
            scan = ["scan", "sklearn:iris", "m.safetensors"]
            for name, words in {
                "command, with a store": scan,
                "job": ["run", "job.toml"],
                "command, on local Ray": [*scan, "--address", "local"],
            }.items():
                stores = (f"{cells} {name} {repeat}" for repeat in range(3))
                seconds, memory, _ = sorted(
                    run([*COMMAND, *words, f"--cells={cells}", "-o", s], folder) for s in stores
                )[1]
                print(f"  {name:23}{seconds:6.2f} s {memory:5.0f} MB", flush=True)


def actors_a_gpu():
    from torch import nn

    module = nn.Sequential(nn.Linear(7, 64), nn.GELU(), nn.Linear(64, 3))
    grid = ed.Grid([(-3, 3)] * 7, 22)
    with ed.Cluster("local", workers=2), tempfile.TemporaryDirectory() as folder:
        for workers, stored in itertools.product((1, 2), (False, True)):
            store, cluster = Path(folder, str(workers)) if stored else None, ed.Cluster("local", workers)
            report = ed.scan(
                module, grid=grid, device="cuda", store=store, cluster=cluster, engine="black-box"
            )
            rate = grid.cells / report.seconds / 1e6
            print(f"{workers} actor(s), {stored=}, {report.engine}: {rate:,.0f} M cells/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--actors", action="store_true")
    actors_a_gpu() if parser.parse_args().actors else interfaces()
