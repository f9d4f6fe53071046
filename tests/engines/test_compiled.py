from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edcap_dist.core.box import Box
from edcap_dist.engines.compiled import engine as compiled
from edcap_dist.engines.compiled.engine import CompiledEngine, device_named
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.compiled.verifier import Verifier
from edcap_dist.engines.devices import cpu
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.features import Features
from edcap_dist.graph.rounding import FLOAT64
from tests.random_graphs import (
    FUNCTIONS,
    KINDS,
    assert_listed_cells_match,
    assert_matches_reference,
    build,
    cases,
)

CPU = device_named("cpu")
TANH = ("tanh", ())


def narrow():
    """This processor without its widest vectors, as most laptops are."""
    return cpu.Cpu(cpu.this_processor(avx512=False))


class Unasked:
    """Settles an engine's near ties: it counts the cells that reach it, and rejects them."""

    classes, batch_cells, asked = 3, 1000, 0

    def engine(self, graph, features, device=CPU):
        """Its kernels are checked against the true reference."""
        truth = SimpleNamespace(label_cells=lambda cells: reference.labels(graph, features.at(cells)))
        engine = CompiledEngine(graph, features, self, device)
        engine.verifier = Verifier(engine.kernels, truth, None)
        return engine

    def label_cells(self, indices):
        self.asked += len(indices)
        return np.full(len(indices), self.classes)


@settings(max_examples=90)
@given(cases, st.sampled_from([None, 700]))
def test_kernel_gives_the_reference_label_at_every_cell(case, most_cells):
    assert_matches_reference(*case, CPU, most_cells)


@given(cases, st.just(narrow()))
def test_narrower_vectors_give_the_same_labels(case, device):
    assert_matches_reference(*case, device)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function[0])
@pytest.mark.parametrize("device", [CPU, narrow()], ids=["native", "narrow"])
def test_cells_closer_to_a_boundary_than_float32_can_tell(function, device):
    """Zooms in on a point where the label changes, while the far ends keep the margins those of the whole box."""
    graph, (line,) = build("mlp", 3, [1000], [8, 8], 5, function, gain=3.0)
    labels = assert_matches_reference(graph, [line], device)
    for _ in range(3):
        edge = np.flatnonzero(np.diff(labels))[0]
        line = np.array([0, *np.linspace(line[edge], line[edge + 1], 1000), 1])
        labels = assert_matches_reference(graph, [line], device)[1:-1]
        line = line[1:-1]
    assert len(set(labels)) == 2 and line[-1] - line[0] < 2e-9


@settings(max_examples=15)
@given(cases)
def test_listed_cells_get_the_reference_label(case):
    assert_listed_cells_match(*case, CPU)


@pytest.mark.parametrize("kind", ["rbf", "neighbours", "forest", "mlp"])
def test_axes_with_several_features_or_none(kind):
    graph, (first, second, third) = build(kind, 1, [9, 9, 31], [70], 3, ("relu", ()))
    features = Features((2, 2, 0), (first, second[::-1] ** 2, third))
    cells = np.indices((31, 4, 9)).reshape(3, -1).T
    engine = Unasked().engine(graph, features)
    labels = engine.label(Box.whole((31, 4, 9)), keep_labels=True).labels
    sure = labels != Unasked.classes
    np.testing.assert_array_equal(labels[sure], reference.labels(graph, features.at(cells))[sure])
    assert sure.mean() > 0.9 and len(set(labels[sure])) > 1


def test_a_reference_that_is_slow_to_call_soon_gives_way_to_a_kernel(monkeypatch):
    monkeypatch.setitem(compiled._SECONDS_OF_COMPILING, "cpu", 0.0)
    graph, centres = build("mlp", 7, [9, 9], [4], 3, TANH)
    engine = (labeller := Unasked()).engine(graph, Features.of(centres))
    for _ in range(3):
        engine.label_cells(np.array([[1, 2], [3, 4]]))
    assert labeller.asked == 2


def test_repeated_rows_do_not_put_their_neighbours_in_doubt():
    random = np.random.default_rng(0)
    points, owners = np.repeat(random.random((40, 2)), 3, axis=0), np.repeat(random.integers(3, size=40), 3)
    graph = nodes.Graph(nodes.Nearest(nodes.Distances(nodes.Input(2), points), 5, owners, 3), 3)
    centres = [np.linspace(0, 1, 90)] * 2
    expected, labeller = assert_matches_reference(graph, centres, CPU), Unasked()
    labeller.engine(graph, Features.of(centres)).label(Box.whole((90, 90)), keep_labels=False)
    assert labeller.asked < 20 and len(set(expected)) == 3


def test_doubt_about_a_node_that_the_gate_shares_with_the_scores_is_not_lost():
    """The step's input is 0 but for rounding, so no kernel may say whether the gate rejects."""
    step = nodes.Step(nodes.Affine(nodes.Input(2), np.array([[0.1], [-0.1]]), np.zeros(1)))
    scores = nodes.Affine(step, np.array([[1.0, 0.0, 0.0]]), np.array([1.0, 0.0, 0.0]))
    graph = nodes.Graph(scores, 3, gate=nodes.Affine(step, -np.ones((1, 1)), np.array([0.5])))
    engine = (labeller := Unasked()).engine(graph, Features.of([np.linspace(0, 1, 200)] * 2))
    engine.kernels.kernel(KernelKind.LIST, 2, FLOAT64)
    engine.label_cells(np.repeat(np.arange(200), 2).reshape(-1, 2))
    assert labeller.asked == 200


def test_a_model_whose_scores_always_tie_gives_its_first_class(device=CPU):
    same = nodes.Affine(nodes.Input(2), np.array([[0.1, 0.1, 0.1], [0.7, 0.7, 0.7]]), np.zeros(3))
    centres = [np.linspace(0, 1, 40), np.linspace(0, 1, 50)]
    assert set(assert_matches_reference(nodes.Graph(same, 3), centres, device)) == {0}


def test_values_too_large_for_float32_use_float64_alone():
    scores = nodes.Affine(nodes.Input(2), np.array([[1e60, 0], [0, 1e60]]), np.zeros(2))
    labels = assert_matches_reference(
        nodes.Graph(scores, 2), [np.linspace(0, 1, 30), np.linspace(0, 1, 31)], CPU
    )
    assert set(labels) == {0, 1}


def test_members_whose_layers_are_mostly_zeros(device=CPU):
    random, x = np.random.default_rng(0), nodes.Input(2)

    def member():
        hidden = nodes.Activation(
            nodes.Affine(x, random.normal(size=(2, 300)), random.normal(size=300)), *TANH
        )
        weights = random.normal(size=(300, 5)) * (random.random((300, 5)) < [0.03, 0.01, 0.02, 0, 0.04])
        return nodes.Affine(hidden, weights, random.normal(size=5))

    graph, centres = nodes.Graph(nodes.Sum((member(), member(), member())), 5), [np.linspace(-9, 9, 50)] * 2
    assert len(set(assert_matches_reference(graph, centres, device))) > 2
    assert_listed_cells_match(graph, centres, device)


def test_more_than_255_classes():
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    scores = nodes.Affine(nodes.Input(2), np.array([np.cos(angles), np.sin(angles)]), np.zeros(300))
    labels = assert_matches_reference(nodes.Graph(scores, 300), [np.linspace(-1, 1, 200)] * 2, CPU)
    assert len(set(labels)) == 300


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "forest"])
def test_the_kernels_settle_nearly_every_cell_themselves(kind):
    graph, centres = build(kind, 1, [20] * 4, [8], 3, TANH, members=8)
    labeller = Unasked()
    engine = labeller.engine(graph, Features.of(centres))
    engine.kernels.kernel(KernelKind.LIST, 4, FLOAT64)
    engine.label(Box.whole([20] * 4), keep_labels=False)
    assert labeller.asked <= 64
