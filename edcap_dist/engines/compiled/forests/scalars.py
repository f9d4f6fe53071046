"""Traced code that follows links: records of integers, and small operations on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from edcap_dist.engines.compiled.program import I64, Dialect, Index, Integer, Program, Variable, as_value

SCALAR = Dialect(gpu=False, bits=32, lanes=1, accumulators=1, unrolled=0, row_block=1, stripes=1)


@dataclass(frozen=True)
class Records:
    """An array of integers of any size, `fields` to a record."""

    program: Program
    pointer: ir.Value
    fields: int = 1

    def __getitem__(self, place: Index | tuple[Index, Index]) -> Integer:
        return self.program.integer(self._address(place), 0)

    def __setitem__(self, place: Index | tuple[Index, Index], value: Index) -> None:
        builder = self.program.builder
        builder.store(builder.trunc(as_value(value), self.pointer.type.pointee), self._address(place))

    def _address(self, place: Index | tuple[Index, Index]) -> ir.Value:
        record, field = place if isinstance(place, tuple) else (place, 0)
        return self.program.address(self.pointer, record * self.fields + field)


@contextmanager
def each(program: Program, count: Integer) -> Iterator[Integer]:
    """A loop that may not run at all."""
    with program.builder.if_then(at_least(count, 1)), program.loop(count) as index:
        yield index


def at_least(number: Integer, other: Index) -> ir.Value:
    return number.builder.not_(number < other)


def bits(word: Integer, shift: Index, mask: Index) -> Integer:
    builder = word.builder
    return Integer(builder, builder.and_(builder.lshr(as_value(word), as_value(shift)), as_value(mask)))


def one_if(program: Program, condition: ir.Value) -> Integer:
    return Integer(program.builder, program.builder.zext(condition, I64))


def add(variable: Variable, amount: Index) -> None:
    variable.set(variable.get() + amount)


def leaf_of(node: Integer) -> Integer:
    """`~node`."""
    return node * -1 + -1
