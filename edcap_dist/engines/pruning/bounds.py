"""Walks a graph with affine forms, which writes the instructions that prove the labels of a vector of boxes."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from edcap_dist.engines.codegen.memory import Buffer, Operands
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Mask, Operand, Units, Vector
from edcap_dist.engines.compiled import proof_flags
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.walk import NodeGroup, sources
from edcap_dist.engines.forests.traversal import emit_forest_bounds
from edcap_dist.engines.pruning import curved, linear
from edcap_dist.engines.pruning.forms import AffineForms, AffineWalk, SplitPriorities, argmax_bounds, signs
from edcap_dist.graph import nodes
from edcap_dist.graph.folding import is_first_layer
from edcap_dist.graph.forests import Forest

UNDECIDED = -1.0


class Proof(NamedTuple):
    label: Vector  # of every cell of the box, or UNDECIDED
    flags: Vector
    priorities: Units  # see `SplitPriorities`


def has_rule(node: nodes.Node) -> bool:
    manhattan = isinstance(node, nodes.Distances) and node.power == 1
    return not manhattan and not isinstance(node, nodes.Nearest | nodes.Coupling | nodes.Normalise)


def emit_proof(spec: KernelSpec, operands: Operands, centres: Units, radii: Units, flags: Vector) -> Proof:
    """For boxes whose features lie within the radii of the centres."""
    program, graph = operands.program, spec.graph
    walk, label = BoundsWalk.over(spec, operands, centres, radii, flags), Buffer(program, 1)
    label[0], known, shares = UNDECIDED, walk.flags, walk.shares
    if graph.gate is None:
        return Proof(walk.winner(), known[0], shares.__getitem__)
    with program.builder.if_then(proof_flags.is_unset(flags, proof_flags.GATE_PASSES).any()):
        inner, margin = walk.branch(), float(spec.reference_error[graph.gate][0])
        rejects, passes = signs(inner, inner.value((graph.gate,)), 0, margin, walk.priorities)
        label[0] = rejects.choose(graph.classes, UNDECIDED)
        walk.set_flag(proof_flags.GATE_PASSES, passes)
    wanted = (
        ~proof_flags.is_unset(known[0], proof_flags.GATE_PASSES)
        if proof_flags.gate_goes_first(graph)
        else label[0].compare("==", UNDECIDED)
    )
    with program.builder.if_then(wanted.any()):
        winner = walk.winner()
        stands = winner.compare("==", graph.classes) | ~proof_flags.is_unset(
            known[0], proof_flags.GATE_PASSES
        )
        label[0] = stands.choose(winner, UNDECIDED).maximum(label[0])
    return Proof(label[0], known[0], shares.__getitem__)


@dataclass(kw_only=True)
class BoundsWalk(AffineWalk):
    centres: Units
    radii: Units
    flags: Buffer
    shares: Buffer

    @staticmethod
    def over(
        spec: KernelSpec, operands: Operands, centres: Units, radii: Units, flags: Vector
    ) -> "BoundsWalk":
        program, symbols = operands.program, len(spec.features.axes)
        walk = BoundsWalk(
            program=program,
            spec=spec,
            operands=operands,
            centres=centres,
            radii=radii,
            flags=Buffer(program, 1),
            shares=Buffer(program, symbols + 1),
        )
        walk.flags[0] = flags
        walk.each_unit(symbols + 1, lambda index: walk.shares.__setitem__(index, 0.0), work=1)
        return walk

    @property
    def priorities(self) -> SplitPriorities:
        return SplitPriorities(self, self.shares)

    def set_flag(self, bit: Operand, where: Mask) -> None:
        known = self.flags[0]
        self.flags[0] = (where & proof_flags.is_unset(known, bit)).choose(known + bit, known)

    def winner(self) -> Vector:
        graph = self.spec.graph
        unit_bits = self.parameter([proof_flags.of_units(graph)])
        leader, wins = argmax_bounds(
            self,
            (graph.scores,),
            self.priorities,
            lambda unit, beaten: self.set_flag(unit_bits(unit), beaten),
        )
        return wins.choose(leader.index, UNDECIDED)

    def emit(self, group: NodeGroup) -> AffineForms:
        forms = self._emit(group)
        # Tracing errors back along every path would take time exponential in a residual network's depth.
        return replace(forms, traced_error=None) if self.spec.graph.readers[group[0]] > 1 else forms

    def _emit(self, group: NodeGroup) -> AffineForms:
        node, graph = group[0], self.spec.graph
        if is_first_layer(node):
            return linear.first_layer(self, group, self.centres, self.radii)
        match node:
            case nodes.Constant():
                values = self.parameter([n.values for n in group])
                sizes = max(abs(n.values).max() for n in group)
                slack = self.parameter([self.spec.deviation[each] for each in group])
                ends = lambda unit: (self.vector(values(unit)),) * 2  # noqa: E731
                return self.intervals(node.width, ends, 2 * sizes, lambda unit: self.vector(slack(unit)))
            case nodes.Sum() | nodes.Concat():
                skipping = node is graph.scores and proof_flags.has_parts(graph)
                return linear.combine(self, group, self._may_win if skipping else None)
            case nodes.Product():
                parts = (self.value(sources(group, position)) for position in range(len(node.parts)))
                return reduce(lambda a, b: curved.product(self, a, b), parts)
        x = self.value(source := sources(group))
        match node:
            case nodes.Affine():
                return linear.layer(self, group, x)
            case nodes.Rescale():
                return linear.rescale(self, group, x)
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

    def _step(self, source: NodeGroup, x: AffineForms) -> AffineForms:
        margin = self.parameter([self.spec.reference_error[node] for node in source])

        def ends(unit: Index) -> tuple[Vector, Vector]:
            above, below = signs(self, x, unit, margin(unit), self.priorities)
            return above.choose(1.0, 0.0), below.choose(0.0, 1.0)

        return self.intervals(x.width, ends, 1.0, lambda _: self.vector(0.0))

    def _vote(self, source: NodeGroup, x: AffineForms) -> AffineForms:
        possible = Buffer(self.program, x.width)
        note = lambda unit, beaten: possible.__setitem__(unit, beaten.choose(0.0, 1.0))  # noqa: E731
        leader, wins = argmax_bounds(self, source, self.priorities, note)
        ends = lambda unit: ((wins & leader.is_unit(unit)).choose(1.0, 0.0), possible[unit])  # noqa: E731
        return self.intervals(x.width, ends, 1.0, lambda _: self.vector(0.0))

    def _forest(self, node: Forest, x: AffineForms) -> AffineForms:
        spec = self.spec
        rounding_error = self.rounding_error(x.size) * (not is_first_layer(node.source))
        margin = self.parameter([spec.reach(node.source)])
        radius = self.held(lambda unit: self.radius(x, unit) + rounding_error + margin(unit), x.width)
        low = self.held(lambda unit: x.centre(unit) - radius(unit), x.width)
        high = self.held(lambda unit: x.centre(unit) + radius(unit), x.width)
        straddled = Buffer(self.program, x.width)
        self.each_unit(x.width, lambda unit: straddled.__setitem__(unit, 0.0))
        least, greatest = emit_forest_bounds(self.program, node, low, high, self.operands.array, straddled)
        total = self.fold(x.width, 0.0, lambda before, unit: before + straddled[unit])
        shares = self.held(
            lambda unit: straddled[unit] / (radius(unit) + spec.precision.underflow**0.5), x.width
        )
        parts = lambda symbol: self.weighted(shares, lambda unit: abs(x.slope(symbol, unit)), x.width)  # noqa: E731
        self.priorities.add(total.compare(">", 0.0), parts, self.vector(0.0), total)
        slack, size = self.parameter([2 * spec.reach(node)]), 2 * spec.sizes[node].max()
        return self.intervals(
            node.width, lambda i: (least[i], greatest[i]), size, lambda i: self.vector(slack(i))
        )

    def _may_win(self, position: Index) -> Mask:
        return proof_flags.is_unset(
            self.flags[0], self.parameter([proof_flags.of_parts(self.spec.graph)])(position)
        )
