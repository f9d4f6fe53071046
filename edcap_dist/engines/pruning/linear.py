"""The affine forms of linear nodes. They are exact but for rounding."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import Index
from edcap_dist.engines.codegen.vectors import Mask, Units, Vector
from edcap_dist.engines.compiled.layers import emit_layer, is_often_zero
from edcap_dist.engines.compiled.walk import NodeGroup
from edcap_dist.engines.pruning.forms import AffineForms, AffineWalk, FormBuffer
from edcap_dist.graph import nodes


def first_layer(walk: AffineWalk, group: NodeGroup, centres: Units, radii: Units) -> AffineForms:
    """Its rounding is known beforehand, unit by unit, however unlike the features' scales are."""
    spec, width = walk.spec, group[0].width
    weights = [node.weights for node in group]
    weight = walk.parameter(weights)
    errors = walk.parameter([2 * spec.reach(node) for node in group])
    size = walk.parameter([2 * spec.sizes[node].max(keepdims=True) for node in group])(0)
    return AffineForms(
        width,
        emit_layer(walk, weights, centres, [node.bias for node in group]),
        lambda symbol, unit: radii(symbol) * weight(symbol * width + unit),
        lambda unit: walk.vector(errors(unit)),
        walk.vector(size),
    )


def layer(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    x = walk.source(group)
    weights, biases, width = [n.weights for n in group], [n.bias for n in group], group[0].width
    largest = walk.parameter([np.array([abs(n.weights).sum(axis=0).max(), abs(n.bias).max()]) for n in group])
    size, sparse = x.size.multiply_add(largest(0), largest(1)), is_often_zero(group[0].source)
    rounding_error, result = walk.rounding_error(size, x.width), FormBuffer(walk, width)

    def carry(symbol: Index) -> None:
        slopes = emit_layer(walk, weights, lambda unit: x.slope(symbol, unit), sparse=sparse)
        walk.each_unit(width, lambda unit: result.set_slope(symbol, unit, slopes(unit)), work=2)

    def traced_error(outer: Units) -> Vector:
        inner = emit_layer(walk, [matrix.T for matrix in weights], outer)
        return walk.sum_of_sizes(outer, width).multiply_add(rounding_error, walk.error_of_sum(x, inner))

    centres = emit_layer(walk, weights, x.centre, biases, sparse)
    errors = emit_layer(walk, [abs(matrix) for matrix in weights], x.error)
    walk.each_symbol(carry, work=max(128, weights[0].size))
    grown = size + rounding_error
    return AffineForms(
        width, centres, result.slope, lambda i: errors(i) + rounding_error, grown, traced_error
    )


def rescale(walk: AffineWalk, group: NodeGroup) -> AffineForms:
    x = walk.source(group)
    scale = walk.parameter([n.scale for n in group])
    offset = walk.parameter([-n.shift * n.scale for n in group])
    largest = walk.parameter([np.array([abs(n.scale).max(), abs(n.shift * n.scale).max()]) for n in group])
    size = x.size.multiply_add(largest(0), largest(1))
    rounding_error = walk.rounding_error(size)

    def traced_error(outer: Units) -> Vector:
        inner = walk.held(lambda unit: outer(unit) * scale(unit), x.width)
        return walk.sum_of_sizes(outer, x.width).multiply_add(rounding_error, walk.error_of_sum(x, inner))

    return AffineForms(
        x.width,
        lambda unit: x.centre(unit).multiply_add(scale(unit), offset(unit)),
        lambda symbol, unit: x.slope(symbol, unit) * scale(unit),
        lambda unit: abs(x.error(unit) * scale(unit)) + rounding_error,
        size + rounding_error,
        traced_error,
    )


def combine(
    walk: AffineWalk, group: NodeGroup, may_win: Callable[[Index], Mask] | None = None
) -> AffineForms:
    """A Sum or Concat. A part that `may_win` rules out in every lane is skipped, and scores least."""
    node, program = group[0], walk.program
    adding, result, size = isinstance(node, nodes.Sum), FormBuffer(walk, node.width), Buffer(program, 1)
    traceable: list[tuple[AffineForms, Index]] = []
    size[0] = 0.0

    def write(unit: Index, centre: Vector, slopes: Units, error: Vector, add: bool) -> None:
        result.centres[unit] = centre + result.centres[unit] if add else centre
        result.errors[unit] = error + result.errors[unit] if add else error
        result.set_slopes(unit, lambda f: slopes(f) + result.slope(f, unit) if add else slopes(f))

    def place(inner: AffineWalk, part: NodeGroup, _: Index, start: Index) -> None:
        x, first = inner.value(part), 0 if adding else start
        walk.each_unit(
            x.width, lambda i: write(first + i, x.centre(i), lambda f: x.slope(f, i), x.error(i), adding), 32
        )
        size[0] = size[0] + x.size if adding else size[0].maximum(x.size)
        if inner is walk:
            traceable.append((x, first))

    def place_unless_lost(inner: AffineWalk, part: NodeGroup, position: Index, start: Index) -> None:
        assert may_win is not None
        with program.builder.if_then(may_win(position).any()):
            place(inner.branch(), part, position, start)

    if adding or may_win:
        zero, blank = walk.vector(0.0), walk.vector(0.0 if adding else -walk.spec.precision.largest)
        walk.each_unit(node.width, lambda unit: write(unit, blank, lambda _: zero, zero, add=False), 32)
    walk.each_part(group, place_unless_lost if may_win else place, work=4)
    rounding_error = walk.rounding_error(size[0], len(node.parts)) if adding else walk.vector(0.0)

    def traced_error(outer: Units) -> Vector:
        errors = (walk.error_of_sum(x, _from(outer, first)) for x, first in traceable)
        return walk.sum_of_sizes(outer, node.width).multiply_add(
            rounding_error, reduce(Vector.__add__, errors)
        )

    is_traceable = len(traceable) == len(node.parts)
    forms = result.forms(size[0] + rounding_error, traced_error if is_traceable else None)
    return replace(forms, error=lambda unit: result.errors[unit] + rounding_error)


def _from(units: Units, first: Index) -> Units:
    return lambda unit: units(first + unit)
