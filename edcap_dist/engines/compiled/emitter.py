"""The emitter: the instructions that label one vector of cells, and the plain rule for each kind of node."""

from copy import copy
from dataclasses import replace
from functools import reduce

from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer, Operands
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Units, Vector
from edcap_dist.engines.compiled import proof_flags
from edcap_dist.engines.compiled.cells import BoxedCells, Cells
from edcap_dist.engines.compiled.layers import emit_layer, is_often_zero
from edcap_dist.engines.compiled.neighbours import emit_nearest
from edcap_dist.engines.compiled.optimisations import choose_rules
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.walk import LabelRule, LabelWalk, NearTies, NodeGroup, sources
from edcap_dist.engines.forests.traversal import emit_forest_sums
from edcap_dist.graph import coupling, nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E
from edcap_dist.graph.forests import Forest


def emit_labels(spec: KernelSpec, operands: Operands, cells: Cells) -> tuple[Vector, Vector]:
    """Each lane's label, and its slack, which is negative where rounding could have changed the label."""
    if isinstance(spec.graph.scores, nodes.Pair):
        return _emit_pair(spec.graph.scores, spec, operands, cells)
    graph, program, flags = spec.graph, operands.program, cells.flags
    near_ties, label = NearTies(program), Buffer(program, 1)
    rules = choose_rules(spec, program.config, RULES)
    walk = LabelWalk(program, spec, operands, rules=rules, cells=cells, near_ties=near_ties)
    if graph.gate is None:
        return near_ties.argmax(walk, (graph.scores,)), near_ties.slack
    if flags is None or proof_flags.gate_goes_first(graph):
        passes = near_ties.signed(walk, (graph.gate,))(0).compare("<=", 0.0)
        label[0], slack_at_gate = graph.classes, near_ties.slack
        with program.builder.if_then(passes.any()):
            label[0] = passes.choose(near_ties.argmax(walk, (graph.scores,)), graph.classes)
            near_ties.slack = passes.choose(near_ties.slack, slack_at_gate)
        return label[0], near_ties.slack
    # What a gate rejects plainly is gone before cells come in boxes, and few of the scores are left to compute.
    label[0], slack_of_scores = near_ties.argmax(walk, (graph.scores,)), near_ties.slack
    stands = label[0].compare("<", graph.classes) | slack_of_scores.compare("<", 0.0)
    with program.builder.if_then((stands & proof_flags.is_unset(flags, proof_flags.GATE_PASSES)).any()):
        label[0] = near_ties.signed(walk, (graph.gate,))(0).compare(">", 0.0).choose(graph.classes, label[0])
        # The scores' near ties stay even where the gate rejects, since they may be about nodes that it shares.
        near_ties.slack = stands.choose(near_ties.slack, slack_of_scores)
    return label[0], near_ties.slack


def _emit_pair(pair: nodes.Pair, spec: KernelSpec, operands: Operands, cells: Cells) -> tuple[Vector, Vector]:
    """Each classifier is written as it would be alone. One whose label is proved in every lane is skipped."""
    specs, program = [replace(spec, graph=graph) for graph in pair.graphs], operands.program

    def unless_proved(own: KernelSpec, flags: Vector, proved: Vector) -> tuple[Vector, Vector]:
        assert isinstance(cells, BoxedCells)
        found, is_open = Buffer(program, 2), proved.compare("<", 0.0)
        found[0], found[1] = proved, 0.0
        with program.builder.if_then(is_open.any()):
            flagged = copy(cells)
            flagged.flags = flags
            label, slack = emit_labels(own, operands, flagged)
            found[0], found[1] = is_open.choose(label, proved), is_open.choose(slack, 0.0)
        return found[0], found[1]

    if cells.flags is None:
        results = [emit_labels(own, operands, cells) for own in specs]
    else:
        known = zip(specs, proof_flags.of_pair(cells.flags), strict=True)
        results = [unless_proved(own, *each) for own, each in known]
    (old, old_slack), (new, new_slack) = results
    return old.multiply_add(float(pair.sizes[1]), new), old_slack.minimum(new_slack)


def _constant(walk: LabelWalk, group: NodeGroup) -> Units:
    values = walk.parameter([node.values for node in group])
    return lambda index: walk.vector(values(index))


def _rescale(walk: LabelWalk, group: NodeGroup) -> Units:
    x, scale = walk.source(group), walk.parameter([node.scale for node in group])
    offset = walk.parameter([-node.shift * node.scale for node in group])
    return lambda index: x(index).multiply_add(scale(index), offset(index))


def _affine(walk: LabelWalk, group: NodeGroup) -> Units:
    weights, biases = [node.weights for node in group], [node.bias for node in group]
    sparse = is_often_zero(group[0].source) and not walk.spec.scattered
    return emit_layer(walk, weights, walk.source(group), biases, sparse)


def _activation(walk: LabelWalk, group: NodeGroup) -> Units:
    x, node = walk.source(group), group[0]
    return lambda index: ACTIVATIONS[node.function].traced(x(index), *node.arguments)


def _decay(walk: LabelWalk, group: NodeGroup) -> Units:
    x, rate = walk.source(group), group[0].rate
    return lambda index: x(index).decay(rate)


def _step(walk: LabelWalk, group: NodeGroup) -> Units:
    x = walk.near_ties.signed(walk, sources(group))
    return lambda index: x(index).compare(">", 0.0).choose(1.0, 0.0)


def _vote(walk: LabelWalk, group: NodeGroup) -> Units:
    return walk.one_hot(walk.near_ties.argmax(walk, sources(group)))


def _softmax(walk: LabelWalk, group: NodeGroup) -> Units:
    x = walk.held(walk.source(group), width := group[0].width)
    largest = walk.fold(width, -walk.spec.precision.largest, lambda most, i: most.maximum(x(i)))
    powers = walk.held(lambda index: ((x(index) - largest) * LOG2_E).exp2(), width)
    share = walk.fold(width, 0.0, lambda total, index: total + powers(index)).reciprocal()
    return lambda index: powers(index) * share


def _norm(walk: LabelWalk, group: NodeGroup) -> Units:
    norm = walk.sum_of_powers(walk.source(group), group[0].source.width).sqrt()
    return lambda _: norm


def _normalise(walk: LabelWalk, group: NodeGroup) -> Units:
    x = walk.held(walk.source(group), width := group[0].width)
    share = (walk.sum_of_powers(x, width) + group[0].epsilon).sqrt().reciprocal()
    return lambda index: x(index) * share


def _distances(walk: LabelWalk, group: NodeGroup) -> Units:
    width, point, power = group[0].source.width, walk.parameter([group[0].points]), group[0].power
    x = walk.held(walk.source(group), width)
    return lambda index: walk.sum_of_powers(lambda f: x(f) - point(index * width + f), width, power)


def _coupling(walk: LabelWalk, group: NodeGroup) -> Units:
    """Each lane stops sweeping when libsvm would. One that is near stopping, or never stops, is in doubt."""
    program, near_ties, classes = walk.program, walk.near_ties, group[0].classes
    pairs = walk.held(walk.source(group), group[0].source.width)
    q = coupling.matrix([pairs(index) for index in range(group[0].source.width)], classes)
    shares, excess, sweeps = Buffer(program, classes), Buffer(program, 1), program.variable(0)
    margin = walk.parameter([walk.spec.margin(node) for node in group])(0)
    for index in range(classes):
        shares[index] = 1 / classes
    excess[0] = 0.0

    def unfinished() -> ir.Value:
        return program.builder.and_(excess[0].compare(">=", 0.0).any(), sweeps.get() < coupling.MOST_SWEEPS)

    with program.loop_while(unfinished):
        p = [shares[index] for index in range(classes)]
        qp, pqp = coupling.slopes(q, p)
        excess[0] = reduce(Vector.maximum, (abs(slope - pqp) for slope in qp)) - coupling.tolerance(classes)
        near_ties.require(abs(excess[0]), margin)
        going = excess[0].compare(">=", 0.0)
        with program.builder.if_then(going.any()):
            for index, share in enumerate(coupling.sweep(q, p, qp, pqp)):
                shares[index] = going.choose(share, p[index])
        sweeps.add(1)
    near_ties.require(0 - excess[0], margin)
    return shares.__getitem__


def _forest(walk: LabelWalk, group: NodeGroup) -> Units:
    node = group[0]
    forest = node.counting_inexact or node
    x, deviation = walk.source((node,)), walk.parameter([walk.spec.reach(node.source)])
    low = walk.buffered(lambda index: x(index) - deviation(index), node.source.width)
    high = walk.buffered(lambda index: x(index) + deviation(index), node.source.width)
    sums, doubtful = emit_forest_sums(walk.program, forest, low, high, walk.operands.array)
    walk.near_ties.limit(doubtful.choose(-1.0, 0.0))
    if forest is not node:
        walk.near_ties.exact[node,] = sums[node.width]
    return sums.__getitem__


def _product(walk: LabelWalk, group: NodeGroup) -> Units:
    parts = [walk.value(sources(group, position)) for position in range(len(group[0].parts))]
    return lambda index: reduce(Vector.__mul__, (part(index) for part in parts))


def _sum(walk: LabelWalk, group: NodeGroup) -> Units:
    total = walk.buffered(lambda _: -0.0, group[0].width, work=1)

    def add(inner: LabelWalk, part: NodeGroup, *_: Index) -> None:
        units = inner.value(part)
        walk.fill(total, part[0].width, lambda index: total[index] + units(index))

    walk.each_part(group, add)
    return total.__getitem__


def _concat(walk: LabelWalk, group: NodeGroup) -> Units:
    """A part of the scores that bounds have ruled out in every lane is skipped, and scores least."""
    graph, flags, result = walk.spec.graph, walk.cells.flags, Buffer(walk.program, group[0].width)

    def place(inner: LabelWalk, part: NodeGroup, _: Index, start: Index) -> None:
        units = inner.value(part)
        walk.each_unit(part[0].width, lambda index: result.__setitem__(start + index, units(index)))

    def place_unless_lost(inner: LabelWalk, part: NodeGroup, position: Index, start: Index) -> None:
        assert flags is not None
        lost = -walk.spec.precision.largest
        walk.each_unit(part[0].width, lambda index: result.__setitem__(start + index, lost))
        with walk.program.builder.if_then(proof_flags.may_win(walk, flags, position).any()):
            place(inner.branch(), part, position, start)

    skipping = flags is not None and group[0] is graph.scores and proof_flags.has_parts(graph)
    walk.each_part(group, place_unless_lost if skipping else place)
    return result.__getitem__


RULES = nodes.RuleTable[LabelRule](
    {
        nodes.Input: lambda walk, _: walk.cells.features(),
        nodes.Constant: _constant,
        nodes.Rescale: _rescale,
        nodes.Affine: _affine,
        nodes.Activation: _activation,
        nodes.Decay: _decay,
        nodes.Step: _step,
        nodes.Vote: _vote,
        nodes.Softmax: _softmax,
        nodes.Norm: _norm,
        nodes.Normalise: _normalise,
        nodes.Distances: _distances,
        nodes.Nearest: emit_nearest,
        nodes.Coupling: _coupling,
        Forest: _forest,
        nodes.Product: _product,
        nodes.Sum: _sum,
        nodes.Concat: _concat,
    },
    lacks={nodes.Slice: "folded into an Affine", nodes.Pair: "each classifier is written alone"},
)
