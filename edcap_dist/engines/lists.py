"""Lists of cells on a device, as the kernels that draw, label and weigh them lay them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from edcap_dist.engines.devices.base import Device, Workspace
from edcap_dist.engines.devices.cpu import HOST

# Kernels take whole blocks of cells.
BLOCK = 1024
# Rows that are a power of two apart would compete for the same lines of the cache.
_SKEW = 16


@dataclass(frozen=True)
class CellList:
    device: Device
    indices: Any  # (axes, stride) int32. The last block is filled up with other cells of the grid.
    count: int

    @classmethod
    def empty(cls, device: Device, axes: int, count: int, workspace: Workspace | None = None) -> Self:
        """One from a workspace lasts until this thread asks that for another."""
        size = axes * (count + -count % BLOCK + _SKEW)
        memory = device.empty(size, "int32") if workspace is None else workspace.array("cells", size, device)
        indices = memory.reshape(axes, -1)
        if count % BLOCK:
            indices[:, count:] = 0
        return cls(device, indices, count)

    @classmethod
    def of(cls, device: Device, indices: np.ndarray) -> Self:
        """From `(axes, count)` whole numbers on the host."""
        cells = cls.empty(HOST, *indices.shape)
        cells.indices[:, : cells.count] = indices
        return cls(
            device, cells.indices if device.name == "cpu" else device.upload(cells.indices), cells.count
        )

    @property
    def stride(self) -> int:
        return self.indices.shape[1]

    def at(self, positions: Any) -> "CellList":
        """The cells at these positions, which are on the device."""
        chosen = CellList.empty(self.device, len(self.indices), len(positions))
        chosen.indices[:, : chosen.count] = self.device.columns(self.indices, positions)
        return chosen

    def parts(self, most: int) -> Iterator[tuple[int, "CellList"]]:
        """Lists of at most so many cells, each with the position of its first."""
        if self.count <= most:
            yield 0, self
            return
        for first in range(0, self.count, most):
            yield first, self.at(self.device.upload(np.arange(first, min(first + most, self.count))))

    def on_host(self, positions: Any = None) -> np.ndarray:
        """The `(axes, n)` indices of the cells at these positions, or of all."""
        every = positions is None
        return self.device.to_host(
            self.indices[:, : self.count] if every else self.device.columns(self.indices, positions)
        )


class ListLabels(NamedTuple):
    """What a first pass says of a list of cells."""

    labels: Any  # (count,) on the list's device; meaningless at the unsure positions
    counts: np.ndarray  # (classes + 1,) of the others, by label
    unsure: Any  # positions on the device, in any order


def batch_cells(device: Device, axes: int) -> int:
    """How long a list had best be: whole blocks, which on a CPU stay in the cache."""
    return max(1, min(device.most_listed, device.most_listed_indices // axes) // BLOCK) * BLOCK
