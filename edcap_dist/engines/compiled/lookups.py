"""A first layer at listed cells. An axis with several features, such as a one-hot column, adds one row of a table."""

from collections import Counter

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import I32, CodegenConfig, Index, Program, Splat
from edcap_dist.engines.codegen.vectors import Units, Vector
from edcap_dist.engines.compiled import layers
from edcap_dist.engines.compiled.cells import ListedCells
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.walk import LabelWalk, NodeGroup
from edcap_dist.graph.features import Features
from edcap_dist.graph.folding import is_first_layer
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# A row costs as much as one feature, and turning the cells' rows into units about as much as this many.
_COST_OF_TURNING = 4
# A longer table would leave the cache.
_MOST_ENTRIES = 1 << 14
# Units are turned so many at a time, and summed in registers up to so many.
_TURNED, _MOST_SUMMED = 4, 64


def is_listed_layer(group: NodeGroup, spec: KernelSpec, config: CodegenConfig) -> bool:
    return spec.listed and is_first_layer(group[0]) and not layers.is_sparse(group, spec, config)


def emit_listed_layer(walk: LabelWalk, group: NodeGroup) -> Units:
    cells, features, width = walk.cells, walk.spec.features, group[0].width
    assert isinstance(cells, ListedCells)
    used = np.flatnonzero(np.any([node.weights.any(axis=1) for node in group], axis=0))
    axes = _looked_up_axes(features, used, width)
    dense, biases = used[~np.isin(np.take(features.axes, used), axes)], [node.bias for node in group]
    if len(dense):
        rest = layers.emit_layer(walk, [node.weights[dense] for node in group], cells.features(dense), biases)
    else:
        rest = walk.held(walk.parameter(biases), width)  # type: ignore[arg-type]
    if not axes:
        return rest
    looked_up = _sums_of_rows(walk, cells, group, axes)
    return lambda unit: rest(unit) + looked_up[unit]


def _looked_up_axes(features: Features, used: np.ndarray, width: int) -> list[int]:
    """Few enough to round no more than a run of a dense layer does."""
    counts = Counter(features.axes[f] for f in used if len(features.values[f]) * width <= _MOST_ENTRIES)
    axes = [axis for axis, count in counts.most_common(SUMMED_TOGETHER - 1) if count > 1]
    return axes if sum(counts[axis] - 1 for axis in axes) > _COST_OF_TURNING else []


def _sums_of_rows(walk: LabelWalk, cells: ListedCells, group: NodeGroup, axes: list[int]) -> Buffer:
    program, builder, features, lanes = walk.program, walk.program.builder, walk.spec.features, cells.lanes
    blocks = -(-group[0].width // _MOST_SUMMED)
    size = -(-group[0].width // (blocks * _TURNED)) * _TURNED
    pitch, kind = blocks * size, ir.VectorType(program.real, size)

    parts = [[_rows(features, node.weights, axis) for axis in axes] for node in group]
    table = walk.operands.member_array(
        [np.pad(np.vstack(p), ((0, 0), (0, pitch - group[0].width))) for p in parts]
    )
    starts = np.cumsum([0, *map(len, parts[0])]).tolist()
    by_cell = program.allocate(program.real, lanes * pitch)
    with program.loop(lanes) as lane:
        rows = [(cells.index(axis, lane) + start) * pitch for axis, start in zip(axes, starts, strict=False)]
        with program.loop(blocks) as block:
            total = Splat(kind, program.real(-0.0))
            for row in rows:
                total = builder.fadd(
                    total, builder.load(program.address_as(kind, table, row + block * size), align=4)
                )
            builder.store(total, program.address_as(kind, by_cell, lane * pitch + block * size), align=4)

    sums = Buffer(program, pitch)
    with program.loop(pitch // _TURNED) as number:
        for offset, unit in enumerate(_turned(program, by_cell, number * _TURNED, pitch)):
            sums[number * _TURNED + offset] = unit
    return sums


def _rows(features: Features, weights: np.ndarray, axis: int) -> np.ndarray:
    """What each cell of the axis adds to each unit."""
    own = np.flatnonzero(np.equal(features.axes, axis))
    return np.column_stack([features.values[f] - features.origin[f] for f in own]) @ weights[own]


def _turned(program: Program, by_cell: ir.Value, first: Index, pitch: int) -> list[Vector]:
    """Four units, from each lane's row of units. No shuffle leaves its 128 bits, which keeps each one instruction."""
    builder, lanes = program.builder, program.config.lanes
    if program.config.gpu or lanes % _TURNED:
        places = [[first + (lane * pitch + unit) for lane in range(lanes)] for unit in range(_TURNED)]
        return [Vector.gather(program, [program.load(by_cell, place) for place in each]) for each in places]

    def shuffled(a: ir.Value, b: ir.Value, order: list[int]) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))

    def every_fourth(start: int) -> ir.Value:
        quad, places = (
            ir.VectorType(program.real, _TURNED),
            range(start * pitch, lanes * pitch, _TURNED * pitch),
        )
        parts = [builder.load(program.address_as(quad, by_cell, first + place), align=4) for place in places]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffled(a, b, [*range(2 * a.type.count)]) for a, b in pairs]
        return parts[0]

    def mixed(a: ir.Value, b: ir.Value, *pattern: int) -> ir.Value:
        """In each quad, 0 to 3 stand for a's lanes, and 4 to 7 for b's."""
        return shuffled(a, b, [quad + n % 4 + n // 4 * lanes for quad in range(0, lanes, 4) for n in pattern])

    a, b, c, d = map(every_fourth, range(_TURNED))
    halves = [(mixed(a, b, *pattern), mixed(c, d, *pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [
        Vector(program, mixed(*pair, *pattern)) for pair in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
