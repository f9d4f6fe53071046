import subprocess
import sys

import pytest

SCAN = """
import re, sys
import numpy as np
from sklearn.linear_model import RidgeClassifier
import edcap_dist as ed

X = np.random.default_rng(0).random((50, 7))
cells, engine, store = sys.argv[1:]
ed.scan(RidgeClassifier().fit(X, X[:, :3].argmax(1)), X, cells=int(cells), engine=engine, store=store, threads=2)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(("engine", "small", "large"), [("auto", 12, 22), ("black-box", 8, 13)])
def test_memory_does_not_grow_with_the_grid(engine, small, large, tmp_path):
    small_mb, large_mb = (
        int(subprocess.check_output([sys.executable, "-c", SCAN, str(cells), engine, tmp_path / str(cells)]))
        / 1024
        for cells in (small, large)
    )
    assert large_mb < min(small_mb + 60, 1000)


def test_a_wide_black_box_gets_smaller_batches(tmp_path):
    model = "MLPClassifier([9000], max_iter=1)"
    script = SCAN.replace("RidgeClassifier()", model).replace(
        "linear_model import RidgeClassifier", "neural_network import MLPClassifier"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, "5", "auto", tmp_path])) / 1024 < 1000
