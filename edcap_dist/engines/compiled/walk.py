"""What the walks of a graph share, whether their values are numbers or bounds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from edcap_dist.engines.compiled.operands import Operands
from edcap_dist.engines.compiled.program import Index, Program
from edcap_dist.engines.compiled.specification import Specification
from edcap_dist.engines.compiled.vectors import Buffer, Operand, Vector
from edcap_dist.graph import members

# Gives the instructions for one unit when asked, so elementwise nodes fuse with their reader.
Units = Callable[[Index], Vector]
# The nodes at one place in look-alike members, which share their instructions. Mostly there is just one.
Bundle = tuple[Any, ...]
Value = TypeVar("Value")
ELEMENTWISE_WORK = 12


@dataclass(kw_only=True)
class Walk(ABC, Generic[Value]):
    program: Program
    specification: Specification
    operands: Operands
    emitted: dict[Bundle, Value] = field(default_factory=dict)

    @abstractmethod
    def emit(self, bundle: Bundle) -> Value: ...

    def value(self, bundle: Bundle) -> Value:
        if bundle not in self.emitted:
            self.emitted[bundle] = self.emit(bundle)
        return self.emitted[bundle]

    def branch(self) -> Self:
        """The walk for a block that may not run, so that later code does not rely on its values."""
        return replace(self, emitted=dict(self.emitted))

    def each_part(
        self, bundle: Bundle, visit: Callable[[Self, Bundle, Index, Index], None], work: int = 1
    ) -> None:
        """Visit each part of a Sum or Concat, with the walk to use, its position, and its first unit in a Concat.

        Runs of look-alike parts become one loop where writing them out costs too much.
        """
        start = position = 0
        for run in members.lookalikes(bundle[0].parts):
            width = run[0].width
            if (
                len(bundle) == 1
                and len(run) > 1
                and work * members.work(*run) > self.program.dialect.unrolled
            ):
                with self.program.loop(len(run)) as member:
                    walk = replace(self, operands=self.operands.in_loop(member, len(run)), emitted={})
                    visit(walk, run, member + position, member * width + start)
            else:
                for offset in range(len(run)):
                    part = tuple(each.parts[position + offset] for each in bundle)
                    visit(self, part, position + offset, start + offset * width)
            start, position = start + width * len(run), position + len(run)

    def held(self, units: Units, width: int) -> Units:
        """The same units, computed once."""
        return self.buffered(units, width).__getitem__

    def buffered(self, units: Units, width: int) -> Buffer:
        buffer = Buffer(self.program, width)
        self.each_unit(width, lambda index: buffer.__setitem__(index, units(index)))
        return buffer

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

    def parameter(self, arrays: Sequence[np.ndarray]) -> Callable[[Index], Operand]:
        return self.operands.parameter(arrays)

    def vector(self, operand: Operand) -> Vector:
        return Vector.of(self.program, operand)


def sources(bundle: Bundle, position: int = 0) -> Bundle:
    return tuple(node.sources[position] for node in bundle)
