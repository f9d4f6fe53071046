"""The affine forms of nodes that are not linear: a linear relaxation, and an error that covers the curve."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import FRACTION_BITS, Units, Vector, polynomial
from edcap_dist.engines.compiled.layers import emit_layer
from edcap_dist.engines.compiled.walk import NodeGroup, sources
from edcap_dist.engines.pruning.forms import AffineForms, AffineWalk, FormBuffer, leader_of
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E

# Where a logistic chord is flatter than this, the curve strays from it by less than a roundoff.
_FLATTEST = 2.0**-56
# log2(1 + m) is m + m (1 - m) times this polynomial, to within _LOG2_ERROR.
_LOG2_TERMS, _LOG2_ERROR = (0.43807325, -0.23669342, 0.08030730), 2e-4

_RELAXATION_WORK = 64


class Band(NamedTuple):
    """The function is within `error` of `centre + slope * (x - the interval's centre)`, but for rounding."""

    centre: Vector
    slope: Vector
    error: Vector


def _relax(node: nodes.Activation | nodes.Decay, centre: Vector, radius: Vector) -> Band:
    """The band around the function's chord over an interval, whose radius is positive."""
    if isinstance(node, nodes.Decay):
        return _decay(node.rate, centre, radius)
    function, low, high = ACTIVATIONS[node.function], centre - radius, centre + radius
    first, last = (function.traced(end, *node.arguments) for end in (low, high))
    middle, slope = (first + last) * 0.5, (last - first) * 0.5 / radius

    def above_chord(x: Vector, value: Vector) -> Vector:
        return (centre - x).multiply_add(slope, value - middle)

    if node.function == "logistic2":
        # The curve is parallel to the chord at t and -t, where f (1 - f) is known from the slope.
        product = (slope * -LOG2_E).maximum(_FLATTEST)
        larger = product.multiply_add(-1.0, 0.25).maximum(0).sqrt() + 0.5
        smaller = product / larger
        t = _rough_log2(larger / smaller)
        below, above = (
            (x.compare(">", low) & x.compare("<", high)).choose(above_chord(x, value), 0.0)
            for x, value in ((t, smaller), (t * -1, larger))
        )
        below, above, curve = below.minimum(0), above.maximum(0), product * _LOG2_ERROR
    else:
        corners = [low.maximum(kink).minimum(high) for kink in function.kinks(*node.arguments)]
        gaps = [above_chord(x, function.traced(x, *node.arguments)) for x in corners]
        zero = Vector.of(centre.program, 0.0)
        below, above = reduce(Vector.minimum, gaps, zero), reduce(Vector.maximum, gaps, zero)
        curvature, steepest = function.curvature(*node.arguments), function.steepest(*node.arguments)
        curve = (radius * (curvature / 2)).minimum(steepest) * radius if curvature else zero
    return Band((below + above).multiply_add(0.5, middle), slope, (above - below).multiply_add(0.5, curve))


def _rounding_terms(node: nodes.Activation | nodes.Decay) -> tuple[float, float]:
    """Roundoffs that `_relax` can err by: so many for each unit of the input's size, and so many more."""
    if isinstance(node, nodes.Decay):
        return 16 * node.rate, 64.0
    function = ACTIVATIONS[node.function]
    roundoffs, at_zero = 4 * function.roundoffs + 16, abs(float(function.exact(0.0, *node.arguments)))
    return roundoffs * function.steepest(*node.arguments), roundoffs * (1 + at_zero)


def _decay(rate: float, centre: Vector, radius: Vector) -> Band:
    """The input is never negative. Over z e-foldings, the curve sags by at most z / 8 of its fall."""
    low = (centre - radius).maximum(0)
    width = (centre + radius - low).maximum(radius * 2.0**-10)
    first, last = (end.decay(rate) for end in (low, low + width))
    slope, half_sag = (last - first) / width, abs(first - last) * (width * (rate / 16)).minimum(0.5)
    return Band((centre - low).multiply_add(slope, first) - half_sag, slope, half_sag)


def _rough_log2(x: Vector) -> Vector:
    """Of a positive number. Its bits, read as a whole number, are already its exponent and then its fraction."""
    builder, bits = x.program.builder, x.program.config.bits
    whole = builder.bitcast(x.value, ir.VectorType(ir.IntType(bits), x.program.config.lanes))
    bias = 2 ** (bits - FRACTION_BITS[bits] - 2) - 1
    linear = x.like(builder.sitofp(whole, x.program.vector)).multiply_add(2.0 ** -FRACTION_BITS[bits], -bias)
    fraction = linear - linear.floor()
    return (fraction * (1 - fraction)).multiply_add(polynomial(fraction, _LOG2_TERMS), linear)


def elementwise(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    node, x = group[0], walk.source(group)
    program, result = walk.program, FormBuffer(walk, x.width)
    gains, own_errors = Buffer(program, x.width), Buffer(program, x.width)
    widening = walk.rounding_error(x.size)
    rounding_error = walk.rounding_error(x.size.multiply_add(*_rounding_terms(node)) * (1 / 8))

    def step(size: Vector, unit: Index) -> Vector:
        radius = walk.radius(x, unit) + widening
        band = _relax(node, x.centre(unit), radius)
        gains[unit], own_errors[unit] = band.slope, (own := band.error + rounding_error)
        error = abs(band.slope).multiply_add(x.error(unit), own)
        result.centres[unit], result.errors[unit] = band.centre, error
        result.set_slopes(unit, lambda symbol: x.slope(symbol, unit) * band.slope)
        return size.maximum(abs(band.slope).multiply_add(radius, abs(band.centre) + own))

    def traced_error(outer: Units) -> Vector:
        own = walk.weighted(lambda unit: abs(outer(unit)), own_errors.__getitem__, x.width)
        return own + walk.error_of_sum(x, walk.held(lambda unit: outer(unit) * gains[unit], x.width))

    return result.forms(walk.fold(x.width, 0.0, step, _RELAXATION_WORK), traced_error)


def norm(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    """A norm is at least the part along the centre's direction, and passes it only through the part across."""
    x = walk.source(group)
    length = walk.sum_of_powers(x.centre, x.width).sqrt()
    inverse = 1 / (length + (rounding_error := walk.rounding_error(x.size * x.width, x.width)))
    direction = walk.held(lambda unit: x.centre(unit) * inverse, x.width)
    slopes = Buffer(walk.program, walk.symbols)
    walk.fill(slopes, walk.symbols, lambda f: walk.weighted(direction, partial(x.slope, f), x.width), work=64)
    error = walk.final_error(x, direction)
    spread = walk.spread(slopes.__getitem__)
    least, half_gap = length - spread - error, Buffer(walk.program, 1)

    def write_gap(errors: Units) -> None:
        across = walk.sum_of_powers(lambda i: walk.spread(lambda f: x.slope(f, i)) + errors(i), x.width)
        half_gap[0] = (least.multiply_add(least, across).sqrt() - least) * 0.5

    write_gap(x.error)
    # Tracing each unit's error costs half as much again, and pays where the gap is what keeps a small box open.
    if x.traced_error is not None:
        promising = least.compare(">", length * 0.7) & half_gap[0].compare(">", (spread + error) * 0.25)
        with walk.program.builder.if_then(promising.any()):
            errors = Buffer(walk.program, x.width)
            with walk.program.loop(x.width) as unit:
                errors[unit] = walk.final_error(x, walk.held(walk.only(unit), x.width))
            write_gap(errors.__getitem__)
    centre, error = length + half_gap[0], error + half_gap[0] + rounding_error * 8
    size = centre + spread + error
    return AffineForms(1, lambda _: centre, lambda symbol, _: slopes[symbol], lambda _: error, size)


def product(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    parts = (walk.value(sources(group, position)) for position in range(len(group[0].parts)))
    return reduce(lambda a, b: _times(walk, a, b), parts)


def _times(walk: AffineWalk, a: AffineForms, b: AffineForms) -> AffineForms:
    result, size = FormBuffer(walk, a.width), a.size * b.size
    rounding_error, square = walk.rounding_error(size * 2), a is b

    def write(unit: Index) -> None:
        left, right = a.centre(unit), b.centre(unit)
        # A square's second-order term has one sign.
        second_order = walk.radius(a, unit) * walk.radius(b, unit) * (0.5 if square else 1)
        result.centres[unit] = left.multiply_add(right, second_order if square else 0.0)
        first_order = abs(left) * b.error(unit) + abs(right) * a.error(unit)
        result.errors[unit] = first_order + second_order + rounding_error
        result.set_slopes(unit, lambda f: left * b.slope(f, unit) + right * a.slope(f, unit))

    walk.each_unit(a.width, write, _RELAXATION_WORK)
    return result.forms(size + rounding_error)


def squared_distances(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    """With x = c + d: |c - p|^2 + 2 (c - p).d + |d|^2. The last term is the same for every point."""
    node, x = group[0], walk.source(group)
    result = FormBuffer(walk, node.width)
    point = walk.parameter([node.points])
    centre = walk.held(x.centre, x.width)
    reach = x.size + float(abs(node.points).max())
    size = reach * reach * x.width
    half_square = walk.sum_of_powers(lambda i: walk.radius(x, i), x.width) * 0.5
    source_error = walk.fold(x.width, 0.0, lambda total, unit: total + x.error(unit))
    own = (source_error * 2).multiply_add(reach, walk.rounding_error(size * 4, x.width))

    def carry(symbol: Index) -> None:
        slopes = walk.held(lambda unit: x.slope(symbol, unit) * 2, x.width)
        common, apart = walk.weighted(centre, slopes, x.width), emit_layer(walk, [node.points.T], slopes)
        walk.each_unit(node.width, lambda unit: result.set_slope(symbol, unit, common - apart(unit)))

    def centre_of(unit: Index) -> Vector:
        return walk.sum_of_powers(lambda f: centre(f) - point(unit * x.width + f), x.width) + half_square

    def traced_error(outer: Units) -> Vector:
        common = abs(walk.fold(node.width, 0.0, lambda total, unit: total + outer(unit))) * half_square
        weight = walk.fold(node.width, 0.0, lambda total, unit: total + abs(outer(unit)))
        return weight.multiply_add(own, common)

    walk.each_symbol(carry, work=max(128, node.points.size))
    walk.fill(result.centres, node.width, centre_of, _RELAXATION_WORK)
    error = half_square + own
    return replace(result.forms(size + own, traced_error), error=lambda _: error)


def softmax(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    """Scores are taken relative to the leader, so what they have in common does not count as doubt."""
    x = walk.source(group)
    leader, rounding_error = leader_of(walk, x), walk.rounding_error(x.size * 4)
    least, most = Buffer(walk.program, x.width), Buffer(walk.program, x.width)

    def add(unit: Index, totals: list[Vector]) -> list[Vector]:
        spread = walk.spread(lambda symbol: x.slope(symbol, unit) - leader.slopes(symbol))
        radius = leader.is_unit(unit).choose(0.0, spread + x.error(unit) + leader.error + rounding_error)
        least[unit], most[unit] = (
            ((x.centre(unit) - leader.centre + radius * side) * LOG2_E).exp2() for side in (-1, 1)
        )
        # A GPU's exponential does not saturate.
        most[unit] = most[unit].minimum(2.0**60)
        return [totals[0] + least[unit], totals[1] + most[unit]]

    all_least, all_most = walk.program.reduce(x.width, [walk.vector(0.0)] * 2, add, _RELAXATION_WORK)

    def ends(unit: Index) -> tuple[Vector, Vector]:
        others_most = all_most - most[unit] + walk.rounding_error(all_most, x.width)
        others_least = (all_least - least[unit] - walk.rounding_error(all_least, x.width)).maximum(0)
        return least[unit] / (least[unit] + others_most), most[unit] / (most[unit] + others_least)

    slack = walk.rounding_error(walk.vector(8.0))
    return walk.intervals(x.width, ends, 2.0, lambda _: slack)
