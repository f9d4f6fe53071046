import numpy as np
import pytest
import torch
from hypothesis import given, settings

import edcap_dist as ed
from benchmarks.paper_models import load_seeds_model
from edcap_dist.engines.compiled.engine import device_named
from tests import oracles
from tests import test_reference_models as reference_models
from tests.engines import test_compiled
from tests.lowering import test_pytorch
from tests.random_graphs import (
    FUNCTIONS,
    KINDS,
    VISITED_KINDS,
    assert_listed_cells_match,
    assert_matches_reference,
    assert_pruned_matches_reference,
    build,
    cases,
)


@pytest.fixture
def gpu():
    return device_named("cuda:0")


@settings(max_examples=20)
@given(case=cases)
def test_kernel_gives_the_reference_label_at_every_cell(gpu, case):
    assert_matches_reference(*case, gpu)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function[0])
def test_cells_closer_to_a_boundary_than_float32_can_tell(gpu, function):
    test_compiled.test_cells_closer_to_a_boundary_than_float32_can_tell(function, gpu)


@pytest.mark.parametrize("kind", KINDS + VISITED_KINDS)
def test_each_kind_in_each_form(gpu, kind):
    graph, centres = build(kind, 5, [40, 30, 50], [70], 3, ("relu", ()), uneven=True)
    assert_matches_reference(graph, centres, gpu)
    assert_listed_cells_match(graph, centres, gpu)


@pytest.mark.parametrize("kind", KINDS)
def test_pruning_gives_the_reference_label_at_every_cell(gpu, kind):
    assert_pruned_matches_reference(
        *build(kind, 5, [300, 400], [8], 3, ("tanh", ())), gpu, leaves=(16, 10_000)
    )


def test_a_pruned_scan_has_the_counts_of_a_dense_one(shared):
    case = load_seeds_model(shared / "seeds-models" / "seeds_enae_sigmoid.npz")
    pruned, dense = (ed.scan(case.model, grid=case.grid(48), device="cuda", prune=on) for on in (True, False))
    assert pruned.engine == "compiled and pruned (cuda)" and pruned.per_class.equals(dense.per_class)


def test_more_near_ties_than_the_list_holds(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "most_unsure", 100)
    assert_matches_reference(*build("mlp", 0, [8, 13, 13], [], 5, ("relu", ()), gain=1.0, coarse=True), gpu)


def test_more_than_255_classes(gpu, monkeypatch):
    monkeypatch.setattr(test_compiled, "CPU", gpu)
    test_compiled.test_more_than_255_classes()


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
