"""A device whose kernels are compiled for aarch64, and run by QEMU in memory that both processes map."""

import math
import shutil
import subprocess

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.program import I64
from edcap_dist.engines.devices.base import optimised
from edcap_dist.engines.devices.cpu import Cpu, Target

TARGET = Target("aarch64-unknown-linux-gnu", "neoverse-n1", {"neon": True})
_EMULATOR, _ASSEMBLER, _LINKER = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
IS_INSTALLED = all(map(shutil.which, (_EMULATOR, _ASSEMBLER, _LINKER)))
# Where the guest sees the memory, which begins with a launch's arguments.
_BASE, _BYTES, _ARGUMENT_BYTES = 1 << 36, 1 << 30, 1024
# It maps its standard input there, to read and write, calls `run`, and exits.
_START = f"""
    .global _start
    _start: mov x0, {_BASE}; mov x1, {_BYTES}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0; mov x8, 222; svc 0
    bl run
    mov x0, 0; mov x8, 93; svc 0
"""


class EmulatedArm(Cpu):
    def __init__(self, folder):
        super().__init__(TARGET)
        self._folder, self._free, self.launched = folder, _ARGUMENT_BYTES, set()
        self._memory = np.asarray(np.memmap(folder / "memory", np.uint8, "w+", shape=_BYTES))
        subprocess.run([_ASSEMBLER, "-o", folder / "start.o"], input=_START, text=True, check=True)

    def empty(self, shape, dtype):
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        first, self._free = self._free, self._free + size + -size % 64
        return self._memory[first : first + size].view(dtype).reshape(shape)

    def address(self, array):
        return _BASE + array.ctypes.data - self._memory.ctypes.data

    def _compile(self, kernel):
        _add_entry_point(kernel)
        machine, program = (
            TARGET.machine(reloc="static", codemodel="small"),
            self._folder / f"kernel{self._free}",
        )
        self._free += 64
        program.with_suffix(".o").write_bytes(
            machine.emit_object(optimised(kernel.module, machine, fully=False))
        )
        subprocess.run(
            [_LINKER, "-o", program, program.with_suffix(".o"), self._folder / "start.o"], check=True
        )

        def launch(arguments):
            shared = [each if self._can_pass(each) else self.upload(each) for each in arguments]
            words = [each if isinstance(each, int) else self.address(each) for each in shared]
            self._memory[: 8 * len(words)].view(np.int64)[:] = words
            with open(self._folder / "memory", "r+b") as memory:
                subprocess.run([_EMULATOR, program], stdin=memory, check=True)
            for given, copy in zip(arguments, shared, strict=True):
                if given is not copy:
                    given[...] = copy
            self.launched.add(kernel.name)

        return launch

    def _can_pass(self, argument):
        return isinstance(argument, int) or 0 <= self.address(argument) - _BASE < _BYTES


def _add_entry_point(kernel):
    """`run` calls the kernel with the arguments in the memory."""
    start = ir.Function(kernel.module, ir.FunctionType(ir.VoidType(), []), "run")
    builder = ir.IRBuilder(start.append_basic_block())
    places = (
        builder.inttoptr(I64(_BASE + 8 * n), each.type.as_pointer()) for n, each in enumerate(kernel.args)
    )
    builder.call(kernel, [builder.load(place) for place in places])
    builder.ret_void()
