"""Walks a graph with traced vectors, which writes the instructions that label one vector of cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from edcap_dist.engines.codegen.memory import Buffer, Operands, TableSection
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import SATURATED, Units, Vector, logistic_inverse
from edcap_dist.engines.compiled import proof_flags
from edcap_dist.engines.compiled.cells import Cells, TabledCells
from edcap_dist.engines.compiled.layers import (
    emit_layer,
    emit_rectified_layers,
    emit_sparse_layer,
    ends_rectified_layers,
    is_often_zero,
    is_sparse,
)
from edcap_dist.engines.compiled.neighbours import emit_length, emit_nearest
from edcap_dist.engines.compiled.quantised_layers import emit_quantised_layer
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.tables import emit_narrow_sum, is_narrow_sum
from edcap_dist.engines.compiled.walk import ELEMENTWISE_WORK, GraphWalk, NearTies, NodeGroup, sources
from edcap_dist.engines.forests.painter import fixed_point
from edcap_dist.engines.forests.traversal import emit_forest_sums
from edcap_dist.graph import coupling, members, nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E
from edcap_dist.graph.forests import Forest

# Two to this power is still a float32.
_LARGEST_EXPONENT = 120
# Smaller factors than two to this power are lost in rounding, and their products would be slow denormals.
_LEAST_EXPONENT = -52


def emit_labels(spec: KernelSpec, operands: Operands, cells: Cells) -> tuple[Vector, Vector]:
    """Each lane's label, and its slack, which is negative where rounding could have changed the label."""
    graph, program, flags = spec.graph, operands.program, cells.flags
    near_ties, label = NearTies(program), Buffer(program, 1)
    walk = LabelWalk(program=program, spec=spec, operands=operands, cells=cells, near_ties=near_ties)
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
        # The scores' doubts stay even where the gate rejects, since they may be about nodes that it shares.
        near_ties.slack = stands.choose(near_ties.slack, slack_of_scores)
    return label[0], near_ties.slack


@dataclass(kw_only=True)
class LabelWalk(GraphWalk[Units]):
    cells: Cells
    near_ties: NearTies

    def emit(self, group: NodeGroup) -> Units:
        units, node = self._emit(group), group[0]
        return (
            self.held(units, node.width)
            if self.spec.graph.readers[node] > 1 and not members.streams(node)
            else units
        )

    def _emit(self, group: NodeGroup) -> Units:
        node, unrolled, tabled = group[0], self.program.config.unrolled, self.spec.tabled
        source = sources(group) if isinstance(node, nodes.Unary) else ()
        match node:
            case nodes.Input():
                return self.cells.features()
            case Forest():
                return emit_forest(self, self.cells, self.near_ties, node)
            case _ if node in tabled:
                return self._tables([TableSection(each) for each in group], Vector.__add__)
            case nodes.Activation(function="logistic2"):
                # A CPU overlaps the long chains of neighbouring units only if nothing stands between them.
                together = not self.program.config.gpu and node.width * ELEMENTWISE_WORK <= unrolled
                return self.held(self._logistic(source), node.width) if together else self._logistic(source)
            case nodes.Affine() if node in self.spec.quantised:
                layers = [self.spec.quantised[each] for each in group]
                return emit_quantised_layer(self, layers, self.value(source))
            case nodes.Affine(nodes.Decay(distances, rate)) if len(group) == 1 and is_narrow_sum(self, node):
                assert isinstance(self.cells, TabledCells) and isinstance(distances, nodes.Distances)
                start = self.operands.table([TableSection(distances, -rate * LOG2_E, _LEAST_EXPONENT)])
                return emit_narrow_sum(self, self.cells, node, start)
            case nodes.Affine():
                weights, biases = [each.weights for each in group], [each.bias for each in group]
                if is_sparse(weights, self.program.config) and not members.streams(node.source):
                    return emit_sparse_layer(self, weights, self.value(source), biases)
                return emit_layer(self, weights, self.value(source), biases, is_often_zero(node.source))
            case nodes.Constant():
                values = self.parameter([each.values for each in group])
                return lambda index: self.vector(values(index))
            case nodes.Rescale():
                x, scale = self.value(source), self.parameter([each.scale for each in group])
                offset = self.parameter([-each.shift * each.scale for each in group])
                return lambda index: x(index).multiply_add(scale(index), offset(index))
            case nodes.Activation() if ends_rectified_layers(self, node):
                return emit_rectified_layers(self, group)
            case nodes.Activation():
                x = self.value(source)
                return lambda index: ACTIVATIONS[node.function].traced(x(index), *node.arguments)
            case nodes.Decay() if node.source in tabled:
                factors = [TableSection(each, -node.rate * LOG2_E, _LEAST_EXPONENT) for each in source]
                return self._tables(factors, Vector.__mul__)
            case nodes.Decay():
                x = self.value(source)
                return lambda index: (x(index) * (-node.rate * LOG2_E)).maximum(-SATURATED).exp2(bounded=True)
            case nodes.Distances():
                width, point = node.source.width, self.parameter([node.points])
                x = self.held(self.value(source), width)
                return lambda i: emit_length(self, lambda f: x(f) - point(i * width + f), width, node.power)
            case nodes.Nearest():
                x = self.held(self.value(sources(source)), node.source.sources[0].width)
                votes, slack = emit_nearest(self, node, x)
                self.near_ties.limit(slack)
                return votes
            case nodes.Step():
                x = self.near_ties.signed(self, source)
                return lambda index: x(index).compare(">", 0.0).choose(1.0, 0.0)
            case nodes.Vote():
                winner = self.near_ties.argmax(self, source)
                return lambda index: winner.compare("==", Vector.count(self.program, index)).choose(1.0, 0.0)
            case nodes.Softmax():
                return emit_softmax(self, self.held(self.value(source), node.width), node.width)
            case nodes.Coupling():
                return emit_coupling(
                    self, self.near_ties, group, self.held(self.value(source), node.source.width)
                )
            case nodes.Norm():
                norm = emit_length(self, self.value(source), node.source.width, 2).sqrt()
                return lambda _: norm
            case nodes.Normalise():
                x = self.held(self.value(source), node.width)
                share = (emit_length(self, x, node.width, 2) + node.epsilon).sqrt().reciprocal()
                return lambda index: x(index) * share
            case nodes.Product():
                parts = [self.value(sources(group, position)) for position in range(len(node.parts))]
                return lambda index: reduce(Vector.__mul__, (part(index) for part in parts))
            case nodes.Sum() | nodes.Concat():
                return self._combine(group)
        raise TypeError(f"{type(node).__name__} has no kernel rule")

    def _tables(self, tabled: list[TableSection], join: Callable[[Vector, Vector], Vector]) -> Units:
        cells, start = self.cells, self.operands.table(tabled)
        assert isinstance(cells, TabledCells)
        return lambda index: join(*cells.entries(start + index))

    def _logistic(self, source: NodeGroup) -> Units:
        largest = max(self.spec.sizes[node].max() for node in source)
        bounded = largest < SATURATED
        if (
            source[0] in self.spec.tabled
            and isinstance(source[0], nodes.Affine)
            and largest < _LARGEST_EXPONENT
        ):
            # 2^(a + b) is 2^a 2^b.
            denominators = self._tables(
                [TableSection(n, rate=1) for n in source], lambda a, b: a.multiply_add(b, 1.0)
            )
            return lambda index: logistic_inverse(denominators(index), bounded)
        x = self.value(source)
        return lambda index: x(index).logistic2(bounded)

    def _combine(self, group: NodeGroup) -> Units:
        node, graph = group[0], self.spec.graph
        adding, result = isinstance(node, nodes.Sum), Buffer(self.program, node.width)
        if adding:
            self.each_unit(node.width, lambda index: result.__setitem__(index, -0.0), work=1)

        def place(walk: LabelWalk, part: NodeGroup, _: Index, start: Index) -> None:
            units = walk.value(part)

            def write(index: Index) -> None:
                result[index if adding else start + index] = (
                    result[index] + units(index) if adding else units(index)
                )

            self.each_unit(part[0].width, write)

        def place_unless_lost(walk: LabelWalk, part: NodeGroup, position: Index, start: Index) -> None:
            assert self.cells.flags is not None
            lost = -self.spec.precision.largest
            self.each_unit(part[0].width, lambda index: result.__setitem__(start + index, lost))
            may_win = proof_flags.is_unset(
                self.cells.flags, self.parameter([proof_flags.of_parts(graph)])(position)
            )
            with self.program.builder.if_then(may_win.any()):
                place(walk.branch(), part, position, start)

        skipping = self.cells.flags is not None and node is graph.scores and proof_flags.has_parts(graph)
        self.each_part(group, place_unless_lost if skipping else place)
        return result.__getitem__


def emit_forest(walk: GraphWalk[Units], cells: Cells, near_ties: NearTies, node: Forest) -> Units:
    forest = node.counting_inexact() or node
    if node in walk.spec.tabled:
        assert isinstance(cells, TabledCells)
        sums, scale = cells.painted(*walk.operands.painted(forest)), 1 / fixed_point(forest).scale
        units: Units = lambda index: sums(index) * scale  # noqa: E731
    else:
        x, deviation = walk.value((node.source,)), walk.parameter([walk.spec.reach(node.source)])
        low = walk.buffered(lambda index: x(index) - deviation(index), node.source.width)
        high = walk.buffered(lambda index: x(index) + deviation(index), node.source.width)
        walked, doubtful = emit_forest_sums(walk.program, forest, low, high, walk.operands.array)
        near_ties.limit(doubtful.choose(-1.0, 0.0))
        units = walked.__getitem__
    if forest is not node:
        near_ties.exact[node,] = units(node.width)
    return units


def emit_softmax(walk: GraphWalk, x: Units, width: int) -> Units:
    largest = walk.fold(width, -walk.spec.precision.largest, lambda most, i: most.maximum(x(i)))
    powers = walk.held(lambda index: ((x(index) - largest) * LOG2_E).exp2(), width)
    share = walk.fold(width, 0.0, lambda total, index: total + powers(index)).reciprocal()
    return lambda index: powers(index) * share


def emit_coupling(walk: GraphWalk, near_ties: NearTies, group: NodeGroup, pairs: Units) -> Units:
    """Each lane stops sweeping when libsvm would. One that is near stopping, or never stops, is in doubt."""
    program, classes = walk.program, group[0].classes
    q = coupling.matrix([pairs(index) for index in range(group[0].source.width)], classes)
    shares, excess, sweeps = Buffer(program, classes), Buffer(program, 1), program.variable(0)
    margin = walk.parameter([walk.spec.margin(node) for node in group])(0)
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
