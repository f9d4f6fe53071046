import re
import shutil
import subprocess

import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.compiled import labelling
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.pruning import painting, prover
from edcap_dist.engines.pruning.prover import sensitivities
from edcap_dist.graph.features import Features
from edcap_dist.graph.rounding import FLOAT32, FLOAT64
from edcap_dist.lowering.prepared import prepare
from tests.random_graphs import KINDS, VISITED_KINDS, build

pytestmark = pytest.mark.skipif(shutil.which("ptxas") is None, reason="NVIDIA's ptxas is not installed")
NETWORKS = ["mlp", "residual", "enae", "bits", "votes", "confident"]


def assembled(program, folder):
    """What ptxas says of the kernel."""
    (folder / "kernel.ptx").write_text(ptx.assemble(program.module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def spec_of(kind, precision, tables, hidden=(8, 5), listed=False):
    graph, centres = build(kind, 1, [4] * 7, hidden, 3, ("tanh", ()), members=16, uneven=kind == "mlp")
    features = Features.of(centres)
    found = specify(graph, features, precision, tables, listed=listed)
    return found or specify(graph, features, FLOAT64, tables, listed=listed)


@pytest.mark.parametrize(
    ("kind", "form"),
    [(kind, form) for kind in KINDS + VISITED_KINDS for form in (KernelKind.TABLES, KernelKind.LIST)]
    + [("enae", KernelKind.BOXES), ("rbf", KernelKind.BOXES)],
)
def test_ptxas_accepts_each_labelling_kernel(kind, form, tmp_path):
    listed = form is KernelKind.LIST
    spec = spec_of(kind, FLOAT64 if listed else FLOAT32, form is KernelKind.TABLES, listed=listed)
    config = ptx.config(spec.precision.bits, spec.graph)
    report = assembled(labelling.build(spec, config, form, 7)[0], tmp_path)
    assert " 0 bytes spill stores" in report or kind not in NETWORKS


@pytest.mark.parametrize(("hidden", "most_bytes"), [((200, 200), 1 << 12), ((40, 4000, 40), 1 << 15)])
def test_a_wide_network_leaves_each_thread_a_small_stack(hidden, most_bytes, tmp_path):
    spec = spec_of("mlp", FLOAT32, tables=True, hidden=hidden)
    config = ptx.config(spec.precision.bits, spec.graph)
    report = assembled(labelling.build(spec, config, KernelKind.TABLES, 7)[0], tmp_path)
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= most_bytes * config.bits // 32


@pytest.mark.parametrize(("capability", "target"), [((6, 1), "sm_61"), ((7, 0), "sm_70"), ((12, 0), "sm_75")])
def test_no_kernel_is_written_for_a_newer_card_than_the_one_at_hand(capability, target):
    assert f".target {target}" in ptx.assemble(painting.build(True, 2, 1, False).module, capability)


@pytest.mark.parametrize("kind", ["mlp", "enae", "votes", "confident", "rbf", "forest"])
def test_ptxas_accepts_each_branching_kernel(kind, tmp_path):
    spec = spec_of(kind, FLOAT32, tables=False, hidden=(4,))
    program, _ = prover.build(spec, ptx.bounds_config(32), 7, sensitivities(spec))
    assert "branch" in assembled(program, tmp_path)


@pytest.mark.parametrize("copying", [False, True])
def test_ptxas_accepts_the_painting_kernel(copying, tmp_path):
    assert " 0 bytes spill stores" in assembled(painting.build(True, 7, 1, copying), tmp_path)


@pytest.mark.parametrize("gate", ["gaussian", "autoencoder", "svm"])
def test_ptxas_accepts_the_kernels_of_a_guard(gate, tmp_path):
    X, y = load_iris(return_X_y=True)
    guard = ed.Guard(RidgeClassifier(), gate=gate).fit(X, y)
    lowered = prepare(guard, ed.Grid.from_data(X, 7), None, y, ScanOptions())[0].lowered
    for form in KernelKind:
        tables = form is KernelKind.TABLES
        spec = specify(lowered.graph, lowered.features, FLOAT32, tables, listed=form is KernelKind.LIST)
        config = ptx.config(32, spec.graph)
        assert "label" in assembled(labelling.build(spec, config, form, 4)[0], tmp_path)
