"""The request for a scan or an estimate, as the functions, the commands and jobs all make it."""

import os
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from msgspec import structs

from edcap_dist.core.advice import Advice, advise
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Cells, Grid, default_names
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.grid_file import load_grid
from edcap_dist.files.tables import ImageTable, Table
from edcap_dist.lowering.calling.inputs import difference
from edcap_dist.report.gate import QualityGate
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.scanning.plan import refuse_the_impossible
from edcap_dist.store.locations import Location

# A grid that the user did not choose is sampled past this size, since a black box could take hours over it.
MOST_UNASKED_CELLS = 10**8


@dataclass(frozen=True)
class ScanRequest:
    """Everything that a scan or an estimate needs but the models. `scan_request` makes and checks one."""

    table: Table | None
    test: Table | None
    options: ScanOptions
    grid: Grid
    notes: tuple[str, ...] = ()  # on how the grid was chosen
    store: Location | None = None
    cluster: Cluster | None = None
    progress: bool = False
    dry_run: bool = False
    gate: QualityGate | None = None  # that the reports will go to


def scan_request(
    table: Table | None,
    test: Table | None,
    options: ScanOptions,
    grid: Grid | str | os.PathLike[str] | None = None,
    *,
    store: Location | None = None,
    cluster: Cluster | None = None,
    progress: bool = False,
    dry_run: bool = False,
    gate: QualityGate | None = None,
) -> ScanRequest:
    """A request on the given grid, on one of the size in the options, or else on the advised one."""
    on = partial(ScanRequest, table, test, options)
    is_sized = options.cells is not None or options.step is not None
    if grid is not None:
        grid = load_grid(grid) if isinstance(grid, str | os.PathLike) else grid
        if not isinstance(grid, Grid) or is_sized:
            raise InputError("grid takes an ed.Grid, in place of cells and step.")
        request = on(_named_like(grid, table))
    elif table is None:
        raise InputError("Without data, a scan needs grid=ed.Grid(bounds, cells).")
    elif is_sized:
        request = on(grid_over(table, options.cells, options.step))
    else:
        advice = advice_for(table)
        request = sampled_if_large(on(advice.grid, (repr(advice),)))
    if not request.options.estimate:
        if options.samples != ScanOptions().samples:
            raise InputError("samples is for an estimate: use ed.estimate, or --estimate.")
        refuse_the_impossible(request.grid)
    return replace(request, store=store, cluster=cluster, progress=progress, dry_run=dry_run, gate=gate)


def sampled_if_large(request: ScanRequest) -> ScanRequest:
    """The request, as one for an estimate if its grid is too large to scan unasked."""
    if request.options.estimate or request.grid.cells <= MOST_UNASKED_CELLS:
        return request
    note = f"A grid of over {MOST_UNASKED_CELLS:,} cells is scanned exactly only if its size is given."
    options = structs.replace(request.options, estimate=True)
    return replace(request, options=options, notes=(*request.notes, note))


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
