"""Roots, reciprocals, powers and logarithms of a `Vector`, by the best instructions of each hardware."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from edcap_dist.engines.compiled.program import I32, Program, Splat

if TYPE_CHECKING:
    from edcap_dist.engines.compiled.vectors import Vector

# By float width: the bits of the fraction, and the Taylor degree that is good to three roundoffs.
_FRACTION_BITS = {32: 23, 64: 52}
_EXP2_DEGREE = {32: 6, 64: 12}
# AVX-512's codes for "x - floor(x)" and "round as usual".
_ABOVE_FLOOR, _CURRENT_ROUNDING = 9, 4
# Beyond 2 to this power, a logistic function is flat to well within one roundoff.
SATURATED = 60.0
# log2(1 + m) is m + m (1 - m) times this polynomial, to within LOG2_ERROR.
_LOG2_TERMS, LOG2_ERROR = (0.43807325, -0.23669342, 0.08030730), 2e-4


def sqrt(x: "Vector") -> "Vector":
    return _special("sqrt.approx", x) if _has_special_functions(x) else x.intrinsic("sqrt")


def reciprocal(x: "Vector") -> "Vector":
    return _special("rcp.approx", x) if _has_special_functions(x) else 1 / x


def exp2(x: "Vector", bounded: bool = False) -> "Vector":
    """2 to this power. Past SATURATED either way, which `bounded` rules out, it is only as extreme."""
    if _has_special_functions(x):
        return _special("ex2.approx", x)
    builder, bits = x.program.builder, x.program.dialect.bits
    power = x if bounded else x.maximum(-SATURATED).minimum(SATURATED)
    # Adding this leaves the nearest whole number in the low bits of the fraction.
    rounder = 1.5 * 2 ** _FRACTION_BITS[bits]
    shifted = power + rounder
    fraction = power - (shifted - rounder)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(_EXP2_DEGREE[bits] + 1)]
    series = _polynomial(fraction, terms)
    integers = ir.VectorType(ir.IntType(bits), x.program.dialect.lanes)
    distance = Splat(integers, integers.element(_FRACTION_BITS[bits]))
    exponent = builder.shl(builder.bitcast(shifted.value, integers), distance)
    scaled = builder.add(builder.bitcast(series.value, integers), exponent)
    return x.like(builder.bitcast(scaled, x.program.vector))


def rough_log2(x: "Vector") -> "Vector":
    """Of a positive number. Its bits, read as a whole number, are already its exponent and then its fraction."""
    builder, bits = x.program.builder, x.program.dialect.bits
    whole = builder.bitcast(x.value, ir.VectorType(ir.IntType(bits), x.program.dialect.lanes))
    bias = 2 ** (bits - _FRACTION_BITS[bits] - 2) - 1
    linear = x.like(builder.sitofp(whole, x.program.vector)).multiply_add(2.0 ** -_FRACTION_BITS[bits], -bias)
    fraction = linear - linear.floor()
    return (fraction * (1 - fraction)).multiply_add(_polynomial(fraction, _LOG2_TERMS), linear)


def logistic2(x: "Vector", bounded: bool = False) -> "Vector":
    """1 / (1 + 2^x). It is `bounded` if x is known to stay within SATURATED either way."""
    if not (x.program.dialect.avx512 and x.program.dialect.bits == 32):
        return logistic_inverse(exp2(x, bounded) + 1, bounded)
    # With 2^x = 2^n p / q, this is q / (q + 2^n p): the one division serves the fraction too.
    power = x if bounded else x.maximum(-SATURATED)
    fraction = _avx512("reduce", power, I32(_ABOVE_FLOOR))
    *numerator, q0, q1 = _exp2_quotient()
    q = (fraction + q1).multiply_add(fraction, q0)
    return q / (q + _avx512("scalef", _polynomial(fraction, numerator), power))


def logistic_inverse(x: "Vector", bounded: bool) -> "Vector":
    """1 over a logistic function's denominator. It is `bounded` if known to stay below 2^SATURATED."""
    program = x.program
    if not _has_special_functions(x) or program.dialect.lanes % 2:
        return reciprocal(x)
    # A GPU's reciprocal costs eight multiplications, so two lanes share one: 1/a = b / ab.
    builder, results, capped = program.builder, [], x if bounded else x.minimum(2.0**SATURATED)
    for lane in range(0, program.dialect.lanes, 2):
        first, second = capped.lane(lane), capped.lane(lane + 1)
        shared = _instruction(program, "rcp.approx", builder.fmul(first, second))
        results += [builder.fmul(shared, second), builder.fmul(shared, first)]
    return x.gather(program, results)


def by_register(instruction: Callable[..., ir.Value], *operands: "Vector") -> "Vector":
    """An AVX-512 instruction on these vectors, for each register's worth of lanes."""
    program = operands[0].program

    def lanes(first: ir.Value, second: ir.Value, start: int, count: int) -> ir.Value:
        order = ir.VectorType(I32, count)([*range(start, start + count)])
        return program.builder.shuffle_vector(first, second, order)

    parts = [
        instruction(*(lanes(each.value, each.value, start, 16) for each in operands))
        for start in range(0, program.dialect.lanes, 16)
    ]
    while len(parts) > 1:
        parts = [lanes(a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return operands[0].like(parts[0])


@cache
def _exp2_quotient() -> list[float]:
    """p0, p1, p2, q0, q1, with (p0 + p1 x + p2 x^2) / (q0 + q1 x + x^2) within 8 roundoffs of 2^x from 0 to 1."""
    x = (1 + np.polynomial.chebyshev.chebpts1(5)) / 2
    return np.linalg.solve(np.array([x**0, x, x**2, -(2**x), -x * 2**x]).T, x**2 * 2**x).tolist()


def _polynomial(x: "Vector", terms: Sequence[float]) -> "Vector":
    """`terms` start with the constant one."""
    total = x.of(x.program, terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def _avx512(instruction: str, x: "Vector", operand: "Vector | ir.Constant") -> "Vector":
    def call(part: ir.Value, other: Any = operand) -> ir.Value:
        name, unmasked = f"llvm.x86.avx512.mask.{instruction}.ps.512", ir.IntType(16)(-1)
        return x.program.call(name, part.type, part, other, part, unmasked, I32(_CURRENT_ROUNDING))

    return by_register(call, x) if isinstance(operand, ir.Constant) else by_register(call, x, operand)


def _has_special_functions(x: "Vector") -> bool:
    return x.program.dialect.gpu and x.program.dialect.bits == 32


def _special(instruction: str, x: "Vector") -> "Vector":
    lanes = map(x.lane, range(x.program.dialect.lanes))
    return x.gather(x.program, [_instruction(x.program, instruction, lane) for lane in lanes])


def _instruction(program: Program, name: str, x: ir.Value) -> ir.Value:
    # Inline PTX, since the names of LLVM's intrinsics for these change between versions.
    signature = ir.FunctionType(program.real, [program.real])
    return program.builder.asm(signature, f"{name}.ftz.f32 $0, $1;", "=f,f", [x], side_effect=False)
