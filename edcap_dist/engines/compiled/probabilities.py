"""The nodes that turn scores into probabilities."""

from functools import reduce

from edcap_dist.engines.compiled.near_ties import NearTies
from edcap_dist.engines.compiled.vectors import Buffer, Vector
from edcap_dist.engines.compiled.walk import Bundle, Units, Walk
from edcap_dist.graph import coupling
from edcap_dist.graph.activations import LOG2_E


def emit_softmax(walk: Walk, x: Units, width: int) -> Units:
    largest = walk.fold(width, -walk.specification.precision.largest, lambda most, i: most.maximum(x(i)))
    powers = walk.held(lambda index: ((x(index) - largest) * LOG2_E).exp2(), width)
    share = walk.fold(width, 0.0, lambda total, index: total + powers(index)).reciprocal()
    return lambda index: powers(index) * share


def emit_coupling(walk: Walk, near_ties: NearTies, bundle: Bundle, pairs: Units) -> Units:
    """Each lane stops sweeping when libsvm would. One that is near stopping, or never stops, is in doubt."""
    program, classes = walk.program, bundle[0].classes
    q = coupling.matrix([pairs(index) for index in range(bundle[0].source.width)], classes)
    shares, excess, sweeps = Buffer(program, classes), Buffer(program, 1), program.variable(0)
    margin = walk.parameter([walk.specification.margin(node) for node in bundle])(0)
    for index in range(classes):
        shares[index] = 1 / classes
    excess[0] = 0.0
    with program.loop_while(
        lambda: program.builder.and_(excess[0].compare(">=", 0.0).any(), sweeps.get() < coupling.MOST_SWEEPS)
    ):
        p = [shares[index] for index in range(classes)]
        qp, pqp = coupling.slopes(q, p)
        excess[0] = reduce(Vector.maximum, (abs(slope - pqp) for slope in qp)) - coupling.tolerance(classes)
        near_ties.require(abs(excess[0]), margin)
        going = excess[0].compare(">=", 0.0)
        with program.builder.if_then(going.any()):
            for index, share in enumerate(coupling.sweep(q, p, qp, pqp)):
                shares[index] = going.choose(share, p[index])
        sweeps.set(sweeps.get() + 1)
    near_ties.require(0 - excess[0], margin)
    return shares.__getitem__
