"""The margins rest on each function's stated error, so measure it."""

import numpy as np
import pytest
import torch
from llvmlite import ir
from torch import nn

from edcap_dist.engines.compiled.program import Program
from edcap_dist.engines.compiled.vectors import Vector
from edcap_dist.graph import rounding
from edcap_dist.graph.activations import ACTIVATIONS
from tests.engines.test_compiled import CPU, Narrow
from tests.random_graphs import build

ARGUMENTS = {"clip": (-0.4, 0.7), "leaky_relu": (-0.3,)}
ROWS = [(name, ARGUMENTS.get(name, ())) for name in ACTIVATIONS]


def compiled_values(device, bits, traced, x):
    dialect = device.dialect(bits, build("mlp", 0, [2], [], 2, ("relu", ()))[0])
    with Program.kernel("apply", dialect, [ir.VectorType(dialect.real, dialect.lanes)], 1) as (
        program,
        given,
        task,
    ):
        address = program.address(given[0], task)
        result = traced(Vector(program, program.builder.load(address, align=4)))
        program.builder.store(result.value, address, align=4)
    values = x.copy()
    device.compile(program.module)([values, len(x) // dialect.lanes])
    return values


@pytest.mark.parametrize(("name", "arguments"), ROWS)
@pytest.mark.parametrize("precision", [rounding.FLOAT32, rounding.FLOAT64], ids=["float32", "float64"])
@pytest.mark.parametrize("device", [CPU, Narrow()], ids=["native", "narrow"])
def test_a_function_errs_by_no_more_than_it_states(name, arguments, precision, device):
    random, function = np.random.default_rng(0), ACTIVATIONS[name]
    scales = np.repeat([1e-3, 1, 4, 20, 200, 1e6], 1 << 16)
    x = (random.normal(size=len(scales)) * scales).astype(f"float{precision.bits}")
    values = compiled_values(device, precision.bits, lambda v: function.traced(v, *arguments), x)
    exact = function.exact(x.astype(np.float64), *arguments)
    assert (abs(values - exact) / np.maximum(1, abs(exact))).max() <= function.roundoffs * precision.roundoff


@pytest.mark.parametrize(("name", "arguments"), ROWS)
def test_the_stated_slope_bend_and_lowest_point_are_true(name, arguments):
    function, step = ACTIVATIONS[name], 2.0**-11
    x = np.arange(-30, 30, step)
    values = function.exact(x, *arguments)
    slopes = np.diff(values) / step
    assert 0.99 * function.steepest(*arguments) <= abs(slopes).max() <= function.steepest(*arguments) + 1e-10

    smooth = np.all([abs(x[1:-1] - kink) > step for kink in (99, *function.kinks(*arguments))], axis=0)
    bend = abs(np.diff(slopes) / step)[smooth].max()
    assert 0.99 * function.bend(*arguments) <= bend <= function.bend(*arguments) + 1e-7

    if function.lowest_at is None:
        assert (slopes >= -1e-10).all() or (slopes <= 1e-10).all()
    else:
        assert (slopes[x[1:] < function.lowest_at] <= 1e-10).all()
        assert (slopes[x[:-1] > function.lowest_at] >= -1e-10).all()
        nearby = function.exact(function.lowest_at + np.array([-1e-7, 0, 1e-7]), *arguments)
        assert nearby.argmin() == 1


@pytest.mark.parametrize("name", ["softplus", "softsign", "erf", "gelu", "gelu_tanh", "mish", "hardswish"])
def test_a_function_is_the_one_that_torch_gives_its_name(name):
    known = {"erf": torch.erf, "gelu_tanh": nn.GELU("tanh"), "softplus": nn.Softplus(threshold=100)}
    x = np.linspace(-50, 50, 10_001)
    expected = (known.get(name) or getattr(nn.functional, name))(torch.tensor(x))
    np.testing.assert_allclose(ACTIVATIONS[name].exact(x), expected, rtol=1e-15, atol=2e-15)
