import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn import functional

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.folding import fold
from tests.random_graphs import FUNCTIONS, build, cases

TORCH = {"clip": torch.clamp, "tanh": torch.tanh, "sigmoid": torch.sigmoid}


def hull_and_points(centres):
    low, high = np.array([axis.min() for axis in centres]), np.array([axis.max() for axis in centres])
    return (
        low,
        high,
        np.clip(low + np.random.default_rng(0).random((200, len(low))) * (high - low), low, high),
    )


@pytest.mark.parametrize(("name", "arguments"), FUNCTIONS)
def test_activations_match_torch_and_their_stated_slope(name, arguments):
    x = np.linspace(-30, 30, 60_001)
    values = ACTIVATIONS[name].exact(x, *arguments)
    expected = (TORCH.get(name) or getattr(functional, name))(torch.tensor(x), *arguments)
    np.testing.assert_allclose(values, expected, rtol=1e-13, atol=1e-15)
    assert abs(np.diff(values) / np.diff(x)).max() <= ACTIVATIONS[name].steepest(*arguments) * (1 + 1e-9)


@given(cases)
def test_bounds_hold_every_value(case):
    graph, centres = case
    low, high, points = hull_and_points(centres)
    bounds = rounding.bounds(graph, low, high, rounding.FLOAT64)
    for node, values in zip(graph.nodes, reference.evaluate(points, *graph.nodes), strict=True):
        bound = bounds[node]
        assert np.all((bound.low - 2 * bound.error <= values) & (values <= bound.high + 2 * bound.error))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function[0])
@pytest.mark.parametrize("kind", ["residual", "enae", "confident"])
def test_folding_keeps_the_scores(kind, function):
    graph, centres = build(kind, 5, [9] * 3, [6, 2], 3, function, offset=1e9)
    low, _, points = hull_and_points(centres)
    folded, _ = fold(graph, low, paint=False)
    np.testing.assert_allclose(
        reference.evaluate(points - low, folded.scores), reference.evaluate(points, graph.scores), atol=1e-11
    )


def test_a_row_scores_the_same_in_any_batch():
    graph, centres = build("enae", 0, [9] * 7, [20, 9], 3, ("tanh", ()))
    points = hull_and_points(centres)[2]
    one_by_one = [reference.evaluate(point[None], graph.scores)[0][0] for point in points]
    np.testing.assert_array_equal(one_by_one, reference.evaluate(points, graph.scores)[0])


def test_fingerprint_follows_the_parameters():
    first, same, other = (build("bits", seed, [3], [4], 3, ("relu", ()))[0] for seed in (0, 0, 1))
    assert first.fingerprint == same.fingerprint != other.fingerprint


def test_nan_scores_are_an_error():
    graph = nodes.Graph(nodes.Affine(nodes.Input(1), np.array([[1.0, np.nan]]), np.zeros(2)), 2)
    with pytest.raises(InputError, match="NaN"):
        reference.labels(graph, np.ones((1, 1)))
