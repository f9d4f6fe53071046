"""The CUDA driver and torch, as far as `engines/devices/cuda.py` uses them."""

import contextlib
import enum
import threading
from types import SimpleNamespace

import torch

from tests.emulator.memory import DeviceTensor, spoiled
from tests.emulator.module import Module
from tests.emulator.parser import parse

_FREE_BYTES, _CAPABILITY = 16 << 30, (9, 0)
_Status = enum.Enum(
    "CUresult", "CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_NOT_FOUND"
)


class _Contexts(threading.local):
    depth = 0


class Driver:
    """Each call returns a status and then its results, as in `cuda.bindings.driver`."""

    CUresult = _Status

    def __init__(self):
        self.patches = {}  # by kernel name, a function from PTX to PTX
        self._contexts = _Contexts()

    def cuInit(self, flags):
        return (_Status.CUDA_SUCCESS,)

    def cuDeviceGet(self, index):
        return _Status.CUDA_SUCCESS, index

    def cuDevicePrimaryCtxRetain(self, device):
        return _Status.CUDA_SUCCESS, "context"

    def cuCtxPushCurrent(self, context):
        self._contexts.depth += 1
        return (_Status.CUDA_SUCCESS,)

    def cuCtxPopCurrent(self):
        self._contexts.depth -= 1
        return _Status.CUDA_SUCCESS, "context"

    def cuModuleLoadData(self, image):
        ptx = image[: image.index(b"\0")].decode()
        if self.patches and (patch := self.patches.get(parse(ptx).name)):
            ptx = patch(ptx)
        return self._status(), Module(ptx)

    def cuModuleGetFunction(self, module, name):
        return self._status() if name.decode() == module.kernel.name else _Status.CUDA_ERROR_NOT_FOUND, module

    def cuModuleUnload(self, module):
        return (self._status(),)

    def cuLaunchKernel(self, module, *arguments):
        match arguments:
            case blocks, 1, 1, block_size, 1, 1, 0, _, (values, _), 0 if (
                0 < blocks < 1 << 31 and block_size <= 1024
            ):
                module.launch(blocks, block_size, values)
                return (self._status(),)
        return (_Status.CUDA_ERROR_INVALID_VALUE,)

    def _status(self):
        return _Status.CUDA_SUCCESS if self._contexts.depth else _Status.CUDA_ERROR_INVALID_CONTEXT


class Torch:
    """Torch with one GPU. Work is done when its call returns, so a stream has nothing to wait for."""

    _stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    cuda = SimpleNamespace(
        mem_get_info=lambda index: (_FREE_BYTES, _FREE_BYTES),
        get_device_capability=lambda place: _CAPABILITY,
        Stream=lambda place: Torch._stream,
        current_stream=lambda place: Torch._stream,
        stream=contextlib.nullcontext,
    )

    def __getattr__(self, name):
        found = getattr(torch, name)
        return _placing(found) if callable(found) else found

    def empty(self, *shape, pin_memory=False, **options):
        return spoiled(_placing(torch.empty)(*shape, **options))


def _placing(function):
    def placed(*arguments, **options):
        if options.get("device") != "cuda:0":
            return function(*arguments, **options)
        return function(*arguments, **options | {"device": "cpu"}).as_subclass(DeviceTensor)

    return placed
