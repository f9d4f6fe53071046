"""The margins rest on each function's stated error, so measure it."""

import numpy as np
import pytest
from llvmlite import ir

from edcap_dist.engines.compiled.program import Program
from edcap_dist.engines.compiled.vectors import Vector
from edcap_dist.graph import rounding
from edcap_dist.graph.activations import ACTIVATIONS
from tests.engines.test_compiled import CPU, Narrow
from tests.random_graphs import FUNCTIONS, build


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


@pytest.mark.parametrize(("name", "arguments"), [("logistic2", ()), *FUNCTIONS])
@pytest.mark.parametrize("precision", [rounding.FLOAT32, rounding.FLOAT64], ids=["float32", "float64"])
@pytest.mark.parametrize("device", [CPU, Narrow()], ids=["native", "narrow"])
def test_a_function_errs_by_no_more_than_it_states(name, arguments, precision, device):
    random, function = np.random.default_rng(0), ACTIVATIONS[name]
    scales = np.repeat([1e-3, 1, 4, 20, 200, 1e6], 1 << 16)
    x = (random.normal(size=len(scales)) * scales).astype(f"float{precision.bits}")
    values = compiled_values(device, precision.bits, lambda v: function.traced(v, *arguments), x)
    exact = function.exact(x.astype(np.float64), *arguments)
    assert (abs(values - exact) / np.maximum(1, abs(exact))).max() <= function.roundoffs * precision.roundoff
