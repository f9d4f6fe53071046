"""Dense layers between ReLUs. Neighbouring cells switch off the same units, so few are worked out at all."""

import numpy as np

from edcap_dist.engines.compiled.layers import Live, is_often_zero
from edcap_dist.engines.compiled.program import I64, Index, as_value
from edcap_dist.engines.compiled.vectors import Buffer, Vector
from edcap_dist.engines.compiled.walk import Bundle, Units, Walk, sources
from edcap_dist.graph import nodes
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# In a narrower layer, finding the units that are off costs what it saves.
_LEAST_WIDTH = 32


def ends_rectified_layers(walk: Walk, node: nodes.Node) -> bool:
    """Whether the node follows two or more such layers. One alone does not repay the lists."""
    return _ends_one(walk, node) and _ends_one(walk, node.sources[0].sources[0])


def _ends_one(walk: Walk, node: nodes.Node) -> bool:
    """Whether the node is the ReLU after such a layer. A GPU's threads would part ways, so it has none."""
    layer = node.sources[0] if is_often_zero(node) else None
    return (
        isinstance(layer, nodes.Affine)
        and is_often_zero(layer.source)
        and all(_LEAST_WIDTH <= width <= SUMMED_TOGETHER for width in layer.weights.shape)
        and layer not in walk.specification.quantised
        and not walk.program.dialect.gpu
    )


def emit_rectified_layers(walk: Walk, bundle: Bundle) -> Units:
    """The ReLU's units, through all the layers of this kind that lead up to it."""
    live, result = _live(walk, bundle), Buffer(walk.program, bundle[0].width)
    walk.each_unit(bundle[0].width, lambda unit: result.__setitem__(unit, 0.0))
    with walk.program.loop(live.count) as slot:
        result[live.position(slot)] = live.value(slot)
    return result.__getitem__


def _live(walk: Walk, bundle: Bundle) -> Live:
    if _ends_one(walk, bundle[0]):
        return _through(walk, sources(bundle), _live(walk, sources(sources(bundle))))
    return Live.of(walk, walk.value(bundle), bundle[0].width)


def _through(walk: Walk, layers: Bundle, x: Live) -> Live:
    """`max(x @ weights + bias, 0)`."""
    program, (inputs, outputs), size = (
        walk.program,
        layers[0].weights.shape,
        walk.program.dialect.accumulators,
    )
    # A row for each output with the bias last, and a row of zeros, which fills up the last block.
    weight = walk.parameter([np.pad(np.vstack([n.weights, n.bias]).T, ((0, 1), (0, 0))) for n in layers])
    needed, kept = program.allocate(I64, outputs + size), program.variable(0)

    def keep(unit: Index) -> None:
        program.builder.store(as_value(unit), program.address(needed, kept.get()))
        kept.set(kept.get() + 1)

    for part, highest in enumerate(_highest(walk, layers, x)):
        first = part * program.dialect.lanes
        highest.compare(">", 0.0).each_lane(lambda lane, first=first: keep(lane + first))  # type: ignore[misc]
    blocks = ((kept.get() + (size - 1)) // size).maximum(1)
    for _ in range(size):
        keep(outputs)

    result = Live(program, outputs)
    with program.loop(blocks) as block:
        units = [program.integer(needed, block * size + column) for column in range(size)]
        rows = [unit * (inputs + 1) for unit in units]

        def step(index: Index, sums: list[Vector]) -> list[Vector]:
            value, column = x.value(index), x.position(index)
            return [value.multiply_add(weight(row + column), s) for s, row in zip(sums, rows, strict=True)]

        biases = [walk.vector(weight(row + inputs)) for row in rows]
        for unit, total in zip(units, program.reduce(x.count, biases, step), strict=True):
            result.offer(unit.minimum(outputs - 1), total.maximum(0))
    return result


def _highest(walk: Walk, layers: Bundle, x: Live) -> list[Vector]:
    """The most that each output is in any of the cells. Here the lanes hold outputs, not cells.

    It rounds no more than an output's own sum, so where it is not above 0, 0 is as good an answer.
    """
    program, (inputs, outputs), lanes = walk.program, layers[0].weights.shape, walk.program.dialect.lanes
    parts = -(-outputs // lanes)
    rows = [np.vstack([n.bias, np.maximum(n.weights, 0), np.minimum(n.weights, 0)]) for n in layers]
    table = walk.operands.member_array(
        [np.pad(each, ((0, 0), (0, parts * lanes - outputs))) for each in rows]
    )

    def row(number: Index, part: int) -> Vector:
        start = program.address(table, (number * parts + part) * lanes)
        pointer = program.builder.bitcast(start, program.vector.as_pointer())
        return Vector(program, program.builder.load(pointer, align=4))

    def step(index: Index, sums: list[Vector]) -> list[Vector]:
        high, low = (_across_lanes(x.value(index), name) for name in ("fmax", "fmin"))
        rising, falling = x.position(index) + 1, x.position(index) + (1 + inputs)
        return [
            low.multiply_add(row(falling, part), high.multiply_add(row(rising, part), total))
            for part, total in enumerate(sums)
        ]

    return program.reduce(x.count, [row(0, part) for part in range(parts)], step)


def _across_lanes(x: Vector, reduction: str) -> Vector:
    program, dialect = x.program, x.program.dialect
    name = f"llvm.vector.reduce.{reduction}.v{dialect.lanes}f{dialect.bits}"
    return Vector.splat(program, program.call(name, program.real, x.value, fastmath=("nnan", "nsz")))
