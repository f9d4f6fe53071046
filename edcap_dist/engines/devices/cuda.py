"""Runs PTX kernels through the CUDA driver, on memory and streams that torch manages."""

import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.engines.codegen.program import CodegenConfig
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.devices.base import Device, Launch
from edcap_dist.graph.nodes import Graph

try:
    from cuda.bindings import driver
except ImportError as error:
    raise InputError(
        "A scan on a GPU needs the package cuda-bindings, which is the extra `gpu`. "
        "Run `pip install cuda-bindings`, or pass device='cpu'."
    ) from error

_THREADS_A_BLOCK = 128
# One thread prepares a launch while another's runs. More would only fight over Python's lock.
_STREAMS = 2
# Enough tasks to fill the largest cards several times over, so that the last wave is short.
_TASKS = 1 << 21
# The free memory that the limits below are for, with room for the kernels' stacks.
_ROOMY_BYTES = 32 << 30


class Cuda(Device):
    name, arrays = "cuda", torch
    most_cells = (1 << 31) - 1
    most_work = 1 << 41
    most_unsure = 1 << 25
    most_table_entries = 1 << 25
    most_boxes, most_stack_bytes = 1 << 21, 1 << 15
    most_listed, most_listed_indices = 1 << 23, 1 << 28
    stack_limit = 512 << 10  # the hardware's

    def __init__(self, index: int) -> None:
        self.place = f"cuda:{index}"
        self.fit_to(torch.cuda.mem_get_info(index)[0] / _ROOMY_BYTES)
        self._idle_streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        self._this_thread = threading.local()
        for _ in range(_STREAMS):
            self._idle_streams.put(torch.cuda.Stream(self.place))
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))

    def config(self, bits: int, graph: Graph) -> CodegenConfig:
        return ptx.config(bits, graph)

    def bounds_config(self, bits: int, graph: Graph) -> CodegenConfig:
        return ptx.bounds_config(bits)

    def segment(self, config: CodegenConfig, units: int, cells: int) -> int:
        return min(2048, max(16 if config.bits == 32 else 1, cells // _TASKS))

    def _compile(self, kernel: ir.Function) -> Launch:
        code = ptx.assemble(kernel.module, torch.cuda.get_device_capability(self.place))
        with self._in_context():
            loaded = _checked(driver.cuModuleLoadData(code.encode() + b"\0"))
            function = _checked(driver.cuModuleGetFunction(loaded, kernel.name.encode()))
        types = (ctypes.c_longlong,) * len(kernel.args)

        def launch(arguments: Sequence[Any]) -> None:
            values = tuple(value if isinstance(value, int) else value.data_ptr() for value in arguments)
            blocks = -(-arguments[-1] // _THREADS_A_BLOCK)
            stream = torch.cuda.current_stream(self.place).cuda_stream
            with self._in_context():
                shape = blocks, 1, 1, _THREADS_A_BLOCK, 1, 1
                _checked(driver.cuLaunchKernel(function, *shape, 0, stream, (values, types), 0))

        weakref.finalize(launch, self._unload, loaded).atexit = False
        return launch

    def _unload(self, loaded: Any) -> None:
        with self._in_context():
            _checked(driver.cuModuleUnload(loaded))

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The driver acts on the thread's current context, and torch takes that for its current device."""
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @contextmanager
    def queue(self) -> Iterator[None]:
        if getattr(self._this_thread, "has_stream", False):
            yield
            return
        stream, self._this_thread.has_stream = self._idle_streams.get(), True
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self._this_thread.has_stream = False
            self._idle_streams.put(stream)

    def finished(self, array: Any) -> Any:
        torch.cuda.current_stream(self.place).synchronize()
        return array

    def packed(self, array: Any) -> Any:
        return array.contiguous()

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_host(self, array: Any) -> np.ndarray:
        # Pinned memory is several times faster to fill, and torch keeps it for reuse.
        return torch.empty(array.shape, dtype=array.dtype, pin_memory=True).copy_(array).numpy()


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RunError(f"The CUDA driver failed with {status.name}. device='cpu' avoids the GPU.")
    return values[0] if values else None
