"""No point of a box may contradict the box's bounds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edcap_dist.engines.codegen.memory import MemoryLayout, Operands
from edcap_dist.engines.codegen.program import I64, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.engines.devices.base import Executable
from edcap_dist.engines.pruning.bounds import BoundsWalk
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.activations import ACTIVATIONS
from edcap_dist.graph.features import Features
from edcap_dist.graph.rounding import FLOAT32, FLOAT64
from tests.engines.test_compiled import CPU
from tests.random_graphs import KINDS, cases_of

BLOCKS = 8
ARGUMENTS = {"clip": (-0.4, 0.7), "leaky_relu": (-0.3,)}


def forms_of(spec, centres, radii, weights):
    """For each box: each score's centre, slopes and error, and the traced error of the weighted sum of the scores."""
    config, layout = CPU.bounds_config(spec.precision.bits, spec.graph), MemoryLayout()
    symbols, width, lanes = centres.shape[1], spec.graph.scores.width, config.lanes
    with Program.kernel("forms", config, [config.real, I64, config.real, config.real], 1) as (
        program,
        given,
        task,
    ):
        inputs, outputs = (
            program.builder.bitcast(pointer, program.vector.as_pointer()) for pointer in given[2:4]
        )

        def read(first):
            return lambda row: Vector(
                program, program.load(inputs, task * (2 * symbols + width) + row + first)
            )

        def write(row, value):
            program.builder.store(
                value.value, program.address(outputs, task * (width * (symbols + 2) + 1) + row)
            )

        operands = Operands(program, layout, *given[:2])
        walk = BoundsWalk.over(spec, operands, read(0), read(symbols), Vector.of(program, 0.0))
        forms = walk.value((spec.graph.scores,))
        with program.loop(width) as unit:
            for row, value in enumerate(
                [forms.centre(unit), *(forms.slope(f, unit) for f in range(symbols)), forms.error(unit)]
            ):
                write(unit * (symbols + 2) + row, value)
        write(width * (symbols + 2), walk.final_error(forms, read(2 * symbols)))
    executable, kind, blocks = Executable(program, layout, CPU), f"float{config.bits}", len(centres) // lanes
    inputs, found = (
        CPU.empty((blocks, rows, lanes), kind) for rows in (2 * symbols + width, width * (symbols + 2) + 1)
    )
    inputs[:] = np.hstack([centres, radii, weights]).reshape(blocks, lanes, -1).swapaxes(1, 2)
    executable.launch([executable.pool, executable.directory({}), inputs, found, blocks])
    found = found.swapaxes(1, 2).reshape(len(centres), -1).astype(float)
    units = found[:, :-1].reshape(len(centres), width, -1)
    return units[..., 0], units[..., 1:-1], units[..., -1], found[:, -1]


def assert_bounds_hold(graph, features, precision):
    """Returns how much of each error the sampled points used."""
    spec = specify(graph, features, precision, tables=False) or specify(
        graph, features, FLOAT64, tables=False
    )
    random, boxes, half = np.random.default_rng(0), 64 * BLOCKS, features.hull[1] - features.origin
    # Boxes of every size, with numbers that both precisions hold exactly.
    radii = np.float32(
        half * 10 ** random.uniform(-5, 0, (boxes, 1)) * random.random((boxes, len(half)))
    ).astype(float)
    centres = np.float32(random.uniform(radii - half, half - radii)).astype(float)
    weights = random.integers(-2, 3, (boxes, graph.scores.width)).astype(float)
    centre, slopes, error, traced = forms_of(spec, centres, radii, weights)

    places = np.clip(random.uniform(-1.5, 1.5, (40, boxes, len(half))), -1, 1)
    points = features.origin + (centres + places * radii)
    # Where the points really are, once rounded to the user's units.
    places = np.divide(points - features.origin - centres, radii, out=np.zeros_like(points), where=radii > 0)
    inside = (abs(places) <= 1).all(axis=2) | (abs(places).max(axis=2) < 1 + 1e-12)
    scores = reference.evaluate(points.reshape(-1, len(half)), graph.scores)[0].reshape(40, boxes, -1)
    missed = (scores - centre - np.einsum("buf,pbf->pbu", slopes, places)) * inside[..., None]
    own = spec.reference_error[spec.graph.scores] + 1e-15 * abs(scores)
    assert inside.mean() > 0.05 and (abs(missed) <= error + own).all()
    assert (abs((missed * weights).sum(axis=2)) <= traced + (own * abs(weights)).sum(axis=2)).all()
    return abs(missed).max(axis=0) / np.maximum(error, 1e-300)


@settings(max_examples=30)
@given(cases_of(kind=st.sampled_from(KINDS)), st.sampled_from([FLOAT32, FLOAT64]))
def test_scores_stay_within_their_forms(case, precision):
    graph, centres = case
    assert_bounds_hold(graph, Features.of(centres), precision)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_stays_within_its_band_and_fills_some_of_it(name):
    scales = np.array([[0.3, 3.0, 30.0, 3000.0]])
    inner = nodes.Affine(nodes.Input(1), scales, np.array([0.1, -1.0, 2.0, 0.0]))
    graph = nodes.Graph(nodes.Activation(inner, name, ARGUMENTS.get(name, ())), 4)
    assert assert_bounds_hold(graph, Features.of([np.linspace(-1, 1, 5)]), FLOAT32).max() > 0.4
