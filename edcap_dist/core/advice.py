"""The step advisor: the finest grid on which the rows still say where a class lies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from edcap_dist.core.criterion import distinct_rows
from edcap_dist.core.grid import Grid

ENOUGH_COVERAGE, LEAST_COVERAGE, ENOUGH_PURITY = 0.6, 0.5, 0.9
COARSEST, FINEST = 2, 100


class Fit(NamedTuple):
    """How a grid suits the rows."""

    coverage: float  # the share of rows whose cell holds another row of their class
    purity: float  # the share of rows whose cell holds no other class


@dataclass(frozen=True, repr=False)
class Advice:
    cells: int
    grid: Grid
    fit: Fit
    _fit_at: Callable[[int], Fit]

    @property
    def table(self) -> pd.DataFrame:
        """Coverage and purity on the grids around the advised one."""
        sizes = range(max(COARSEST, self.cells - 3), self.cells + 4)
        return pd.DataFrame(map(self._fit_at, sizes), pd.Index(sizes, name="cells"))

    def __repr__(self) -> str:
        coverage, purity = self.fit
        reason = (
            f"{coverage:.0%} of the rows share a cell with another of their class,"
            f" and {purity:.0%} lie in cells of one class."
        )
        if coverage < LEAST_COVERAGE:
            reason += " The rows are too few for any grid over this many features."
        elif purity < ENOUGH_PURITY:
            reason += " The classes overlap, and a grid that parted them would leave most rows alone."
        return f"The advised grid has {self.cells} cells an axis: {reason}"


def advise(X: Any, y: Any, grid_with: Callable[[int], Grid]) -> Advice:
    """`grid_with` makes the grid for a number of cells an axis."""
    grid_at = cache(grid_with)
    owners = np.zeros(len(X), np.int64) if y is None else pd.factorize(np.asarray(y))[0]
    fit_at = cache(lambda cells: fit_of(grid_at(cells).locate(X), owners))
    # Coverage falls as cells shrink, so double until it fails, and then bisect.
    enough, too_fine = COARSEST, FINEST + 1
    while too_fine - enough > 1 and fit_at(enough).coverage >= ENOUGH_COVERAGE:
        cells = min(2 * enough, (enough + too_fine) // 2)
        enough, too_fine = (cells, too_fine) if fit_at(cells).coverage >= ENOUGH_COVERAGE else (enough, cells)
    # A little coverage is worth giving up to part the classes.
    finer = range(enough, min(FINEST, enough + 1 + enough // 4) + 1)
    usable = takewhile(lambda cells: fit_at(cells).coverage >= LEAST_COVERAGE, finer)
    cells = next((cells for cells in usable if fit_at(cells).purity >= ENOUGH_PURITY), enough)
    return Advice(cells, grid_at(cells), fit_at(cells), fit_at)


def fit_of(located: np.ndarray, owners: np.ndarray) -> Fit:
    """Leaving a row out and asking whether its cell is still its class's predicts how new rows will fare."""
    _, cell, rows_of_cell = distinct_rows(located)
    _, pair, rows_of_pair = np.unique(
        cell * (owners.max() + 1) + owners, return_inverse=True, return_counts=True
    )
    own_class = rows_of_pair[pair]
    return Fit(float(np.mean(own_class > 1)), float(np.mean(own_class == rows_of_cell[cell])))
