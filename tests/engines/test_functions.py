"""The margins rest on each function's stated error, so measure it."""

import numpy as np
import pytest
import torch
from llvmlite import ir
from torch import nn

from edcap_dist.engines.codegen import vectors
from edcap_dist.engines.codegen.program import Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.devices import ptx
from edcap_dist.graph import rounding
from edcap_dist.graph.activations import ACTIVATIONS
from tests.engines.test_compiled import CPU, narrow
from tests.engines.test_ptx import assembled
from tests.engines.test_ptx import pytestmark as needs_ptxas
from tests.random_graphs import build

GRAPH = build("mlp", 0, [2], [], 2, ("relu", ()))[0]
ARGUMENTS = {"clip": (-0.4, 0.7), "leaky_relu": (-0.3,)}
ROWS = [(name, ARGUMENTS.get(name, ())) for name in ACTIVATIONS]


def applying(traced, config):
    vectors = ir.VectorType(config.real, config.lanes)
    with Program.kernel("apply", config, [vectors], 1) as (program, given, task):
        address = program.address(given[0], task)
        result = traced(Vector(program, program.builder.load(address, align=4)))
        program.builder.store(result.value, address, align=4)
    return program


def compiled_values(device, bits, traced, x):
    config, values = device.config(bits, GRAPH), x.copy()
    device.compile(applying(traced, config).module)([values, len(x) // config.lanes])
    return values


@pytest.mark.parametrize(("name", "arguments"), ROWS)
@pytest.mark.parametrize("precision", [rounding.FLOAT32, rounding.FLOAT64], ids=["float32", "float64"])
@pytest.mark.parametrize("device", [CPU, narrow()], ids=["native", "narrow"])
def test_a_function_errs_by_no_more_than_it_states(name, arguments, precision, device):
    assert_within_stated_error(name, arguments, precision, device)


@pytest.mark.parametrize(("name", "arguments"), ROWS)
def test_it_does_so_with_a_gpus_approximate_instructions_at_their_worst(name, arguments, monkeypatch):
    """PTX allows ex2.approx two units in the last place, and rcp.approx one. Here the CPU imitates them."""

    def instruction(program, kind, x):
        builder, double = program.builder, ir.DoubleType()
        wide = builder.fpext(x, double)
        if kind == "ex2.approx":
            exact, error = program.call("llvm.exp2.f64", double, wide), signs[0] * 3 * 2.0**-24
        else:
            exact, error = builder.fdiv(double(1), wide), signs[1] * 2.0**-24
        # Rounding the result adds the last half of a unit.
        return builder.fptrunc(builder.fmul(exact, double(1 + error)), x.type)

    monkeypatch.setattr(vectors, "_has_special_functions", lambda _: True)
    monkeypatch.setattr(vectors, "_instruction", instruction)
    for signs in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:  # noqa: B007
        assert_within_stated_error(name, arguments, rounding.FLOAT32, narrow())


@needs_ptxas
@pytest.mark.parametrize("bits", [32, 64])
def test_ptxas_accepts_every_function(bits, tmp_path):
    def all_of_them(x):
        return sum((ACTIVATIONS[name].traced(x, *arguments) for name, arguments in ROWS), x)

    assert "apply" in assembled(applying(all_of_them, ptx.config(bits, GRAPH)), tmp_path)


def assert_within_stated_error(name, arguments, precision, device):
    random, function = np.random.default_rng(0), ACTIVATIONS[name]
    scales = np.repeat([1e-3, 1, 4, 20, 200, 1e6], 1 << 15)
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
    curvature = abs(np.diff(slopes) / step)[smooth].max()
    assert 0.99 * function.curvature(*arguments) <= curvature <= function.curvature(*arguments) + 1e-7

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
