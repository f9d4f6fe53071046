"""Tests that take `gpu` run on a real GPU if there is one, and on the emulator otherwise."""

import pytest
import torch

from edcap_dist.engines.compiled import labelling
from edcap_dist.engines.compiled.engine import device_named
from edcap_dist.engines.pruning import prover
from tests.emulator.machine import fresh_devices


@pytest.fixture
def gpu(request):
    """The device, with the set of kernels that it has `launched`."""
    if not torch.cuda.is_available():
        request.getfixturevalue("emulator")
    with fresh_devices():
        yield _watched(device_named("cuda:0"))


def _watched(device):
    compile_unwatched, device.launched = device._compile, set()

    def compile_watched(function):
        launch = compile_unwatched(function)

        def launch_watched(arguments):
            device.launched.update(_descriptions(function.name, arguments))
            launch(arguments)

        return launch_watched

    device._compile = compile_watched
    return device


def _descriptions(name, arguments):
    """The kernel's name, and such words for its form and precision as "tables", "tables 32" and "16-bit labels"."""
    yield name
    if name == "branch":
        yield f"branch {8 * prover.BranchArguments(*arguments).pool.itemsize}"
    if name == "label_cells":
        given = labelling.Arguments(*arguments)
        form = (
            "list" if torch.is_tensor(given.listed) else "boxes" if torch.is_tensor(given.boxes) else "tables"
        )
        yield from (form, f"{form} {8 * given.pool.itemsize}")
        if torch.is_tensor(given.labels):
            yield f"{8 * given.labels.itemsize}-bit labels"
