"""Settles the grid of a call and whether it is scanned or sampled, and lines tables up with its axes."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from msgspec import structs

from edcap_dist.core.advice import Advice, advise
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Cells, Grid, default_names
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.tables import Table
from edcap_dist.files.tables.images import ImageTable
from edcap_dist.lowering.inputs import difference
from edcap_dist.scanning.plan import refuse_the_impossible

# A grid that the user did not choose is sampled past this size, since a black box could take hours over it.
MOST_UNASKED_CELLS = 10**8


@dataclass(frozen=True)
class GridChoice:
    grid: Grid
    options: ScanOptions
    notes: tuple[str, ...] = ()


def choose_grid(table: Table | None, given: Grid | None, options: ScanOptions) -> GridChoice:
    """For these rows and options, unless the grid is too large for them."""
    is_sized = options.cells is not None or options.step is not None
    if given is not None:
        if not isinstance(given, Grid) or is_sized:
            raise InputError("grid takes an ed.Grid, in place of cells and step.")
        layout = GridChoice(_named_like(given, table), options)
    elif table is None:
        raise InputError("Without data, a scan needs grid=ed.Grid(bounds, cells).")
    elif is_sized:
        layout = GridChoice(grid_over(table, options.cells, options.step), options)
    else:
        advice = advice_for(table)
        layout = sampled_if_large(GridChoice(advice.grid, options, (repr(advice),)))
    if not layout.options.estimate:
        if options.samples != ScanOptions().samples:
            raise InputError("samples is for an estimate: use ed.estimate, or --estimate.")
        refuse_the_impossible(layout.grid)
    return layout


def sampled_if_large(layout: GridChoice) -> GridChoice:
    if layout.options.estimate or layout.grid.cells <= MOST_UNASKED_CELLS:
        return layout
    note = f"A grid of over {MOST_UNASKED_CELLS:,} cells is scanned exactly only if its size is given."
    return GridChoice(layout.grid, structs.replace(layout.options, estimate=True), (*layout.notes, note))


def advice_for(table: Table) -> Advice:
    return advise(table.X, table.y, partial(grid_over, table))


def grid_over(table: Table, cells: Cells | None, step: float | None = None) -> Grid:
    if isinstance(table, ImageTable):
        # An input may be bright where no training image is, so all pixels share one range.
        pixels = table.X.to_numpy()
        return Grid([(pixels.min(), pixels.max())] * pixels.shape[1], cells, step=step)
    return Grid.from_data(table.X, cells, step=step)


def on_axes(table: Table, grid: Grid, what: str) -> pd.DataFrame:
    """The table's columns in the order of the grid's axes."""
    names = list(table.X.columns)
    if len(names) != len(grid.axes):
        raise InputError(f"{what} has {len(names)} features, but the grid has {len(grid.axes)} axes.")
    if not table.named:
        return table.X.set_axis(range(len(names)), axis=1)
    # A grid made from an array has no names to match, unless these happen to be its made-up ones.
    if names == grid.names or (grid.names == default_names(len(names)) and set(names) != set(grid.names)):
        return table.X
    if sorted(names) != sorted(grid.names):
        raise InputError(
            f"The columns of {what} differ from the grid's axes: {difference(grid.names, names)}."
        )
    return table.X[grid.names]


def _named_like(grid: Grid, table: Table | None) -> Grid:
    """A grid with made-up names takes the table's."""
    names = list(table.X) if table is not None and table.named else grid.names
    if grid.names != default_names(len(names)) or set(names) == set(grid.names):
        return grid
    return Grid.from_axes([replace(axis, name=name) for axis, name in zip(grid.axes, names, strict=True)])
