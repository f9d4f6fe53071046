"""Kernels for processors that this one may not be: aarch64 ones are run by an emulator, and AVX-512 ones compiled."""

import numpy as np
import pytest

from edcap_dist.engines.compiled import labelling
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.engines.devices import cpu
from edcap_dist.engines.devices.base import optimised
from edcap_dist.engines.forests import interpreter
from edcap_dist.engines.lists import CellList
from edcap_dist.engines.sampling import sheared, uniform
from edcap_dist.estimation.proposals import Mixture
from edcap_dist.graph.rounding import FLOAT32
from tests.engines import aarch64, test_lists
from tests.estimation.test_proposals import EVERY_CELL, PROPOSALS, SHAPE
from tests.random_graphs import assert_matches_reference, assert_pruned_matches_reference, build

FEATURES = "sse2 avx avx2 avx512f avx512dq avx512bw avx512vl"
AVX512 = cpu.Target("x86_64-unknown-linux-gnu", "skylake-avx512", dict.fromkeys(FEATURES.split(), True))


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not aarch64.IS_INSTALLED:
        pytest.skip("running aarch64 kernels needs Debian's qemu-user and binutils-aarch64-linux-gnu")
    return aarch64.EmulatedArm(tmp_path_factory.mktemp("aarch64"))


@pytest.mark.parametrize("kind", ["mlp", "rbf", "forest"])
def test_aarch64_labels_boxes_as_the_reference_does(kind, arm):
    assert_matches_reference(*build(kind, 1, [9, 8, 31], [8, 5], 3, ("tanh", ())), arm)
    assert "label_cells" in arm.launched


def test_aarch64_prunes_as_the_reference_labels(arm):
    assert_pruned_matches_reference(*build("mlp", 1, [30, 31], [4], 3, ("relu", ())), arm, leaves=[32])
    assert "branch" in arm.launched


def test_aarch64_labels_lists(arm):
    test_lists.test_a_circuit_gives_each_cell_its_sums((1000, 70, 5000, 2, 999, 64), arm)
    test_lists.test_small_trees_are_looked_up(6, symmetric=False, boosted=True, device=arm)
    test_lists.test_the_first_pass_labels_nearly_all_cells_of_a_one_hot_network(9, 3, 70, arm)
    assert "run_circuit" in arm.launched


def test_aarch64_draws_the_same_cells_with_the_same_weights(arm, monkeypatch):
    test_lists.test_a_draw_depends_on_its_number_alone(monkeypatch, arm)
    proposal, found = Mixture([(1, PROPOSALS["sheared fitted"]()), (2, PROPOSALS["flattened fitted"]())]), []
    for device in (cpu.HOST, arm):
        lists = proposal.lists(device, SHAPE, 3000, np.random.default_rng(0))
        drawn = np.hstack([cells.on_host().copy() for cells in lists])
        found.append((drawn, proposal.log_probability(CellList.of(device, EVERY_CELL))))
    np.testing.assert_array_equal(found[0][0], found[1][0])
    np.testing.assert_allclose(found[0][1], found[1][1], rtol=1e-14)
    assert {"draw_uniform", "draw_sheared", "weigh_sheared"} <= arm.launched


@pytest.mark.parametrize(
    ("target", "lookup", "register"), [(AVX512, "vpshufb", "zmm"), (aarch64.TARGET, "tbl", ".4s")]
)
def test_the_kernels_for_lists_compile_to_the_processors_own_vectors(target, lookup, register):
    device, machine = cpu.Cpu(target), target.machine()
    spec = specify(
        *test_lists.one_hot_network(np.random.default_rng(0), [5] * 9, 1, 16), FLOAT32, False, listed=True
    )
    programs = [
        interpreter.build(False, device.byte_lookup),
        labelling.build(spec, device.config(32, spec.graph), KernelKind.LIST, 9)[0],
        *(each(False) for each in (uniform.build, sheared.build_draws)),
    ]
    texts = [machine.emit_assembly(optimised(each.module, machine, fully=False)) for each in programs]
    assert lookup in texts[0] and all(register in text for text in texts)


def test_avx512_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(cpu.binding, "get_host_cpu_features", lambda: AVX512.features)
    assert cpu.Cpu().byte_lookup.width == 64
    monkeypatch.setenv("EDCAP_NO_AVX512", "1")
    assert cpu.Cpu().byte_lookup.width == 32
