import gc
import shutil
import sys
import weakref

import pytest

from edcap_dist.core import hardware
from tests.emulator.machine import emulated_gpu
from tests.random_graphs import assert_pruned_matches_reference, build


def state():
    modules = ("cuda.bindings", "edcap_dist.engines.devices.cuda")
    return hardware.has_gpu, hardware.current_gpu, *map(sys.modules.get, modules)


@pytest.mark.skipif(shutil.which("gcc") is None, reason="the emulated GPU needs gcc")
def test_nothing_of_the_emulated_gpu_outlives_it():
    before = state()
    with emulated_gpu() as emulator:
        # A forest fills every cache that holds a device.
        case = build("forest", 5, [150, 200], [], 3, ("relu", ()))
        assert_pruned_matches_reference(*case, emulator.device, leaves=(16, 10_000))
        device = weakref.ref(emulator.device)
    # The first collection unloads the kernels, whose finalisers hold the device.
    gc.collect()
    gc.collect()
    assert state() == before and device() is None
