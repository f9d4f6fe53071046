"""Random classifiers of every shape that a kernel can have, and the check that an engine matches the reference."""

import threading
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

from edcap_dist.core.box import Box
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.pruning.engine import PruningEngine
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.features import Features
from edcap_dist.graph.rounding import FLOAT32, FLOAT64
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import graph_labeller
from tests.random_forests import random_forest

FUNCTIONS = [("relu", ()), ("tanh", ()), ("sigmoid", ()), ("elu", ()), ("silu", ()), ("leaky_relu", (-0.3,))]
FUNCTIONS += [("clip", (-0.4, 0.7))]
KINDS = [
    "mlp",
    "residual",
    "enae",
    "bits",
    "votes",
    "confident",
    "rbf",
    "quadratic",
    "forest",
    "turned forest",
]
SHARED_KINDS = ["shared rbf", "shared forest", "gate on scores"]
# Those that have no bounds.
VISITED_KINDS = ["neighbours", "weighted neighbours", "coupled", "layer norm"]


def network(random, x, widths, function, gain, coarse):
    """Coarse weights are small whole numbers, which make exact ties common."""
    for depth, width in enumerate(widths):
        x = nodes.Activation(x, *function) if depth else x
        weights, bias = (
            random.normal(size=(x.width, width)) * gain / np.sqrt(x.width),
            random.normal(size=width) / 2,
        )
        x = nodes.Affine(x, *((weights.round(), bias.round()) if coarse else (weights, bias)))
    return x


def build(
    kind, seed, shape, hidden, classes, function, members=3, gain=2.0, offset=0.0, coarse=False, uneven=False
):
    """A graph, and the centres on each of its axes."""
    random = np.random.default_rng(seed)
    centres = [offset + (np.arange(cells) + 0.5) / cells for cells in shape]
    if uneven:
        centres[0], centres[-1] = offset + (centres[0] - offset) ** 3, random.permutation(centres[-1])
    sample = offset + random.random((64, len(shape)))
    x = nodes.Rescale(nodes.Input(len(shape)), np.full(len(shape), offset + 0.5), np.full(len(shape), 2.0))

    def member(outputs, source=x):
        node = network(random, source, [*hidden, outputs], function, gain, coarse)
        # Centred outputs make every label occur.
        mean = reference.evaluate(sample, node)[0].mean(axis=0)
        return node if coarse else replace(node, bias=node.bias - mean)

    def or_reject(scores, limit):
        return nodes.Concat((*scores, nodes.Constant(np.array([limit]))))

    if kind == "gate on scores":
        # As `confidence` makes it: the gate needs every score, also those that cannot win.
        scores = nodes.Concat(tuple(member(1, member(30)) for _ in range(classes)))
        confident = nodes.Step(nodes.Rescale(nodes.Softmax(scores), np.full(classes, 0.5), np.ones(classes)))
        return nodes.Graph(
            scores, classes, nodes.Affine(confident, -np.ones((classes, 1)), np.array([0.5]))
        ), centres
    if kind.startswith("shared"):
        # Like members that all read one node, which has a single set of arrays.
        inner = kind.replace("shared forest", "turned forest").removeprefix("shared ")
        graph, _ = build(inner, seed, shape, hidden, classes, function, 2, gain, offset, coarse, uneven)
        return nodes.Graph(
            nodes.Sum(tuple(member(classes, graph.scores) for _ in range(9))), classes
        ), centres
    if kind == "mlp":
        return nodes.Graph(member(classes), classes), centres
    if kind in ("rbf", "neighbours", "weighted neighbours"):
        # Half the time behind a rotation, so that a distance is no sum over axes.
        z = x if seed % 2 else network(random, x, [len(shape)], function, 1.0, coarse)
        points = random.normal(size=(30 * members, len(shape)))
        distances = nodes.Distances(
            z, points.round() if coarse else points, 1 if seed % 3 == 0 and kind != "rbf" else 2
        )
        if kind == "rbf":
            scores = network(random, nodes.Decay(distances, gain), [classes], function, 9, False)
            return nodes.Graph(replace(scores, bias=scores.bias / 9), classes), centres
        owners = random.integers(classes, size=len(points))
        return nodes.Graph(
            nodes.Nearest(distances, 1 + seed % 7, owners, classes, kind != "neighbours"), classes
        ), centres
    if kind == "quadratic":
        first, second = member(classes), member(classes)
        return nodes.Graph(
            nodes.Sum((nodes.Product((first, first)), nodes.Product((first, second)))), classes
        ), centres
    if kind.endswith("forest"):
        source = x.source if kind == "forest" else member(3)
        values = centres if kind == "forest" else list(reference.evaluate(sample, source)[0].T)
        forest = random_forest(
            random, Features.of(values), members, 4, classes, seed % 2, coarse, 1 + seed % 3
        )
        return nodes.Graph(replace(forest, source=source), classes), centres
    if kind == "coupled":
        classes = min(classes, 5)
        pairs = nodes.Activation(
            nodes.Activation(member(classes * (classes - 1) // 2), "sigmoid"), "clip", (1e-7, 1 - 1e-7)
        )
        return nodes.Graph(or_reject([nodes.Coupling(pairs, classes)], 0.45), classes), centres
    if kind == "layer norm":
        return nodes.Graph(member(classes, nodes.Normalise(member(5), 1e-5)), classes), centres
    if kind == "residual":
        return nodes.Graph(
            member(classes, nodes.Concat((nodes.Sum((x, member(x.width))), x))), classes
        ), centres
    if kind == "confident":
        return nodes.Graph(or_reject([nodes.Softmax(member(classes))], 0.6), classes), centres
    if kind == "votes":
        votes = nodes.Sum(tuple(nodes.Vote(member(classes)) for _ in range(members)))
        return nodes.Graph(or_reject([votes], members // 2 - 0.5), classes), centres
    if kind == "bits":
        words = random.integers(2, size=(members, classes)).astype(float)
        agreement = nodes.Sum(tuple(nodes.Affine(nodes.Step(member(1)), 2 * w[None] - 1, -w) for w in words))
        return nodes.Graph(or_reject([agreement], -(members // 3) - 0.5), classes), centres
    errors = [nodes.Norm(nodes.Sum((member(x.width), x))) for _ in range(classes + 1)]
    limits = [np.median(values) + 1e-3 for values in reference.evaluate(sample, *errors)]
    scores = [
        nodes.Affine(e, np.array([[-1 / t]]), np.zeros(1))
        for e, t in zip(errors[1:], limits[1:], strict=True)
    ]
    gate = nodes.Affine(errors[0], np.array([[1 / limits[0]]]), -np.ones(1))
    return nodes.Graph(or_reject(scores, -1.0), classes, gate), centres


cases_of = partial(
    st.builds,
    build,
    seed=st.integers(0, 2**16),
    shape=st.lists(st.sampled_from([1, 2, 5, 8, 13]), min_size=1, max_size=4),
    hidden=st.lists(st.sampled_from([1, 3, 8, 19, 70]), max_size=2),
    classes=st.sampled_from([2, 3, 5, 17]),
    function=st.sampled_from(FUNCTIONS),
    members=st.sampled_from([2, 9]),
    gain=st.sampled_from([1.0, 3.0, 40.0]),
    offset=st.sampled_from([0.0, 1e9]),
    coarse=st.booleans(),
    uneven=st.booleans(),
)
cases = cases_of(kind=st.sampled_from(KINDS + SHARED_KINDS + VISITED_KINDS))


def engine_for(graph, centres, device):
    return CompiledEngine(
        graph,
        Features.of(centres),
        graph_labeller(graph, Feed(centres, list(range(len(centres))), None)),
        device,
    )


def assert_matches_reference(graph, centres, device, most_cells=None):
    points = np.stack(np.meshgrid(*centres, indexing="ij"), -1).reshape(-1, len(centres))
    expected, engine = reference.labels(graph, points), engine_for(graph, centres, device)
    for box, place in Box.whole([len(axis) for axis in centres]).slabs(most_cells or len(points)):
        kept = engine.label(box, keep_labels=True)
        np.testing.assert_array_equal(kept.labels, expected[place])
        counts = np.bincount(expected[place], minlength=graph.classes + 1)
        np.testing.assert_array_equal(kept.counts, counts)
        np.testing.assert_array_equal(engine.label(box, keep_labels=False).counts, counts)
    return expected


def assert_listed_cells_match(graph, centres, device):
    engine, cells = (
        engine_for(graph, centres, device),
        np.random.default_rng(0).integers([len(c) for c in centres], size=(999, len(centres))),
    )
    expected = reference.labels(graph, Features.of(centres).at(cells))
    for precision, label in ((FLOAT64, engine.settle_cells), (FLOAT32, engine.label_cells)):
        kernel = engine.kernels.kernel(KernelKind.LIST, len(centres), precision)
        before = kernel.costs.cells
        np.testing.assert_array_equal(label(cells), expected)
        assert kernel.costs.cells > before or kernel.precision is not precision


def assert_pruned_matches_reference(graph, centres, device, leaves):
    shape = [len(axis) for axis in centres]
    expected = reference.labels(graph, Features.of(centres).at(np.indices(shape).reshape(len(shape), -1).T))
    for leaf_cells in leaves:
        engine = PruningEngine(engine_for(graph, centres, device), len(shape), leaf_cells, threading.Event())
        for box, place in Box.whole(shape).slabs(max(1, len(expected) // 2)):
            kept, counts = (
                engine.label(box, keep_labels=True),
                np.bincount(expected[place], minlength=graph.classes + 1),
            )
            np.testing.assert_array_equal(kept.labels, expected[place])
            np.testing.assert_array_equal(
                [kept.counts, engine.label(box, keep_labels=False).counts], [counts, counts]
            )
    return expected
