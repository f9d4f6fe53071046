"""One axis of a grid: its cells, the value that stands for each, and the cell that holds a value."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import plain

MOST_CELLS_PER_AXIS = 1_000_000


@dataclass(frozen=True)
class Axis:
    """Equal cells from `low` to `high`, cells between `edges`, or one cell for each of `levels`.

    With edges, cell i holds the values from `edges[i]` up to but not including `edges[i + 1]`, the last one
    includes its end, and `values[i]` stands for it. With `missing`, a last cell holds the missing values.
    """

    name: str
    cells: int  # that for missing values included
    low: float | None = None
    high: float | None = None
    levels: tuple[Any, ...] | None = None
    edges: tuple[float, ...] | None = None
    values: tuple[float, ...] | None = None
    missing: bool = False

    @staticmethod
    def between(name: str, bounds: Any, cells: int) -> "Axis":
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError):
            raise InputError(f"The bounds of {name} must be (low, high), not {bounds!r}.") from None
        if not 0 <= high - low < math.inf:
            raise InputError(f"The bounds of {name} must be finite and rising, not ({low}, {high}).")
        return Axis(name, cells, low, high) if low < high else Axis.at(name, [low])

    @staticmethod
    def at(name: str, levels: Sequence[Any]) -> "Axis":
        """A missing value among the levels gives the axis its cell for those."""
        given = list(map(plain, levels))
        present = tuple(level for level in given if pd.isna(level) is not True)
        if not given or len(set(present)) != len(present):
            raise InputError(f"The levels of {name} must be one or more different values.")
        return Axis(name, len(present), levels=present).with_missing(len(present) < len(given))

    @staticmethod
    def cut_at(name: str, edges: Any, values: Any = None) -> "Axis":
        """Without `values`, each cell's middle stands for it."""
        cuts = _numbers(edges, f"The edges of {name}")
        widths = np.diff(cuts)
        # The last cell may be the single value at which it starts and ends.
        if not 0 < len(widths) <= MOST_CELLS_PER_AXIS or widths[-1] < 0 or np.any(widths[:-1] <= 0):
            raise InputError(f"The edges of {name} must be 2 to {MOST_CELLS_PER_AXIS + 1:,} rising numbers.")
        points = _middles(cuts) if values is None else _numbers(values, f"The values of {name}")
        ends = tuple(cuts.tolist())
        axis = Axis(name, len(widths), ends[0], ends[-1], edges=ends, values=tuple(points.tolist()))
        if not np.array_equal(axis.locate(points), np.arange(len(widths))):
            raise InputError(f"The values of {name} must be one in each cell, in order.")
        return axis

    def with_missing(self, missing: bool = True) -> "Axis":
        return replace(self, cells=self.present_cells + missing, missing=missing)

    @property
    def present_cells(self) -> int:
        """All but the cell for missing values."""
        return self.cells - self.missing

    @cached_property
    def is_text(self) -> bool:
        return not all(isinstance(level, numbers.Real) for level in self.levels or ())

    @cached_property
    def is_ordered(self) -> bool:
        """Whether its cells are numbers that rise."""
        return not self.is_text and bool(np.all(np.diff(self.centres[: self.present_cells]) > 0))

    @cached_property
    def is_quantile(self) -> bool:
        """Whether values from the rows stand for its cells, and not the cells' middles."""
        return self.edges is not None and not np.array_equal(
            self.values or (), _middles(np.array(self.edges))
        )

    @cached_property
    def centres(self) -> np.ndarray:
        """`(cells,)` in the user's units: float64, or objects on a text axis. A missing value is NaN."""
        points: Any = self.levels if self.values is None else self.values
        if points is None and self.low is not None and self.high is not None:
            shares = (np.arange(self.present_cells) + 0.5) / self.present_cells
            points = self.low + shares * (self.high - self.low)
        centres = np.full(self.cells, np.nan, object if self.is_text else np.float64)
        centres[: self.present_cells] = points
        return centres

    def describe(self) -> str:
        if self.levels is not None:
            where = f"at {self.levels[:12]}"
        else:
            where = f"from {self.low} to {self.high}" if self.edges is None else f"cut at {self.edges[:12]}"
        return f"{self.name} {where}{' or missing' * self.missing}"

    def locate(self, column: np.ndarray) -> np.ndarray:
        """The cell of each value, or -1 where it lies outside the axis."""
        absent = pd.isna(column)
        if not absent.any():
            return self._locate_present(column)
        cells = np.full(len(column), self.present_cells if self.missing else -1, np.int64)
        cells[~absent] = self._locate_present(column[~absent])
        return cells

    def _locate_present(self, column: np.ndarray) -> np.ndarray:
        if self.low is None or self.high is None:
            cell_of = {level: cell for cell, level in enumerate(self.levels or ())}
            return np.array([cell_of.get(value, -1) for value in column.tolist()], np.int64)
        try:
            column = column.astype(np.float64)
        except ValueError:
            raise InputError(f"{self.name} holds text, but the grid gives it a range of numbers.") from None
        inside = (self.low <= column) & (column <= self.high)
        if self.edges is None:
            cells = np.floor((column - self.low) / (self.high - self.low) * self.present_cells)
        else:
            cells = np.searchsorted(self.edges, column, side="right") - 1
        return np.where(inside, np.minimum(cells, self.present_cells - 1), -1).astype(np.int64)


def _middles(edges: np.ndarray) -> np.ndarray:
    return np.minimum(edges[:-1] + np.diff(edges) / 2, np.nextafter(edges[1:], edges[:-1]))


def _numbers(given: Any, what: str) -> np.ndarray:
    try:
        found = np.array(given, np.float64)
    except (TypeError, ValueError):
        found = np.array(np.nan)
    if found.ndim != 1 or not np.isfinite(found).all():
        raise InputError(f"{what} must be a list of finite numbers.")
    return found
