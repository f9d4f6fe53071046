"""Which groups of the held-out rows a model rejects."""

from collections.abc import Iterator

import numpy as np

from edcap_dist.core.grid import Grid
from edcap_dist.core.values import json_value
from edcap_dist.store.findings import MISSING, UNSEEN, Group

# The share of a rarer level would say nothing.
_FEWEST_ROWS, _MOST_GROUPS = 10, 100


def groups(grid: Grid, located: np.ndarray, rejected: np.ndarray) -> Iterator[Group]:
    """The frequent levels of each axis, and its missing values. They are the grid's, so no row is quoted."""
    for axis, cells in zip(grid.axes, located.T, strict=True):
        if axis.levels is None and not axis.missing:
            continue
        # The last count is that of the rows outside the axis.
        bins = axis.cells + 1
        rows, lost = (np.bincount(each % bins, minlength=bins) for each in (cells, cells[rejected]))
        levels = axis.levels or ()
        frequent = np.argsort(-rows[: len(levels)], kind="stable")[:_MOST_GROUPS]
        named = {at: json_value(levels[at]) for at in frequent.tolist()}
        named |= {axis.present_cells: MISSING} if axis.missing else {}
        named |= {axis.cells: UNSEEN} if levels else {}
        for at, level in named.items():
            if rows[at] >= _FEWEST_ROWS:
                yield Group(axis.name, level, int(rows[at]), int(lost[at]))
