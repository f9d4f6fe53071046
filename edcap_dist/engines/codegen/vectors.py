"""Traced vectors: arithmetic on a `Vector` appends the instructions that do it in every lane.

Roots, reciprocals and powers use the fastest instructions of each kind of hardware.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.program import I32, I64, Index, Integer, Program, Splat, as_value
from edcap_dist.graph.activations import LOG2_E

# `graph.rounding` has ruled out NaN, which makes minimum and maximum single instructions.
_ORDINARY = ("nnan", "nsz")
# By float width: the bits of the fraction, and the Taylor degree that is good to three roundoffs.
FRACTION_BITS = {32: 23, 64: 52}
_EXP2_DEGREE = {32: 6, 64: 12}
# AVX-512's codes for "x - floor(x)" and "round as usual".
_ABOVE_FLOOR, _CURRENT_ROUNDING = 9, 4
# Beyond 2 to this power, a logistic function is flat to well within one roundoff.
SATURATED = 60.0


@dataclass(frozen=True, eq=False)
class Vector:
    """One float for each of the cells that the kernel is labelling."""

    program: Program
    value: ir.Value

    @staticmethod
    def of(program: Program, number: "Operand") -> "Vector":
        if isinstance(number, Vector):
            return number
        return Vector(program, Splat(program.vector, program.real(float(number))))

    @staticmethod
    def splat(program: Program, scalar: ir.Value) -> "Vector":
        builder, empty = program.builder, ir.Constant(program.vector, ir.Undefined)
        first = builder.insert_element(empty, scalar, I32(0))
        everywhere = ir.VectorType(I32, program.config.lanes)(None)
        return Vector(program, builder.shuffle_vector(first, empty, everywhere))

    @staticmethod
    def read(program: Program, pointer: ir.Value, index: Index) -> "Vector":
        """One number of an array, in every lane."""
        return Vector.splat(program, program.load(pointer, index))

    @staticmethod
    def gather(program: Program, scalars: Sequence[ir.Value]) -> "Vector":
        value = ir.Constant(program.vector, ir.Undefined)
        for lane, scalar in enumerate(scalars):
            value = program.builder.insert_element(value, scalar, I32(lane))
        return Vector(program, value)

    @staticmethod
    def look_up(program: Program, table: ir.Value, indices: ir.Value) -> "Vector":
        """Each lane's number of an array, by a vector of int32."""
        builder = program.builder
        scalars = (builder.extract_element(indices, I32(lane)) for lane in range(program.config.lanes))
        return Vector.gather(program, [program.load(table, Integer.of(builder, each)) for each in scalars])

    @staticmethod
    def count(program: Program, index: Index) -> "Vector":
        if isinstance(index, int):
            return Vector.of(program, index)
        return Vector.splat(program, program.builder.sitofp(as_value(index), program.real))

    @staticmethod
    def load_whole(program: Program, pointer: ir.Value, first: Index) -> "Vector":
        """Neighbouring int32 values, one a lane."""
        builder, kind = program.builder, ir.VectorType(I32, program.config.lanes)
        values = builder.load(program.address_as(kind, pointer, first), align=4)
        return Vector(program, builder.sitofp(values, program.vector))

    @staticmethod
    def lane_numbers(program: Program) -> "Vector":
        return Vector(program, program.vector(list(map(float, range(program.config.lanes)))))

    def whole(self) -> ir.Value:
        return self.program.builder.fptosi(self.value, ir.VectorType(I32, self.program.config.lanes))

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
        return self.intrinsic("fabs")

    def floor(self) -> "Vector":
        return self.intrinsic("floor")

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Vector":
        return self.intrinsic("fmuladd", factor, addend)

    def maximum(self, other: "Operand") -> "Vector":
        return self.intrinsic("maxnum", other, fastmath=_ORDINARY)

    def minimum(self, other: "Operand") -> "Vector":
        return self.intrinsic("minnum", other, fastmath=_ORDINARY)

    def compare(self, relation: str, other: "Operand") -> "Mask":
        return Mask(self.program, self.program.builder.fcmp_ordered(relation, self.value, self._value(other)))

    def sqrt(self) -> "Vector":
        return _special("sqrt.approx", self) if _has_special_functions(self) else self.intrinsic("sqrt")

    def reciprocal(self) -> "Vector":
        return _special("rcp.approx", self) if _has_special_functions(self) else 1 / self

    def exp2(self, bounded: bool = False) -> "Vector":
        """2 to this power. Past SATURATED either way, which `bounded` rules out, it is only as extreme."""
        if _has_special_functions(self):
            return _special("ex2.approx", self)
        builder, bits = self.program.builder, self.program.config.bits
        power = self if bounded else self.maximum(-SATURATED).minimum(SATURATED)
        # Adding this leaves the nearest whole number in the low bits of the fraction.
        rounder = 1.5 * 2 ** FRACTION_BITS[bits]
        shifted = power + rounder
        fraction = power - (shifted - rounder)
        terms = [math.log(2) ** n / math.factorial(n) for n in range(_EXP2_DEGREE[bits] + 1)]
        series = polynomial(fraction, terms)
        integers = ir.VectorType(ir.IntType(bits), self.program.config.lanes)
        distance = Splat(integers, integers.element(FRACTION_BITS[bits]))
        exponent = builder.shl(builder.bitcast(shifted.value, integers), distance)
        scaled = builder.add(builder.bitcast(series.value, integers), exponent)
        return self.like(builder.bitcast(scaled, self.program.vector))

    def decay(self, rate: float) -> "Vector":
        """exp(-rate * x), of an x that is never negative."""
        return (self * (-rate * LOG2_E)).maximum(-SATURATED).exp2(bounded=True)

    def logistic2(self, bounded: bool = False) -> "Vector":
        """1 / (1 + 2^x). It is `bounded` if x is known to stay within SATURATED either way."""
        if not (self.program.config.avx512 and self.program.config.bits == 32):
            return logistic_inverse(self.exp2(bounded) + 1, bounded)
        # With 2^x = 2^n p / q, this is q / (q + 2^n p): the one division serves the fraction too.
        power = self if bounded else self.maximum(-SATURATED)
        fraction = _avx512("reduce", power, I32(_ABOVE_FLOOR))
        *numerator, q0, q1 = _exp2_quotient()
        q = (fraction + q1).multiply_add(fraction, q0)
        return q / (q + _avx512("scalef", polynomial(fraction, numerator), power))

    def intrinsic(self, name: str, *others: "Operand", fastmath: Sequence[str] = ()) -> "Vector":
        name, arguments = f"llvm.{name}.{self._suffix}", [self.value, *map(self._value, others)]
        return self.like(self.program.call(name, self.program.vector, *arguments, fastmath=fastmath))

    def total(self) -> ir.Value:
        """The sum over the lanes, in any order."""
        name, real = f"llvm.vector.reduce.fadd.{self._suffix}", self.program.real
        return self.program.call(name, real, real(0), self.value, fastmath=("reassoc", "nsz"))

    @property
    def _suffix(self) -> str:
        return f"v{self.program.config.lanes}f{self.program.config.bits}"

    def _value(self, operand: "Operand") -> ir.Value:
        return Vector.of(self.program, operand).value

    def _binary(self, operation: Callable[..., ir.Value], other: "Operand") -> "Vector":
        return self.like(operation(self.value, self._value(other)))


Operand = Vector | float
# A node's value. It writes one unit's instructions when asked, so elementwise nodes fuse with their reader.
Units = Callable[[Index], Vector]


@dataclass(frozen=True)
class Mask:
    """One truth value for each lane."""

    program: Program
    value: ir.Value

    @staticmethod
    def of_bits(program: Program, bits: ir.Value) -> "Mask":
        builder, lanes = program.builder, program.config.lanes
        narrow = builder.trunc(bits, ir.IntType(lanes))
        return Mask(program, builder.bitcast(narrow, ir.VectorType(ir.IntType(1), lanes)))

    @staticmethod
    def first_lanes(program: Program, count: Integer) -> "Mask":
        """The lanes that hold a cell or a box. The last vector of a list may have spare ones."""
        return Vector.lane_numbers(program).compare("<", Vector.count(program, count))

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
        name = f"llvm.vector.reduce.or.v{self.program.config.lanes}i1"
        return self.program.call(name, ir.IntType(1), self.value)

    def each_lane(self, body: Callable[[Integer], object]) -> None:
        """Run the body for each true lane, by taking the lowest set bit in turn."""
        program, builder = self.program, self.program.builder
        left = program.variable(Integer(builder, self.bits))
        with program.loop_while(lambda: builder.icmp_unsigned("!=", left.get().variable, I64(0))):
            bits = left.get().variable
            left.set(Integer(builder, builder.and_(bits, builder.sub(bits, I64(1)))))
            body(Integer(builder, builder.cttz(bits, ir.IntType(1)(1))))

    def pack(self, rows: Sequence[ir.Value], target: ir.Value, stride: Integer) -> None:
        """Store the true lanes of each int32 vector side by side, in a row of its own."""
        program, builder, lanes = self.program, self.program.builder, self.program.config.lanes
        if program.config.avx512:
            name = f"llvm.masked.compressstore.v{lanes}i32"
            for number, row in enumerate(rows):
                program.call(name, ir.VoidType(), row, program.address(target, stride * number), self.value)
            return
        slot = program.variable(0)

        def store(lane: Integer) -> None:
            for number, row in enumerate(rows):
                value = builder.extract_element(row, as_value(lane))
                program.store(value, target, stride * number + slot.get())
            slot.add(1)

        self.each_lane(store)

    def count(self) -> Integer:
        return Integer(self.program.builder, self.program.builder.ctpop(self.bits))

    @property
    def bits(self) -> ir.Value:
        """A 64-bit integer, with the first lane lowest."""
        builder = self.program.builder
        return builder.zext(builder.bitcast(self.value, ir.IntType(self.value.type.count)), I64)


def logistic_inverse(x: Vector, bounded: bool) -> Vector:
    """1 over a logistic function's denominator. It is `bounded` if known to stay below 2^SATURATED."""
    program = x.program
    if not _has_special_functions(x) or program.config.lanes % 2:
        return x.reciprocal()
    # A GPU's reciprocal costs eight multiplications, so two lanes share one: 1/a = b / ab.
    builder, results, capped = program.builder, [], x if bounded else x.minimum(2.0**SATURATED)
    for lane in range(0, program.config.lanes, 2):
        first, second = capped.lane(lane), capped.lane(lane + 1)
        shared = _instruction(program, "rcp.approx", builder.fmul(first, second))
        results += [builder.fmul(shared, second), builder.fmul(shared, first)]
    return Vector.gather(program, results)


def by_register(instruction: Callable[..., ir.Value], *operands: Vector) -> Vector:
    """An AVX-512 instruction on these vectors, for each register's worth of lanes."""
    program = operands[0].program

    def lanes(first: ir.Value, second: ir.Value, start: int, count: int) -> ir.Value:
        order = ir.VectorType(I32, count)([*range(start, start + count)])
        return program.builder.shuffle_vector(first, second, order)

    parts = [
        instruction(*(lanes(each.value, each.value, start, 16) for each in operands))
        for start in range(0, program.config.lanes, 16)
    ]
    while len(parts) > 1:
        parts = [lanes(a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return operands[0].like(parts[0])


@cache
def _exp2_quotient() -> list[float]:
    """p0, p1, p2, q0, q1, with (p0 + p1 x + p2 x^2) / (q0 + q1 x + x^2) within 8 roundoffs of 2^x from 0 to 1."""
    x = (1 + np.polynomial.chebyshev.chebpts1(5)) / 2
    return np.linalg.solve(np.array([x**0, x, x**2, -(2**x), -x * 2**x]).T, x**2 * 2**x).tolist()


def polynomial(x: Vector, terms: Sequence[float]) -> Vector:
    """`terms` start with the constant one."""
    total = Vector.of(x.program, terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def _avx512(instruction: str, x: Vector, operand: Vector | ir.Constant) -> Vector:
    def call(part: ir.Value, other: Any = operand) -> ir.Value:
        name, unmasked = f"llvm.x86.avx512.mask.{instruction}.ps.512", ir.IntType(16)(-1)
        return x.program.call(name, part.type, part, other, part, unmasked, I32(_CURRENT_ROUNDING))

    return by_register(call, x) if isinstance(operand, ir.Constant) else by_register(call, x, operand)


def _has_special_functions(x: Vector) -> bool:
    return x.program.config.gpu and x.program.config.bits == 32


def _special(instruction: str, x: Vector) -> Vector:
    lanes = map(x.lane, range(x.program.config.lanes))
    return Vector.gather(x.program, [_instruction(x.program, instruction, lane) for lane in lanes])


def _instruction(program: Program, name: str, x: ir.Value) -> ir.Value:
    # Inline PTX, since the names of LLVM's intrinsics for these change between versions.
    signature = ir.FunctionType(program.real, [program.real])
    return program.builder.asm(signature, f"{name}.ftz.f32 $0, $1;", "=f,f", [x], side_effect=False)
