"""Traced vectors of unsigned 32-bit words, whose arithmetic wraps around."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from edcap_dist.engines.codegen.program import I32, I64, Index, Program, Splat, as_value
from edcap_dist.engines.codegen.vectors import Vector

WORD_BITS = 32


@dataclass(frozen=True, eq=False)
class Words:
    """One word in each lane. A number, as an operand, stands for itself in every lane."""

    program: Program
    value: ir.Value

    @staticmethod
    def of(program: Program, number: "Words | Index") -> "Words":
        if isinstance(number, Words):
            return number
        builder, kind = program.builder, _kind(program)
        if isinstance(number, int):
            return Words(program, Splat(kind, I32(number)))
        first = builder.insert_element(kind(ir.Undefined), builder.trunc(as_value(number), I32), I32(0))
        return Words(program, builder.shuffle_vector(first, kind(ir.Undefined), kind(None)))

    @staticmethod
    def read(program: Program, pointer: ir.Value, index: Index) -> "Words":
        """One number of an array, in every lane."""
        return Words.of(program, program.integer(pointer, index))

    @staticmethod
    def load(program: Program, pointer: ir.Value, first: Index) -> "Words":
        """Neighbouring numbers of an array, one a lane."""
        return Words(
            program, program.builder.load(program.address_as(_kind(program), pointer, first), align=4)
        )

    @staticmethod
    def lane_numbers(program: Program) -> "Words":
        return Words(program, _kind(program)([*range(program.config.lanes)]))

    def store(self, pointer: ir.Value, first: Index) -> None:
        self.program.builder.store(
            self.value, self.program.address_as(self.value.type, pointer, first), align=4
        )

    def __and__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.and_, other)

    def __or__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.or_, other)

    def __xor__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.xor, other)

    def __add__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.add, other)

    def __sub__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.sub, other)

    def __lshift__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.shl, other)

    def __rshift__(self, other: "Words | Index") -> "Words":
        return self._binary(self.program.builder.lshr, other)

    def rotated(self, bits: int) -> "Words":
        return self << bits | self >> WORD_BITS - bits

    def reaches(self, other: "Words") -> "Words":
        """1 where this is at least the other, else 0. Neither has its highest bit set."""
        builder = self.program.builder
        return Words(
            self.program, builder.zext(builder.icmp_signed(">=", self.value, other.value), self.value.type)
        )

    def real(self) -> Vector:
        """As signed numbers."""
        return Vector(self.program, self.program.builder.sitofp(self.value, self.program.vector))

    def high_product(self, other: "Words") -> "Words":
        """The upper half of the 64-bit product. Of a random word and n, it is a random number below n."""
        builder, wide = self.program.builder, ir.VectorType(I64, self.program.config.lanes)
        product = builder.mul(builder.zext(self.value, wide), builder.zext(other.value, wide))
        high = builder.lshr(product, Splat(wide, I64(WORD_BITS)))
        return Words(self.program, builder.trunc(high, self.value.type))

    def odd_bytes(self) -> "Words":
        """Each half of a word, shifted down by a byte."""
        halves = self.split(16)
        return self.joined(self.program.builder.lshr(halves, Splat(halves.type, halves.type.element(8))))

    def choose_bytes(self, if_set: "Words", if_not: "Words") -> "Words":
        """Byte by byte, going by this one's highest bit."""
        builder, signs = self.program.builder, self.split(8)
        return self.joined(
            builder.select(
                builder.icmp_signed("<", signs, signs.type(None)), if_set.split(8), if_not.split(8)
            )
        )

    def split(self, bits: int) -> ir.Value:
        return self.program.builder.bitcast(
            self.value, ir.VectorType(ir.IntType(bits), self.program.config.lanes * WORD_BITS // bits)
        )

    def joined(self, parts: ir.Value) -> "Words":
        return Words(self.program, self.program.builder.bitcast(parts, self.value.type))

    def _binary(self, operation: Callable[..., ir.Value], other: "Words | Index") -> "Words":
        return Words(self.program, operation(self.value, Words.of(self.program, other).value))


@dataclass(frozen=True)
class ByteLookup:
    """An instruction that looks each of so many bytes up in a table of 16."""

    intrinsic: str
    width: int

    def bytes_at(self, pointer: ir.Value, first: Index, indices: Words) -> Words:
        program, octets = indices.program, indices.split(8)
        table = program.builder.load(
            program.address_as(ir.VectorType(octets.type.element, 16), pointer, first), align=1
        )
        copies = ir.VectorType(I32, self.width)([*range(16)] * (self.width // 16))
        repeated = program.builder.shuffle_vector(table, table, copies)
        return indices.joined(program.call(self.intrinsic, octets.type, repeated, octets))


class WordsVariable:
    """Words that change, from 0."""

    def __init__(self, program: Program) -> None:
        self._program, self._memory = program, program.allocate(_kind(program))
        self.set(0)

    def get(self) -> Words:
        return Words(self._program, self._program.builder.load(self._memory))

    def set(self, words: Words | Index) -> None:
        self._program.builder.store(Words.of(self._program, words).value, self._memory)


def _kind(program: Program) -> ir.VectorType:
    return ir.VectorType(I32, program.config.lanes)
