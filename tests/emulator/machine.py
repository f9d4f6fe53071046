"""Gives this process an emulated GPU, so that the package's PTX and its real `cuda.py` run without one.

The PTX is parsed (parser.py), written as C (translation.py, rules.py) and compiled by gcc (module.py).
runtime.c runs the threads in a shuffled order, and stops at an access that is misaligned or outside
its array (memory.py). Fresh memory and registers hold garbage. Threads run one at a time and streams
never overlap, so the emulator shows nothing about races, or about speed.
"""

import importlib.util
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from edcap_dist.core import hardware
from edcap_dist.engines.compiled import kernels
from edcap_dist.engines.compiled.engine import device_named
from edcap_dist.engines.devices.base import compiled_once
from edcap_dist.engines.forests import painter
from edcap_dist.engines.pruning import painting
from tests.emulator.stand_ins import Driver, Torch

_CUDA = "edcap_dist.engines.devices.cuda"


class Emulator:
    def __init__(self, driver):
        self._driver = driver

    @property
    def device(self):
        return device_named("cuda:0")

    def patch_ptx(self, kernel_name, change):
        """From now on, a kernel of this name runs `change(ptx)`, which must differ from its own PTX."""

        def changed(ptx):
            if (result := change(ptx)) == ptx:
                pytest.fail(f"The patch left {kernel_name} as it was.")
            return result

        self._driver.patches[kernel_name] = changed
        _forget_kernels()


@contextmanager
def emulated_gpu():
    driver = Driver()
    with pytest.MonkeyPatch.context() as patch, fresh_devices():
        patch.setitem(sys.modules, _CUDA, _cuda_module(driver))
        patch.setattr(hardware, "has_gpu", lambda: True)
        patch.setattr(hardware, "current_gpu", lambda: "cuda:0")
        yield Emulator(driver)


@contextmanager
def fresh_devices():
    """No device or kernel from before is used within this, and none from within is used afterwards."""
    device_named.cache_clear()
    try:
        yield
    finally:
        device_named.cache_clear()
        _forget_kernels()


def _forget_kernels():
    kernels.forget()
    for cached in (painting._kernel, painter._sweep_kernel, painter._plan, compiled_once):
        cached.cache_clear()


def _cuda_module(driver):
    """A copy of the package's module that has the stand-ins, so that the original never sees them."""
    specification = importlib.util.find_spec(_CUDA)
    module = importlib.util.module_from_spec(specification)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
        specification.loader.exec_module(module)
    module.torch = module.Cuda.arrays = Torch()
    return module
