"""The kernels for listed cells: forests as circuits, looked-up layers, and draws."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.forests import interpreter
from edcap_dist.engines.forests.circuit import circuit_of
from edcap_dist.engines.forests.indexing import fixed_point
from edcap_dist.engines.forests.instructions import Operation
from edcap_dist.engines.lists import BLOCK, CellList
from edcap_dist.engines.sampling import sheared, uniform
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.features import Features
from edcap_dist.graph.rounding import FLOAT64
from tests.engines.test_compiled import Unasked
from tests.random_forests import random_features, random_forest

SHAPES = [(1,), (300,), (7, 1, 9), (1000, 70, 5000, 2, 999, 64), (2,) * 40]
KEY = np.arange(4, dtype=np.int32)


def random_cells(rng, shape, count):
    return rng.integers(shape, size=(count, len(shape)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_circuit_gives_each_cell_its_sums(shape, device=HOST):
    rng = np.random.default_rng(len(shape))
    features, cells = random_features(rng, shape), random_cells(rng, shape, BLOCK + 77)
    forests = [
        random_forest(rng, features, depth=depth, boosted=depth % 2, whole=depth == 4, first=depth % 3)
        for depth in (0, 1, 4, 5, 8)
    ]
    points = [fixed_point(forest, coarse=number % 2) for number, forest in enumerate(forests)]
    found = interpreter.Interpreter(forests, points, features, device).sums(CellList.of(device, cells.T))
    for forest, point in zip(forests, points, strict=True):
        expected = forest.evaluate(features.at(cells)[:, -forest.source.width :])
        sums = device.to_host(found[forest])[:, : len(cells)].T / point.scale
        assert np.all(abs(sums - expected) <= point.error + forest.error) and point.error.max() < 0.01


@pytest.mark.parametrize(("depth", "symmetric"), [(3, False), (6, False), (5, True), (6, True)])
@pytest.mark.parametrize("boosted", [False, True])
def test_small_trees_are_looked_up(depth, symmetric, boosted, device=HOST):
    rng, shape = np.random.default_rng(depth), (40, 7, 300, 2)
    features, cells = random_features(rng, shape), random_cells(rng, shape, BLOCK + 5)
    # More trees for a unit than its tallies can hold.
    trees = 600 if depth == 3 else 9
    forest = random_forest(rng, features, trees, depth, width=2, boosted=boosted, symmetric=symmetric)
    point = fixed_point(forest, coarse=True)
    circuit = circuit_of([forest], [point], features, looks_up=True)
    comparisons = circuit_of([forest], [point], features, looks_up=False).rounds[:, Operation.SELECT].sum()
    assert len(circuit.tables) and (circuit.rounds[:, Operation.SELECT].sum() < comparisons) == symmetric
    found = interpreter.Interpreter([forest], [point], features, device).sums(CellList.of(device, cells.T))
    whole = replace(
        forest, values=np.rint(forest.values * point.scale), bias=np.rint(forest.bias * point.scale)
    )
    np.testing.assert_array_equal(
        device.to_host(found[forest])[:, : len(cells)].T, whole.evaluate(features.at(cells))
    )


def test_a_forest_may_read_another_forests_whole_sums(device=HOST):
    rng, shape = np.random.default_rng(0), (40, 7, 300, 2)
    features, cells = random_features(rng, shape), random_cells(rng, shape, 3000)
    inner = random_forest(rng, features, trees=4, whole=True, boosted=True, width=5)
    steps = [np.arange(-8, 8) / 2] * inner.width
    outer = random_forest(rng, Features.of([*features.values[2:], *steps]), trees=20)
    source = nodes.Concat((nodes.Slice(inner.source, 2, inner.source.width), inner))
    graph = nodes.Graph(replace(outer, source=source), 3)
    engine, expected = Unasked().engine(graph, features, device), reference.labels(graph, features.at(cells))
    labels, _, unsure = engine.label_list(CellList.of(device, cells.T))
    sure = np.delete(np.arange(len(cells)), device.to_host(unsure))
    np.testing.assert_array_equal(device.to_host(labels)[sure], expected[sure])
    assert graph.scores in engine.kernels.spec(KernelKind.LIST).tabled and len(sure) > 2950


@pytest.mark.parametrize("depth", [4, 8])
def test_the_second_pass_tells_sums_apart_that_differ_in_their_tenth_digit(depth):
    rng, shape = np.random.default_rng(depth), (40, 7, 300, 2)
    features, cells = random_features(rng, shape), random_cells(rng, shape, 2000)
    forest = random_forest(rng, features, depth=depth, width=1)
    values = forest.values + 1e-8 * rng.normal(size=(len(forest.values), 2))
    graph, labeller = nodes.Graph(replace(forest, values=values, bias=np.zeros(2)), 3), Unasked()
    engine, expected = labeller.engine(graph, features), reference.labels(graph, features.at(cells))
    assert len(engine.label_list(CellList.of(HOST, cells.T)).unsure) == len(cells)
    engine.kernels.kernel(KernelKind.LIST, len(shape), FLOAT64)
    labels = engine.settle_cells(cells)
    assert np.count_nonzero(labels != expected) == labeller.asked < 100 and set(expected) == {0, 1}


def one_hot_network(rng, shape, members, width):
    """The first three axes are numbers, and the others one-hot."""
    values = [[rng.normal(size=n)] if axis < 3 else list(np.eye(n)) for axis, n in enumerate(shape)]
    features = Features(
        tuple(a for a, own in enumerate(values) for _ in own), tuple(each for own in values for each in own)
    )
    x = nodes.Input(len(features.axes))

    def member():
        first = nodes.Affine(x, rng.normal(size=(x.width, width)), rng.normal(size=width))
        return nodes.Affine(nodes.Activation(first, "relu"), rng.normal(size=(width, 3)), rng.normal(size=3))

    return nodes.Graph(nodes.Sum(tuple(member() for _ in range(members))), 3), features


@pytest.mark.parametrize(("axes", "members", "width"), [(6, 1, 1), (9, 3, 70), (90, 1, 10)])
def test_the_first_pass_labels_nearly_all_cells_of_a_one_hot_network(axes, members, width, device=HOST):
    rng = np.random.default_rng(axes)
    shape = rng.integers(2, 9, axes).tolist()
    (graph, features), cells = one_hot_network(rng, shape, members, width), random_cells(rng, shape, 3001)
    engine, expected = Unasked().engine(graph, features, device), reference.labels(graph, features.at(cells))
    labels, counts, unsure = engine.label_list(CellList.of(device, cells.T))
    sure = np.delete(np.arange(len(cells)), device.to_host(unsure))
    np.testing.assert_array_equal(device.to_host(labels)[sure], expected[sure])
    assert counts.tolist() == np.bincount(expected[sure], minlength=4).tolist() and len(sure) > 2900
    assert engine.kernels.kernel(KernelKind.LIST, axes).precision.bits == 32


def drawn(device, shape, numbers):
    lists = uniform.uniform_lists(device, np.array(shape), KEY, numbers)
    return np.hstack([cells.on_host().copy() for cells in lists])


def test_a_draw_depends_on_its_number_alone(monkeypatch, device=HOST):
    shape = (5, 1_000_000, 1, 77)
    expected = drawn(HOST, shape, range(5 * BLOCK + 9))
    monkeypatch.setattr(device, "most_listed", 2 * BLOCK)
    np.testing.assert_array_equal(drawn(device, shape, range(BLOCK, 5 * BLOCK + 9)), expected[:, BLOCK:])
    far = drawn(device, shape, range(BLOCK << 32, (BLOCK << 32) + 100))
    assert np.mean(far[1] == expected[1, :100]) < 0.05


@pytest.mark.parametrize("lag", [0, 1, 16, BLOCK])
def test_draws_are_even_and_independent(lag):
    first, second = drawn(HOST, (31, 50), range(400_000))
    for one, other in [(first, second), (second, first), (first, first), (second, second)][: 4 if lag else 1]:
        assert (
            chisquare(np.unique(one[lag:] * 50 + other[: len(other) - lag], return_counts=True)[1]).pvalue
            > 1e-4
        )


@pytest.mark.skipif(shutil.which("ptxas") is None, reason="NVIDIA's ptxas is not installed")
@pytest.mark.parametrize(
    "build", [interpreter.build, uniform.build, sheared.build_draws, sheared.build_weights]
)
def test_ptxas_accepts_each_kernel(build, tmp_path):
    (tmp_path / "kernel.ptx").write_text(ptx.assemble(build(True).module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in said
