"""Affine forms (affine arithmetic): a node's units over a box, as linear functions of the features plus an error.

Comparisons of forms say which score beats which at every cell, and where to split a box if none does.
"""

from collections.abc import Callable
from dataclasses import dataclass

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Mask, Operand, Units, Vector
from edcap_dist.engines.compiled.walk import GraphWalk, NodeGroup
from edcap_dist.graph.rounding import FLOAT64


@dataclass(frozen=True)
class AffineForms:
    """An affine form for each unit of a node, with a box in each lane.

    At each cell of the box, unit i is within `error(i)` of `centre(i) + sum(slope(f, i) * z[f])`.
    The symbols z are the cell's features, each scaled to run from -1 to 1 over the box.
    """

    width: int
    centre: Units
    slope: Callable[[Index, Index], Vector]
    error: Units
    size: Vector  # no unit's centre, slopes and error add up to more; rounding is charged by it
    # The error of a weighted sum of the units. Tracing the weights back through the layers lets errors cancel.
    traced_error: Callable[[Units], Vector] | None = None


class FormBuffer:
    def __init__(self, walk: "AffineWalk", width: int) -> None:
        self._walk, self.width = walk, width
        self.centres, self.errors = Buffer(walk.program, width), Buffer(walk.program, width)
        self._slopes = Buffer(walk.program, walk.symbols * width)

    def slope(self, symbol: Index, unit: Index) -> Vector:
        return self._slopes[symbol * self.width + unit]

    def set_slope(self, symbol: Index, unit: Index, value: Vector | float) -> None:
        self._slopes[symbol * self.width + unit] = value

    def set_slopes(self, unit: Index, slopes: Units) -> None:
        self._walk.each_symbol(lambda symbol: self.set_slope(symbol, unit, slopes(symbol)))

    def forms(self, size: Vector, traced_error: Callable[[Units], Vector] | None = None) -> AffineForms:
        centre, error = self.centres.__getitem__, self.errors.__getitem__
        return AffineForms(self.width, centre, self.slope, error, size, traced_error)


@dataclass(kw_only=True)
class AffineWalk(GraphWalk[AffineForms]):
    """A walk whose values are affine forms, with the arithmetic that the nodes' rules share."""

    @property
    def symbols(self) -> int:
        return len(self.spec.features.axes)

    def rounding_error(self, size: Vector, roundings: float = 0) -> Vector:
        """What so many roundings at this size, and those of adding up a form, can amount to."""
        relative = (roundings + self.symbols + 8) * self.spec.precision.roundoff
        return size.multiply_add(relative, self.spec.precision.underflow**0.5)

    def each_symbol(self, body: Callable[[Index], object], work: int = 2) -> None:
        self.program.repeat(self.symbols, body, work)

    def sum_of_sizes(self, units: Units, width: int) -> Vector:
        return self.fold(width, -0.0, lambda total, unit: total + abs(units(unit)), work=2)

    def spread(self, slopes: Units) -> Vector:
        return self.sum_of_sizes(slopes, self.symbols)

    def radius(self, x: AffineForms, unit: Index) -> Vector:
        return self.spread(lambda symbol: x.slope(symbol, unit)) + x.error(unit)

    def only(self, unit: Index) -> Units:
        """Weights that pick one unit."""
        return self.one_hot(Vector.count(self.program, unit))

    def weighted(self, weights: Units, values: Units, width: int) -> Vector:
        return self.fold(width, -0.0, lambda total, i: weights(i).multiply_add(values(i), total), work=3)

    def lumped_error(self, x: AffineForms, weights: Units) -> Vector:
        return self.weighted(lambda unit: abs(weights(unit)), x.error, x.width)

    def error_of_sum(self, x: AffineForms, weights: Units) -> Vector:
        return self.lumped_error(x, weights) if x.traced_error is None else x.traced_error(weights)

    def final_error(self, x: AffineForms, weights: Units) -> Vector:
        """As `error_of_sum`, with room for its own rounding: a few roundoffs of the lumped error for each term."""
        lumped = self.lumped_error(x, weights)
        if x.traced_error is None:
            return lumped
        room = 4 * sum(node.width for node in self.spec.graph.nodes) * self.spec.precision.roundoff
        return lumped.multiply_add(room, x.traced_error(weights)).minimum(lumped)

    def intervals(
        self,
        width: int,
        ends: Callable[[Index], tuple[Vector, Vector]],
        size: float,
        slack: Callable[[Index], Operand] = lambda _: 0.0,
    ) -> AffineForms:
        """AffineForms with no slopes, from each unit's least and greatest value, widened by `slack`."""
        centres, errors = Buffer(self.program, width), Buffer(self.program, width)

        def write(unit: Index) -> None:
            low, high = ends(unit)
            centres[unit], errors[unit] = (low + high) * 0.5, (high - low).multiply_add(0.5, slack(unit))

        self.each_unit(width, write, work=64)
        zero = self.vector(0.0)
        return AffineForms(width, centres.__getitem__, lambda *_: zero, errors.__getitem__, self.vector(size))


@dataclass(frozen=True)
class SplitPriorities:
    """The branching heuristic: how much each feature's slope, and last the errors, keep a box undecided."""

    walk: AffineWalk
    shares: Buffer

    def add(self, undecided: Mask, slopes: Units, error: Vector, radius: Vector) -> None:
        weight, symbols = undecided.choose(1 / radius, 0.0), self.walk.symbols

        def add(symbol: Index) -> None:
            self.shares[symbol] = abs(slopes(symbol)).multiply_add(weight, self.shares[symbol])

        self.walk.each_symbol(add)
        self.shares[symbols] = error.multiply_add(weight, self.shares[symbols])


def signs(
    walk: AffineWalk, x: AffineForms, unit: Index, margin: Operand, priorities: SplitPriorities
) -> tuple[Mask, Mask]:
    """Where the unit is above the margin at every cell, and where it is below minus the margin."""
    rest = walk.spread(lambda symbol: x.slope(symbol, unit)) + walk.rounding_error(x.size) + margin
    room = abs(x.centre(unit)) - rest
    error = _refined(walk, x, walk.only(unit), x.error(unit), room)
    decided, positive = room.compare(">", error), x.centre(unit).compare(">", 0.0)
    priorities.add(~decided, lambda symbol: x.slope(symbol, unit), error, rest + error)
    return decided & positive, decided & ~positive


@dataclass(frozen=True)
class Leader:
    """The unit whose form has the largest centre."""

    index: Vector
    centre: Vector
    slopes: Units
    error: Vector

    def is_unit(self, unit: Index) -> Mask:
        return self.index.compare("==", Vector.count(self.index.program, unit))


def leader_of(walk: AffineWalk, x: AffineForms) -> Leader:
    slopes = Buffer(walk.program, walk.symbols)
    walk.fill(slopes, walk.symbols, lambda symbol: x.slope(symbol, 0), work=2)

    def step(before: Index, carried: list[Vector]) -> list[Vector]:
        unit, ahead = before + 1, x.centre(before + 1).compare(">", carried[1])
        walk.fill(slopes, walk.symbols, lambda f: ahead.choose(x.slope(f, unit), slopes[f]), work=2)
        own = Vector.count(walk.program, unit), x.centre(unit), x.error(unit)
        return [ahead.choose(new, old) for new, old in zip(own, carried, strict=True)]

    first = [walk.vector(0.0), x.centre(0), x.error(0)]
    index, centre, error = walk.program.reduce(x.width - 1, first, step, 64)
    return Leader(index, centre, slopes.__getitem__, error)


def argmax_bounds(
    walk: AffineWalk, group: NodeGroup, priorities: SplitPriorities, on_rival: Callable[[Index, Mask], object]
) -> tuple[Leader, Mask]:
    """The leader, and where it wins at every cell. `on_rival` is told where each unit loses at every cell."""
    x, spec = walk.value(group), walk.spec
    # The lead that the reference cannot lose in its own rounding.
    margin = 2 * max(spec.reference_error[node].max() for node in group) + FLOAT64.roundoff
    # Scores that are whole steps apart tie where they differ by less than a step, and the first wins a tie.
    tie = 0.75 * min(spec.grains[node] for node in group)
    program, leader, rivals = walk.program, leader_of(walk, x), Buffer(walk.program, 1)
    rivals[0], rounding_error = 0.0, walk.rounding_error(x.size * 2) + margin
    with program.loop(x.width) as unit:
        slopes = walk.held(lambda symbol: leader.slopes(symbol) - x.slope(symbol, unit), walk.symbols)
        rest, itself = walk.spread(slopes) + rounding_error, leader.is_unit(unit)
        room, rival = itself.choose(-1.0, leader.centre - x.centre(unit) - rest), Vector.count(program, unit)
        room = rival.compare(">", leader.index).choose(room + tie, room)

        def difference(other: Index) -> Vector:
            return leader.is_unit(other).choose(1.0, 0.0) - walk.only(unit)(other)

        error = _refined(walk, x, difference, leader.error + x.error(unit), room)
        beaten = room.compare(">", error)
        priorities.add(~beaten & ~itself, slopes, error, rest + error)
        rivals[0] = (beaten | itself).choose(rivals[0], 1.0)
        on_rival(unit, beaten)
    return leader, rivals[0].compare("==", 0.0)


def _refined(walk: AffineWalk, x: AffineForms, weights: Units, lumped: Vector, room: Vector) -> Vector:
    """The error of the weighted sum. It is traced back only where a smaller one could fit the room."""
    if x.traced_error is None:
        return lumped
    error = Buffer(walk.program, 1)
    error[0] = lumped
    with walk.program.builder.if_then((room.compare(">", 0.0) & room.compare("<=", lumped)).any()):
        error[0] = walk.final_error(x, walk.held(weights, x.width))
    return error[0]
