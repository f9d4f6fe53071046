"""What each arithmetic instruction of PTX computes, as a C expression. runtime.c has the functions.

`{0}`, `{1}` and `{2}` are the operands. `{bits}` is the width of their type, and `{f}` is the suffix of
C's functions for it.
"""

from typing import NamedTuple


class Rule(NamedTuple):
    """A type that is not given is the instruction's own. "wide" is that with twice the bits."""

    expression: str
    result: str | None = None
    operands: tuple[str | None, ...] = (None, None, None)


def _comparisons(**expressions: str) -> dict[str, Rule]:
    return {f"setp.{name}": Rule(expression, "pred") for name, expression in expressions.items()}


_SHARED = {
    "mov": Rule("{0}"),
    "neg": Rule("-{0}"),
    "selp": Rule("{2} ? {0} : {1}", operands=(None, None, "pred")),
    **_comparisons(eq="{0} == {1}", lt="{0} < {1}", le="{0} <= {1}", gt="{0} > {1}", ge="{0} >= {1}"),
}

INTEGER = _SHARED | {
    "add": Rule("{0} + {1}"),
    "sub": Rule("{0} - {1}"),
    "mul.lo": Rule("{0} * {1}"),
    "mul.hi": Rule("(s128){0} * {1} >> {bits}"),
    "mul.wide": Rule("(s64){0} * {1}", "wide"),
    "mad.lo": Rule("{0} * {1} + {2}"),
    "mad.wide": Rule("(s64){0} * {1} + {2}", "wide", (None, None, "wide")),
    "div": Rule("{0} / divisor({1})"),
    "rem": Rule("{0} % divisor({1})"),
    "abs": Rule("{0} < 0 ? -{0} : {0}"),
    "min": Rule("{0} < {1} ? {0} : {1}"),
    "max": Rule("{0} > {1} ? {0} : {1}"),
    "and": Rule("{0} & {1}"),
    "or": Rule("{0} | {1}"),
    "xor": Rule("{0} ^ {1}"),
    "not": Rule("~{0}"),
    # Unlike C, PTX defines a shift by the whole width or more.
    "shl": Rule("{1} < {bits} ? {0} << {1} : 0", operands=(None, "u32")),
    "shr": Rule("(s128){0} >> ({1} < {bits} ? {1} : {bits})", operands=(None, "u32")),
    "shf.l.wrap": Rule("((u64){1} << 32 | {0}) << ({2} & 31) >> 32"),
    "shf.r.wrap": Rule("((u64){1} << 32 | {0}) >> ({2} & 31)"),
    "bfe": Rule("({type})({0} << ({bits} - {1} - {2})) >> ({bits} - {2})", operands=(None, "u32", "u32")),
    "popc": Rule("__builtin_popcountll({0})", "u32"),
    "prmt": Rule("permuted_bytes({0}, {1}, {2})"),
    # The emulator has one address space.
    "cvta.to.global": Rule("{0}"),
    "cvta.local": Rule("{0}"),
    **_comparisons(ne="{0} != {1}"),
}

# There is no "add" or "mul" without ".rn": the driver may fuse those, and the error bounds assume that it does not.
FLOAT = _SHARED | {
    "add.rn": Rule("{0} + {1}"),
    "sub.rn": Rule("{0} - {1}"),
    "mul.rn": Rule("{0} * {1}"),
    "div.rn": Rule("{0} / {1}"),
    "rcp.rn": Rule("1 / {0}"),
    "fma.rn": Rule("__builtin_fma{f}({0}, {1}, {2})"),
    "sqrt.rn": Rule("__builtin_sqrt{f}({0})"),
    "abs": Rule("__builtin_fabs{f}({0})"),
    "min": Rule("__builtin_fmin{f}({0}, {1})"),
    "max": Rule("__builtin_fmax{f}({0}, {1})"),
    "rcp.approx.ftz": Rule("approximately(1 / flushed({0}))"),
    "ex2.approx.ftz": Rule("approximately(__builtin_exp2(flushed({0})))"),
    "sqrt.approx.ftz": Rule("approximately(__builtin_sqrt(flushed({0})))"),
    # Those that end in "u" also hold if either operand is NaN.
    **_comparisons(ne="{0} < {1} || {0} > {1}", equ="!({0} < {1} || {0} > {1})", neu="{0} != {1}"),
    **_comparisons(ltu="!({0} >= {1})", leu="!({0} > {1})", gtu="!({0} <= {1})", geu="!({0} < {1})"),
    **_comparisons(nan="{0} != {0} || {1} != {1}", num="{0} == {0} && {1} == {1}"),
}

# Applied before C's own conversion, which rounds to the nearest float.
CONVERSION = {
    "cvt": Rule("{0}"),
    "cvt.rn": Rule("{0}"),
    "cvt.rzi": Rule("__builtin_trunc({0})"),
    "cvt.rmi": Rule("__builtin_floor({0})"),
    "cvt.rpi": Rule("__builtin_ceil({0})"),
}
