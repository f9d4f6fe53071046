"""Walks a graph with traced vectors, which writes the instructions that label one vector of cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from edcap_dist.engines.compiled import settled as bits
from edcap_dist.engines.compiled.cells import Cells, TabledCells
from edcap_dist.engines.compiled.elementary import SATURATED, logistic_inverse
from edcap_dist.engines.compiled.forests.sums import emit_forest
from edcap_dist.engines.compiled.layers import emit_layer, emit_sparse_layer, is_often_zero, is_sparse
from edcap_dist.engines.compiled.near_ties import NearTies
from edcap_dist.engines.compiled.neighbours import emit_length, emit_nearest
from edcap_dist.engines.compiled.operands import Operands, Tabled
from edcap_dist.engines.compiled.probabilities import emit_coupling, emit_softmax
from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.quantised_layers import emit_quantised_layer
from edcap_dist.engines.compiled.radial import emit_narrow_sum, is_narrow_sum
from edcap_dist.engines.compiled.rectified_layers import emit_rectified_layers, ends_rectified_layers
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import Buffer, Vector
from edcap_dist.engines.compiled.walk import ELEMENTWISE_WORK, Bundle, Units, Walk, sources
from edcap_dist.graph import members, nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E
from edcap_dist.graph.forests import Forest

# Two to this power is still a float32.
_LARGEST_EXPONENT = 120
# Smaller factors than two to this power are lost in rounding, and their products would be slow denormals.
_LEAST_EXPONENT = -52


def emit_labels(specification: Specification, operands: Operands, cells: Cells) -> tuple[Vector, Vector]:
    """Each lane's label, and its slack, which is negative where rounding could have changed the label."""
    graph, program, settled = specification.graph, operands.program, cells.settled
    near_ties, label = NearTies(program), Buffer(program, 1)
    walk = _Numbers(
        program=program, specification=specification, operands=operands, cells=cells, near_ties=near_ties
    )
    if graph.gate is None:
        return near_ties.argmax(walk, (graph.scores,)), near_ties.slack
    if settled is None or bits.gate_goes_first(graph):
        passes = near_ties.signed(walk, (graph.gate,))(0).compare("<=", 0.0)
        label[0], slack_at_gate = graph.classes, near_ties.slack
        with program.builder.if_then(passes.any()):
            label[0] = passes.choose(near_ties.argmax(walk, (graph.scores,)), graph.classes)
            near_ties.slack = passes.choose(near_ties.slack, slack_at_gate)
        return label[0], near_ties.slack
    # What a gate rejects plainly is gone before cells come in boxes, and few of the scores are left to compute.
    label[0], slack_of_scores = near_ties.argmax(walk, (graph.scores,)), near_ties.slack
    stands = label[0].compare("<", graph.classes) | slack_of_scores.compare("<", 0.0)
    with program.builder.if_then((stands & bits.is_open(settled, bits.GATE)).any()):
        label[0] = near_ties.signed(walk, (graph.gate,))(0).compare(">", 0.0).choose(graph.classes, label[0])
        # The scores' doubts stay even where the gate rejects, since they may be about nodes that it shares.
        near_ties.slack = stands.choose(near_ties.slack, slack_of_scores)
    return label[0], near_ties.slack


@dataclass(kw_only=True)
class _Numbers(Walk[Units]):
    cells: Cells
    near_ties: NearTies

    def emit(self, bundle: Bundle) -> Units:
        units, node = self._emit(bundle), bundle[0]
        return (
            self.held(units, node.width)
            if self.specification.graph.readers[node] > 1 and not members.streams(node)
            else units
        )

    def _emit(self, bundle: Bundle) -> Units:
        node, unrolled, tabled = bundle[0], self.program.dialect.unrolled, self.specification.tabled
        source = sources(bundle) if isinstance(node, nodes.Unary) else ()
        match node:
            case nodes.Input():
                return self.cells.features()
            case Forest():
                return emit_forest(self, self.cells, self.near_ties, node)
            case _ if node in tabled:
                return self._tables([Tabled(each) for each in bundle], Vector.__add__)
            case nodes.Activation(function="logistic2"):
                # A CPU overlaps the long chains of neighbouring units only if nothing stands between them.
                together = not self.program.dialect.gpu and node.width * ELEMENTWISE_WORK <= unrolled
                return self.held(self._logistic(source), node.width) if together else self._logistic(source)
            case nodes.Affine() if node in self.specification.quantised:
                layers = [self.specification.quantised[each] for each in bundle]
                return emit_quantised_layer(self, layers, self.value(source))
            case nodes.Affine(nodes.Decay(distances, rate)) if len(bundle) == 1 and is_narrow_sum(self, node):
                assert isinstance(self.cells, TabledCells) and isinstance(distances, nodes.Distances)
                start = self.operands.table([Tabled(distances, -rate * LOG2_E, _LEAST_EXPONENT)])
                return emit_narrow_sum(self, self.cells, node, start)
            case nodes.Affine():
                weights, biases = [each.weights for each in bundle], [each.bias for each in bundle]
                if is_sparse(weights, self.program.dialect) and not members.streams(node.source):
                    return emit_sparse_layer(self, weights, self.value(source), biases)
                return emit_layer(self, weights, self.value(source), biases, is_often_zero(node.source))
            case nodes.Constant():
                values = self.parameter([each.values for each in bundle])
                return lambda index: self.vector(values(index))
            case nodes.Rescale():
                x, scale = self.value(source), self.parameter([each.scale for each in bundle])
                offset = self.parameter([-each.shift * each.scale for each in bundle])
                return lambda index: x(index).multiply_add(scale(index), offset(index))
            case nodes.Activation() if ends_rectified_layers(self, node):
                return emit_rectified_layers(self, bundle)
            case nodes.Activation():
                x = self.value(source)
                return lambda index: ACTIVATIONS[node.function].traced(x(index), *node.arguments)
            case nodes.Decay() if node.source in tabled:
                factors = [Tabled(each, -node.rate * LOG2_E, _LEAST_EXPONENT) for each in source]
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
                    self, self.near_ties, bundle, self.held(self.value(source), node.source.width)
                )
            case nodes.Norm():
                norm = emit_length(self, self.value(source), node.source.width, 2).sqrt()
                return lambda _: norm
            case nodes.Normalise():
                x = self.held(self.value(source), node.width)
                share = (emit_length(self, x, node.width, 2) + node.epsilon).sqrt().reciprocal()
                return lambda index: x(index) * share
            case nodes.Product():
                parts = [self.value(sources(bundle, position)) for position in range(len(node.parts))]
                return lambda index: reduce(Vector.__mul__, (part(index) for part in parts))
            case nodes.Sum() | nodes.Concat():
                return self._combine(bundle)
        raise TypeError(f"{type(node).__name__} has no kernel rule")

    def _tables(self, tabled: list[Tabled], join: Callable[[Vector, Vector], Vector]) -> Units:
        cells, start = self.cells, self.operands.table(tabled)
        assert isinstance(cells, TabledCells)
        return lambda index: join(*cells.entries(start + index))

    def _logistic(self, source: Bundle) -> Units:
        largest = max(self.specification.sizes[node].max() for node in source)
        bounded = largest < SATURATED
        if (
            source[0] in self.specification.tabled
            and isinstance(source[0], nodes.Affine)
            and largest < _LARGEST_EXPONENT
        ):
            # 2^(a + b) is 2^a 2^b.
            denominators = self._tables(
                [Tabled(n, rate=1) for n in source], lambda a, b: a.multiply_add(b, 1.0)
            )
            return lambda index: logistic_inverse(denominators(index), bounded)
        x = self.value(source)
        return lambda index: x(index).logistic2(bounded)

    def _combine(self, bundle: Bundle) -> Units:
        node, graph = bundle[0], self.specification.graph
        adding, result = isinstance(node, nodes.Sum), Buffer(self.program, node.width)
        if adding:
            self.each_unit(node.width, lambda index: result.__setitem__(index, -0.0), work=1)

        def place(walk: _Numbers, part: Bundle, _: Index, start: Index) -> None:
            units = walk.value(part)

            def write(index: Index) -> None:
                result[index if adding else start + index] = (
                    result[index] + units(index) if adding else units(index)
                )

            self.each_unit(part[0].width, write)

        def place_unless_lost(walk: _Numbers, part: Bundle, position: Index, start: Index) -> None:
            assert self.cells.settled is not None
            lost = -self.specification.precision.largest
            self.each_unit(part[0].width, lambda index: result.__setitem__(start + index, lost))
            may_win = bits.is_open(self.cells.settled, self.parameter([bits.of_parts(graph)])(position))
            with self.program.builder.if_then(may_win.any()):
                place(walk.branch(), part, position, start)

        skipping = self.cells.settled is not None and node is graph.scores and bits.has_parts(graph)
        self.each_part(bundle, place_unless_lost if skipping else place)
        return result.__getitem__
