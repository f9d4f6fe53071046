"""A compiled kernel, with what it asked to have on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edcap_dist.engines.compiled.device import Device
from edcap_dist.engines.compiled.operands import MemoryLayout
from edcap_dist.engines.compiled.program import Program
from edcap_dist.graph.forests import Forest


class Executable:
    def __init__(self, program: Program, layout: MemoryLayout, device: Device) -> None:
        self.launch, self._device = device.compile(program.module), device
        self.pool = device.upload(
            np.concatenate([*layout.pool, [0.0]]).astype(f"float{program.dialect.bits}")
        )
        self._arrays = [each if isinstance(each, Forest) else device.upload(each) for each in layout.arrays]
        self.forests = list(dict.fromkeys(each for each in layout.arrays if isinstance(each, Forest)))
        self._fixed_directory = None if self.forests else self._directory({})
        device.finished(self.pool)

    def directory(self, painted: Mapping[Forest, Any]) -> Any:
        """The address and the stride of each array."""
        return self._directory(painted) if self.forests else self._fixed_directory

    def _directory(self, painted: Mapping[Forest, Any]) -> Any:
        arrays = (painted[each] if isinstance(each, Forest) else each for each in self._arrays)
        entries = [(self._device.address(array), array.shape[-1]) for array in arrays]
        return self._device.upload(np.array([*entries, (0, 0)], np.int64))
