"""What the walks that write kernels share, and the comparisons that decide a label."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from edcap_dist.engines.codegen.memory import Buffer, Operands
from edcap_dist.engines.codegen.program import CodegenConfig, Index, Program
from edcap_dist.engines.codegen.vectors import Operand, Units, Vector
from edcap_dist.engines.compiled.cells import Cells
from edcap_dist.engines.compiled.specification import KernelSpec
from edcap_dist.graph import members
from edcap_dist.graph.rounding import FLOAT64

# The nodes at one place in look-alike members, which share their instructions. Mostly there is just one.
NodeGroup = tuple[Any, ...]
Value = TypeVar("Value")
ELEMENTWISE_WORK = 12


@dataclass
class GraphWalk(ABC, Generic[Value]):
    """A pass over a graph that writes each node's instructions once, when its value is first asked for."""

    program: Program
    spec: KernelSpec
    operands: Operands
    emitted: dict[NodeGroup, Value] = field(default_factory=dict)

    @abstractmethod
    def emit(self, group: NodeGroup) -> Value: ...

    def value(self, group: NodeGroup) -> Value:
        if group not in self.emitted:
            self.emitted[group] = self.emit(group)
        return self.emitted[group]

    def source(self, group: NodeGroup) -> Value:
        return self.value(sources(group))

    def branch(self) -> Self:
        """The walk for a block that may not run, so that later code does not rely on its values."""
        return replace(self, emitted=dict(self.emitted))

    def each_part(
        self, group: NodeGroup, visit: Callable[[Self, NodeGroup, Index, Index], None], work: int = 1
    ) -> None:
        """Visit each part of a Sum or Concat, with the walk to use, its position, and its first unit in a Concat."""
        start = position = 0
        for part in parts_of(group, self.program.config, work):
            count, width = len(part) // len(group), part[0].width
            if count == 1:
                visit(self, part, position, start)
            else:
                with self.program.loop(count) as member:
                    walk = replace(self, operands=self.operands.in_loop(member, count), emitted={})
                    visit(walk, part, member + position, member * width + start)
            start, position = start + width * count, position + count

    def held(self, units: Units, width: int) -> Units:
        """The same units, computed once."""
        return self.buffered(units, width).__getitem__

    def buffered(self, units: Callable[[Index], Operand], width: int, work: int = ELEMENTWISE_WORK) -> Buffer:
        buffer = Buffer(self.program, width)
        self.fill(buffer, width, units, work)
        return buffer

    def fill(
        self, buffer: Buffer, width: int, units: Callable[[Index], Operand], work: int = ELEMENTWISE_WORK
    ) -> None:
        self.each_unit(width, lambda i: buffer.__setitem__(i, units(i)), work)

    def each_unit(self, width: int, body: Callable[[Index], object], work: int = ELEMENTWISE_WORK) -> None:
        self.program.repeat(width, body, work)

    def fold(
        self,
        width: int,
        initial: float,
        step: Callable[[Vector, Index], Vector],
        work: int = ELEMENTWISE_WORK,
    ) -> Vector:
        return self.program.reduce(width, [self.vector(initial)], lambda i, held: [step(held[0], i)], work)[0]

    def sum_of_powers(self, units: Units, width: int, power: int = 2) -> Vector:
        """The sum of `|unit| ** power`, where the power is 1 or 2."""

        def add(total: Vector, index: Index) -> Vector:
            unit = units(index)
            return unit.multiply_add(unit, total) if power == 2 else total + abs(unit)

        return self.fold(width, -0.0, add, work=6)

    def one_hot(self, chosen: Vector) -> Units:
        """1 for the unit that each lane has chosen, and 0 for the others."""
        return lambda unit: chosen.compare("==", Vector.count(self.program, unit)).choose(1.0, 0.0)

    def parameter(self, arrays: Sequence[np.ndarray]) -> Callable[[Index], Operand]:
        return self.operands.parameter(arrays)

    def vector(self, operand: Operand) -> Vector:
        return Vector.of(self.program, operand)


def sources(group: NodeGroup, position: int = 0) -> NodeGroup:
    return tuple(node.sources[position] for node in group)


def parts_of(group: NodeGroup, config: CodegenConfig, work: int = 1) -> Iterator[NodeGroup]:
    """The parts of a Sum or Concat. Look-alike ones that are too long to unroll form one group, for a loop."""
    position = 0
    for run in members.lookalikes(group[0].parts):
        if len(group) == 1 and len(run) > 1 and work * members.work(*run) > config.unrolled:
            yield run
        else:
            yield from (sources(group, position + offset) for offset in range(len(run)))
        position += len(run)


class NearTies:
    """Each lane's slack, which is negative once rounding could have changed its label."""

    def __init__(self, program: Program) -> None:
        self._slack = Buffer(program, 1)
        self._slack[0] = math.inf
        # For some forests, 0 in the lanes where their sums have no error.
        self.exact: dict[NodeGroup, Vector] = {}

    @property
    def slack(self) -> Vector:
        return self._slack[0]

    @slack.setter
    def slack(self, value: Vector) -> None:
        self._slack[0] = value

    def limit(self, slack: Vector) -> None:
        self.slack = self.slack.minimum(slack)

    def require(self, distance: Vector, margin: Operand) -> None:
        if margin != 0:
            self.limit(distance - margin)

    def argmax(self, walk: GraphWalk[Units], group: NodeGroup) -> Vector:
        """The index of the first largest unit. Too small a lead uses up the slack."""
        scores, spec = walk.value(group), walk.spec
        # Where some units can deviate far more than others, each is raised by its own deviation, and the
        # winner pays for its own.
        uneven = group not in self.exact and any(
            spec.deviation[node].min() < spec.deviation[node].max() / 4 for node in group
        )
        reach = walk.parameter(
            [spec.reach(node) + FLOAT64.roundoff if uneven else np.zeros(node.width) for node in group]
        )

        def step(before: Index, carried: list[Vector]) -> list[Vector]:
            (best, second, winner, own), score = carried, scores(before + 1) + reach(before + 1)
            ahead, loser = score.compare(">", best), best.minimum(score)
            return [
                best.maximum(score),
                loser if before == 0 else second.maximum(loser),
                ahead.choose(Vector.count(walk.program, before + 1), winner),
                ahead.choose(reach(before + 1), own) if uneven else own,
            ]

        initial = [scores(0) + reach(0), *map(walk.vector, (-spec.precision.largest, 0.0, reach(0)))]
        best, second, winner, own = walk.program.reduce(group[0].width - 1, initial, step, ELEMENTWISE_WORK)
        margin = own * 2 if uneven else walk.parameter([spec.margin(node) for node in group])(0)
        if group in self.exact:
            margin = self.exact[group].compare("==", 0.0).choose(0.0, margin)
        self.require(best - second, margin)
        return winner

    def signed(self, walk: GraphWalk[Units], group: NodeGroup) -> Units:
        """Units whose sign is about to be tested. One too near zero uses up the slack."""
        units = walk.value(group)
        deviation = walk.parameter([walk.spec.deviation[node] for node in group])

        def checked(index: Index) -> Vector:
            value = units(index)
            self.require(abs(value), deviation(index))
            return value

        return checked


LabelRule = Callable[["LabelWalk", NodeGroup], Units]


@dataclass(kw_only=True)
class LabelWalk(GraphWalk[Units]):
    """The walk whose values are numbers, with a cell in each lane."""

    rules: Mapping[NodeGroup, LabelRule]
    cells: Cells
    near_ties: NearTies

    def emit(self, group: NodeGroup) -> Units:
        units, node = self.rules[group](self, group), group[0]
        is_shared = self.spec.graph.readers[node] > 1 and not members.streams(node)
        return self.held(units, node.width) if is_shared else units
