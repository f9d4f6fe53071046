"""Affine forms: a node's units over a box, as linear functions of the features plus an error."""

from collections.abc import Callable
from dataclasses import dataclass

from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.vectors import Buffer, Vector
from edcap_dist.engines.compiled.walk import Units, Walk


@dataclass(frozen=True)
class Forms:
    """At each cell of a lane's box, unit i is within `error(i)` of `centre(i) + sum(slope(f, i) * z[f])`.

    z is the cell's features, each scaled to run from -1 to 1 over the box.
    """

    width: int
    centre: Units
    slope: Callable[[Index, Index], Vector]
    error: Units
    size: Vector  # no unit's centre, slopes and error add up to more; rounding is charged by it
    # The error of a weighted sum of the units. Tracing the weights back through the layers lets errors cancel.
    traced_error: Callable[[Units], Vector] | None = None


class FormBuffer:
    def __init__(self, walk: Walk, symbols: int, width: int) -> None:
        self.width = width
        self.centres, self.errors = Buffer(walk.program, width), Buffer(walk.program, width)
        self._slopes = Buffer(walk.program, symbols * width)

    def slope(self, symbol: Index, unit: Index) -> Vector:
        return self._slopes[symbol * self.width + unit]

    def set_slope(self, symbol: Index, unit: Index, value: Vector | float) -> None:
        self._slopes[symbol * self.width + unit] = value

    def forms(self, size: Vector, traced_error: Callable[[Units], Vector] | None = None) -> Forms:
        return Forms(
            self.width, self.centres.__getitem__, self.slope, self.errors.__getitem__, size, traced_error
        )


@dataclass(kw_only=True)
class FormWalk(Walk[Forms]):
    """The arithmetic on forms that the nodes' rules share."""

    @property
    def symbols(self) -> int:
        return len(self.specification.features.axes)

    def rounding_error(self, size: Vector, roundings: float = 0) -> Vector:
        """What so many roundings at this size, and those of adding up a form, can amount to."""
        precision = self.specification.precision
        return size.multiply_add(
            (roundings + self.symbols + 8) * precision.roundoff, precision.underflow**0.5
        )

    def buffer(self, width: int) -> FormBuffer:
        return FormBuffer(self, self.symbols, width)

    def each_symbol(self, body: Callable[[Index], object], work: int = 2) -> None:
        self.program.repeat(self.symbols, body, work)

    def spread(self, slopes: Units) -> Vector:
        return self.fold(self.symbols, -0.0, lambda total, symbol: total + abs(slopes(symbol)), work=2)

    def radius(self, x: Forms, unit: Index) -> Vector:
        return self.spread(lambda symbol: x.slope(symbol, unit)) + x.error(unit)

    def only(self, unit: Index) -> Units:
        """Weights that pick one unit."""
        chosen = Vector.count(self.program, unit)
        return lambda other: chosen.compare("==", Vector.count(self.program, other)).choose(1.0, 0.0)

    def weighted(self, weights: Units, values: Units, width: int) -> Vector:
        return self.fold(width, -0.0, lambda total, i: weights(i).multiply_add(values(i), total), work=3)

    def lumped_error(self, x: Forms, weights: Units) -> Vector:
        return self.weighted(lambda unit: abs(weights(unit)), x.error, x.width)

    def error_of_sum(self, x: Forms, weights: Units) -> Vector:
        return self.lumped_error(x, weights) if x.traced_error is None else x.traced_error(weights)

    def final_error(self, x: Forms, weights: Units) -> Vector:
        """As `error_of_sum`, with room for its own rounding: a few roundoffs of the lumped error for each term."""
        lumped = self.lumped_error(x, weights)
        if x.traced_error is None:
            return lumped
        room = (
            4
            * sum(node.width for node in self.specification.graph.nodes)
            * self.specification.precision.roundoff
        )
        return lumped.multiply_add(room, x.traced_error(weights)).minimum(lumped)

    def intervals(
        self, width: int, ends: Callable[[Index], tuple[Vector, Vector]], size: float, slack: Units
    ) -> Forms:
        """Forms with no slopes, from each unit's least and greatest value, widened by `slack`."""
        centres, errors = Buffer(self.program, width), Buffer(self.program, width)

        def write(unit: Index) -> None:
            low, high = ends(unit)
            centres[unit], errors[unit] = (low + high) * 0.5, (high - low).multiply_add(0.5, slack(unit))

        self.each_unit(width, write, work=64)
        zero = self.vector(0.0)
        return Forms(width, centres.__getitem__, lambda *_: zero, errors.__getitem__, self.vector(size))
