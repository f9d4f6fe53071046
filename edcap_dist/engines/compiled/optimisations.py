"""The pass that chooses each node's implementation before any code is written, and the fast implementations.

Each gives the same value as the node's plain rule in `emitter`, within the bounds of `graph.rounding`.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer, TableSection
from edcap_dist.engines.codegen.program import CodegenConfig, Index
from edcap_dist.engines.codegen.vectors import SATURATED, Mask, Units, Vector, logistic_inverse
from edcap_dist.engines.compiled import layers, lookups
from edcap_dist.engines.compiled.cells import ListedCells, TabledCells
from edcap_dist.engines.compiled.quantised_layers import emit_quantised_layer
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.walk import (
    ELEMENTWISE_WORK,
    LabelRule,
    LabelWalk,
    NodeGroup,
    parts_of,
    sources,
)
from edcap_dist.graph import nodes
from edcap_dist.graph.activations import LOG2_E
from edcap_dist.graph.folding import is_first_layer
from edcap_dist.graph.forests import Forest
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# Two to this power is still a float32.
_LARGEST_EXPONENT = 120
# Smaller factors than two to this power are lost in rounding, and their products would be slow denormals.
_LEAST_EXPONENT = -52
# Below this exponent at the far corner of the box, too few terms of an RBF sum vanish to pay for the search.
_NARROW = 100


def choose_rules(
    spec: KernelSpec, config: CodegenConfig, plain: nodes.RuleTable[LabelRule]
) -> dict[NodeGroup, LabelRule]:
    """For each group of nodes, the first of `OPTIMISATIONS` that applies, or else the plain rule of its kind."""
    chosen: dict[NodeGroup, LabelRule] = {}
    pending: list[NodeGroup] = [(root,) for root in spec.graph.roots]
    while pending:
        if (group := pending.pop()) in chosen:
            continue
        node, fast = group[0], (rule for applies, rule in OPTIMISATIONS if applies(group, spec, config))
        chosen[group] = next(fast, None) or plain[node]
        if isinstance(node, nodes.Sum | nodes.Concat):
            pending += parts_of(group, config)
        elif node not in spec.tabled:
            # Members never have look-alike forests, only one that they share.
            readers = (node,) if isinstance(node, Forest) else group
            pending += [sources(readers, position) for position in range(len(node.sources))]
    return chosen


def _painted_forest(walk: LabelWalk, group: NodeGroup) -> Units:
    node, cells = group[0], walk.cells
    assert isinstance(cells, TabledCells | ListedCells)
    pieces = walk.spec.pieces[node]
    places = [walk.operands.painted(piece.forest) for piece in pieces]

    def terms(unit: Index) -> Iterator[Vector]:
        for (pointer, stride), piece in zip(places, pieces, strict=True):
            yield Vector.load_whole(walk.program, pointer, stride * unit + cells.place) * piece.factor

    if node.counting_inexact:
        walk.near_ties.exact[node,] = next(terms(node.width))
    return lambda index: reduce(Vector.__add__, terms(index))


def _from_tables(
    walk: LabelWalk, sections: list[TableSection], join: Callable[[Vector, Vector], Vector]
) -> Units:
    """Each unit is its row's entry, joined to its column's."""
    cells, start = walk.cells, walk.operands.table(sections)
    assert isinstance(cells, TabledCells)
    return lambda index: join(*cells.entries(start + index))


def _tabled_sum(walk: LabelWalk, group: NodeGroup) -> Units:
    return _from_tables(walk, [TableSection(node) for node in group], Vector.__add__)


def _is_factored_decay(group: NodeGroup, spec: KernelSpec, _: CodegenConfig) -> bool:
    return isinstance(group[0], nodes.Decay) and group[0].source in spec.tabled


def _factored_decay(walk: LabelWalk, group: NodeGroup) -> Units:
    return _from_tables(walk, [_factors_of(node) for node in group], Vector.__mul__)


def _factors_of(decay: Any) -> TableSection:
    """2^(a + b) is 2^a 2^b, so the tables can hold the exponentials."""
    return TableSection(decay.source, -decay.rate * LOG2_E, _LEAST_EXPONENT)


def _is_logistic(group: NodeGroup, *_: object) -> bool:
    return isinstance(group[0], nodes.Activation) and group[0].function == "logistic2"


def _is_factored_logistic(group: NodeGroup, spec: KernelSpec, _: CodegenConfig) -> bool:
    on_tables = _is_logistic(group) and is_first_layer(group[0].source) and group[0].source in spec.tabled
    return on_tables and _largest_input(group, spec) < _LARGEST_EXPONENT


def _factored_logistic(walk: LabelWalk, group: NodeGroup) -> Units:
    """As for a decay, the tables hold the factors of 2^x."""
    factors = [TableSection(node.source, rate=1) for node in group]
    denominators = _from_tables(walk, factors, lambda a, b: a.multiply_add(b, 1.0))
    bounded = _largest_input(group, walk.spec) < SATURATED
    return _overlapped(walk, lambda index: logistic_inverse(denominators(index), bounded), group[0].width)


def _logistic(walk: LabelWalk, group: NodeGroup) -> Units:
    """An input that is known to be small needs no clipping."""
    x, bounded = walk.source(group), _largest_input(group, walk.spec) < SATURATED
    return _overlapped(walk, lambda index: x(index).logistic2(bounded), group[0].width)


def _largest_input(group: NodeGroup, spec: KernelSpec) -> float:
    return max(spec.sizes[node.source].max() for node in group)


def _overlapped(walk: LabelWalk, units: Units, width: int) -> Units:
    """A CPU overlaps the long chains of neighbouring units only if nothing stands between them."""
    config = walk.program.config
    is_unrolled = width * ELEMENTWISE_WORK <= config.unrolled
    return walk.held(units, width) if is_unrolled and not config.gpu else units


def _is_narrow_sum(group: NodeGroup, spec: KernelSpec, config: CodegenConfig) -> bool:
    match group:
        case [nodes.Affine(nodes.Decay(distances, rate))] if distances in spec.tabled:
            side_by_side = config.row_block == 1 and not config.gpu
            return side_by_side and rate * np.median(spec.sizes[distances]) > _NARROW
    return False


def _narrow_sum(walk: LabelWalk, group: NodeGroup) -> Units:
    """A weighted sum of narrow RBF kernels.

    A kernel's value is a row's factor times a column's, and neither is above 1. All lanes share the row, so a
    term whose row is far from its point is passed over, once it is below one of the roundoffs that
    `graph.rounding` allows every kernel.
    """
    (node,), cells = group, walk.cells
    assert isinstance(cells, TabledCells)
    start = walk.operands.table([_factors_of(node.source)])
    program, builder, (terms, width) = walk.program, walk.program.builder, node.weights.shape
    weight, bias = walk.parameter([node.weights]), walk.parameter([node.bias])
    totals, sums = Buffer(program, width), Buffer(program, width)
    walk.fill(totals, width, bias, work=1)

    def add_run(first: Index, length: int) -> None:
        def add_term(offset: Index) -> None:
            value, row = Vector.__mul__(*cells.entries(start + first + offset)), (first + offset) * width
            walk.fill(sums, width, lambda i: value.multiply_add(weight(row + i), sums[i]), work=2)

        run = ir.VectorType(program.real, length)
        rows = builder.load(program.address_as(run, cells.rows, start + first), align=4)
        near = builder.fcmp_ordered(">", rows, run([walk.spec.precision.roundoff] * length))
        walk.fill(sums, width, lambda _: 0.0, work=1)
        Mask(program, near).each_lane(add_term)
        walk.fill(totals, width, lambda i: totals[i] + sums[i], work=2)

    if terms >= SUMMED_TOGETHER:
        with program.loop(terms // SUMMED_TOGETHER) as number:
            add_run(number * SUMMED_TOGETHER, SUMMED_TOGETHER)
    if rest := terms % SUMMED_TOGETHER:
        add_run(terms - rest, rest)
    return totals.__getitem__


# Each is a test of a group, and the rule for one that passes. The first that applies is chosen.
OPTIMISATIONS: list[tuple[Callable[[NodeGroup, KernelSpec, CodegenConfig], bool], LabelRule]] = [
    (lambda group, spec, _: isinstance(group[0], Forest) and group[0] in spec.tabled, _painted_forest),
    (lambda group, spec, _: group[0] in spec.tabled, _tabled_sum),
    (lambda group, spec, _: group[0] in spec.quantised, emit_quantised_layer),
    (lookups.is_listed_layer, lookups.emit_listed_layer),
    (_is_narrow_sum, _narrow_sum),
    (layers.is_sparse, layers.emit_sparse_layer),
    (layers.ends_rectified_layers, layers.emit_rectified_layers),
    (_is_factored_logistic, _factored_logistic),
    (_is_logistic, _logistic),
    (_is_factored_decay, _factored_decay),
]
