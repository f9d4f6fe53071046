"""A kernel's PTX, compiled for this processor by gcc and ready to launch."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.emulator import memory
from tests.emulator.parser import parse
from tests.emulator.translation import translate

_FOLDER = Path(__file__).parent
# Floats round after every instruction and integers wrap around, as in PTX.
_GCC = ["gcc", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"]


class Fault(BaseException):
    """What would be undefined on a GPU. Not an `Exception`, so that no fallback in the package can hide it."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("regions", ctypes.c_void_p),
        *((name, ctypes.c_uint64) for name in ("region_count", "region_bits", "stack_bytes")),
        ("fault", ctypes.c_char_p),
        ("fault_line", ctypes.c_uint64),
    )


class Module:
    def __init__(self, ptx):
        self.kernel = parse(ptx)
        self._runtime = _runtime()
        # Small cases take longer to optimise than to run.
        self._library = _compiled(f'#include "runtime.h"\n{translate(self.kernel)}', "-O0", self._runtime)

    def launch(self, blocks, block_size, arguments):
        """A GPU promises no order among its threads, so these run shuffled."""
        assert len(arguments) == len(self.kernel.parameters)
        values, order = (
            np.array(arguments, np.int64),
            np.random.default_rng(0).permutation(blocks * block_size),
        )
        regions = memory.REGIONS
        launch = _Launch(regions.ctypes.data, len(regions), memory.REGION_BITS, self.kernel.stack_bytes)
        sizes = map(ctypes.c_uint64, (len(order), block_size))
        self._runtime.run(ctypes.byref(launch), self._library.kernel, values.ctypes, order.ctypes, *sizes)
        if launch.fault:
            instruction = self.kernel.body[launch.fault_line - 1]
            raise Fault(f"{self.kernel.name}: {launch.fault.decode()} at `{instruction.text}`")


@cache
def _runtime():
    return _compiled('#include "runtime.c"', "-O2")


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="emulator-")


@cache
def _compiled(source, optimisation, *libraries):
    path = f"{tempfile.mkdtemp(dir=_scratch().name)}/library.so"
    linked = ["-xnone", *(library._name for library in libraries), "-lm"]
    command = [*_GCC, optimisation, "-I", _FOLDER, "-o", path, "-xc", "-", *linked]
    subprocess.run(command, input=source, text=True, check=True)
    # PyDLL holds Python's lock during a call, which keeps launches from overlapping.
    return ctypes.PyDLL(path)
