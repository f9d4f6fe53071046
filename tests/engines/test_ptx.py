import shutil
import subprocess

import pytest

from edcap_dist.engines.compiled import kernel, ptx
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.graph import rounding
from edcap_dist.graph.features import Features
from tests.random_graphs import KINDS, build


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", [rounding.FLOAT32, rounding.FLOAT64], ids=["float32", "float64"])
def test_ptxas_accepts_the_gpu_kernel_and_keeps_it_in_registers(kind, precision, tmp_path):
    if shutil.which("ptxas") is None:
        pytest.skip("NVIDIA's ptxas is not installed")
    graph, centres = build(kind, 0, [4] * 7, [8, 5], 3, ("tanh", ()), members=16)
    specification = specify(graph, Features.of(centres), precision, tables=precision.bits == 32)
    dialect = ptx.dialect(precision.bits, specification.graph)
    program, _ = kernel.build(
        specification, dialect, kernel.Form.LIST if precision.bits == 64 else kernel.Form.TABLES, 7
    )
    (tmp_path / "kernel.ptx").write_text(ptx.assemble(program.module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report
