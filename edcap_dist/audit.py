"""Joins the parts for one call: the user's rows and models in, reports out."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.scan_runner import ray_runner
from edcap_dist.durable import Location
from edcap_dist.errors import InputError
from edcap_dist.estimation.driver import estimate
from edcap_dist.files.image_table import ImageTable
from edcap_dist.files.tables import Table
from edcap_dist.grid import Grid, default_names
from edcap_dist.lowering.adapters import INLIER, OUTLIER, is_outlier_detector
from edcap_dist.lowering.inputs import difference
from edcap_dist.lowering.outputs import Decoder
from edcap_dist.lowering.subject import Subject, prepare
from edcap_dist.options import ScanOptions
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.progress import ShownEstimate, ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.scanning.driver import Observer, OpenRunner, drive
from edcap_dist.scanning.evidence import Evidence, Rows, data_fingerprint, gather
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.plan import refuse_the_impossible
from edcap_dist.scanning.runner import local_runner
from edcap_dist.values import in_order

Prepared = Mapping[str, tuple[Subject, Evidence]]


@dataclass(frozen=True)
class Audit:
    table: Table | None
    test: Table | None
    grid: Grid | None
    options: ScanOptions
    store: Location | None
    cluster: Cluster | None
    progress: bool
    dry_run: bool = False

    def run(self, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
        """Every model and store is checked before the first cell is scanned."""
        grid = checked_grid(self.table, self.grid, self.options)
        located = None if self.table is None else grid.locate(_on_axes(self.table, grid, "X"))
        prepared = {}
        for name, model in models.items():
            try:
                prepared[name] = self._prepare(model, grid, located)
            except InputError as error:
                raise InputError(f"{name}: {error}" if len(models) > 1 else str(error)) from error.__cause__
        if self.options.estimate:
            return self._estimate_all(prepared, located, subgroups)
        return self._scan_all(prepared, subgroups)

    def _scan_all(self, prepared: Prepared, subgroups: bool) -> list[Report]:
        with ExitStack() as stack:
            if self.store is None:
                keepers = {name: Keeper(evidence) for name, (_, evidence) in prepared.items()}
            else:
                # Imported here, so that a scan without a store does not wait for Zarr to load.
                from edcap_dist.scanning.resume import store_keepers

                opened = store_keepers(
                    self.store, prepared, self._data_fingerprint(), self.options, subgroups, self.dry_run
                )
                keepers = stack.enter_context(opened)
            cluster = None if self.dry_run else self.cluster
            if self.cluster and self.dry_run:
                say("A dry run does not start Ray, so its plan and time are those of this process.")
            if cluster and not all(keeper.done.finished for keeper in keepers.values()):
                stack.enter_context(cluster)
            return [self._scan(name, prepared[name][0], keeper, cluster) for name, keeper in keepers.items()]

    def _scan(self, name: str, subject: Subject, keeper: Keeper, cluster: Cluster | None) -> Report:
        observer = ShownScan(name, keeper.path) if self.progress else Observer()
        report = Report(name, drive(subject, keeper, self.options, _runner(cluster), observer, self.dry_run))
        if not self.dry_run:
            keeper.conclude(report.columns)
        return report

    def _estimate_all(self, prepared: Prepared, located: np.ndarray | None, several: bool) -> list[Report]:
        reports: list[Report] = []
        with ExitStack() as stack:
            store = None
            if self.store is not None:
                from edcap_dist.estimation.store import estimate_store

                opened = estimate_store(
                    self.store,
                    prepared,
                    self._data_fingerprint(),
                    self.options.samples,
                    several,
                    self.dry_run,
                )
                store = stack.enter_context(opened)
            if self.cluster and not self.dry_run:
                stack.enter_context(self.cluster)
            for name, (subject, evidence) in prepared.items():
                began = time.perf_counter()
                with closing(ShownEstimate(name, self.options.samples, self.progress)) as shown:
                    shown.planned(evidence, self.store)
                    if self.dry_run:
                        continue
                    result = estimate(
                        subject, evidence, located, self.options, _runner(self.cluster), shown.advanced
                    )
                if store is not None:
                    store.keep(name, evidence, result)
                reports.append(EstimateReport(name, evidence, result, time.perf_counter() - began))
        return reports

    def _data_fingerprint(self) -> str | None:
        return None if self.table is None else data_fingerprint(self.table.X, self.table.y)

    def _prepare(self, model: Any, grid: Grid, located: np.ndarray | None) -> tuple[Subject, Evidence]:
        X, options = None if self.table is None else _on_axes(self.table, grid, "X"), self.options
        tables = [table for table in (self.table, self.test) if table is not None]
        if options.input_shape is None and tables and isinstance(tables[0], ImageTable):
            options = structs.replace(options, input_shape=list(tables[0].shape))
        y = next((table.y for table in tables if table.y is not None), None)
        subject, own = prepare(model, grid, X, y, options)
        notes = [] if self.table is None else list(self.table.notes)
        rows = _rows(self.table, grid, "y", model, own.decoder, notes)
        test = _rows(self.test, grid, "the test labels", model, own.decoder, [])
        if self.test and not test:
            raise InputError("The test rows need labels, since the model has several classes.")
        return subject, gather(subject, own, located, rows, test, notes)


def checked_grid(table: Table | None, given: Grid | None, options: ScanOptions) -> Grid:
    """The grid for these rows and options, unless it is too large for them."""
    grid = _grid(table, given, options)
    if not options.estimate:
        if options.samples != ScanOptions().samples:
            raise InputError("samples is for an estimate: use ed.estimate, or --estimate.")
        refuse_the_impossible(grid)
    return grid


def _grid(table: Table | None, given: Grid | None, options: ScanOptions) -> Grid:
    if given is None:
        if table is None:
            raise InputError("Without data, a scan needs grid=ed.Grid(bounds, cells).")
        if isinstance(table, ImageTable):
            # An input may be bright where no training image is, so all pixels share one range.
            pixels = table.X.to_numpy()
            return Grid([(pixels.min(), pixels.max())] * pixels.shape[1], options.cells, step=options.step)
        return Grid.from_data(table.X, options.cells, step=options.step)
    if not isinstance(given, Grid) or options.cells is not None or options.step is not None:
        raise InputError("grid takes an ed.Grid, in place of cells and step.")
    names = list(table.X) if table is not None and table.named else given.names
    if given.names != default_names(len(names)) or set(names) == set(given.names):
        return given
    return Grid.from_axes([replace(axis, name=name) for axis, name in zip(given.axes, names, strict=True)])


def _runner(cluster: Cluster | None) -> OpenRunner:
    return local_runner if cluster is None else partial(ray_runner, cluster)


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
