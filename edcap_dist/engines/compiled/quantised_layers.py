"""Dense layers in 16-bit whole numbers, for AVX-512 VNNI. Each lane of a vector holds the bits of two inputs."""

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.memory import Buffer
from edcap_dist.engines.codegen.program import I32, Index
from edcap_dist.engines.codegen.vectors import Operand, Units, Vector, by_register
from edcap_dist.engines.compiled.layers import blocks_of
from edcap_dist.engines.compiled.walk import GraphWalk, NodeGroup

# Adding this leaves the nearest whole number in the low bits of a float32.
_ROUNDER = 1.5 * 2**23


def emit_quantised_layer(walk: GraphWalk, group: NodeGroup) -> Units:
    """As in `layers`, a block of sums stays in registers while a run of inputs streams past."""
    x, members = walk.source(group), [walk.spec.quantised[node] for node in group]
    program, builder, inputs = walk.program, walk.program.builder, len(members[0].scales)
    runs, run, outputs = members[0].weights.shape
    (blocks, size), pairs = blocks_of(outputs, program.config), run // 2

    def padded(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, blocks * size - outputs)])

    weights = (padded(each.weights).reshape(-1, pairs, 2, blocks, size) for each in members)
    table = walk.operands.member_array([w.transpose(0, 3, 1, 4, 2).ravel().view(np.int32) for w in weights])
    step, bias = (walk.parameter([padded(getattr(m, name)) for m in members]) for name in ("steps", "bias"))
    scale = walk.parameter([each.scales for each in members])
    shift = walk.parameter([_ROUNDER - each.offsets for each in members])
    result, paired = Buffer(program, blocks * size), Buffer(program, pairs)
    walk.fill(result, blocks * size, bias)

    with program.loop(runs) as number:

        def rounded(position: Index) -> Vector:
            # The padding repeats the last input, against weights of 0.
            index = (number * run + position).minimum(inputs - 1)
            return _fused(x(index), scale(index), shift(index))

        walk.fill(paired, pairs, lambda i: _paired(rounded(2 * i), rounded(2 * i + 1)), work=32)
        with program.loop(blocks) as block:
            first = (number * blocks + block) * (pairs * size)

            def add_pair(index: Index, sums: list[Vector]) -> list[Vector]:
                value, row = paired[index], first + index * size
                return [_dot(total, value, program.load(table, row + k)) for k, total in enumerate(sums)]

            totals = program.reduce(pairs, [walk.vector(0.0)] * size, add_pair, size + 2)
            for column, total in enumerate(totals):
                unit, real = block * size + column, total.like(builder.sitofp(_bits(total), program.vector))
                result[unit] = real.multiply_add(step(number * (blocks * size) + unit), result[unit])
    return result.__getitem__


def _fused(x: Vector, factor: Operand, addend: Operand) -> Vector:
    """With one rounding, which the bounds count on."""
    program = x.program
    operands = (Vector.of(program, each).value for each in (x, factor, addend))
    return x.like(program.call(f"llvm.fma.v{program.config.lanes}f32", program.vector, *operands))


def _bits(x: Vector) -> ir.Value:
    return x.program.builder.bitcast(x.value, ir.VectorType(I32, x.program.config.lanes))


def _paired(first: Vector, second: Vector) -> Vector:
    """The low halves of both, in one lane."""
    builder, lanes = first.program.builder, first.program.config.lanes
    shorts = ir.VectorType(ir.IntType(16), 2 * lanes)
    halves = (builder.bitcast(each.value, shorts) for each in (first, second))
    order = [2 * (lane + lanes * part) for lane in range(lanes) for part in (0, 1)]
    joined = builder.shuffle_vector(*halves, ir.VectorType(I32, 2 * lanes)(order))
    return first.like(builder.bitcast(joined, first.program.vector))


def _dot(total: Vector, pair: Vector, weights: ir.Value) -> Vector:
    """The total plus both halves of each lane times those of the weights, all as whole numbers."""
    program = total.program
    builder, register = program.builder, ir.VectorType(I32, 16)
    factors = Vector.splat(program, builder.bitcast(weights, program.real))

    def instruction(*parts: ir.Value) -> ir.Value:
        whole = (builder.bitcast(part, register) for part in parts)
        return builder.bitcast(program.call("llvm.x86.avx512.vpdpwssd.512", register, *whole), parts[0].type)

    return by_register(instruction, total, pair, factors)
