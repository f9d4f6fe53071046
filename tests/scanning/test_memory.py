import subprocess
import sys

import pytest

SCAN = """
import re, sys
import numpy as np
from sklearn.linear_model import RidgeClassifier
import edcap_dist as ed

X = np.random.default_rng(0).random((50, 7))
engine, folder, *sizes = sys.argv[1:]
model = RidgeClassifier().fit(X, X[:, :3].argmax(1))
for cells in sizes:
    ed.scan(model, X, cells=int(cells), engine=engine, store=f"{folder}/{cells}", threads=2, details=False)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peaks(script, *arguments):
    """The most memory that the process has used after each scan, in MB."""
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    return [int(kilobytes) / 1024 for kilobytes in output.split()]


@pytest.mark.parametrize(("engine", "small", "large"), [("auto", 12, 22), ("black-box", 8, 13)])
def test_memory_does_not_grow_with_the_grid(engine, small, large, tmp_path):
    small_mb, large_mb = peaks(SCAN, engine, tmp_path, small, large)
    assert large_mb < min(small_mb + 60, 1000)


def test_a_wide_black_box_gets_smaller_batches(tmp_path):
    model = "MLPClassifier([9000], max_iter=1)"
    script = SCAN.replace("RidgeClassifier()", model).replace(
        "linear_model import RidgeClassifier", "neural_network import MLPClassifier"
    )
    assert peaks(script, "auto", tmp_path, 5)[0] < 1000
