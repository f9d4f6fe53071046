"""Dense layers. Sums stay in registers, a block of outputs at a time, while the inputs stream past."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from edcap_dist.engines.compiled.program import I64, Dialect, Index, Integer, Program, as_value
from edcap_dist.engines.compiled.vectors import Buffer, Operand, Vector
from edcap_dist.engines.compiled.walk import ELEMENTWISE_WORK, Units, Walk
from edcap_dist.graph import nodes
from edcap_dist.graph.rounding import SUMMED_TOGETHER

# Looking for an input's zeros pays once it feeds so many blocks.
_BLOCKS_WORTH_A_TEST = 3
# With fewer sums than this, loading the inputs takes longer than multiplying them.
_LEAST_FULL_SPEED_BLOCK = 5
# A term that is looked up costs about as much as this many in a block.
_COST_OF_A_LOOKED_UP_TERM = 5


def is_often_zero(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Activation) and node.function == "relu"


class Live:
    """A list of the units that are not 0 in every lane. If all are, it holds the last that it was offered."""

    def __init__(self, program: Program, most: int) -> None:
        self._program, self._kept = program, program.variable(0)
        self._values, self._positions = Buffer(program, most + 1), program.allocate(I64, most + 1)

    @classmethod
    def of(cls, walk: Walk, x: Units, width: int) -> Self:
        live = cls(walk.program, width)
        walk.each_unit(width, lambda index: live.offer(index, x(index)))
        return live

    def offer(self, position: Index, value: Vector) -> None:
        builder, slot = self._program.builder, self._kept.get()
        self._values[slot] = value
        builder.store(as_value(position), self._program.address(self._positions, slot))
        self._kept.set(slot + Integer(builder, builder.zext(value.compare("!=", 0.0).any(), I64)))

    @property
    def count(self) -> Integer:
        return self._kept.get().maximum(1)

    def value(self, slot: Index) -> Vector:
        return self._values[slot]

    def position(self, slot: Index) -> Index:
        return self._program.integer(self._positions, slot)


def blocks_of(outputs: int, dialect: Dialect) -> tuple[int, int]:
    """How many blocks there are, and their size. Slightly smaller ones may leave less padding."""
    blocks = -(-outputs // dialect.accumulators)
    size = -(-outputs // blocks)
    padded = blocks * size > outputs and size > _LEAST_FULL_SPEED_BLOCK
    return (outputs // (size - 1), size - 1) if padded and outputs % (size - 1) == 0 else (blocks, size)


def emit_layer(
    walk: Walk,
    weights: Sequence[np.ndarray],
    x: Units,
    biases: Sequence[np.ndarray] | None = None,
    sparse: bool = False,
) -> Units:
    """`x @ weights + bias`, of the running member. If `sparse`, inputs that are 0 in every lane are passed over."""
    program, (inputs, outputs) = walk.program, weights[0].shape
    (blocks, size), run = blocks_of(outputs, program.dialect), min(inputs, SUMMED_TOGETHER)
    runs = -(-inputs // run)
    padded = [np.pad(matrix, ((0, runs * run - inputs), (0, blocks * size - outputs))) for matrix in weights]
    layer = _Layer(
        walk,
        walk.parameter([matrix.reshape(runs, run, blocks, size).swapaxes(1, 2) for matrix in padded]),
        Buffer(program, blocks * size),
        blocks,
        size,
        run,
        # A GPU's threads would part ways, and no longer share each weight's load.
        sparse and blocks >= _BLOCKS_WORTH_A_TEST and inputs >= 16 and not program.dialect.gpu,
    )
    bias = walk.parameter([np.pad(b, (0, blocks * size - outputs)) for b in biases or [np.zeros(outputs)]])
    if runs == 1:
        layer.emit_run(x, 0, inputs, bias if biases else lambda _: 0.0)
    else:
        walk.each_unit(blocks * size, lambda i: layer.result.__setitem__(i, bias(i) if biases else 0.0))
        with program.loop(inputs // run) as number:
            layer.emit_run(x, number, run, None)
        if inputs % run:
            layer.emit_run(x, runs - 1, inputs % run, None)
    return layer.result.__getitem__


def is_sparse(weights: Sequence[np.ndarray], dialect: Dialect) -> bool:
    """Whether each output reads few of the inputs, as selections and an SVM's pairs do, in a layer that is a loop."""
    terms = _most_terms(weights)
    few = terms <= SUMMED_TOGETHER and terms * _COST_OF_A_LOOKED_UP_TERM <= len(weights[0])
    return few and weights[0].size > dialect.unrolled


def emit_sparse_layer(
    walk: Walk, weights: Sequence[np.ndarray], x: Units, biases: Sequence[np.ndarray]
) -> Units:
    program, (inputs, outputs), terms = walk.program, weights[0].shape, _most_terms(weights)
    by_output = np.swapaxes(weights, 1, 2)
    read = np.argsort(by_output == 0, axis=2, kind="stable")[..., :terms]
    positions, factor = (
        walk.operands.member_array(list(read)),
        walk.parameter(list(np.take_along_axis(by_output, read, 2))),
    )
    x, bias, result = walk.held(x, inputs), walk.parameter(biases), Buffer(program, outputs)
    with program.loop(outputs) as output:

        def add_term(term: Index, carried: list[Vector]) -> list[Vector]:
            position = program.integer(positions, output * terms + term)
            return [x(position).multiply_add(factor(output * terms + term), carried[0])]

        (result[output],) = program.reduce(terms, [walk.vector(bias(output))], add_term, ELEMENTWISE_WORK)
    return result.__getitem__


def _most_terms(weights: Sequence[np.ndarray]) -> int:
    return max(1, *(int(np.count_nonzero(matrix, axis=0).max()) for matrix in weights))


@dataclass(frozen=True)
class _Layer:
    """Inputs come in runs, which stay in the first-level cache and keep the rounding of long sums small."""

    walk: Walk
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
            live = Live.of(walk, value, length)
            values, position, count = live.value, live.position, live.count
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
