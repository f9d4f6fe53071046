"""Joins the parts for one call: the user's rows and models in, reports out."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.scan_runner import ray_runner
from edcap_dist.errors import InputError
from edcap_dist.files.tables import Table
from edcap_dist.grid import Grid, default_names
from edcap_dist.lowering.inputs import difference
from edcap_dist.lowering.outputs import Decoder
from edcap_dist.lowering.subject import INLIER, OUTLIER, Subject, is_outlier_detector, prepare
from edcap_dist.options import ScanOptions
from edcap_dist.report.progress import ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.scanning.driver import Observer, drive
from edcap_dist.scanning.evidence import Evidence, Rows, data_fingerprint, gather
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.plan import refuse_the_impossible
from edcap_dist.scanning.runner import local_runner
from edcap_dist.values import in_order


@dataclass(frozen=True)
class Audit:
    table: Table | None
    test: Table | None
    grid: Grid | None
    options: ScanOptions
    store: Path | None
    cluster: Cluster | None
    progress: bool
    dry_run: bool = False

    def run(self, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
        """Every model and store is checked before the first cell is scanned."""
        grid = self._grid()
        refuse_the_impossible(grid)
        prepared = {}
        for name, model in models.items():
            try:
                prepared[name] = self._prepare(model, grid)
            except InputError as error:
                raise InputError(f"{name}: {error}" if len(models) > 1 else str(error)) from error.__cause__
        with ExitStack() as stack:
            if self.store is None:
                keepers = {name: Keeper(evidence) for name, (_, evidence) in prepared.items()}
            else:
                # Imported here, so that a scan without a store does not wait for Zarr to load.
                from edcap_dist.scanning.resume import store_keepers

                data = None if self.table is None else data_fingerprint(self.table.X, self.table.y)
                opened = store_keepers(self.store, prepared, data, self.options, subgroups, self.dry_run)
                keepers = stack.enter_context(opened)
            cluster = None if self.dry_run else self.cluster
            if self.cluster and self.dry_run:
                say("A dry run does not start Ray, so its plan and time are those of this process.")
            if cluster and not all(keeper.done.finished for keeper in keepers.values()):
                stack.enter_context(cluster)
            return [self._scan(name, prepared[name][0], keeper, cluster) for name, keeper in keepers.items()]

    def _scan(self, name: str, subject: Subject, keeper: Keeper, cluster: Cluster | None) -> Report:
        observer = ShownScan(name, keeper.path) if self.progress else Observer()
        open_runner = local_runner if cluster is None else partial(ray_runner, cluster)
        report = Report(name, drive(subject, keeper, self.options, open_runner, observer, self.dry_run))
        if not self.dry_run:
            keeper.conclude(report.columns)
        return report

    def _grid(self) -> Grid:
        sized = self.options.cells is not None or self.options.step is not None
        if self.grid is None:
            if self.table is None:
                raise InputError("Without data, a scan needs grid=ed.Grid(bounds, cells).")
            return Grid.from_data(self.table.X, self.options.cells, step=self.options.step)
        if not isinstance(self.grid, Grid) or sized:
            raise InputError("grid takes an ed.Grid, in place of cells and step.")
        names = list(self.table.X) if self.table is not None and self.table.named else self.grid.names
        if self.grid.names != default_names(len(names)) or set(names) == set(self.grid.names):
            return self.grid
        return Grid.from_axes(
            [replace(axis, name=name) for axis, name in zip(self.grid.axes, names, strict=True)]
        )

    def _prepare(self, model: Any, grid: Grid) -> tuple[Subject, Evidence]:
        X = None if self.table is None else _on_axes(self.table, grid, "X")
        labelled = [table.y for table in (self.table, self.test) if table is not None and table.y is not None]
        subject, own = prepare(model, grid, X, labelled[0] if labelled else None, self.options)
        notes = [] if self.table is None else list(self.table.notes)
        rows = _rows(self.table, grid, "y", model, own.decoder, notes)
        test = _rows(self.test, grid, "the test labels", model, own.decoder, [])
        if self.test and not test:
            raise InputError("The test rows need labels, since the model has several classes.")
        return subject, gather(subject, own, rows, test, notes)


def _on_axes(table: Table, grid: Grid, what: str) -> pd.DataFrame:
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


def _rows(
    table: Table | None, grid: Grid, what: str, model: Any, decoder: Decoder, notes: list[str]
) -> Rows | None:
    if table is None:
        return None
    X, one_class = _on_axes(table, grid, "The table"), np.zeros(len(table.X), np.int64)
    if table.y is None:
        if len(decoder.classes) == 1:
            return Rows(X, one_class)
        notes.append("The rows have no labels, so they only set the box.")
        return None
    if is_outlier_detector(model) and not set(in_order(table.y)) <= {INLIER, OUTLIER}:
        notes.append("The model has one class, so all rows count as that class whatever their labels.")
        return Rows(X, one_class)
    return Rows(X, decoder.index(np.asarray(table.y), f"There is a row in {what} with the label"))
