"""Layers in 16-bit whole numbers give the reference's labels, and each arithmetic is used only while it pays."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edcap_dist.core.box import Box
from edcap_dist.engines.compiled import kernels
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.graph import nodes
from edcap_dist.graph.quantising import quantised
from tests.engines.test_compiled import CPU, narrow
from tests.random_graphs import assert_matches_reference, build, engine_for

needs_vnni = pytest.mark.skipif(not CPU.quantises, reason="this processor has no AVX-512 VNNI")


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([33, 128, 301]), st.sampled_from([0, 1, 1e6]), st.booleans())
def test_no_sum_overflows_and_the_error_is_within_its_bound_at_the_worst_corners(seed, inputs, offset, even):
    random = np.random.default_rng(seed)
    weights = random.normal(size=(inputs, 5)) * 10.0 ** random.integers(-4, 4, 5)
    low = offset * random.normal(size=inputs)
    high = low + (1 if even else random.random(inputs) ** 4 * random.integers(2, size=inputs))
    node = nodes.Affine(nodes.Input(inputs), np.sign(weights) if even else weights, random.normal(size=5))
    layer = quantised(node, low, high)
    runs, run, _ = layer.weights.shape
    residuals = (
        node.weights / layer.scales[:, None] - (layer.weights * layer.steps[:, None]).reshape(-1, 5)[:inputs]
    )
    x = np.vstack([np.where(signs.T > 0, high, low) for signs in (node.weights, -node.weights, residuals)])

    whole = np.rint(x * layer.scales - layer.offsets).astype(np.int64)
    by_run = np.pad(whole, ((0, 0), (0, runs * run - inputs))).reshape(-1, runs, run)
    sums = np.einsum("nri,rio->nro", by_run, layer.weights.astype(np.int64))
    assert abs(whole).max() < 2**15 and abs(sums).max() < 2**31 and abs(layer.offsets).max() < 2**21
    found = layer.bias + (sums * layer.steps).sum(axis=1)
    assert (abs(found - (x @ node.weights + node.bias)) <= layer.error).all()


@pytest.fixture
def always_quantised(monkeypatch):
    monkeypatch.setattr(kernels.KernelCosts, "invites_quantising", True)
    monkeypatch.setattr(kernels.KernelCosts, "beats", lambda *_: True)


@needs_vnni
@pytest.mark.parametrize(
    ("kind", "hidden", "function"),
    [("mlp", [301, 41], "relu"), ("mlp", [33, 50, 25], "gelu"), ("votes", [40, 24], "tanh")],
)
def test_quantised_layers_give_the_reference_label_at_every_cell(kind, hidden, function, always_quantised):
    graph, centres = build(kind, 1, [13, 20, 31], hidden, 5, (function, ()), gain=1.0)
    device = CPU
    assert len(set(assert_matches_reference(graph, centres, device))) > 2
    kernel = engine_for(graph, centres, device).kernels.kernel(KernelKind.TABLES, 3)
    assert kernel.quantised and 0 < kernel.costs.doubted < kernel.costs.cells / 2


@needs_vnni
def test_cells_closer_to_a_boundary_than_sixteen_bits_can_tell(always_quantised):
    graph, (line,) = build("mlp", 3, [5000], [64, 64], 5, ("tanh", ()))
    edge = np.flatnonzero(np.diff(assert_matches_reference(graph, [line], CPU)))[0]
    assert_matches_reference(graph, [np.r_[0, np.linspace(line[edge], line[edge + 1], 5000), 1]], CPU)


@needs_vnni
def test_quantising_starts_after_a_while_and_stops_if_it_doubts_too_much():
    graph, centres = build("mlp", 2, [9, 9], [40, 40], 3, ("tanh", ()))
    engine = engine_for(graph, centres, CPU)
    # The first launch comes with those of the kernel's first check, which are left out of the count.
    engine.label(Box.whole([9, 9]), keep_labels=False)
    engine.kernels.kernel(KernelKind.TABLES, 2).costs = kernels.KernelCosts()
    engine.label(Box.whole([9, 9]), keep_labels=False)
    plain = engine.kernels.kernel(KernelKind.TABLES, 2)
    assert not plain.quantised and plain.costs.cells == 81
    plain.costs.add(cells=10**6, doubted=100, seconds=1.0)
    trial = engine.kernels.kernel(KernelKind.TABLES, 2)
    trial.costs.add(cells=10**6, doubted=1000, seconds=0.5)
    assert trial.quantised and engine.kernels.kernel(KernelKind.TABLES, 2) is trial
    trial.costs.add(cells=10**6, doubted=500_000, seconds=0.5)
    assert engine.kernels.kernel(KernelKind.TABLES, 2) is plain
    assert not replace(plain.costs, doubted=50_000).invites_quantising


def test_float32_is_passed_over_for_ever_longer_while_it_fails():
    fallback, lengths = kernels.Float64Fallback(launch_cells=1000), []
    for _ in range(2):
        fallback.record(1000, 900, in_float64=False)
        lengths.append(0)
        while fallback.cells > 0:
            fallback.record(1000, 0, in_float64=True)
            lengths[-1] += 1
    assert lengths == [8, 64]
    fallback.record(1000, 100, in_float64=False)
    assert fallback.failures == 0
    fallback.record(1000, 900, in_float64=False)
    fallback.record(1000, 900, in_float64=True)
    assert fallback.cells == fallback.failures == 0


@pytest.mark.parametrize(
    ("kind", "hidden", "gain", "device"),
    [("mlp", [50] * 4, 2, CPU), ("mlp", [32, 64, 33], 400, CPU), ("votes", [33] * 3, 2, narrow())],
)
def test_deep_relu_layers_pass_over_the_units_that_are_off(kind, hidden, gain, device):
    """The short last axis keeps neighbours alike, as on a fine grid. The large gain needs float64."""
    graph, centres = build(kind, 4, [40, 40, 64], hidden, 5, ("relu", ()), gain=gain)
    centres[-1] = centres[-1] / 30
    assert len(set(assert_matches_reference(graph, [axis[::2] for axis in centres], device, 4000))) > 2


def test_a_relu_layer_may_be_off_altogether():
    x = nodes.Input(1)
    for bias in (0.0, 0.0, -1.0):
        x = nodes.Activation(nodes.Affine(x, np.full((x.width, 32), 1 / x.width), np.full(32, bias)), "relu")
    scores = nodes.Affine(x, np.eye(32)[:, -2:] * [0, 1], np.array([0.5, 0]))
    labels = assert_matches_reference(nodes.Graph(scores, 2), [np.linspace(-3, 3, 1000)], CPU)
    assert labels.sum() == 250
