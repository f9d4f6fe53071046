"""Bands that hold a function over an interval: its chord, and how far it can lie below and above."""

from functools import reduce
from typing import NamedTuple

from edcap_dist.engines.compiled.elementary import LOG2_ERROR, SATURATED, rough_log2
from edcap_dist.engines.compiled.vectors import Vector
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E

# Where a logistic chord is flatter than this, the curve strays from it by less than a roundoff.
_FLATTEST = 2.0**-56


class Band(NamedTuple):
    """The function is within `error` of `centre + slope * (x - the interval's centre)`, but for rounding."""

    centre: Vector
    slope: Vector
    error: Vector


def relax(node: nodes.Activation | nodes.Decay, centre: Vector, radius: Vector) -> Band:
    """The radius is positive."""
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
        t = rough_log2(larger / smaller)
        below, above = (
            (x.compare(">", low) & x.compare("<", high)).choose(above_chord(x, value), 0.0)
            for x, value in ((t, smaller), (t * -1, larger))
        )
        below, above, curve = below.minimum(0), above.maximum(0), product * LOG2_ERROR
    else:
        corners = [low.maximum(kink).minimum(high) for kink in function.kinks(*node.arguments)]
        gaps = [above_chord(x, function.traced(x, *node.arguments)) for x in corners]
        zero = Vector.of(centre.program, 0.0)
        below, above = reduce(Vector.minimum, gaps, zero), reduce(Vector.maximum, gaps, zero)
        bend, steepest = function.bend(*node.arguments), function.steepest(*node.arguments)
        curve = (radius * (bend / 2)).minimum(steepest) * radius if bend else zero
    return Band((below + above).multiply_add(0.5, middle), slope, (above - below).multiply_add(0.5, curve))


def rounding_terms(node: nodes.Activation | nodes.Decay) -> tuple[float, float]:
    """Roundoffs that `relax` can err by: so many for each unit of the input's size, and so many more."""
    if isinstance(node, nodes.Decay):
        return 16 * node.rate, 64.0
    function = ACTIVATIONS[node.function]
    roundoffs, at_zero = 4 * function.roundoffs + 16, abs(float(function.exact(0.0, *node.arguments)))
    return roundoffs * function.steepest(*node.arguments), roundoffs * (1 + at_zero)


def _decay(rate: float, centre: Vector, radius: Vector) -> Band:
    """The input is never negative. Over z e-foldings, the curve sags by at most z / 8 of its fall."""
    low = (centre - radius).maximum(0)
    width = (centre + radius - low).maximum(radius * 2.0**-10)
    first, last = (
        (end * (-rate * LOG2_E)).maximum(-SATURATED).exp2(bounded=True) for end in (low, low + width)
    )
    slope, half_sag = (last - first) / width, abs(first - last) * (width * (rate / 16)).minimum(0.5)
    return Band((centre - low).multiply_add(slope, first) - half_sag, slope, half_sag)
