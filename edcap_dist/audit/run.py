"""Scans or estimates each model of a call, with its store, its cluster and its progress."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edcap_dist.audit.examination import Examination
from edcap_dist.audit.layout import Layout
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.estimation.driver import estimate
from edcap_dist.files.tables import Table
from edcap_dist.lowering.subject import Subject
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.gate import Gate
from edcap_dist.report.progress import ShownEstimate, ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.scanning.driver import Observer, drive
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.store.inputs import Evidence
from edcap_dist.store.locations import Location

Prepared = Mapping[str, tuple[Subject, Evidence]]


@dataclass(frozen=True)
class Audit:
    table: Table | None
    test: Table | None
    layout: Layout
    store: Location | None
    cluster: Cluster | None
    progress: bool
    dry_run: bool = False
    gate: Gate | None = None  # that the reports will go to

    @property
    def options(self) -> ScanOptions:
        return self.layout.options

    def run(self, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
        """Every model and store is checked before the first cell is scanned."""
        examination, prepared = Examination(self.table, self.test, self.layout), {}
        located = examination.located
        for name, model in models.items():
            try:
                subject, evidence = examination.of(model)
                prepared[name] = subject, replace(evidence, may_quote_rows=self.options.details)
                if self.gate is not None:
                    self.gate.baseline_for(name, evidence, alone=len(models) == 1)
            except InputError as error:
                raise InputError(f"{name}: {error}" if len(models) > 1 else str(error)) from error.__cause__
        if self.options.estimate:
            reports = self._estimate_all(prepared, located, subgroups)
        else:
            reports = self._scan_all(prepared, subgroups)
        examination.has_returned = True
        return reports

    def _scan_all(self, prepared: Prepared, subgroups: bool) -> list[Report]:
        with ExitStack() as stack:
            if self.store is None:
                keepers = {name: Keeper(evidence) for name, (_, evidence) in prepared.items()}
            else:
                # Imported here, so that a scan without a store does not wait for Zarr to load.
                from edcap_dist.scanning.resume import store_keepers

                opened = store_keepers(self.store, prepared, self.options, subgroups, self.dry_run)
                keepers = stack.enter_context(opened)
            if self.cluster and self.dry_run:
                say("A dry run does not start Ray, so its plan and time are those of this process.")
            backend = stack.enter_context(Backend(None if self.dry_run else self.cluster))
            return [self._scan(name, prepared[name][0], keeper, backend) for name, keeper in keepers.items()]

    def _scan(self, name: str, subject: Subject, keeper: Keeper, backend: Backend) -> Report:
        observer = ShownScan(name, keeper.path) if self.progress else Observer()
        report = Report(name, drive(subject, keeper, self.options, backend, observer, self.dry_run))
        if not self.dry_run:
            keeper.conclude(report.columns)
        return report

    def _estimate_all(self, prepared: Prepared, located: np.ndarray | None, several: bool) -> list[Report]:
        reports: list[Report] = []
        with ExitStack() as stack:
            store = None
            if self.store is not None:
                from edcap_dist.estimation.store import estimate_store

                opened = estimate_store(self.store, prepared, self.options, several, self.dry_run)
                store = stack.enter_context(opened)
            backend = stack.enter_context(Backend(self.cluster))
            for name, (subject, evidence) in prepared.items():
                began = time.perf_counter()
                with closing(ShownEstimate(name, self.options.samples, self.progress)) as shown:
                    shown.planned(evidence, self.store)
                    if self.dry_run:
                        continue
                    evidence, result = estimate(
                        subject, evidence, located, self.options, backend, shown.advanced
                    )
                if store is not None:
                    store.keep(name, evidence, result)
                reports.append(EstimateReport(name, evidence, result, time.perf_counter() - began))
        return reports
