"""Walks a graph with affine forms, which writes the instructions that prove the labels of a vector of boxes."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from edcap_dist.engines.compiled import settled as bits
from edcap_dist.engines.compiled.operands import Operands
from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Operand, Vector
from edcap_dist.engines.compiled.walk import Bundle, Units, sources
from edcap_dist.engines.pruning import curved, linear
from edcap_dist.engines.pruning.comparisons import Blame, argmax_bounds, signs
from edcap_dist.engines.pruning.forms import Forms, FormWalk
from edcap_dist.engines.pruning.trees import emit_forest_bounds
from edcap_dist.graph import nodes
from edcap_dist.graph.folding import is_first_layer
from edcap_dist.graph.forests import Forest

UNDECIDED = -1.0


class Proof(NamedTuple):
    label: Vector  # of every cell of the box, or UNDECIDED
    settled: Vector
    blame: Units  # see `Blame`


def has_rule(node: nodes.Node) -> bool:
    manhattan = isinstance(node, nodes.Distances) and node.power == 1
    return not manhattan and not isinstance(node, nodes.Nearest | nodes.Coupling | nodes.Normalise)


def emit_proof(
    specification: Specification, operands: Operands, centres: Units, radii: Units, settled: Vector
) -> Proof:
    """For boxes whose features lie within the radii of the centres."""
    program, graph = operands.program, specification.graph
    walk, label = Bounds.over(specification, operands, centres, radii, settled), Buffer(program, 1)
    label[0], known, shares = UNDECIDED, walk.settled, walk.shares
    if graph.gate is None:
        return Proof(walk.winner(), known[0], shares.__getitem__)
    with program.builder.if_then(bits.is_open(settled, bits.GATE).any()):
        inner, margin = walk.branch(), float(specification.reference_error[graph.gate][0])
        rejects, passes = signs(inner, inner.value((graph.gate,)), 0, margin, walk.blame)
        label[0] = rejects.choose(graph.classes, UNDECIDED)
        walk.settle(bits.GATE, passes)
    wanted = (
        ~bits.is_open(known[0], bits.GATE)
        if bits.gate_goes_first(graph)
        else label[0].compare("==", UNDECIDED)
    )
    with program.builder.if_then(wanted.any()):
        winner = walk.winner()
        stands = winner.compare("==", graph.classes) | ~bits.is_open(known[0], bits.GATE)
        label[0] = stands.choose(winner, UNDECIDED).maximum(label[0])
    return Proof(label[0], known[0], shares.__getitem__)


@dataclass(kw_only=True)
class Bounds(FormWalk):
    centres: Units
    radii: Units
    settled: Buffer
    shares: Buffer

    @staticmethod
    def over(
        specification: Specification, operands: Operands, centres: Units, radii: Units, settled: Vector
    ) -> "Bounds":
        program, symbols = operands.program, len(specification.features.axes)
        walk = Bounds(
            program=program,
            specification=specification,
            operands=operands,
            centres=centres,
            radii=radii,
            settled=Buffer(program, 1),
            shares=Buffer(program, symbols + 1),
        )
        walk.settled[0] = settled
        walk.each_unit(symbols + 1, lambda index: walk.shares.__setitem__(index, 0.0), work=1)
        return walk

    @property
    def blame(self) -> Blame:
        return Blame(self, self.shares)

    def settle(self, bit: Operand, where: Mask) -> None:
        known = self.settled[0]
        self.settled[0] = (where & bits.is_open(known, bit)).choose(known + bit, known)

    def winner(self) -> Vector:
        graph = self.specification.graph
        unit_bits = self.parameter([bits.of_units(graph)])
        leader, wins = argmax_bounds(
            self,
            (graph.scores,),
            self.blame,
            lambda unit, beaten: self.settle(unit_bits(unit), beaten),
        )
        return wins.choose(leader.index, UNDECIDED)

    def emit(self, bundle: Bundle) -> Forms:
        forms = self._emit(bundle)
        # Tracing errors back along every path would take time exponential in a residual network's depth.
        return replace(forms, traced_error=None) if self.specification.graph.readers[bundle[0]] > 1 else forms

    def _emit(self, bundle: Bundle) -> Forms:
        node, graph = bundle[0], self.specification.graph
        if is_first_layer(node):
            return linear.first_layer(self, bundle, self.centres, self.radii)
        match node:
            case nodes.Constant():
                values, sizes = (
                    self.parameter([n.values for n in bundle]),
                    max(abs(n.values).max() for n in bundle),
                )
                slack = self.parameter([self.specification.drift[each] for each in bundle])
                ends = lambda unit: (self.vector(values(unit)),) * 2  # noqa: E731
                return self.intervals(node.width, ends, 2 * sizes, lambda unit: self.vector(slack(unit)))
            case nodes.Sum() | nodes.Concat():
                skipping = node is graph.scores and bits.has_parts(graph)
                return linear.combine(self, bundle, self._may_win if skipping else None)
            case nodes.Product():
                parts = (self.value(sources(bundle, position)) for position in range(len(node.parts)))
                return reduce(lambda a, b: curved.product(self, a, b), parts)
        x = self.value(source := sources(bundle))
        match node:
            case nodes.Affine():
                return linear.layer(self, bundle, x)
            case nodes.Rescale():
                return linear.rescale(self, bundle, x)
            case nodes.Activation() | nodes.Decay():
                return curved.elementwise(self, node, x)
            case nodes.Norm():
                return curved.norm(self, x)
            case nodes.Softmax():
                return curved.softmax(self, x)
            case nodes.Distances():
                return curved.squared_distances(self, node, x)
            case nodes.Step():
                return self._step(source, x)
            case nodes.Vote():
                return self._vote(source, x)
            case Forest():
                return self._forest(node, x)
        raise TypeError(f"{type(node).__name__} has no rule for bounds")

    def _step(self, source: Bundle, x: Forms) -> Forms:
        margin = self.parameter([self.specification.reference_error[node] for node in source])

        def ends(unit: Index) -> tuple[Vector, Vector]:
            above, below = signs(self, x, unit, margin(unit), self.blame)
            return above.choose(1.0, 0.0), below.choose(0.0, 1.0)

        return self.intervals(x.width, ends, 1.0, lambda _: self.vector(0.0))

    def _vote(self, source: Bundle, x: Forms) -> Forms:
        possible = Buffer(self.program, x.width)
        note = lambda unit, beaten: possible.__setitem__(unit, beaten.choose(0.0, 1.0))  # noqa: E731
        leader, wins = argmax_bounds(self, source, self.blame, note)
        ends = lambda unit: ((wins & leader.is_unit(unit)).choose(1.0, 0.0), possible[unit])  # noqa: E731
        return self.intervals(x.width, ends, 1.0, lambda _: self.vector(0.0))

    def _forest(self, node: Forest, x: Forms) -> Forms:
        specification, rounding_error = (
            self.specification,
            self.rounding_error(x.size) * (not is_first_layer(node.source)),
        )
        margin = self.parameter([specification.reach(node.source)])
        radius = self.held(lambda unit: self.radius(x, unit) + rounding_error + margin(unit), x.width)
        low = self.held(lambda unit: x.centre(unit) - radius(unit), x.width)
        high = self.held(lambda unit: x.centre(unit) + radius(unit), x.width)
        straddled = Buffer(self.program, x.width)
        self.each_unit(x.width, lambda unit: straddled.__setitem__(unit, 0.0))
        least, greatest = emit_forest_bounds(self.program, node, low, high, self.operands.array, straddled)
        total = self.fold(x.width, 0.0, lambda before, unit: before + straddled[unit])
        shares = self.held(
            lambda unit: straddled[unit] / (radius(unit) + specification.precision.underflow**0.5), x.width
        )
        parts = lambda symbol: self.weighted(shares, lambda unit: abs(x.slope(symbol, unit)), x.width)  # noqa: E731
        self.blame.add(total.compare(">", 0.0), parts, self.vector(0.0), total)
        slack, size = self.parameter([2 * specification.reach(node)]), 2 * specification.sizes[node].max()
        return self.intervals(
            node.width, lambda i: (least[i], greatest[i]), size, lambda i: self.vector(slack(i))
        )

    def _may_win(self, position: Index) -> Mask:
        return bits.is_open(
            self.settled[0], self.parameter([bits.of_parts(self.specification.graph)])(position)
        )
