"""Traced numbers: arithmetic on a `Vector` appends the instructions that do it for every lane."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.program import I32, I64, Index, Integer, Program, as_value

# `graph.rounding` has ruled out NaN, which makes minimum and maximum single instructions.
_ORDINARY = ("nnan", "nsz")
# By float width: the bits of the fraction, and the Taylor degree that is good to three roundoffs.
_FRACTION_BITS = {32: 23, 64: 52}
_EXP2_DEGREE = {32: 6, 64: 12}
# AVX-512's codes for "x - floor(x)" and "round as usual".
_ABOVE_FLOOR, _CURRENT_ROUNDING = 9, 4
# Beyond 2 to this power, a logistic function is flat to well within one roundoff.
SATURATED = 60.0
# log2(1 + m) is m + m (1 - m) times this polynomial, to within LOG2_ERROR.
_LOG2_TERMS, LOG2_ERROR = (0.43807325, -0.23669342, 0.08030730), 2e-4


@cache
def _exp2_quotient() -> list[float]:
    """p0, p1, p2, q0, q1, with (p0 + p1 x + p2 x^2) / (q0 + q1 x + x^2) within 8 roundoffs of 2^x from 0 to 1."""
    x = (1 + np.polynomial.chebyshev.chebpts1(5)) / 2
    return np.linalg.solve(np.array([x**0, x, x**2, -(2**x), -x * 2**x]).T, x**2 * 2**x).tolist()


@dataclass(frozen=True)
class _Splat(ir.Value):
    """A constant with one value in every lane. llvmlite would spell out each lane, which is slow."""

    type: ir.VectorType
    scalar: ir.Constant

    def get_reference(self) -> str:
        return f"splat ({self.scalar})"


@dataclass(frozen=True, eq=False)
class Vector:
    """One float for each of the cells that the kernel is labelling."""

    program: Program
    value: ir.Value

    @staticmethod
    def of(program: Program, number: "Operand") -> "Vector":
        if isinstance(number, Vector):
            return number
        return Vector(program, _Splat(program.vector, program.real(float(number))))

    @staticmethod
    def splat(program: Program, scalar: ir.Value) -> "Vector":
        builder, empty = program.builder, ir.Constant(program.vector, ir.Undefined)
        first = builder.insert_element(empty, scalar, I32(0))
        return Vector(
            program, builder.shuffle_vector(first, empty, ir.VectorType(I32, program.dialect.lanes)(None))
        )

    @staticmethod
    def gather(program: Program, scalars: Sequence[ir.Value]) -> "Vector":
        value = ir.Constant(program.vector, ir.Undefined)
        for lane, scalar in enumerate(scalars):
            value = program.builder.insert_element(value, scalar, I32(lane))
        return Vector(program, value)

    @staticmethod
    def count(program: Program, index: Index) -> "Vector":
        if isinstance(index, int):
            return Vector.of(program, index)
        return Vector.splat(program, program.builder.sitofp(as_value(index), program.real))

    @staticmethod
    def load_whole(program: Program, pointer: ir.Value, first: Index) -> "Vector":
        """Neighbouring int32 values, one a lane."""
        builder, kind = program.builder, ir.VectorType(I32, program.dialect.lanes)
        values = builder.load(builder.bitcast(program.address(pointer, first), kind.as_pointer()), align=4)
        return Vector(program, builder.sitofp(values, program.vector))

    @staticmethod
    def lane_numbers(program: Program) -> "Vector":
        return Vector(program, program.vector(list(map(float, range(program.dialect.lanes)))))

    def whole(self, kind: ir.Type = I32) -> ir.Value:
        return self.program.builder.fptosi(self.value, ir.VectorType(kind, self.program.dialect.lanes))

    def like(self, value: ir.Value) -> "Vector":
        return Vector(self.program, value)

    def lane(self, lane: Index) -> ir.Value:
        return self.program.builder.extract_element(self.value, as_value(lane))

    def __add__(self, other: "Operand") -> "Vector":
        return self if other == 0 else self._binary(self.program.builder.fadd, other)

    def __sub__(self, other: "Operand") -> "Vector":
        return self if other == 0 else self._binary(self.program.builder.fsub, other)

    def __mul__(self, other: "Operand") -> "Vector":
        return self if other == 1 else self._binary(self.program.builder.fmul, other)

    def __rsub__(self, other: float) -> "Vector":
        return Vector.of(self.program, other) - self

    def __truediv__(self, other: "Operand") -> "Vector":
        return self._binary(self.program.builder.fdiv, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return Vector.of(self.program, other) / self

    def __abs__(self) -> "Vector":
        return self._intrinsic("fabs")

    def floor(self) -> "Vector":
        return self._intrinsic("floor")

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Vector":
        return self._intrinsic("fmuladd", factor, addend)

    def maximum(self, other: "Operand") -> "Vector":
        return self._intrinsic("maxnum", other, fastmath=_ORDINARY)

    def minimum(self, other: "Operand") -> "Vector":
        return self._intrinsic("minnum", other, fastmath=_ORDINARY)

    def compare(self, relation: str, other: "Operand") -> "Mask":
        return Mask(self.program, self.program.builder.fcmp_ordered(relation, self.value, self._value(other)))

    def sqrt(self) -> "Vector":
        return self._special("sqrt.approx") if self._has_special_functions else self._intrinsic("sqrt")

    def reciprocal(self) -> "Vector":
        if self._has_special_functions:
            return self._special("rcp.approx")
        return 1 / self

    def exp2(self, bounded: bool = False) -> "Vector":
        """2 to this power. Past SATURATED either way, which `bounded` rules out, it is only as extreme."""
        if self._has_special_functions:
            return self._special("ex2.approx")
        builder, bits = self.program.builder, self.program.dialect.bits
        power = self if bounded else self.maximum(-SATURATED).minimum(SATURATED)
        # Adding this leaves the nearest whole number in the low bits of the fraction.
        rounder = 1.5 * 2 ** _FRACTION_BITS[bits]
        shifted = power + rounder
        fraction = power - (shifted - rounder)
        terms = [math.log(2) ** n / math.factorial(n) for n in range(_EXP2_DEGREE[bits] + 1)]
        series = fraction._polynomial(terms)
        integers = ir.VectorType(ir.IntType(bits), self.program.dialect.lanes)
        distance = _Splat(integers, integers.element(_FRACTION_BITS[bits]))
        exponent = builder.shl(builder.bitcast(shifted.value, integers), distance)
        scaled = builder.add(builder.bitcast(series.value, integers), exponent)
        return self.like(builder.bitcast(scaled, self.program.vector))

    def rough_log2(self) -> "Vector":
        """Of a positive number. Its bits, read as a whole number, are already its exponent and then its fraction."""
        builder, bits = self.program.builder, self.program.dialect.bits
        whole = builder.bitcast(self.value, ir.VectorType(ir.IntType(bits), self.program.dialect.lanes))
        bias = 2 ** (bits - _FRACTION_BITS[bits] - 2) - 1
        linear = self.like(builder.sitofp(whole, self.program.vector)).multiply_add(
            2.0 ** -_FRACTION_BITS[bits], -bias
        )
        fraction = linear - linear.floor()
        return (fraction * (1 - fraction)).multiply_add(fraction._polynomial(_LOG2_TERMS), linear)

    def logistic2(self, bounded: bool = False) -> "Vector":
        """1 / (1 + 2^x). It is `bounded` if x is known to stay within SATURATED either way."""
        if not (self.program.dialect.avx512 and self.program.dialect.bits == 32):
            return (self.exp2(bounded) + 1).inverse(bounded)
        # With 2^x = 2^n p / q, this is q / (q + 2^n p): the one division serves the fraction too.
        power = self if bounded else self.maximum(-SATURATED)
        fraction = power._avx512("reduce", I32(_ABOVE_FLOOR))
        *numerator, q0, q1 = _exp2_quotient()
        q = (fraction + q1).multiply_add(fraction, q0)
        return q / (q + fraction._polynomial(numerator)._avx512("scalef", power))

    def inverse(self, bounded: bool) -> "Vector":
        """1 over a logistic function's denominator. It is `bounded` if known to stay below 2^SATURATED."""
        if not self._has_special_functions or self.program.dialect.lanes % 2:
            return self.reciprocal()
        # A GPU's reciprocal costs eight multiplications, so two lanes share one: 1/a = b / ab.
        builder, results = self.program.builder, []
        capped = self if bounded else self.minimum(2.0**SATURATED)
        for lane in range(0, self.program.dialect.lanes, 2):
            first, second = capped.lane(lane), capped.lane(lane + 1)
            shared = self._instruction("rcp.approx", builder.fmul(first, second))
            results += [builder.fmul(shared, second), builder.fmul(shared, first)]
        return Vector.gather(self.program, results)

    def by_register(self, instruction: Callable[..., ir.Value], *others: "Vector") -> "Vector":
        """An AVX-512 instruction on this vector and the others, for each register's worth of lanes."""

        def lanes(first: ir.Value, second: ir.Value, start: int, count: int) -> ir.Value:
            order = ir.VectorType(I32, count)([*range(start, start + count)])
            return self.program.builder.shuffle_vector(first, second, order)

        parts = [
            instruction(*(lanes(each.value, each.value, start, 16) for each in (self, *others)))
            for start in range(0, self.program.dialect.lanes, 16)
        ]
        while len(parts) > 1:
            parts = [lanes(a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return self.like(parts[0])

    def total(self) -> ir.Value:
        """The sum over the lanes, in any order."""
        name, real = f"llvm.vector.reduce.fadd.{self._suffix}", self.program.real
        return self.program.call(name, real, real(0), self.value, fastmath=("reassoc", "nsz"))

    @property
    def _has_special_functions(self) -> bool:
        return self.program.dialect.gpu and self.program.dialect.bits == 32

    @property
    def _suffix(self) -> str:
        return f"v{self.program.dialect.lanes}f{self.program.dialect.bits}"

    def _polynomial(self, terms: Sequence[float]) -> "Vector":
        """`terms` start with the constant one."""
        total = Vector.of(self.program, terms[-1])
        for term in reversed(terms[:-1]):
            total = total.multiply_add(self, term)
        return total

    def _avx512(self, instruction: str, operand: "Vector | ir.Value") -> "Vector":
        def call(part: ir.Value, other: Any = operand) -> ir.Value:
            name, unmasked = f"llvm.x86.avx512.mask.{instruction}.ps.512", ir.IntType(16)(-1)
            return self.program.call(name, part.type, part, other, part, unmasked, I32(_CURRENT_ROUNDING))

        return self.by_register(call, *[operand] if isinstance(operand, Vector) else [])

    def _special(self, instruction: str) -> "Vector":
        lanes = map(self.lane, range(self.program.dialect.lanes))
        return Vector.gather(self.program, [self._instruction(instruction, x) for x in lanes])

    def _instruction(self, name: str, x: ir.Value) -> ir.Value:
        # Inline PTX, since the names of LLVM's intrinsics for these change between versions.
        signature = ir.FunctionType(self.program.real, [self.program.real])
        return self.program.builder.asm(signature, f"{name}.ftz.f32 $0, $1;", "=f,f", [x], side_effect=False)

    def _value(self, operand: "Operand") -> ir.Value:
        return Vector.of(self.program, operand).value

    def _binary(self, operation: Callable[..., ir.Value], other: "Operand") -> "Vector":
        return self.like(operation(self.value, self._value(other)))

    def _intrinsic(self, name: str, *others: "Operand", fastmath: Sequence[str] = ()) -> "Vector":
        arguments = [self.value, *map(self._value, others)]
        return self.like(
            self.program.call(
                f"llvm.{name}.{self._suffix}", self.program.vector, *arguments, fastmath=fastmath
            )
        )


Operand = Vector | float


@dataclass(frozen=True)
class Mask:
    """One truth value for each lane."""

    program: Program
    value: ir.Value

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.program, self.program.builder.and_(self.value, other.value))

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.program, self.program.builder.or_(self.value, other.value))

    def __invert__(self) -> "Mask":
        return Mask(self.program, self.program.builder.not_(self.value))

    def choose(self, where_true: Operand, where_false: Operand) -> Vector:
        choices = (Vector.of(self.program, choice).value for choice in (where_true, where_false))
        return Vector(self.program, self.program.builder.select(self.value, *choices))

    def any(self) -> ir.Value:
        return self.program.call(
            f"llvm.vector.reduce.or.v{self.program.dialect.lanes}i1", ir.IntType(1), self.value
        )

    def each_lane(self, body: Callable[[Integer], object]) -> None:
        """Run the body for each true lane, by taking the lowest set bit in turn."""
        program, builder = self.program, self.program.builder
        left = program.variable(Integer(builder, self._bits))
        with program.loop_while(lambda: builder.icmp_unsigned("!=", left.get().variable, I64(0))):
            bits = left.get().variable
            left.set(Integer(builder, builder.and_(bits, builder.sub(bits, I64(1)))))
            body(Integer(builder, builder.cttz(bits, ir.IntType(1)(1))))

    def pack(self, rows: Sequence[ir.Value], target: ir.Value, stride: Integer) -> None:
        """Store the true lanes of each int32 vector side by side, in a row of its own."""
        program, builder, lanes = self.program, self.program.builder, self.program.dialect.lanes
        if program.dialect.avx512:
            name = f"llvm.masked.compressstore.v{lanes}i32"
            for number, row in enumerate(rows):
                program.call(name, ir.VoidType(), row, program.address(target, stride * number), self.value)
            return
        slot = program.variable(0)

        def store(lane: Integer) -> None:
            for number, row in enumerate(rows):
                value = builder.extract_element(row, as_value(lane))
                builder.store(value, program.address(target, stride * number + slot.get()))
            slot.set(slot.get() + 1)

        self.each_lane(store)

    def count(self) -> Integer:
        return Integer(self.program.builder, self.program.builder.ctpop(self._bits))

    @property
    def _bits(self) -> ir.Value:
        builder = self.program.builder
        return builder.zext(builder.bitcast(self.value, ir.IntType(self.value.type.count)), I64)


class Buffer:
    """An array of vectors on the stack."""

    def __init__(self, program: Program, length: int) -> None:
        self._program = program
        self._memory = program.allocate(program.vector, length)

    def __getitem__(self, index: Index) -> Vector:
        return Vector(self._program, self._program.load(self._memory, index))

    def __setitem__(self, index: Index, vector: Operand) -> None:
        self._program.builder.store(
            Vector.of(self._program, vector).value, self._program.address(self._memory, index)
        )

    def lane(self, index: Index, lane: Index) -> ir.Value:
        return self._program.builder.load(self._lane_address(index, lane))

    def set_lane(self, index: Index, lane: Index, scalar: ir.Value) -> None:
        self._program.builder.store(scalar, self._lane_address(index, lane))

    def _lane_address(self, index: Index, lane: Index) -> ir.Value:
        program = self._program
        scalars = program.builder.bitcast(program.address(self._memory, index), program.real.as_pointer())
        return program.address(scalars, lane)
