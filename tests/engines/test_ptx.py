import shutil
import subprocess

import numpy as np
import pytest

from edcap_dist.engines.compiled import kernel, ptx
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.graph import rounding
from tests.random_graphs import KINDS, build


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", [rounding.FLOAT32, rounding.FLOAT64], ids=["float32", "float64"])
def test_ptxas_accepts_the_gpu_kernel_and_keeps_it_in_registers(kind, precision, tmp_path):
    if shutil.which("ptxas") is None:
        pytest.skip("NVIDIA's ptxas is not installed")
    graph, _ = build(kind, 0, [4] * 7, [8, 5], 3, ("tanh", ()), members=16)
    specification = specify(graph, np.zeros(7), np.ones(7), precision)
    dialect = ptx.dialect(precision.bits, specification.graph)
    module, _ = kernel.build(specification, dialect, listed=precision.bits == 64)
    (tmp_path / "kernel.ptx").write_text(ptx.assemble(module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report
