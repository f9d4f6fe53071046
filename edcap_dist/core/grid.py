"""The grid: an axis for each feature, and which cell holds a row."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd

from edcap_dist.core.axis import MOST_CELLS_PER_AXIS, Axis
from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.options import checks_keywords
from edcap_dist.core.quantiles import quantile_cells
from edcap_dist.core.values import in_order, json_value

# A column of whole numbers with up to this many values is scanned at them, however coarse the grid.
FEW_VALUES = 8
_MOST_LISTED_AXES, _MOST_LISTED_SIZES = 16, 4
NEWEST_FORMAT = 2

Cells = int | Sequence[int]
Spacing = Literal["equal", "quantile"]


class Grid:
    """A box in the user's units, cut into cells.

    Parameters
    ----------
    bounds : list or dict
        (low, high) for each feature, in order or by name.
    cells : int or list of int, optional
        The cells on each axis.
    step : float, optional
        In place of `cells`, a cell's side as a share of the range. It gives floor(1 / step) cells.
    names : list of str, optional
        The features' names, where `bounds` is a list.
    levels : dict, optional
        By name or position, the features that take only the listed values. Their bounds are unused.
    edges : dict, optional
        By name or position, the features that are cut at the listed numbers. Their bounds are unused,
        and each cell is labelled at its middle.
    missing : list, optional
        The names or positions of the features that get one more cell, for missing values.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> ed.Grid({"age": (18, 90), "sex": None}, cells=20, levels={"sex": ["f", "m"]})
    <Grid of 20 x 2 = 40 cells>
    >>> ed.Grid({"age": (18, 90), "pay": None}, 20, edges={"pay": [0, 1e3, 1e4, 1e6]}, missing=["pay"])
    <Grid of 20 x 4 = 80 cells>
    """

    axes: tuple[Axis, ...]

    @checks_keywords
    def __init__(
        self,
        bounds: Sequence[Any] | Mapping[str, Any],
        cells: Cells | None = None,
        *,
        step: float | None = None,
        names: Sequence[str] | None = None,
        levels: Mapping[str | int, Sequence[Any]] | None = None,
        edges: Mapping[str | int, Sequence[float]] | None = None,
        missing: Sequence[str | int] = (),
    ) -> None:
        if isinstance(bounds, Mapping):
            names, bounds = list(bounds), list(bounds.values())
        names = default_names(len(bounds)) if names is None else list(names)
        if len(names) != len(bounds) or not names:
            raise InputError(
                f"A grid needs a name and bounds for each axis; got {len(names)} and {len(bounds)}."
            )
        listed, cut = _by_position(levels or {}, names, "levels"), _by_position(edges or {}, names, "edges")
        if both := listed.keys() & cut.keys():
            raise InputError(f"{names[min(both)]} has both levels and edges. Give one of them.")
        needs_no_size = cells is None and step is None and len(listed) + len(cut) == len(names)
        axes = []
        for position, count in enumerate(_cell_counts(1 if needs_no_size else cells, step, len(names))):
            if position in listed:
                axes.append(Axis.at(names[position], listed[position]))
            elif position in cut:
                axes.append(Axis.cut_at(names[position], cut[position]))
            else:
                axes.append(Axis.between(names[position], bounds[position], count))
        for position in _by_position(dict.fromkeys(np.array(missing, object).ravel()), names, "missing"):
            axes[position] = axes[position].with_missing()
        self.axes = tuple(axes)

    @classmethod
    def from_axes(cls, axes: Sequence[Axis]) -> Self:
        grid = cls.__new__(cls)
        grid.axes = tuple(axes)
        return grid

    @classmethod
    @checks_keywords
    def from_data(
        cls, X: Any, cells: Cells | None = None, *, step: float | None = None, spacing: Spacing = "equal"
    ) -> Self:
        """The grid over the range of an array or DataFrame. Discrete columns get their real levels.

        Parameters
        ----------
        X : array or DataFrame
            The rows. A column with missing values gets one more cell, for those.
        cells, step
            The size, as for `Grid`.
        spacing : {"equal", "quantile"}
            Cells of equal width, or at most so many cells with about equally many rows.

        Returns
        -------
        Grid
        """
        if spacing not in get_args(Spacing):
            raise InputError(f"spacing must be 'equal' or 'quantile', not {spacing!r}.")
        columns = columns_of(X)
        counts = _cell_counts(cells, step, len(columns))
        return cls.from_axes(
            [_axis_over(*column, count, spacing) for column, count in zip(columns, counts, strict=True)]
        )

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    @property
    def has_edges(self) -> bool:
        """Whether some axis has unequal cells, so that a share of the cells is no share of the volume."""
        return any(axis.edges for axis in self.axes)

    @property
    def is_quantile(self) -> bool:
        return any(axis.is_quantile for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.cells for axis in self.axes)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def format_version(self) -> int:
        """Of what is stored with this grid. Version 1 has neither edges nor cells for missing values."""
        return NEWEST_FORMAT if any(axis.edges or axis.missing for axis in self.axes) else 1

    def locate(self, X: Any) -> np.ndarray:
        """The `(rows, axes)` cell indices of the rows, with -1 where a value lies outside its axis."""
        columns = columns_of(X)
        if len(columns) != len(self.axes):
            raise InputError(f"The data has {len(columns)} features, but the grid has {len(self.axes)} axes.")
        return np.column_stack(
            [axis.locate(column[1]) for axis, column in zip(self.axes, columns, strict=True)]
        )

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """`(count, axes)` indices of cells drawn evenly. The frozen generator gives the same ones for ever."""
        return np.random.RandomState(seed).randint(self.shape, size=(count, len(self.axes)), dtype=np.int64)

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {f.name: getattr(axis, f.name) for f in fields(axis) if getattr(axis, f.name) is not f.default}
            for axis in self.axes
        ]

    def to_json_records(self) -> list[dict[str, Any]]:
        return [
            axis | {"levels": list(map(json_value, axis["levels"]))} if "levels" in axis else axis
            for axis in self.to_records()
        ]

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        return cls.from_axes(list(map(_axis_from, records)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.axes == other.axes

    def __hash__(self) -> int:
        return hash(self.axes)

    def __repr__(self) -> str:
        return f"<Grid of {self.describe()}>"

    def describe(self) -> str:
        sides = " x ".join(map(str, self.shape))
        if len(set(self.shape)) == 1 or len(self.axes) > _MOST_LISTED_AXES:
            sides = " x ".join(f"{cells}^{axes}" for cells, axes in sorted(Counter(self.shape).items()))
        if len(self.axes) > _MOST_LISTED_AXES and len(set(self.shape)) > _MOST_LISTED_SIZES:
            sides = f"{len(self.axes):,} axes, each of {min(self.shape):,} to {max(self.shape):,}"
        total = f"{self.cells:,}" if self.cells < 10**18 else f"about 10^{math.log10(self.cells):.0f}"
        return f"{sides} = {total} cells"


def default_names(features: int) -> list[str]:
    return [f"x{position + 1}" for position in range(features)]


def grid_difference(there: Grid, here: Grid) -> str:
    if there.shape != here.shape:
        return f"{there.describe()} there, {here.describe()} here"
    pairs = zip(there.axes, here.axes, strict=True)
    return next((f"{a.describe()} there, {b.describe()} here" for a, b in pairs if a != b), "other levels")


def cells_at(step: float) -> int:
    if not isinstance(step, numbers.Real) or not 1 / MOST_CELLS_PER_AXIS <= step <= 1:
        raise InputError(f"step is a share of each range, from {1 / MOST_CELLS_PER_AXIS} to 1, not {step!r}.")
    # 1 / step can fall just short of the whole number that was meant.
    return math.floor(1 / step + 1e-9)


def _cell_counts(cells: Cells | None, step: float | None, axes: int) -> list[int]:
    if (cells is None) == (step is None):
        raise InputError("Give the grid's size as either cells (an axis) or step, and not both.")
    if step is not None:
        cells = cells_at(step)
    counts: list[Any] = np.ravel(np.array(cells, object)).tolist()
    if np.ndim(cells) == 0:  # type: ignore[arg-type]
        counts *= axes
    if len(counts) != axes:
        raise InputError(f"cells lists {len(counts)} numbers, but there are {axes} features.")
    for count in counts:
        if not isinstance(count, int | np.integer) or not 1 <= count <= MOST_CELLS_PER_AXIS:
            raise InputError(f"cells must be whole numbers from 1 to {MOST_CELLS_PER_AXIS:,}, not {count!r}.")
    return [int(count) for count in counts]


def _by_position(given: Mapping[Any, Any], names: list[str], keyword: str) -> dict[int, Any]:
    """What a keyword says of some axes, which it gives by name or by position."""
    positions = {key: position for position, name in enumerate(names) for key in (position, name)}
    for key in given:
        if key not in positions:
            raise InputError(f"{keyword} names {key!r}, which is not an axis.")
    return {positions[key]: value for key, value in given.items()}


def _axis_from(record: Mapping[str, Any]) -> Axis:
    try:
        name, missing = str(record["name"]), bool(record.get("missing"))
        if "levels" in record:
            return Axis.at(name, [*record["levels"], *[None] * missing])
        if "edges" in record:
            return Axis.cut_at(name, record["edges"], record.get("values")).with_missing(missing)
        [cells] = _cell_counts([record["cells"] - missing], None, 1)
        return Axis.between(name, (record["low"], record["high"]), cells).with_missing(missing)
    except (KeyError, TypeError):
        raise InputError(
            f"An axis needs a name, and either levels, edges, or cells, low and high; not {record!r}."
        ) from None


def columns_of(X: Any) -> list[tuple[str, np.ndarray, bool]]:
    """Each column's name and values, and whether its type declares it categorical."""
    X = as_pandas(X)
    if hasattr(X, "columns"):
        named = all(isinstance(name, str) for name in X.columns)
        names = list(X.columns) if named else default_names(X.shape[1])
        return [
            (name, np.asarray(column), column.dtype.name == "category")
            for name, (_, column) in zip(names, X.items(), strict=True)
        ]
    X = np.asarray(X)
    if X.ndim != 2:
        raise InputError(f"X must have rows and columns, but its shape is {X.shape}.")
    return [(name, column, False) for name, column in zip(default_names(X.shape[1]), X.T, strict=True)]


def _axis_over(name: str, column: np.ndarray, categorical: bool, cells: int, spacing: Spacing) -> Axis:
    absent = pd.isna(column)
    if absent.all() and len(column):
        return Axis.at(name, [None])
    if absent.any():
        present = np.asarray(pd.Series(column[~absent]).infer_objects())
        return _axis_over(name, present, categorical, cells, spacing).with_missing()
    if categorical or column.dtype.kind not in "iuf":
        return Axis.at(name, in_order(column))
    values, counts = np.unique(column, return_counts=True)
    whole = bool(np.all(values == np.round(values)))
    few = len(values) <= (max(cells * (spacing == "equal"), FEW_VALUES) if whole else 2)
    # A handful of rows has few values whatever the feature is, so ask for repeats or a narrow range.
    discrete = 2 * len(values) <= len(column) or (
        whole and float(values[-1]) - float(values[0]) < len(values)
    )
    if few and discrete and np.isfinite(values).all():
        return Axis.at(name, list(values))
    if spacing == "equal" or len(values) == 1:
        return Axis.between(name, (values[0], values[-1]), cells)
    return Axis.cut_at(name, *quantile_cells(values.astype(np.float64), counts, cells))
