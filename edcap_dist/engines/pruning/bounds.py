"""Bound propagation: the instructions that prove boxes' labels, and the rule for each kind of node."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from edcap_dist.engines.codegen.memory import Buffer, Operands
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Mask, Operand, Units, Vector
from edcap_dist.engines.compiled import proof_flags
from edcap_dist.engines.compiled.proof_flags import GATE_PASSES, is_unset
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


def emit_proof(spec: KernelSpec, operands: Operands, centres: Units, radii: Units, flags: Vector) -> Proof:
    """For boxes whose features lie within the radii of the centres."""
    program, graph = operands.program, spec.graph
    if isinstance(graph.scores, nodes.Pair):
        return _prove_pair(graph.scores, spec, operands, centres, radii, flags)
    walk, label = BoundsWalk.over(spec, operands, centres, radii, flags), Buffer(program, 1)
    label[0], known, shares = UNDECIDED, walk.flags, walk.shares
    if graph.gate is None:
        return Proof(walk.winner(), known[0], shares.__getitem__)
    with program.builder.if_then(is_unset(flags, GATE_PASSES).any()):
        inner, margin = walk.branch(), float(spec.reference_error[graph.gate][0])
        rejects, passes = signs(inner, inner.value((graph.gate,)), 0, margin, walk.priorities)
        label[0] = rejects.choose(graph.classes, UNDECIDED)
        walk.set_flag(GATE_PASSES, passes)
    if proof_flags.gate_goes_first(graph):
        wanted = ~is_unset(known[0], GATE_PASSES)
    else:
        wanted = label[0].compare("==", UNDECIDED)
    with program.builder.if_then(wanted.any()):
        winner = walk.winner()
        stands = winner.compare("==", graph.classes) | ~is_unset(known[0], GATE_PASSES)
        label[0] = stands.choose(winner, UNDECIDED).maximum(label[0])
    return Proof(label[0], known[0], shares.__getitem__)


def _prove_pair(
    pair: nodes.Pair, spec: KernelSpec, operands: Operands, centres: Units, radii: Units, flags: Vector
) -> Proof:
    """A box remembers each classifier's label once it is proved, and is then halved for the other's sake alone."""
    program, symbols = operands.program, len(spec.features.axes) + 1
    shares = Buffer(program, symbols)
    program.repeat(symbols, lambda symbol: shares.__setitem__(symbol, 0.0), 1)

    def prove(graph: nodes.Graph, own_flags: Vector, proved: Vector) -> tuple[Vector, Vector]:
        known, is_open = Buffer(program, 2), proved.compare("==", UNDECIDED)
        known[0], known[1] = own_flags, proved
        with program.builder.if_then(is_open.any()):
            proof = emit_proof(replace(spec, graph=graph), operands, centres, radii, own_flags)
            known[0], known[1] = proof.flags, is_open.choose(proof.label, proved)
            stays_open = known[1].compare("==", UNDECIDED)

            def add(symbol: Index) -> None:
                shares[symbol] = shares[symbol] + stays_open.choose(proof.priorities(symbol), 0.0)

            program.repeat(symbols, add, 2)
        return known[0], known[1]

    old, new = (
        prove(each, *half) for each, half in zip(pair.graphs, proof_flags.of_pair(flags), strict=True)
    )
    label = old[1].multiply_add(float(pair.sizes[1]), new[1])
    is_open = old[1].minimum(new[1]).compare("==", UNDECIDED)
    return Proof(is_open.choose(UNDECIDED, label), proof_flags.for_pair(old, new), shares.__getitem__)


@dataclass(kw_only=True)
class BoundsWalk(AffineWalk):
    """The walk whose values are affine forms, with a box in each lane."""

    centres: Units
    radii: Units
    flags: Buffer
    shares: Buffer

    @staticmethod
    def over(
        spec: KernelSpec, operands: Operands, centres: Units, radii: Units, flags: Vector
    ) -> "BoundsWalk":
        program, symbols = operands.program, len(spec.features.axes)
        known, shares = Buffer(program, 1), Buffer(program, symbols + 1)
        walk = BoundsWalk(program, spec, operands, centres=centres, radii=radii, flags=known, shares=shares)
        known[0] = flags
        walk.fill(shares, symbols + 1, lambda _: 0.0, work=1)
        return walk

    @property
    def priorities(self) -> SplitPriorities:
        return SplitPriorities(self, self.shares)

    def set_flag(self, bit: Operand, where: Mask) -> None:
        known = self.flags[0]
        self.flags[0] = (where & is_unset(known, bit)).choose(known + bit, known)

    def winner(self) -> Vector:
        graph = self.spec.graph
        unit_bits = self.parameter([proof_flags.of_units(graph)])

        def rule_out(unit: Index, beaten: Mask) -> None:
            self.set_flag(unit_bits(unit), beaten)

        leader, wins = argmax_bounds(self, (graph.scores,), self.priorities, rule_out)
        return wins.choose(leader.index, UNDECIDED)

    def emit(self, group: NodeGroup) -> AffineForms:
        forms = RULES[group[0]](self, group)
        # Tracing errors back along every path would take time exponential in a residual network's depth.
        return replace(forms, traced_error=None) if self.spec.graph.readers[group[0]] > 1 else forms


def _constant(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    values, size = walk.parameter([n.values for n in group]), 2 * max(abs(n.values).max() for n in group)
    slack = walk.parameter([walk.spec.deviation[node] for node in group])
    return walk.intervals(group[0].width, lambda unit: (walk.vector(values(unit)),) * 2, size, slack)


def _affine(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    if is_first_layer(group[0]):
        return linear.first_layer(walk, group, walk.centres, walk.radii)
    return linear.layer(walk, group)


def _concat(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    if group[0] is walk.spec.graph.scores and proof_flags.has_parts(walk.spec.graph):
        return linear.combine(walk, group, lambda part: proof_flags.may_win(walk, walk.flags[0], part))
    return linear.combine(walk, group)


def _step(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    x, margin = walk.source(group), walk.parameter([walk.spec.reference_error[n.source] for n in group])

    def ends(unit: Index) -> tuple[Vector, Vector]:
        above, below = signs(walk, x, unit, margin(unit), walk.priorities)
        return above.choose(1.0, 0.0), below.choose(0.0, 1.0)

    return walk.intervals(x.width, ends, 1.0)


def _vote(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    width = walk.source(group).width
    possible = Buffer(walk.program, width)

    def note(unit: Index, beaten: Mask) -> None:
        possible[unit] = beaten.choose(0.0, 1.0)

    leader, wins = argmax_bounds(walk, sources(group), walk.priorities, note)
    return walk.intervals(width, lambda i: ((wins & leader.is_unit(i)).choose(1.0, 0.0), possible[i]), 1.0)


def _forest(walk: BoundsWalk, group: NodeGroup) -> AffineForms:
    node, x, spec = group[0], walk.source(group), walk.spec
    rounding_error = walk.rounding_error(x.size) * (not is_first_layer(node.source))
    margin, tiny = walk.parameter([spec.reach(node.source)]), spec.precision.underflow**0.5
    radius = walk.held(lambda unit: walk.radius(x, unit) + rounding_error + margin(unit), x.width)
    low = walk.held(lambda unit: x.centre(unit) - radius(unit), x.width)
    high = walk.held(lambda unit: x.centre(unit) + radius(unit), x.width)
    straddled = walk.buffered(lambda _: 0.0, x.width)
    least, greatest = emit_forest_bounds(walk.program, node, low, high, walk.operands.array, straddled)
    total = walk.fold(x.width, 0.0, lambda before, unit: before + straddled[unit])
    shares = walk.held(lambda unit: straddled[unit] / (radius(unit) + tiny), x.width)

    def share_of(symbol: Index) -> Vector:
        return walk.weighted(shares, lambda unit: abs(x.slope(symbol, unit)), x.width)

    walk.priorities.add(total.compare(">", 0.0), share_of, walk.vector(0.0), total)
    slack, size = walk.parameter([2 * spec.reach(node)]), 2 * spec.sizes[node].max()
    return walk.intervals(node.width, lambda unit: (least[unit], greatest[unit]), size, slack)


_FOLDED, _VISITED = "folded into an Affine", "every cell is visited instead"
_APART = "each classifier is bounded alone"
RULES = nodes.RuleTable[Callable[[BoundsWalk, NodeGroup], AffineForms]](
    {
        nodes.Constant: _constant,
        nodes.Rescale: linear.rescale,
        nodes.Affine: _affine,
        nodes.Activation: curved.elementwise,
        nodes.Decay: curved.elementwise,
        nodes.Step: _step,
        nodes.Vote: _vote,
        nodes.Softmax: curved.softmax,
        nodes.Norm: curved.norm,
        nodes.Distances: curved.squared_distances,
        Forest: _forest,
        nodes.Product: curved.product,
        nodes.Sum: linear.combine,
        nodes.Concat: _concat,
    },
    lacks={
        nodes.Input: _FOLDED,
        nodes.Slice: _FOLDED,
        nodes.Pair: _APART,
        nodes.Normalise: _VISITED,
        nodes.Nearest: _VISITED,
        nodes.Coupling: _VISITED,
    },
)


def has_rule(node: nodes.Node) -> bool:
    """Whether a graph with this node can be pruned. The rule for distances covers only squared ones."""
    manhattan = isinstance(node, nodes.Distances) and node.power == 1
    return not manhattan and (node in RULES or RULES.lacks.get(type(node)) in (_FOLDED, _APART))
