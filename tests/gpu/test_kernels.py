"""Each kernel on random graphs, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from edcap_dist.graph import nodes
from tests.engines import test_compiled, test_forests, test_pruning
from tests.engines.test_compiled import TANH
from tests.gpu.cases import few_on_the_emulator
from tests.random_graphs import (
    FUNCTIONS,
    KINDS,
    SHARED_KINDS,
    VISITED_KINDS,
    assert_listed_cells_match,
    assert_matches_reference,
    assert_pruned_matches_reference,
    build,
    cases,
)


@pytest.fixture
def cramped_gpu(gpu):
    """Its limits are so low that a small grid takes several batches, and each thread several cells."""
    gpu.most_unsure, gpu.most_table_entries, gpu.most_boxes = 100, 20_000, 300
    gpu.segment = lambda config, units, cells: 6
    return gpu


@settings(max_examples=40 if torch.cuda.is_available() else 10)
@given(case=cases)
def test_kernels_give_the_reference_label_at_every_cell(cramped_gpu, case):
    assert_matches_reference(*case, cramped_gpu)
    assert "tables" in cramped_gpu.launched


@pytest.mark.parametrize("kind", KINDS + SHARED_KINDS + VISITED_KINDS)
def test_each_kind_in_tables_and_in_a_list(gpu, kind):
    graph, centres = build(kind, 5, [14, 11, 17], [70], 3, ("relu", ()), uneven=True)
    assert len(set(assert_matches_reference(graph, centres, gpu))) > 1
    assert_listed_cells_match(graph, centres, gpu)
    assert {"tables", "list 64"} <= gpu.launched and ("sweep_rows" in gpu.launched) == (kind == "forest")


@pytest.mark.parametrize("kind", KINDS + SHARED_KINDS)
def test_each_kind_pruned(cramped_gpu, kind):
    graph, centres = build(kind, 5, [90, 110], [4], 3, TANH, members=2)
    assert len(set(assert_pruned_matches_reference(graph, centres, cramped_gpu, leaves=[16]))) > 1
    assert {"branch 32", "boxes 32", "paint"} <= cramped_gpu.launched


@pytest.mark.parametrize("kind", ["mlp", "enae", "forest"])
def test_scores_too_large_for_float32_take_every_form_in_float64(gpu, kind):
    graph, centres = build(kind, 5, [150, 200], [4], 3, TANH)
    width = graph.scores.width
    graph = replace(graph, scores=nodes.Affine(graph.scores, 1e60 * np.eye(width), np.zeros(width)))
    assert len(set(assert_pruned_matches_reference(graph, centres, gpu, leaves=(16, 10_000)))) > 1
    assert {"branch 64", "boxes 64", "tables 64"} <= gpu.launched


@pytest.mark.parametrize("hidden", [(200, 200), (40, 2100, 40)], ids=str)
def test_a_wide_network(gpu, hidden):
    graph, centres = build("mlp", 1, [13, 17], hidden, 3, ("relu", ()))
    assert len(set(assert_matches_reference(graph, centres, gpu))) > 1 and "tables 32" in gpu.launched


@pytest.mark.parametrize("function", few_on_the_emulator(dict(FUNCTIONS), "tanh", "elu"))
def test_cells_closer_to_a_boundary_than_float32_can_tell(gpu, function):
    function = function, dict(FUNCTIONS)[function]
    test_compiled.test_cells_closer_to_a_boundary_than_float32_can_tell(function, gpu)
    assert "tables 32" in gpu.launched


def test_more_near_ties_than_the_list_holds(cramped_gpu):
    graph, centres = build("mlp", 0, [8, 13, 13], [], 5, ("relu", ()), gain=1.0, coarse=True)
    assert_matches_reference(graph, centres, cramped_gpu)
    test_compiled.test_a_model_whose_scores_always_tie_gives_its_first_class(cramped_gpu)
    assert "tables 32" in cramped_gpu.launched


def test_a_gpu_that_is_short_of_memory_takes_smaller_batches(cramped_gpu):
    cramped_gpu.most_cells = 1 << 12
    cramped_gpu.fit_to(1 / 8)
    assert (cramped_gpu.most_cells, cramped_gpu.most_table_entries) == (512, 2500)
    assert_matches_reference(*build("forest", 1, [30, 40, 9], [], 3, TANH), cramped_gpu)
    assert "sweep_rows" in cramped_gpu.launched


def test_members_whose_layers_are_mostly_zeros(gpu):
    test_compiled.test_members_whose_layers_are_mostly_zeros(gpu)
    assert {"tables 32", "list 64"} <= gpu.launched


@pytest.mark.parametrize("shape", test_forests.SHAPES, ids=str)
def test_a_forest_is_painted_in_every_layout(gpu, shape, monkeypatch):
    test_forests.test_painting_gives_each_cell_its_sums_in_every_layout(shape, monkeypatch, gpu)
    assert gpu.launched == {"sweep_rows"}


def test_a_forecast_finds_where_the_work_lies(gpu):
    gpu.most_boxes = 4096
    test_pruning.test_a_forecast_finds_where_the_work_lies(gpu)
    assert "branch 32" in gpu.launched
