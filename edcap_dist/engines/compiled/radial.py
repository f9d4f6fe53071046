"""Weighted sums of narrow RBF kernels, from the tables.

A kernel's value is a row's factor times a column's, and neither is above 1. All lanes share the row, so a
term whose row is far from its point is passed over, once it is below one of the roundoffs that
`graph.rounding` allows every kernel.
"""

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.cells import TabledCells
from edcap_dist.engines.compiled.program import Index
from edcap_dist.engines.compiled.vectors import Buffer, Mask, Vector
from edcap_dist.engines.compiled.walk import Units, Walk
from edcap_dist.graph import nodes
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# Below this exponent at the far corner of the box, too few terms vanish to pay for the search.
_NARROW = 100


def is_narrow_sum(walk: Walk, node: nodes.Node) -> bool:
    match node:
        case nodes.Affine(nodes.Decay(distances, rate)) if distances in walk.specification.tabled:
            side_by_side = walk.program.dialect.row_block == 1 and not walk.program.dialect.gpu
            return side_by_side and rate * np.median(walk.specification.sizes[distances]) > _NARROW
    return False


def emit_narrow_sum(walk: Walk, cells: TabledCells, node: nodes.Affine, start: Index) -> Units:
    """`start` is the first kernel's unit in the tables."""
    program, builder, (terms, width) = walk.program, walk.program.builder, node.weights.shape
    weight, bias = walk.parameter([node.weights]), walk.parameter([node.bias])
    totals, sums = Buffer(program, width), Buffer(program, width)
    walk.each_unit(width, lambda output: totals.__setitem__(output, bias(output)), work=1)

    def add_run(first: Index, length: int) -> None:
        def add_term(offset: Index) -> None:
            value, row = Vector.__mul__(*cells.entries(start + first + offset)), (first + offset) * width
            walk.each_unit(
                width, lambda i: sums.__setitem__(i, value.multiply_add(weight(row + i), sums[i])), 2
            )

        run = ir.VectorType(program.real, length)
        rows = builder.load(
            builder.bitcast(program.address(cells.rows, start + first), run.as_pointer()), align=4
        )
        near = builder.fcmp_ordered(">", rows, run([walk.specification.precision.roundoff] * length))
        walk.each_unit(width, lambda i: sums.__setitem__(i, 0.0), work=1)
        Mask(program, near).each_lane(add_term)
        walk.each_unit(width, lambda i: totals.__setitem__(i, totals[i] + sums[i]), work=2)

    if terms >= SUMMED_TOGETHER:
        with program.loop(terms // SUMMED_TOGETHER) as number:
            add_run(number * SUMMED_TOGETHER, SUMMED_TOGETHER)
    if rest := terms % SUMMED_TOGETHER:
        add_run(terms - rest, rest)
    return totals.__getitem__
