import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from edcap_dist.core.box import Box
from edcap_dist.engines.pruning.engine import PruningEngine, can_prune
from edcap_dist.engines.pruning.survey import Survey
from edcap_dist.graph import nodes, reference
from tests.engines.test_compiled import CPU, TANH, narrow
from tests.random_graphs import (
    KINDS,
    VISITED_KINDS,
    assert_pruned_matches_reference,
    build,
    cases_of,
    engine_for,
)

SHAPES = st.lists(st.sampled_from([1, 3, 12, 29]), min_size=1, max_size=3)


@settings(max_examples=25)
@given(cases_of(kind=st.sampled_from(KINDS), shape=SHAPES), st.sampled_from([CPU, CPU, narrow()]))
def test_pruning_gives_the_reference_label_at_every_cell(case, device):
    assume(can_prune(engine_for(*case, device), len(case[1])))
    assert_pruned_matches_reference(*case, device, leaves=(1, 40))


@pytest.mark.parametrize("kind", KINDS)
def test_bounds_prove_most_of_a_fine_grid_with_every_label(kind):
    graph, centres = build(kind, 5, [300, 400], [8], 3, TANH, uneven=kind in ("forest", "mlp"))
    centres[-1].sort()
    labels = assert_pruned_matches_reference(graph, centres, CPU, leaves=(16, 10_000))
    engine, proved = PruningEngine(engine_for(graph, centres, CPU), 2, 16, threading.Event()), 0
    pending = [np.array([[0], [0], [300], [400], [0]], np.int32)]
    while pending[-1].size:
        branching = engine.prover.branch(pending.pop(), 16)
        proved, pending = proved + branching.counts, [branching.children]
    counts = np.bincount(labels, minlength=4)
    assert proved.sum() > 0.7 * counts.sum() and (proved[counts > 5000] > 0).all() and (counts > 0).sum() > 1


@pytest.mark.parametrize("kind", VISITED_KINDS)
def test_a_graph_without_bounds_is_visited(kind):
    assert not can_prune(engine_for(*build(kind, 0, [5, 5], [3], 3, TANH), CPU), 2)


def step_at(cut, axes):
    """Class 1 where the first feature is above the cut."""
    return nodes.Graph(nodes.Affine(nodes.Input(axes), np.eye(axes, 2, 1), np.array([cut, 0.0])), 2)


def test_counts_near_64_bits_are_exact():
    centres = [np.arange(1000.0)] * 6 + [np.arange(4.0)]
    engine = PruningEngine(engine_for(step_at(332.5, 7), centres, CPU), 7, 64, threading.Event())
    counts = engine.label(Box.whole([1000] * 6 + [4]), keep_labels=False).counts
    assert counts.tolist() == [333 * 4 * 10**15, 667 * 4 * 10**15, 0]


def test_a_box_that_bounds_cannot_help_stops_when_asked():
    stopped, centres = threading.Event(), [np.zeros(1), *[np.arange(1000.0)] * 5]
    engine = PruningEngine(engine_for(step_at(0.0, 6), centres, CPU), 6, 64, stopped)
    threading.Timer(0.1, stopped.set).start()
    with pytest.raises(CancelledError):
        engine.label(Box.whole([1] + [1000] * 5), keep_labels=False)


def test_a_forecast_finds_where_the_work_lies(device=CPU):
    graph, centres = build("mlp", 5, [2000] * 3, [8], 3, TANH)
    dense, whole = engine_for(graph, centres, device), Box.whole([2000] * 3)
    forecast = Survey(dense, whole, 1e6, threading.Event()).best()
    scores = np.sort(reference.evaluate(dense.kernels.features.at(forecast.samples), graph.scores)[0], axis=1)
    assert (
        np.median(scores[:, -1] - scores[:, -2]) < 0.05
        and len(np.unique(forecast.samples // 200, axis=0)) > 10
    )
