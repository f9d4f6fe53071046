"""Layers in floats: dense, sparse, and chains of them between ReLUs.

A dense layer's sums stay in registers, a block of outputs at a time, while the inputs stream past.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import I64, CodegenConfig, Index, Integer, Program, as_value
from edcap_dist.engines.codegen.vectors import Operand, Units, Vector
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.engines.compiled.walk import ELEMENTWISE_WORK, GraphWalk, NodeGroup, sources
from edcap_dist.graph import members, nodes
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# Looking for an input's zeros pays once it feeds so many blocks.
_BLOCKS_WORTH_A_TEST = 3
# With fewer sums than this, loading the inputs takes longer than multiplying them.
_LEAST_FULL_SPEED_BLOCK = 5
# A term that is looked up costs about as much as this many in a block.
_COST_OF_A_LOOKED_UP_TERM = 5

# In a narrower layer, finding the units that are off costs what it saves.
_LEAST_WIDTH = 32


def is_often_zero(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Activation) and node.function == "relu"


class NonzeroUnits:
    """A list of the units that are not 0 in every lane. If all are, it holds the last that it was offered."""

    def __init__(self, program: Program, most: int) -> None:
        self._program, self._kept = program, program.variable(0)
        self._values, self._positions = Buffer(program, most + 1), program.allocate(I64, most + 1)

    @classmethod
    def of(cls, walk: GraphWalk, x: Units, width: int) -> Self:
        nonzero = cls(walk.program, width)
        walk.each_unit(width, lambda index: nonzero.offer(index, x(index)))
        return nonzero

    def offer(self, position: Index, value: Vector) -> None:
        slot = self._kept.get()
        self._values[slot] = value
        self._program.store(as_value(position), self._positions, slot)
        self._kept.set(slot + self._program.unsigned(value.compare("!=", 0.0).any()))

    @property
    def count(self) -> Integer:
        return self._kept.get().maximum(1)

    def value(self, slot: Index) -> Vector:
        return self._values[slot]

    def position(self, slot: Index) -> Index:
        return self._program.integer(self._positions, slot)


def blocks_of(outputs: int, config: CodegenConfig) -> tuple[int, int]:
    """How many blocks there are, and their size. Slightly smaller ones may leave less padding."""
    blocks = -(-outputs // config.accumulators)
    size = -(-outputs // blocks)
    padded = blocks * size > outputs and size > _LEAST_FULL_SPEED_BLOCK
    return (outputs // (size - 1), size - 1) if padded and outputs % (size - 1) == 0 else (blocks, size)


def emit_layer(
    walk: GraphWalk,
    weights: Sequence[np.ndarray],
    x: Units,
    biases: Sequence[np.ndarray] | None = None,
    sparse: bool = False,
) -> Units:
    """`x @ weights + bias`, of the running member. If `sparse`, inputs that are 0 in every lane are passed over."""
    program, (inputs, outputs) = walk.program, weights[0].shape
    (blocks, size), run = blocks_of(outputs, program.config), min(inputs, SUMMED_TOGETHER)
    runs = -(-inputs // run)
    padded = [np.pad(matrix, ((0, runs * run - inputs), (0, blocks * size - outputs))) for matrix in weights]
    weight = walk.parameter([matrix.reshape(runs, run, blocks, size).swapaxes(1, 2) for matrix in padded])
    # A GPU's threads would part ways, and no longer share each weight's load.
    sparse = sparse and blocks >= _BLOCKS_WORTH_A_TEST and inputs >= 16 and not program.config.gpu
    layer = _Layer(walk, weight, Buffer(program, blocks * size), blocks, size, run, sparse)
    bias = walk.parameter([np.pad(b, (0, blocks * size - outputs)) for b in biases or [np.zeros(outputs)]])
    if runs == 1:
        layer.emit_run(x, 0, inputs, bias if biases else lambda _: 0.0)
    else:
        walk.fill(layer.result, blocks * size, lambda i: bias(i) if biases else 0.0)
        with program.loop(inputs // run) as number:
            layer.emit_run(x, number, run, None)
        if inputs % run:
            layer.emit_run(x, runs - 1, inputs % run, None)
    return layer.result.__getitem__


def is_sparse(group: NodeGroup, spec: KernelSpec, config: CodegenConfig) -> bool:
    """Whether this is a layer too large to unroll whose outputs each read few inputs, as an SVM's pairs do."""
    node = group[0]
    if not isinstance(node, nodes.Affine) or members.streams(node.source):
        return False
    terms = _most_terms(group)
    few = terms <= SUMMED_TOGETHER and terms * _COST_OF_A_LOOKED_UP_TERM <= len(node.weights)
    return few and node.weights.size > config.unrolled


def emit_sparse_layer(walk: GraphWalk, group: NodeGroup) -> Units:
    program, (inputs, outputs), terms = walk.program, group[0].weights.shape, _most_terms(group)
    x, by_output = walk.source(group), np.array([node.weights.T for node in group])
    read = np.argsort(by_output == 0, axis=2, kind="stable")[..., :terms]
    positions = walk.operands.member_array(list(read))
    factor = walk.parameter(list(np.take_along_axis(by_output, read, 2)))
    x, bias, result = walk.held(x, inputs), walk.parameter([n.bias for n in group]), Buffer(program, outputs)
    with program.loop(outputs) as output:

        def add_term(term: Index, carried: list[Vector]) -> list[Vector]:
            position = program.integer(positions, output * terms + term)
            return [x(position).multiply_add(factor(output * terms + term), carried[0])]

        (result[output],) = program.reduce(terms, [walk.vector(bias(output))], add_term, ELEMENTWISE_WORK)
    return result.__getitem__


def _most_terms(layers: NodeGroup) -> int:
    return max(1, *(int(np.count_nonzero(node.weights, axis=0).max()) for node in layers))


@dataclass(frozen=True)
class _Layer:
    """Inputs come in runs, which stay in the first-level cache and keep the rounding of long sums small."""

    walk: GraphWalk
    weight: Callable[[Index], Operand]  # (runs, blocks, run, size)
    result: Buffer
    blocks: int
    size: int
    run: int
    sparse: bool

    def emit_run(self, x: Units, number: Index, length: int, bias: Callable[[Index], Operand] | None) -> None:
        """The result is the run's sum plus the bias or, without one, plus what it was."""
        walk, program, size, first_input = self.walk, self.walk.program, self.size, number * self.run

        def value(index: Index) -> Vector:
            return x(first_input + index)

        values: Units
        count: Index = length
        position: Callable[[Index], Index] = lambda index: index  # noqa: E731
        if self.sparse:
            nonzero = NonzeroUnits.of(walk, value, length)
            values, position, count = nonzero.value, nonzero.position, nonzero.count
        else:
            values = walk.held(value, length) if self.blocks > 1 else value

        def emit_block(block: Index) -> None:
            first = (number * self.blocks + block) * (self.run * size)

            def step(index: Index, sums: list[Vector]) -> list[Vector]:
                value, row = values(index), first + position(index) * size
                factors = [self.weight(row + column) for column in range(size)]
                return [s if w == 0 else value.multiply_add(w, s) for s, w in zip(sums, factors, strict=True)]

            units = [block * size + column for column in range(size)]
            initial = [walk.vector(bias(unit) if bias else 0.0) for unit in units]
            # A run into one or two outputs is quicker to compile, and no slower, as a loop.
            totals = program.reduce(count, initial, step, max(5, size + 2))
            for unit, total in zip(units, totals, strict=True):
                self.result[unit] = total if bias else self.result[unit] + total

        program.repeat(self.blocks, emit_block, length * size)


def ends_rectified_layers(group: NodeGroup, spec: KernelSpec, config: CodegenConfig) -> bool:
    """Whether this is the ReLU after two or more layers between ReLUs. One alone does not repay the lists."""
    # A GPU's threads would part ways.
    return (
        not (config.gpu or spec.scattered)
        and _ends_one(group[0], spec)
        and _ends_one(group[0].source.source, spec)
    )


def _ends_one(node: nodes.Node, spec: KernelSpec) -> bool:
    """Whether the node is the ReLU after a layer that reads a ReLU, and has a width that suits the lists."""
    layer = node.sources[0] if is_often_zero(node) else None
    return (
        isinstance(layer, nodes.Affine)
        and is_often_zero(layer.source)
        and all(_LEAST_WIDTH <= width <= SUMMED_TOGETHER for width in layer.weights.shape)
        and layer not in spec.quantised
    )


def emit_rectified_layers(walk: GraphWalk, group: NodeGroup) -> Units:
    """A ReLU's units, through the chain of dense layers between ReLUs that leads up to it.

    Neighbouring cells switch off the same units, so few are worked out at all.
    """
    nonzero, result = _nonzero(walk, group), Buffer(walk.program, group[0].width)
    walk.fill(result, group[0].width, lambda _: 0.0)
    with walk.program.loop(nonzero.count) as slot:
        result[nonzero.position(slot)] = nonzero.value(slot)
    return result.__getitem__


def _nonzero(walk: GraphWalk, group: NodeGroup) -> NonzeroUnits:
    if _ends_one(group[0], walk.spec):
        return _through(walk, sources(group), _nonzero(walk, sources(sources(group))))
    return NonzeroUnits.of(walk, walk.value(group), group[0].width)


def _through(walk: GraphWalk, layers: NodeGroup, x: NonzeroUnits) -> NonzeroUnits:
    """`max(x @ weights + bias, 0)`."""
    program = walk.program
    inputs, outputs = layers[0].weights.shape
    size = walk.program.config.accumulators
    # A row for each output with the bias last, and a row of zeros, which fills up the last block.
    weight = walk.parameter([np.pad(np.vstack([n.weights, n.bias]).T, ((0, 1), (0, 0))) for n in layers])
    needed, kept = program.allocate(I64, outputs + size), program.variable(0)

    def keep(unit: Index) -> None:
        program.store(as_value(unit), needed, kept.get())
        kept.add(1)

    for part, highest in enumerate(_highest(walk, layers, x)):
        first = part * program.config.lanes
        highest.compare(">", 0.0).each_lane(lambda lane, first=first: keep(lane + first))  # type: ignore[misc]
    blocks = ((kept.get() + (size - 1)) // size).maximum(1)
    for _ in range(size):
        keep(outputs)

    result = NonzeroUnits(program, outputs)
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


def _highest(walk: GraphWalk, layers: NodeGroup, x: NonzeroUnits) -> list[Vector]:
    """The most that each output is in any of the cells. Here the lanes hold outputs, not cells.

    It rounds no more than an output's own sum, so where it is not above 0, 0 is as good an answer.
    """
    program, (inputs, outputs), lanes = walk.program, layers[0].weights.shape, walk.program.config.lanes
    parts = -(-outputs // lanes)
    rows = [np.vstack([n.bias, np.maximum(n.weights, 0), np.minimum(n.weights, 0)]) for n in layers]
    padding = (0, 0), (0, parts * lanes - outputs)
    table = walk.operands.member_array([np.pad(each, padding) for each in rows])

    def row(number: Index, part: int) -> Vector:
        pointer = program.address_as(program.vector, table, (number * parts + part) * lanes)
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
    program, config = x.program, x.program.config
    name = f"llvm.vector.reduce.{reduction}.v{config.lanes}f{config.bits}"
    return Vector.splat(program, program.call(name, program.real, x.value, fastmath=("nnan", "nsz")))
