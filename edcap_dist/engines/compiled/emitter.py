"""Walks a graph with traced vectors, which writes the instructions that label one vector of cells."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edcap_dist.engines.compiled.operands import Operands
from edcap_dist.engines.compiled.program import Index, Program
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import SATURATED, Buffer, Operand, Vector
from edcap_dist.graph import members, nodes
from edcap_dist.graph.activations import ACTIVATIONS, LOG2_E
from edcap_dist.graph.folding import reads_input

# A node's value: gives the instructions for one unit when asked, so elementwise nodes fuse with their reader.
Units = Callable[[Index], Vector]
# The nodes at one place in look-alike members, which share their instructions. Mostly there is just one.
Bundle = tuple[Any, ...]
_ELEMENTWISE_WORK = 12
# Two to this power is still a float32.
_LARGEST_EXPONENT = 120


def emit_labels(program: Program, specification: Specification, operands: Operands) -> tuple[Vector, Vector]:
    """Each lane's label, and its slack, which is negative where rounding could have changed the label."""
    graph = specification.graph
    slack, label = Buffer(program, 1), Buffer(program, 1)
    slack[0] = math.inf
    readers = Counter(source for node in graph.nodes for source in node.sources)
    walk = _Walk(program, specification, operands, readers, slack, 0, {})
    if graph.gate is None:
        return walk.argmax((graph.scores,)), slack[0]
    passes = walk.signed((graph.gate,))(0).compare("<=", 0.0)
    label[0], slack_at_gate = graph.classes, slack[0]
    with program.builder.if_then(passes.any()):
        label[0] = passes.choose(walk.argmax((graph.scores,)), graph.classes)
        slack[0] = passes.choose(slack[0], slack_at_gate)
    return label[0], slack[0]


@dataclass
class _Walk:
    program: Program
    specification: Specification
    operands: Operands
    readers: Counter[nodes.Node]
    slack: Buffer
    member: Index  # which node of each bundle is running
    emitted: dict[Bundle, Units]

    def units(self, bundle: Bundle) -> Units:
        if bundle not in self.emitted:
            units = self._emit(bundle)
            self.emitted[bundle] = (
                self._held(units, bundle[0].width) if self.readers[bundle[0]] > 1 else units
            )
        return self.emitted[bundle]

    def argmax(self, bundle: Bundle) -> Vector:
        """The index of the first largest unit. Too small a lead uses up the slack."""
        scores = self.units(bundle)

        def step(before: Index, carried: list[Vector]) -> list[Vector]:
            (best, second, winner), score = carried, scores(before + 1)
            winner = score.compare(">", best).choose(Vector.count(self.program, before + 1), winner)
            loser = best.minimum(score)
            return [best.maximum(score), loser if before == 0 else second.maximum(loser), winner]

        initial = [scores(0), self._vector(-self.specification.precision.largest), self._vector(0.0)]
        best, second, winner = self.program.reduce(bundle[0].width - 1, initial, step, _ELEMENTWISE_WORK)
        self._require(best - second, self._parameter([self.specification.margin(node) for node in bundle])(0))
        return winner

    def signed(self, bundle: Bundle) -> Units:
        """Units whose sign is about to be tested. One too near zero uses up the slack."""
        units = self.units(bundle)
        drift = self._parameter([self.specification.drift[node] for node in bundle])

        def checked(index: Index) -> Vector:
            value = units(index)
            self._require(abs(value), drift(index))
            return value

        return checked

    def _emit(self, bundle: Bundle) -> Units:
        node, unrolled = bundle[0], self.program.dialect.unrolled
        source = tuple(each.source for each in bundle) if isinstance(node, nodes.Unary) else ()
        match node:
            case nodes.Affine() if reads_input(node):
                return self.operands.first_layer(bundle, self.member, exponential=False)
            case nodes.Activation(function="logistic2"):
                # A CPU overlaps the long chains of neighbouring units only if nothing stands between them.
                together = not self.program.dialect.gpu and node.width * _ELEMENTWISE_WORK <= unrolled
                return self._held(self._logistic(source), node.width) if together else self._logistic(source)
            case nodes.Affine():
                return self._affine(bundle, self.units(source))
            case nodes.Constant():
                values = self._parameter([each.values for each in bundle])
                return lambda index: self._vector(values(index))
            case nodes.Rescale():
                x, scale = self.units(source), self._parameter([each.scale for each in bundle])
                offset = self._parameter([-each.shift * each.scale for each in bundle])
                return lambda index: x(index).multiply_add(scale(index), offset(index))
            case nodes.Activation():
                x = self.units(source)
                return lambda index: ACTIVATIONS[node.function].traced(x(index), *node.arguments)
            case nodes.Step():
                x = self.signed(source)
                return lambda index: x(index).compare(">", 0.0).choose(1.0, 0.0)
            case nodes.Vote():
                winner = self.argmax(source)
                return lambda index: winner.compare("==", Vector.count(self.program, index)).choose(1.0, 0.0)
            case nodes.Softmax():
                return self._softmax(self._held(self.units(source), node.width), node.width)
            case nodes.Norm():
                squares = self._fold(
                    self.units(source), node.source.width, 0.0, lambda s, x: x.multiply_add(x, s)
                )
                norm = squares.sqrt()
                return lambda _: norm
            case nodes.Sum() | nodes.Concat():
                return self._combine(bundle)
        raise TypeError(f"{type(node).__name__} has no kernel rule")

    def _affine(self, bundle: Bundle, x: Units) -> Units:
        """Sums stay in registers, a block of outputs at a time, while the inputs stream past."""
        inputs, outputs = bundle[0].weights.shape
        blocks = -(-outputs // self.program.dialect.accumulators)
        size = -(-outputs // blocks)
        padded = [
            np.pad(np.vstack([n.weights, n.bias]), ((0, 0), (0, blocks * size - outputs))) for n in bundle
        ]
        weight = self._parameter(
            [matrix.reshape(inputs + 1, blocks, size).swapaxes(0, 1) for matrix in padded]
        )
        x = self._held(x, inputs) if blocks > 1 else x
        result = Buffer(self.program, blocks * size)

        def emit_block(block: Index) -> None:
            first = block * ((inputs + 1) * size)

            def step(index: Index, sums: list[Vector]) -> list[Vector]:
                value, row = x(index), first + index * size
                factors = [weight(row + column) for column in range(size)]
                return [s if w == 0 else value.multiply_add(w, s) for s, w in zip(sums, factors, strict=True)]

            biases = [self._vector(weight(first + (inputs * size + column))) for column in range(size)]
            for column, total in enumerate(self.program.reduce(inputs, biases, step, size + 2)):
                result[block * size + column] = total

        self.program.repeat(blocks, emit_block, inputs * size)
        return result.__getitem__

    def _logistic(self, source: Bundle) -> Units:
        largest = max(self.specification.sizes[node].max() for node in source)
        bounded = largest < SATURATED
        if reads_input(source[0]) and largest < _LARGEST_EXPONENT:
            denominators = self.operands.first_layer(source, self.member, exponential=True)
            return lambda index: denominators(index).inverse(bounded)
        x = self.units(source)
        return lambda index: x(index).logistic2(bounded)

    def _softmax(self, x: Units, width: int) -> Units:
        largest = self._fold(x, width, -self.specification.precision.largest, Vector.maximum)
        powers = self._held(lambda index: ((x(index) - largest) * LOG2_E).exp2(), width)
        share = self._fold(powers, width, 0.0, Vector.__add__).reciprocal()
        return lambda index: powers(index) * share

    def _combine(self, bundle: Bundle) -> Units:
        """A Sum or Concat. Runs of look-alike parts become one loop where writing them out costs too much."""
        adding, result = isinstance(bundle[0], nodes.Sum), Buffer(self.program, bundle[0].width)
        if adding:
            self.program.repeat(bundle[0].width, lambda index: result.__setitem__(index, -0.0))

        def place(units: Units, width: int, start: Index) -> None:
            def write(index: Index) -> None:
                result[index if adding else start + index] = (
                    result[index] + units(index) if adding else units(index)
                )

            self.program.repeat(width, write, _ELEMENTWISE_WORK)

        start = position = 0
        for run in members.lookalikes(bundle[0].parts):
            width = run[0].width
            if len(bundle) == 1 and len(run) > 1 and members.work(*run) > self.program.dialect.unrolled:
                with self.program.loop(len(run)) as member:
                    inner = replace(self, member=member, emitted={})
                    place(inner.units(run), width, member * width + start)
            else:
                for offset in range(len(run)):
                    part = tuple(each.parts[position + offset] for each in bundle)
                    place(self.units(part), width, start + offset * width)
            start, position = start + width * len(run), position + len(run)
        return result.__getitem__

    def _held(self, units: Units, width: int) -> Units:
        """The same units, computed once."""
        buffer = Buffer(self.program, width)
        self.program.repeat(width, lambda index: buffer.__setitem__(index, units(index)), _ELEMENTWISE_WORK)
        return buffer.__getitem__

    def _fold(self, x: Units, width: int, initial: float, step: Callable[[Vector, Vector], Vector]) -> Vector:
        carried = [self._vector(initial)]
        return self.program.reduce(width, carried, lambda i, c: [step(c[0], x(i))], _ELEMENTWISE_WORK)[0]

    def _require(self, distance: Vector, margin: Operand) -> None:
        if margin != 0:
            self.slack[0] = self.slack[0].minimum(distance - margin)

    def _parameter(self, arrays: Sequence[np.ndarray]) -> Callable[[Index], Operand]:
        return self.operands.parameter(arrays, self.member)

    def _vector(self, operand: Operand) -> Vector:
        return Vector.of(self.program, operand)
