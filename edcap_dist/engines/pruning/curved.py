"""The forms of nodes that are not linear: a linear part, and an error that covers the curve."""

from edcap_dist.engines.compiled.layers import emit_layer
from edcap_dist.engines.compiled.neighbours import emit_length
from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.vectors import Buffer, Vector
from edcap_dist.engines.compiled.walk import Units
from edcap_dist.engines.pruning.comparisons import leader_of
from edcap_dist.engines.pruning.forms import Forms, FormWalk
from edcap_dist.engines.pruning.relaxations import relax, rounding_terms
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import LOG2_E

_RELAXATION_WORK = 64


def elementwise(walk: FormWalk, node: nodes.Activation | nodes.Decay, x: Forms) -> Forms:
    program, result = walk.program, walk.buffer(x.width)
    gains, own_errors = Buffer(program, x.width), Buffer(program, x.width)
    widening, rounding_error = (
        walk.rounding_error(x.size),
        walk.rounding_error(x.size.multiply_add(*rounding_terms(node)) * (1 / 8)),
    )

    def step(size: Vector, unit: Index) -> Vector:
        radius = walk.radius(x, unit) + widening
        band = relax(node, x.centre(unit), radius)
        gains[unit], own_errors[unit] = band.slope, (own := band.error + rounding_error)
        result.centres[unit], result.errors[unit] = (
            band.centre,
            abs(band.slope).multiply_add(x.error(unit), own),
        )
        walk.each_symbol(lambda symbol: result.set_slope(symbol, unit, x.slope(symbol, unit) * band.slope))
        return size.maximum(abs(band.slope).multiply_add(radius, abs(band.centre) + own))

    def traced_error(outer: Units) -> Vector:
        own = walk.weighted(lambda unit: abs(outer(unit)), own_errors.__getitem__, x.width)
        return own + walk.error_of_sum(x, walk.held(lambda unit: outer(unit) * gains[unit], x.width))

    return result.forms(walk.fold(x.width, 0.0, step, _RELAXATION_WORK), traced_error)


def norm(walk: FormWalk, x: Forms) -> Forms:
    """A norm is at least the part along the centre's direction, and passes it only through the part across."""
    length = emit_length(walk, x.centre, x.width, 2).sqrt()
    inverse = 1 / (length + (rounding_error := walk.rounding_error(x.size * x.width, x.width)))
    direction = walk.held(lambda unit: x.centre(unit) * inverse, x.width)
    slopes = Buffer(walk.program, walk.symbols)
    walk.each_symbol(
        lambda f: slopes.__setitem__(f, walk.weighted(direction, lambda i: x.slope(f, i), x.width)), 64
    )
    error = walk.final_error(x, direction)
    spread = walk.spread(slopes.__getitem__)
    least, half_gap = length - spread - error, Buffer(walk.program, 1)

    def write_gap(errors: Units) -> None:
        across = emit_length(walk, lambda i: walk.spread(lambda f: x.slope(f, i)) + errors(i), x.width, 2)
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
    return Forms(
        1, lambda _: centre, lambda symbol, _: slopes[symbol], lambda _: error, centre + spread + error
    )


def product(walk: FormWalk, a: Forms, b: Forms) -> Forms:
    result, size = walk.buffer(a.width), a.size * b.size
    rounding_error, square = walk.rounding_error(size * 2), a is b

    def write(unit: Index) -> None:
        left, right = a.centre(unit), b.centre(unit)
        # A square's second-order term has one sign.
        second_order = walk.radius(a, unit) * walk.radius(b, unit) * (0.5 if square else 1)
        result.centres[unit] = left.multiply_add(right, second_order if square else 0.0)
        result.errors[unit] = (
            abs(left) * b.error(unit) + abs(right) * a.error(unit) + second_order + rounding_error
        )
        walk.each_symbol(
            lambda f: result.set_slope(f, unit, left * b.slope(f, unit) + right * a.slope(f, unit))
        )

    walk.each_unit(a.width, write, _RELAXATION_WORK)
    return result.forms(size + rounding_error)


def squared_distances(walk: FormWalk, node: nodes.Distances, x: Forms) -> Forms:
    """With x = c + d: |c - p|^2 + 2 (c - p).d + |d|^2. The last term is the same for every point."""
    result, point, centre = (
        walk.buffer(node.width),
        walk.parameter([node.points]),
        walk.held(x.centre, x.width),
    )
    reach = x.size + float(abs(node.points).max())
    size, half_square = (
        reach * reach * x.width,
        emit_length(walk, lambda i: walk.radius(x, i), x.width, 2) * 0.5,
    )
    source_error = walk.fold(x.width, 0.0, lambda total, unit: total + x.error(unit))
    own = (source_error * 2).multiply_add(reach, walk.rounding_error(size * 4, x.width))

    def carry(symbol: Index) -> None:
        slopes = walk.held(lambda unit: x.slope(symbol, unit) * 2, x.width)
        common, apart = walk.weighted(centre, slopes, x.width), emit_layer(walk, [node.points.T], slopes)
        walk.each_unit(node.width, lambda unit: result.set_slope(symbol, unit, common - apart(unit)))

    def write(unit: Index) -> None:
        result.centres[unit] = (
            emit_length(walk, lambda f: centre(f) - point(unit * x.width + f), x.width, 2) + half_square
        )

    def traced_error(outer: Units) -> Vector:
        common = abs(walk.fold(node.width, 0.0, lambda total, unit: total + outer(unit))) * half_square
        return walk.fold(node.width, 0.0, lambda total, unit: total + abs(outer(unit))).multiply_add(
            own, common
        )

    walk.each_symbol(carry, work=max(128, node.points.size))
    walk.each_unit(node.width, write, _RELAXATION_WORK)
    error = half_square + own
    return Forms(
        node.width, result.centres.__getitem__, result.slope, lambda _: error, size + own, traced_error
    )


def softmax(walk: FormWalk, x: Forms) -> Forms:
    """Scores are taken relative to the leader, so what they have in common does not count as doubt."""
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
