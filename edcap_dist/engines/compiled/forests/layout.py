"""How a box of one shape is painted: as rows, for its leading axes, by columns, for the rest."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from edcap_dist.engines.compiled.forests.sweep import DISCARDED, ZEROS

_COLUMN_BITS = 32
# The corners of a patch grow about so much with each leading axis.
_CORNER_GROWTH = 1.3


@dataclass(frozen=True)
class Costs:
    """Rough nanoseconds, which only choose between layouts."""

    lanes: int
    fewest_lanes: int  # that keep the device busy
    corner: float  # to list one
    test: float  # of one column against one corner
    row: float
    running_sum: float  # for one cell and axis


# The GPU's are estimates.
COSTS = {
    "cpu": Costs(lanes=64, fewest_lanes=1, corner=10, test=0.035, row=4, running_sum=0.04),
    "cuda": Costs(lanes=1, fewest_lanes=1 << 17, corner=10, test=5e-4, row=0, running_sum=4e-3),
}


@dataclass(frozen=True)
class Packing:
    """Cells as words. Each axis that is longer than one has a field, with a guard bit above it."""

    axes: np.ndarray  # (axes, 5) as `patches` describes them, with cells in place of rows
    last_cell: int


@dataclass(frozen=True)
class PaintingPlan:
    """What the kernels of `corners` and `sweep` take."""

    levels: np.ndarray  # the rows of `Packing.axes` for the leading axes that are longer than one
    links: np.ndarray
    running_rows: int
    columns: np.ndarray  # padded to whole vectors
    length: int  # of a row
    column_mask: int
    guards: int


@lru_cache(64)
def packing(shape: tuple[int, ...]) -> Packing:
    axes, shift, cells = [], 0, 1
    for length in reversed(shape):
        width = (length - 1).bit_length()
        axes.append((shift, (1 << width) - 1, 1 << shift, length, cells))
        shift, cells = shift + width + (length > 1), cells * length
    return Packing(np.array(axes[::-1]), sum(step * (length - 1) for _, _, step, length, _ in axes))


@lru_cache(256)
def cheapest_split(shape: tuple[int, ...], units: int, patches: int, costs: Costs) -> int:
    """How many leading axes had best be the rows."""

    def cost(split: int) -> float:
        rows, levels = math.prod(shape[:split]), sum(length > 1 for length in shape[:split])
        lanes = -(-math.prod(shape[split:]) // costs.lanes) * costs.lanes
        lanes, corners = max(lanes, costs.fewest_lanes // units), patches * _CORNER_GROWTH**levels
        sweeping = units * rows * (costs.row + lanes * (levels + 1) * costs.running_sum)
        return corners * (costs.corner + lanes * costs.test) + sweeping

    return min((split for split in range(len(shape) + 1) if _bits(shape[split:]) <= _COLUMN_BITS), key=cost)


def layout(shape: tuple[int, ...], split: int, lanes: int) -> PaintingPlan:
    axes, length = packing(shape).axes, math.prod(shape[split:])
    columns, guards = np.zeros(1, np.int64), 0
    for _, mask, step, size, _ in axes[split:].tolist():
        columns = np.add.outer(columns, step * np.arange(size)).ravel()
        guards += (mask + 1) * step if mask else 0
    levels = np.array([(*rest, cells // length) for *rest, cells in axes[:split] if rest[-1] > 1], np.int64)

    # An axis keeps its running sum for each row of one step along it.
    rows, first = np.arange(math.prod(shape[:split])), max(ZEROS, DISCARDED) + 1
    links = np.empty((len(rows), len(levels), 2), np.int32)
    for level, (*_, size, stride) in enumerate(levels):
        index, kept = rows // stride % size, first + rows % stride
        links[:, level, 0] = np.where(index == 0, ZEROS, kept)
        links[:, level, 1] = np.where(index == size - 1, DISCARDED, kept)
        first += int(stride)
    padded = np.pad(columns, (0, -length % lanes)).astype(np.int32)
    return PaintingPlan(levels, links, first, padded, length, (1 << _bits(shape[split:])) - 1, guards)


def _bits(shape: tuple[int, ...]) -> int:
    return sum((length - 1).bit_length() + 1 for length in shape if length > 1)
