"""Decisions over a box: which score beats which at every cell, and what stands in the way where none does."""

from collections.abc import Callable
from dataclasses import dataclass

from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Operand, Vector
from edcap_dist.engines.compiled.walk import Bundle, Units
from edcap_dist.engines.pruning.forms import Forms, FormWalk
from edcap_dist.graph.rounding import FLOAT64


@dataclass(frozen=True)
class Blame:
    """Shares of the doubt in a box's undecided comparisons: one for each feature's slope, and last the errors'."""

    walk: FormWalk
    shares: Buffer

    def add(self, undecided: Mask, slopes: Units, error: Vector, radius: Vector) -> None:
        weight, symbols = undecided.choose(1 / radius, 0.0), self.walk.symbols

        def add(symbol: Index) -> None:
            self.shares[symbol] = abs(slopes(symbol)).multiply_add(weight, self.shares[symbol])

        self.walk.each_symbol(add)
        self.shares[symbols] = error.multiply_add(weight, self.shares[symbols])


def signs(walk: FormWalk, x: Forms, unit: Index, margin: Operand, blame: Blame) -> tuple[Mask, Mask]:
    """Where the unit is above the margin at every cell, and where it is below minus the margin."""
    rest = walk.spread(lambda symbol: x.slope(symbol, unit)) + walk.rounding_error(x.size) + margin
    room = abs(x.centre(unit)) - rest
    error = _refined(walk, x, walk.only(unit), x.error(unit), room)
    decided, positive = room.compare(">", error), x.centre(unit).compare(">", 0.0)
    blame.add(~decided, lambda symbol: x.slope(symbol, unit), error, rest + error)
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


def leader_of(walk: FormWalk, x: Forms) -> Leader:
    slopes = Buffer(walk.program, walk.symbols)
    walk.each_symbol(lambda symbol: slopes.__setitem__(symbol, x.slope(symbol, 0)))

    def step(before: Index, carried: list[Vector]) -> list[Vector]:
        unit, ahead = before + 1, x.centre(before + 1).compare(">", carried[1])
        walk.each_symbol(
            lambda symbol: slopes.__setitem__(symbol, ahead.choose(x.slope(symbol, unit), slopes[symbol]))
        )
        own = Vector.count(walk.program, unit), x.centre(unit), x.error(unit)
        return [ahead.choose(new, old) for new, old in zip(own, carried, strict=True)]

    index, centre, error = walk.program.reduce(
        x.width - 1, [walk.vector(0.0), x.centre(0), x.error(0)], step, 64
    )
    return Leader(index, centre, slopes.__getitem__, error)


def argmax_bounds(
    walk: FormWalk, bundle: Bundle, blame: Blame, on_rival: Callable[[Index, Mask], object]
) -> tuple[Leader, Mask]:
    """The leader, and where it wins at every cell. `on_rival` is told where each unit loses at every cell."""
    x, specification = walk.value(bundle), walk.specification
    # The lead that the reference cannot lose in its own rounding.
    margin = 2 * max(specification.reference_error[node].max() for node in bundle) + FLOAT64.roundoff
    # Scores that are whole steps apart tie where they differ by less than a step, and the first wins a tie.
    tie = 0.75 * min(specification.grains[node] for node in bundle)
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
        blame.add(~beaten & ~itself, slopes, error, rest + error)
        rivals[0] = (beaten | itself).choose(rivals[0], 1.0)
        on_rival(unit, beaten)
    return leader, rivals[0].compare("==", 0.0)


def _refined(walk: FormWalk, x: Forms, weights: Units, lumped: Vector, room: Vector) -> Vector:
    """The error of the weighted sum. It is traced back only where a smaller one could fit the room."""
    if x.traced_error is None:
        return lumped
    error = Buffer(walk.program, 1)
    error[0] = lumped
    with walk.program.builder.if_then((room.compare(">", 0.0) & room.compare("<=", lumped)).any()):
        error[0] = walk.final_error(x, walk.held(weights, x.width))
    return error[0]
