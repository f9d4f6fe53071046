"""Scans that only a real GPU can run: of large grids, on Ray, and of modules that torch runs."""

import numpy as np
import pytest
import torch

import edcap_dist as ed
from benchmarks.paper_models import load_seeds_model
from tests import oracles
from tests import test_reference_models as reference_models
from tests.gpu.cases import needs_a_real_gpu
from tests.lowering import test_pytorch

pytestmark = [needs_a_real_gpu, pytest.mark.usefixtures("gpu")]


def test_a_pruned_scan_has_the_counts_of_a_dense_one(shared):
    case = load_seeds_model(shared / "seeds-models" / "seeds_enae_sigmoid.npz")
    pruned, dense = (ed.scan(case.model, grid=case.grid(48), device="cuda", prune=on) for on in (True, False))
    assert pruned.engine == "compiled and pruned (cuda)" and pruned.per_class.equals(dense.per_class)


@pytest.mark.parametrize("name", reference_models.NAMES)
def test_reference_models_have_the_labels_that_the_cpu_gives(shared, name, tmp_path):
    folder = shared / "seeds-models"
    report = reference_models.scan(folder, name, device="cuda", store=tmp_path / "cuda")
    reference_models.assert_is_reference(report, folder, name)
    reference_models.scan(folder, name, device="cpu", store=tmp_path / "cpu")
    assert report.engine == "compiled (cuda)"
    np.testing.assert_array_equal(
        oracles.stored_labels(tmp_path / "cuda"), oracles.stored_labels(tmp_path / "cpu")
    )


def test_actors_share_the_gpu(shared, cluster, tmp_path):
    folder = shared / "seeds-models"
    report = reference_models.scan(folder, "seeds_enae_sigmoid", cluster=cluster, store=tmp_path / "s")
    reference_models.assert_is_reference(report, folder, "seeds_enae_sigmoid")
    assert report.engine == "compiled (cuda)"


@pytest.mark.parametrize("on_ray", [False, True])
@pytest.mark.parametrize("given_on", ["cpu", "cuda"])
def test_a_module_that_does_not_lower_stays_on_the_gpu(on_ray, given_on, cluster, tmp_path):
    module = test_pytorch.BLACK_BOXES["sine"]().double()
    expected = test_pytorch.float64_scores(module).argmax(1)
    report, labels = test_pytorch.labels_of(
        module.to(given_on), tmp_path, cluster=cluster if on_ray else None
    )
    np.testing.assert_array_equal(labels, expected)
    assert report.engine == "black box (cuda)" and next(module.parameters()).device.type == given_on


def test_a_module_on_the_gpu_lowers():
    assert ed.scan(torch.nn.Linear(3, 3).cuda(), grid=test_pytorch.GRID).engine == "compiled (cuda)"
