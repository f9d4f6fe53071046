"""Scans or estimates each model of a call, with its store, its cluster and its progress."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from edcap_dist.audit.examination import Examination
from edcap_dist.audit.request import ScanRequest
from edcap_dist.core.errors import InputError
from edcap_dist.estimation.driver import estimate
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.progress import ShownEstimate, ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.driver import Observer, drive
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.store.inputs import ReportInputs

Examined = Mapping[str, tuple[PreparedModel, ReportInputs]]


def run_scans(request: ScanRequest, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
    """Every model and store is checked before the first cell is scanned."""
    examination, examined = Examination(request), {}
    located = examination.located
    for name, model in models.items():
        try:
            prepared, inputs = examination.of(model)
            examined[name] = prepared, replace(inputs, may_quote_rows=request.options.details)
            if request.gate is not None:
                request.gate.baseline_for(name, inputs, alone=len(models) == 1)
        except InputError as error:
            raise InputError(f"{name}: {error}" if len(models) > 1 else str(error)) from error.__cause__
    if request.options.estimate:
        reports = _estimate_all(request, examined, located, subgroups)
    else:
        reports = _scan_all(request, examined, subgroups)
    examination.has_returned = True
    return reports


def _scan_all(request: ScanRequest, examined: Examined, subgroups: bool) -> list[Report]:
    with ExitStack() as stack:
        if request.store is None:
            keepers = {name: Keeper(inputs) for name, (_, inputs) in examined.items()}
        else:
            # Imported here, so that a scan without a store does not wait for Zarr to load.
            from edcap_dist.scanning.resume import store_keepers

            opened = store_keepers(request.store, examined, request.options, subgroups, request.dry_run)
            keepers = stack.enter_context(opened)
        if request.cluster and request.dry_run:
            say("A dry run does not start Ray, so its plan and time are those of this process.")
        backend = stack.enter_context(Backend(None if request.dry_run else request.cluster))
        return [_scan(request, name, examined[name][0], keeper, backend) for name, keeper in keepers.items()]


def _scan(
    request: ScanRequest, name: str, prepared: PreparedModel, keeper: Keeper, backend: Backend
) -> Report:
    observer = ShownScan(name, keeper.path) if request.progress else Observer()
    report = Report(name, drive(prepared, keeper, request.options, backend, observer, request.dry_run))
    if not request.dry_run:
        keeper.conclude(report.columns)
    return report


def _estimate_all(
    request: ScanRequest, examined: Examined, located: np.ndarray | None, several: bool
) -> list[Report]:
    reports: list[Report] = []
    with ExitStack() as stack:
        store = None
        if request.store is not None:
            from edcap_dist.estimation.store import estimate_store

            opened = estimate_store(request.store, examined, request.options, several, request.dry_run)
            store = stack.enter_context(opened)
        backend = stack.enter_context(Backend(request.cluster))
        for name, (prepared, inputs) in examined.items():
            began = time.perf_counter()
            with closing(ShownEstimate(name, request.options.samples, request.progress)) as shown:
                shown.planned(inputs, request.store)
                if request.dry_run:
                    continue
                inputs, result = estimate(prepared, inputs, located, request.options, backend, shown.advanced)
            if store is not None:
                store.keep(name, inputs, result)
            reports.append(EstimateReport(name, inputs, result, time.perf_counter() - began))
    return reports
