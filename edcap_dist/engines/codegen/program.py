"""An LLVM function under construction, with its integers, stack memory and loops."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

I32, I64 = ir.IntType(32), ir.IntType(64)


@dataclass(frozen=True)
class CodegenConfig:
    """The settings with which a kernel's code is written: what differs between hardware and precisions."""

    gpu: bool
    bits: int  # of a float
    lanes: int  # cells that one pass of the kernel labels
    accumulators: int  # sums that fit in registers together
    unrolled: int  # steps of work written out before a loop is worth its overhead
    row_block: int  # rows that are interleaved in the row table
    stripes: int  # copies of each counter, so that threads seldom add to the same one
    avx512: bool = False

    @property
    def real(self) -> ir.Type:
        return ir.FloatType() if self.bits == 32 else ir.DoubleType()


# For kernels that work on single integers.
SCALAR = CodegenConfig(gpu=False, bits=32, lanes=1, accumulators=1, unrolled=0, row_block=1, stripes=1)


@dataclass(frozen=True)
class Splat(ir.Value):
    """A constant with one value in every lane. llvmlite would spell out each lane, which is slow."""

    type: ir.VectorType
    scalar: ir.Constant

    def get_reference(self) -> str:
        return f"splat ({self.scalar})"


class Program:
    """An LLVM function under construction."""

    def __init__(self, function: ir.Function, config: CodegenConfig) -> None:
        self.config = config
        self.module = function.module
        self.real = config.real
        self.vector = ir.VectorType(self.real, config.lanes)
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    @staticmethod
    @contextmanager
    def kernel(
        name: str, config: CodegenConfig, arrays: Sequence[ir.Type], integers: int
    ) -> Iterator[tuple["Program", list[Any], "Integer"]]:
        """A new kernel, its arguments, and the number of the task that the block is to do.

        It takes arrays of these types, which do not overlap, and integers. The last integer counts the
        tasks, of which a CPU does one after another and a GPU thread does one.
        """
        signature = ir.FunctionType(ir.VoidType(), [kind.as_pointer() for kind in arrays] + [I64] * integers)
        function = ir.Function(ir.Module(), signature, name)
        function.calling_convention = "ptx_kernel" if config.gpu else ""
        program, pointers = Program(function, config), function.args[: len(arrays)]
        for pointer in pointers:
            pointer.add_attribute("noalias")
        builder = program.builder
        arguments = [*pointers, *(Integer(builder, value) for value in function.args[len(arrays) :])]
        if config.gpu:
            names = (f"llvm.nvvm.read.ptx.sreg.{part}.x" for part in ("ctaid", "ntid", "tid"))
            block, width, thread = (program.unsigned(program.call(name, I32)) for name in names)
            task = block * width + thread
            with builder.if_then(task < arguments[-1]):
                yield program, arguments, task
        else:
            with program.loop(arguments[-1]) as task:
                yield program, arguments, task
        builder.ret_void()

    def with_lanes(self, lanes: int) -> "Program":
        """The same function under construction, for vectors of another length."""
        other = copy.copy(self)
        other.config, other.vector = replace(self.config, lanes=lanes), ir.VectorType(self.real, lanes)
        return other

    def allocate(self, kind: ir.Type, count: int = 1) -> ir.Value:
        """Stack memory. LLVM keeps it in registers if it is only ever indexed by constants."""
        return self._entry.gep(self._entry.alloca(ir.ArrayType(kind, count)), [I64(0), I64(0)])

    @property
    def stack_bytes(self) -> int:
        """All that has been allocated. LLVM gives no two allocations the same memory."""
        entry = self._entry.block.instructions
        return sum(_size_of(each.allocated_type) for each in entry if isinstance(each, ir.AllocaInstr))

    def call(
        self, name: str, result: ir.Type, *arguments: ir.Value, fastmath: Sequence[str] = ()
    ) -> ir.Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [value.type for value in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments, fastmath=fastmath)

    def address(self, pointer: ir.Value, index: "Index") -> ir.Value:
        # Adding the constant last lets neighbouring accesses share one base register.
        if isinstance(index, Integer):
            pointer, index = self.builder.gep(pointer, [index.variable], inbounds=True), index.offset
        return self.builder.gep(pointer, [I64(index)], inbounds=True) if index else pointer

    def load(self, pointer: ir.Value, index: "Index") -> ir.Value:
        return self.builder.load(self.address(pointer, index))

    def store(self, value: ir.Value, pointer: ir.Value, index: "Index") -> None:
        self.builder.store(value, self.address(pointer, index))

    def address_as(self, kind: ir.Type, pointer: ir.Value, index: "Index") -> ir.Value:
        return self.builder.bitcast(self.address(pointer, index), kind.as_pointer())

    def unsigned(self, value: ir.Value) -> "Integer":
        """A truth value as 0 or 1, or a narrower integer widened."""
        return Integer(self.builder, self.builder.zext(value, I64))

    def integer(self, pointer: ir.Value, index: "Index") -> "Integer":
        return Integer.of(self.builder, self.load(pointer, index))

    def variable(self, initial: "Index") -> "Variable":
        variable = Variable(self.builder, self.allocate(I64))
        variable.set(initial)
        return variable

    def add_to(self, pointer: ir.Value, amount: ir.Value) -> ir.Value:
        """Add to a counter that all of a launch shares, and return what it held."""
        if self.config.gpu:
            return self.builder.atomic_rmw("add", pointer, amount, "monotonic")
        before = self.builder.load(pointer)
        self.builder.store(self.builder.add(before, amount), pointer)
        return before

    @contextmanager
    def loop(self, count: "Index") -> Iterator["Integer"]:
        """Run the block for 0 up to `count`, which must be at least 1."""
        builder, before = self.builder, self.builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield Integer(builder, index)
        following = builder.add(index, I64(1), flags=["nuw", "nsw"])
        index.add_incoming(I64(0), before)
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, as_value(count)), body, after)
        builder.position_at_end(after)

    @contextmanager
    def loop_if_any(self, count: "Integer") -> Iterator["Integer"]:
        """A loop that may not run at all."""
        with self.builder.if_then(count >= 1), self.loop(count) as index:
            yield index

    @contextmanager
    def loop_while(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition(), body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def reduce(
        self,
        count: "Index",
        initial: list[Any],
        step: Callable[["Index", list[Any]], list[Any]],
        work: int = 1,
    ) -> list[Any]:
        """Carry vectors through `count` steps of so much work each: written out if small, else looped."""
        carried, looped = initial, 0
        if not isinstance(count, int) or (count * work > self.config.unrolled and count > 1):
            stride = max(1, min(4, self.config.unrolled // (8 * work))) if isinstance(count, int) else 1
            looped = count - count % stride if isinstance(count, int) else 0
            slots = self.allocate(self.vector, len(initial))

            def save(vectors: list[Any]) -> None:
                for position, vector in enumerate(vectors):
                    self.builder.store(vector.value, self.address(slots, position))

            def restore() -> list[Any]:
                return [vector.like(self.load(slots, position)) for position, vector in enumerate(initial)]

            save(initial)
            with self.loop(looped // stride or count) as turn:
                carried, first = restore(), turn * stride
                for offset in range(stride):
                    carried = step(first + offset, carried)
                save(carried)
            carried = restore()
        for index in range(looped, count) if isinstance(count, int) else ():
            carried = step(index, carried)
        return carried

    def repeat(self, count: int, body: Callable[["Index"], object], work: int = 1) -> None:
        def step(index: Index, nothing: list[Any]) -> list[Any]:
            body(index)
            return nothing

        self.reduce(count, [], step, work)


@dataclass(frozen=True)
class Integer:
    """A 64-bit integer known only when the kernel runs, plus a constant."""

    builder: ir.IRBuilder
    variable: ir.Value
    offset: int = 0

    @staticmethod
    def of(builder: ir.IRBuilder, value: ir.Value) -> "Integer":
        return Integer(builder, builder.sext(value, I64))

    def __add__(self, other: "Index") -> "Integer":
        if isinstance(other, int):
            return Integer(self.builder, self.variable, self.offset + other)
        total = self.builder.add(self.variable, other.variable)
        return Integer(self.builder, total, self.offset + other.offset)

    def __mul__(self, other: "Index") -> "Integer":
        if isinstance(other, int):
            return Integer(self.builder, self.builder.mul(self.variable, I64(other)), self.offset * other)
        return self._combine(self.builder.mul, other)

    def __sub__(self, other: "Index") -> "Integer":
        return self._combine(self.builder.sub, other)

    def __floordiv__(self, other: "Index") -> "Integer":
        return self._combine(self.builder.udiv, other)

    def __mod__(self, other: "Index") -> "Integer":
        return self._combine(self.builder.urem, other)

    def __lt__(self, other: "Index") -> ir.Value:
        return self.builder.icmp_signed("<", as_value(self), as_value(other))

    def __ge__(self, other: "Index") -> ir.Value:
        return self.builder.not_(self < other)

    def bit_field(self, shift: "Index", mask: "Index") -> "Integer":
        return self._combine(self.builder.lshr, shift)._combine(self.builder.and_, mask)

    def minimum(self, other: "Index") -> "Integer":
        return Integer(self.builder, self.builder.select(self < other, as_value(self), as_value(other)))

    def maximum(self, other: "Index") -> "Integer":
        return Integer(self.builder, self.builder.select(self < other, as_value(other), as_value(self)))

    def _combine(self, operation: Callable[..., ir.Value], other: "Index") -> "Integer":
        return Integer(self.builder, operation(as_value(self), as_value(other)))

    __radd__ = __add__
    __rmul__ = __mul__


Index = int | Integer


@dataclass(frozen=True)
class Variable:
    """An integer that changes."""

    builder: ir.IRBuilder
    memory: ir.Value

    def get(self) -> Integer:
        return Integer(self.builder, self.builder.load(self.memory))

    def set(self, value: Index) -> None:
        self.builder.store(as_value(value), self.memory)

    def add(self, amount: Index) -> None:
        self.set(self.get() + amount)


def _size_of(kind: ir.Type) -> int:
    if isinstance(kind, ir.ArrayType | ir.VectorType):
        return kind.count * _size_of(kind.element)
    return -(-kind.width // 8) if isinstance(kind, ir.IntType) else 4 if isinstance(kind, ir.FloatType) else 8


def as_value(index: Index) -> ir.Value:
    if isinstance(index, int):
        return I64(index)
    return index.builder.add(index.variable, I64(index.offset)) if index.offset else index.variable
