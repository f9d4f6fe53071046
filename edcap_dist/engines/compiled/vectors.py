"""Traced numbers: arithmetic on a `Vector` appends the instructions that do it for every lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from edcap_dist.engines.compiled import elementary
from edcap_dist.engines.compiled.program import I32, I64, Index, Integer, Program, Splat, as_value

# `graph.rounding` has ruled out NaN, which makes minimum and maximum single instructions.
_ORDINARY = ("nnan", "nsz")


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
        return Vector(
            program, builder.shuffle_vector(first, empty, ir.VectorType(I32, program.dialect.lanes)(None))
        )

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

    def whole(self) -> ir.Value:
        return self.program.builder.fptosi(self.value, ir.VectorType(I32, self.program.dialect.lanes))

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

    # Methods, since `graph.activations` is written in terms of them and imports no engine.
    sqrt, reciprocal = elementary.sqrt, elementary.reciprocal
    exp2, logistic2 = elementary.exp2, elementary.logistic2

    def intrinsic(self, name: str, *others: "Operand", fastmath: Sequence[str] = ()) -> "Vector":
        arguments = [self.value, *map(self._value, others)]
        return self.like(
            self.program.call(
                f"llvm.{name}.{self._suffix}", self.program.vector, *arguments, fastmath=fastmath
            )
        )

    def total(self) -> ir.Value:
        """The sum over the lanes, in any order."""
        name, real = f"llvm.vector.reduce.fadd.{self._suffix}", self.program.real
        return self.program.call(name, real, real(0), self.value, fastmath=("reassoc", "nsz"))

    @property
    def _suffix(self) -> str:
        return f"v{self.program.dialect.lanes}f{self.program.dialect.bits}"

    def _value(self, operand: "Operand") -> ir.Value:
        return Vector.of(self.program, operand).value

    def _binary(self, operation: Callable[..., ir.Value], other: "Operand") -> "Vector":
        return self.like(operation(self.value, self._value(other)))


Operand = Vector | float


@dataclass(frozen=True)
class Mask:
    """One truth value for each lane."""

    program: Program
    value: ir.Value

    @staticmethod
    def of_bits(program: Program, bits: ir.Value) -> "Mask":
        builder, lanes = program.builder, program.dialect.lanes
        narrow = builder.trunc(bits, ir.IntType(lanes))
        return Mask(program, builder.bitcast(narrow, ir.VectorType(ir.IntType(1), lanes)))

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
        left = program.variable(Integer(builder, self.bits))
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
        return Integer(self.program.builder, self.program.builder.ctpop(self.bits))

    @property
    def bits(self) -> ir.Value:
        """A 64-bit integer, with the first lane lowest."""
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
