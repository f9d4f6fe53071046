"""The request for a scan or an estimate, as the functions, the commands and jobs all make it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pandas as pd
from msgspec import structs

from edcap_dist.core.advice import Advice
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Cells, Grid, Spacing, default_names
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.values import json_value, plain
from edcap_dist.files.grid_file import load_grid
from edcap_dist.files.tables import ImageTable, Table
from edcap_dist.lowering.calling.inputs import difference
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.report.gate import QualityGate
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.scanning.shortcuts import is_quick
from edcap_dist.store import manifest
from edcap_dist.store.findings import Checks
from edcap_dist.store.inputs import data_fingerprint
from edcap_dist.store.locations import Location

# A grid that the user did not choose is sampled past this size, since a black box could take hours over it.
MOST_UNASKED_CELLS = 10**8
# Below this agreement, the advised quantile grid gives way to one with so many cells an axis.
_GOOD_AGREEMENT, _FINER_QUANTILE_CELLS = 0.95, 10_000
SAMPLED = (
    f"A grid of over {MOST_UNASKED_CELLS:,} cells is scanned exactly only if its size is given, or if the model's"
    " trees make that quick."
)
# However quickly they are found, more labels than this are slow to store.
_QUICKLY_STORED_CELLS = 10**9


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
    estimate_store: Location | None = None  # takes the place of `store` for an estimate
    may_change_grid: bool = False  # whether the advisor chose it, with no word from the user
    outliers: pd.DataFrame | None = None  # the user's rows that should be rejected, by axis

    @property
    def location(self) -> Location | None:
        return self.estimate_store if self.options.estimate and self.estimate_store else self.store


def scan_request(
    table: Table | None,
    test: Table | None,
    options: ScanOptions,
    grid: Grid | str | os.PathLike[str] | None = None,
    *,
    store: Location | None = None,
    estimate_store: Location | None = None,
    cluster: Cluster | None = None,
    progress: bool = False,
    dry_run: bool = False,
    gate: QualityGate | None = None,
) -> ScanRequest:
    """A request on the given grid, on one of the given size, on a store's or a baseline's, or on the advised one."""

    def on(grid: Grid) -> ScanRequest:
        return ScanRequest(
            table, test, options, grid, (), store, cluster, progress, dry_run, gate, estimate_store
        )

    is_sized = options.cells is not None or options.step is not None
    if grid is not None:
        grid = load_grid(grid) if isinstance(grid, str | os.PathLike) else grid
        if not isinstance(grid, Grid) or is_sized or options.spacing != "auto":
            raise InputError("grid takes an ed.Grid, in place of cells, step and spacing.")
        request = on(_suited_to(grid, table))
        # A default report's grid is given again to share it, and it is far too large for an exact scan.
        request = sampled_if_large(request) if grid.is_quantile else request
    elif earlier := _earlier_grid(table, options, (store, estimate_store), gate):
        request = replace(on(_suited_to(earlier.grid, table)), notes=(_note_on(earlier, table),))
        request = request if earlier.exact else sampled_if_large(request)
    elif table is None:
        raise InputError("Without data, a scan needs grid=ed.Grid(bounds, cells).")
    elif is_sized:
        request = on(grid_over(table, options.cells, asked_spacing(options) or "equal", options.step))
    else:
        advice = advice_for(table, asked_spacing(options))
        may_change = options.spacing == "auto" and not isinstance(table, ImageTable)
        request = replace(on(advice.grid), notes=(repr(advice),), may_change_grid=may_change)
        request = sampled_if_large(request)
    for name in ("samples", "precision"):
        if not request.options.estimate and getattr(options, name) != getattr(ScanOptions(), name):
            raise InputError(f"{name} is for an estimate: use ed.estimate, or --estimate.")
    return request


def sampled_if_large(request: ScanRequest) -> ScanRequest:
    """The request, as one for an estimate if its grid is too large to scan unasked."""
    if request.options.estimate or request.grid.cells <= MOST_UNASKED_CELLS:
        return request
    options = structs.replace(request.options, estimate=True)
    return replace(request, options=options, notes=(*request.notes, SAMPLED))


def exact_if_quick(request: ScanRequest, models: Iterable[PreparedModel]) -> ScanRequest:
    """The request, as one for a scan again if it was sampled unasked and each model's cells merge into few."""
    options, cells = request.options, request.grid.cells
    if SAMPLED not in request.notes or options.samples != ScanOptions().samples:
        return request
    if request.store and _QUICKLY_STORED_CELLS < cells <= options.disk_budget_gb * 1e9:
        return request
    if request.location and "estimates" in (manifest.read_any(request.location) or ()):
        return request
    if not all(is_quick(prepared, options) for prepared in models):
        return request
    return replace(request, options=structs.replace(options, estimate=False))


def on_better_grid(request: ScanRequest, checks: Checks) -> ScanRequest | None:
    """The request on another grid, if the user chose none and the advised one does not carry a model well enough."""
    if not request.may_change_grid or request.table is None or checks.agreement is None:
        return None
    if not request.grid.is_quantile:
        if checks.is_carried:
            return None
        advice = advice_for(request.table, "quantile")
        grid, note = advice.grid, f"{advice!r} On equal cells, only {checks.lowest_agreement:.0%}"
    else:
        if checks.agreement >= _GOOD_AGREEMENT:
            return None
        # A guard that knows an exact relation between columns rejects a row that is moved to its cell's point.
        if (grid := grid_over(request.table, _FINER_QUANTILE_CELLS, "quantile")) == request.grid:
            return None
        note = f"The grid has up to {_FINER_QUANTILE_CELLS:,} cells an axis. With fewer, only {checks.agreement:.0%}"
    notes = (f"{note} of the rows would keep their answer.",)
    return sampled_if_large(replace(request, grid=grid, notes=notes, may_change_grid=False))


def on_baseline_grid(request: ScanRequest, grid: Grid, exact: bool) -> ScanRequest:
    """The request on the grid of a baseline of other rows, with nothing stored."""
    options = structs.replace(request.options, cells=None, step=None, spacing="auto", estimate=not exact)
    again = replace(
        request, options=options, grid=_suited_to(grid, request.table), notes=(), may_change_grid=False
    )
    return replace(again, store=None, estimate_store=None, gate=None)


def advice_for(table: Table, spacing: Spacing | None = None) -> Advice:
    spacing = spacing or ("equal" if isinstance(table, ImageTable) else None)
    return Advice(table.X, table.y, partial(grid_over, table), spacing)


def grid_over(table: Table, cells: Cells | None, spacing: Spacing, step: float | None = None) -> Grid:
    if isinstance(table, ImageTable) and spacing == "equal":
        # An input may be bright where no training image is, so all pixels share one range.
        pixels = table.X.to_numpy()
        return Grid([(pixels.min(), pixels.max())] * pixels.shape[1], cells, step=step)
    return Grid.from_data(table.X, cells, step=step, spacing=spacing)


def asked_spacing(options: ScanOptions) -> Spacing | None:
    return None if options.spacing == "auto" else options.spacing


class _EarlierGrid(NamedTuple):
    grid: Grid
    exact: bool
    source: str


def _earlier_grid(
    table: Table | None, options: ScanOptions, stores: Iterable[Location | None], gate: QualityGate | None
) -> _EarlierGrid | None:
    """The grid of an existing store of these rows, or else of the baseline, if the options say nothing of one."""
    if options.cells is not None or options.step is not None or options.spacing != "auto":
        return None
    for stored in filter(None, map(manifest.read_any, filter(None, stores))):
        # A store of other rows is refused later, as that and not for its grid.
        if stored["data_fingerprint"] == (None if table is None else data_fingerprint(table.X, table.y)):
            return _EarlierGrid(Grid.from_records(stored["grid"]), "estimates" not in stored, "store")
    if gate and gate.baselines and table is not None and len(gate.baselines[0].grid) <= table.X.shape[1]:
        grid = Grid.from_records(gate.baselines[0].grid)
        # An advised grid was exact because the baseline's model was quick, which this one need not be.
        return _EarlierGrid(grid, gate.baselines[0].exact and not _is_advised(grid, table), "baseline")
    return None


def _is_advised(grid: Grid, table: Table) -> bool:
    return grid.is_quantile or advice_for(table).grid == _suited_to(grid, table)


def _note_on(earlier: _EarlierGrid, table: Table | None) -> str:
    """The same call gives the same report, whether or not it finds a store."""
    advice = None if table is None else advice_for(table)
    is_advised = advice is not None and advice.grid == _suited_to(earlier.grid, table)
    return repr(advice) if is_advised else f"The grid is that of the {earlier.source}."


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


def _suited_to(grid: Grid, table: Table | None) -> Grid:
    """A grid with made-up names takes the table's, and one from JSON takes back its categories' own types."""
    if table is None or not table.named:
        return grid
    names = list(table.X)
    if grid.names != default_names(len(names)) or set(names) == set(grid.names):
        names = grid.names
    axes = [replace(axis, name=name) for axis, name in zip(grid.axes, names, strict=True)]
    for position, axis in enumerate(axes):
        if axis.levels and axis.name in table.X and table.X[axis.name].dtype == "category":
            own = {json_value(plain(level)): level for level in table.X[axis.name].cat.categories}
            axes[position] = replace(axis, levels=tuple(plain(own.get(each, each)) for each in axis.levels))
    return Grid.from_axes(axes)
