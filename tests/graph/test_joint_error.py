import numpy as np
import pytest

from edcap_dist.graph import nodes, reference, rounding


@pytest.mark.parametrize("residual", [False, True])
def test_an_error_carried_through_many_layers_is_bounded_and_closely(residual):
    """Rotations keep an error's length, and the last weights are set to gather all of it in one unit."""
    random, width, blur = np.random.default_rng(0), 40, np.full(40, 1e-3)
    x = nodes.Input(width)
    for _ in range(6):
        turned = nodes.Affine(x, 2 * np.linalg.qr(random.normal(size=(width, width)))[0], np.zeros(width))
        x = nodes.Activation(nodes.Rescale(turned, np.zeros(width), np.full(width, 0.75)), "leaky_relu", (1,))
        x = nodes.Sum((x, x)) if residual else x
    moved = reference.evaluate(blur[None], x)[0][0]
    score = nodes.Affine(x, moved[:, None], np.zeros(1))
    arithmetic = rounding.KernelArithmetic(input_error=blur, tabled=frozenset(), painting_errors={})
    bounds = rounding.bounds(
        nodes.Graph(score, 1), -np.ones(width), np.ones(width), rounding.FLOAT64, arithmetic
    )
    assert moved @ moved <= bounds[score].error[0] <= 1.001 * moved @ moved
