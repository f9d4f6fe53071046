"""The grid advisor: equal cells where they describe the rows, and else cells that are cut at quantiles."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from edcap_dist.core.axis import Axis
from edcap_dist.core.criterion import distinct_rows
from edcap_dist.core.grid import Grid, Spacing, columns_of

ENOUGH_COVERAGE, LEAST_COVERAGE, ENOUGH_PURITY = 0.6, 0.5, 0.9
COARSEST, FINEST = 2, 100
QUANTILE_CELLS = 1000
# Equal cells do not describe a column if one cell, or one value, has more than this share of its rows.
_CROWDED_CELL, _SPIKE = 0.5, 0.25


class Fit(NamedTuple):
    """How a grid suits the rows."""

    coverage: float  # the share of rows whose cell holds another row of their class
    purity: float  # the share of rows whose cell holds no other class


class Advice:
    """The default grid for some rows, and the reasons for it. Each part is worked out when it is first used.

    `grid_with` makes the grid for a number of cells an axis and a spacing. `spacing` overrides the choice.
    """

    def __init__(
        self, X: Any, y: Any, grid_with: Callable[[int, Spacing], Grid], spacing: Spacing | None = None
    ) -> None:
        self._X, self._y, self._grid_with, self._asked = X, y, grid_with, spacing
        self._grids: dict[tuple[int, Spacing], Grid] = {}
        self._fits: dict[int, Fit] = {}

    @property
    def spacing(self) -> Spacing:
        return self._asked or ("equal" if self._flaw is None else "quantile")

    @property
    def grid(self) -> Grid:
        return self._grid_at(self.cells if self.spacing == "equal" else QUANTILE_CELLS, self.spacing)

    @cached_property
    def cells(self) -> int:
        """The most equal cells an axis on which the rows still say where a class lies."""
        # Coverage falls as cells shrink, so double until it fails, and then bisect.
        enough, too_fine = COARSEST, FINEST + 1
        while too_fine - enough > 1 and self._fit_at(enough).coverage >= ENOUGH_COVERAGE:
            cells = min(2 * enough, (enough + too_fine) // 2)
            is_enough = self._fit_at(cells).coverage >= ENOUGH_COVERAGE
            enough, too_fine = (cells, too_fine) if is_enough else (enough, cells)
        # A little coverage is worth giving up to part the classes.
        finer = range(enough, min(FINEST, enough + 1 + enough // 4) + 1)
        usable = takewhile(lambda cells: self._fit_at(cells).coverage >= LEAST_COVERAGE, finer)
        return next((cells for cells in usable if self._fit_at(cells).purity >= ENOUGH_PURITY), enough)

    @property
    def fit(self) -> Fit:
        return self._fit_at(self.cells)

    @property
    def table(self) -> pd.DataFrame:
        """Coverage and purity on the equal grids around `cells`."""
        sizes = range(max(COARSEST, self.cells - 3), self.cells + 4)
        return pd.DataFrame(map(self._fit_at, sizes), pd.Index(sizes, name="cells"))

    def __repr__(self) -> str:
        if self.spacing == "quantile":
            reason = "" if self._asked else f" Equal cells would not describe the rows, since {self._flaw}."
            return f"The advised grid is cut at quantiles, into at most {QUANTILE_CELLS:,} cells an axis.{reason}"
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

    @cached_property
    def _flaw(self) -> str | None:
        """Why the advised equal cells do not describe the rows, for the first column that they fail."""
        columns = [column for _, column, _ in columns_of(self._X)]
        # Most flaws hold at any size, which saves the search for `cells`. A coarser grid has no more levels.
        flaws = map(partial(_flaw_of, at_any_size=True), self._grid_at(FINEST, "equal").axes, columns)
        return next(filter(None, flaws), None) or next(
            filter(None, map(_flaw_of, self._grid_at(self.cells, "equal").axes, columns)), None
        )

    @cached_property
    def _owners(self) -> np.ndarray:
        return np.zeros(len(self._X), np.int64) if self._y is None else pd.factorize(np.asarray(self._y))[0]

    def _grid_at(self, cells: int, spacing: Spacing) -> Grid:
        if (cells, spacing) not in self._grids:
            self._grids[cells, spacing] = self._grid_with(cells, spacing)
        return self._grids[cells, spacing]

    def _fit_at(self, cells: int) -> Fit:
        if cells not in self._fits:
            self._fits[cells] = fit_of(self._grid_at(cells, "equal").locate(self._X), self._owners)
        return self._fits[cells]


def _flaw_of(axis: Axis, column: np.ndarray, at_any_size: bool = False) -> str | None:
    if axis.levels is not None:
        return None
    values, counts = np.unique(column[~pd.isna(column)].astype(np.float64), return_counts=True)
    shares = counts / counts.sum()
    # In a handful of rows, every value has a large share.
    if shares.max() > _SPIKE and counts.max() > 2:
        return f"{shares.max():.0%} of them have {values[shares.argmax()]:g} in {axis.name}"
    if np.all(values == np.round(values)):
        return f"{axis.name} holds whole numbers"
    if not at_any_size and (crowded := np.bincount(axis.locate(values), shares).max()) > _CROWDED_CELL:
        return f"{crowded:.0%} of them would share one of the {axis.present_cells} cells of {axis.name}"
    return None


def fit_of(located: np.ndarray, owners: np.ndarray) -> Fit:
    """Leaving a row out and asking whether its cell is still its class's predicts how new rows will fare."""
    _, cell, rows_of_cell = distinct_rows(located)
    _, pair, rows_of_pair = np.unique(
        cell * (owners.max() + 1) + owners, return_inverse=True, return_counts=True
    )
    own_class = rows_of_pair[pair]
    return Fit(float(np.mean(own_class > 1)), float(np.mean(own_class == rows_of_cell[cell])))
