"""Draws cells evenly from a whole grid."""

from collections.abc import Iterator

import numpy as np

from edcap_dist.engines.codegen.program import I32, Program
from edcap_dist.engines.codegen.words import Words
from edcap_dist.engines.devices.base import Device, Workspace, compiled_once
from edcap_dist.engines.lists import BLOCK, CellList, batch_cells
from edcap_dist.engines.sampling import generator
from edcap_dist.engines.sampling.generator import STREAMS

_WORKSPACE = Workspace()


def uniform_lists(device: Device, shape: np.ndarray, key: np.ndarray, draws: range) -> Iterator[CellList]:
    """The draws with these numbers, from the start of a block. A list lasts until this thread draws the next."""
    arrays, most = (
        (device.upload(key), device.upload(shape.astype(np.int32))),
        batch_cells(device, len(shape)),
    )
    for first in draws[::most]:
        cells = CellList.empty(device, len(shape), min(most, draws.stop - first), _WORKSPACE)
        tasks = generator.tasks_for(device, -(-cells.count // BLOCK))
        compiled_once(build, device)(
            (*arrays, cells.indices, len(shape), cells.stride, first // BLOCK, tasks)
        )
        yield cells


def build(gpu: bool) -> Program:
    with Program.kernel("draw_uniform", generator.config_for(gpu), [I32] * 3, 4) as (program, given, task):
        key, shape, indices, axes, stride, first_block, _ = given
        block, stream = generator.block_and_stream(program, task)
        random = generator.Generator(program, key, first_block + block, stream)
        with program.loop(axes) as axis:
            cells, first = Words.read(program, shape, axis), axis * stride + block * BLOCK + stream
            with program.loop(BLOCK // STREAMS) as row:
                random.words().high_product(cells).store(indices, first + row * STREAMS)
    return program
