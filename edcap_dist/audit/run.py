"""Scans or estimates each model of a call, with its store, its cluster and its progress."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edcap_dist.audit.examination import Examination
from edcap_dist.audit.grid_choice import GridChoice
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.estimation.driver import estimate
from edcap_dist.files.tables import Table
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.gate import QualityGate
from edcap_dist.report.progress import ShownEstimate, ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.scanning.driver import Observer, drive
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location

Examined = Mapping[str, tuple[PreparedModel, ReportInputs]]


@dataclass(frozen=True)
class Audit:
    table: Table | None
    test: Table | None
    layout: GridChoice
    store: Location | None
    cluster: Cluster | None
    progress: bool
    dry_run: bool = False
    gate: QualityGate | None = None  # that the reports will go to

    @property
    def options(self) -> ScanOptions:
        return self.layout.options

    def run(self, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
        """Every model and store is checked before the first cell is scanned."""
        examination, examined = Examination(self.table, self.test, self.layout), {}
        located = examination.located
        for name, model in models.items():
            try:
                prepared, inputs = examination.of(model)
                examined[name] = prepared, replace(inputs, may_quote_rows=self.options.details)
                if self.gate is not None:
                    self.gate.baseline_for(name, inputs, alone=len(models) == 1)
            except InputError as error:
                raise InputError(f"{name}: {error}" if len(models) > 1 else str(error)) from error.__cause__
        if self.options.estimate:
            reports = self._estimate_all(examined, located, subgroups)
        else:
            reports = self._scan_all(examined, subgroups)
        examination.has_returned = True
        return reports

    def _scan_all(self, examined: Examined, subgroups: bool) -> list[Report]:
        with ExitStack() as stack:
            if self.store is None:
                keepers = {name: Keeper(inputs) for name, (_, inputs) in examined.items()}
            else:
                # Imported here, so that a scan without a store does not wait for Zarr to load.
                from edcap_dist.scanning.resume import store_keepers

                opened = store_keepers(self.store, examined, self.options, subgroups, self.dry_run)
                keepers = stack.enter_context(opened)
            if self.cluster and self.dry_run:
                say("A dry run does not start Ray, so its plan and time are those of this process.")
            backend = stack.enter_context(Backend(None if self.dry_run else self.cluster))
            return [self._scan(name, examined[name][0], keeper, backend) for name, keeper in keepers.items()]

    def _scan(self, name: str, prepared: PreparedModel, keeper: Keeper, backend: Backend) -> Report:
        observer = ShownScan(name, keeper.path) if self.progress else Observer()
        report = Report(name, drive(prepared, keeper, self.options, backend, observer, self.dry_run))
        if not self.dry_run:
            keeper.conclude(report.columns)
        return report

    def _estimate_all(self, examined: Examined, located: np.ndarray | None, several: bool) -> list[Report]:
        reports: list[Report] = []
        with ExitStack() as stack:
            store = None
            if self.store is not None:
                from edcap_dist.estimation.store import estimate_store

                opened = estimate_store(self.store, examined, self.options, several, self.dry_run)
                store = stack.enter_context(opened)
            backend = stack.enter_context(Backend(self.cluster))
            for name, (prepared, inputs) in examined.items():
                began = time.perf_counter()
                with closing(ShownEstimate(name, self.options.samples, self.progress)) as shown:
                    shown.planned(inputs, self.store)
                    if self.dry_run:
                        continue
                    inputs, result = estimate(
                        prepared, inputs, located, self.options, backend, shown.advanced
                    )
                if store is not None:
                    store.keep(name, inputs, result)
                reports.append(EstimateReport(name, inputs, result, time.perf_counter() - began))
        return reports
