"""Scans or estimates each model of a call, with its store, its cluster and its progress."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edcap_dist.audit.examination import Examination
from edcap_dist.audit.recalls import recall_curve
from edcap_dist.audit.request import SAMPLED, ScanRequest, exact_if_quick, on_baseline_grid, on_better_grid
from edcap_dist.core import hardware
from edcap_dist.core.errors import blaming
from edcap_dist.core.grid import Grid
from edcap_dist.estimation.driver import estimate
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.progress import ShownEstimate, ShownScan, say
from edcap_dist.report.report import Report
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.driver import drive
from edcap_dist.scanning.shortcuts import refuse_the_impossible
from edcap_dist.store.base import Store
from edcap_dist.store.changes import is_pair
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location
from edcap_dist.store.results import ScanResult

Examined = Mapping[str, tuple[PreparedModel, ReportInputs]]


def run_scans(request: ScanRequest, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
    """The report on each model. Every model and store is checked before the first cell is scanned."""
    with hardware.asked_for(request.options.device):
        return _reports(request, models, subgroups)


def _reports(request: ScanRequest, models: Mapping[str, Any], subgroups: bool) -> list[Report]:
    curve_of = partial(recall_curve, partial(run_scans, subgroups=False), request)
    examination, examined = Examination(request, curve_of, models.values()), {}
    for name, model in models.items():
        with blaming(name if len(models) > 1 else None):
            prepared, inputs = examination.of(model)
            rescan = _Rescan(partial(_on_grid, request, examination, name, model, prepared.fingerprint))
            inputs = replace(inputs, may_quote_rows=request.options.details, rescan=rescan)
            examined[name] = prepared, inputs
            if request.gate is not None:
                request.gate.baseline_for(name, inputs, alone=len(models) == 1)
        if better := on_better_grid(request, inputs.checks):
            return run_scans(better, models, subgroups)
    return run_examined(request, examination, examined, subgroups)


def run_examined(
    request: ScanRequest, examination: Examination, examined: Examined, subgroups: bool
) -> list[Any]:
    """The report on each model, or the diff of a pair."""
    request = exact_if_quick(request, (prepared for prepared, _ in examined.values()))
    if not request.options.estimate:
        for prepared, _ in examined.values():
            refuse_the_impossible(prepared, request.options)
        examined = {
            name: (prepared, replace(inputs, notes=tuple(note for note in inputs.notes if note != SAMPLED)))
            for name, (prepared, inputs) in examined.items()
        }
    reports = []
    backend = Backend(request.cluster, request.dry_run)
    with _stores(request, examined, subgroups) as stores, backend:
        if request.cluster and request.dry_run and not (request.cluster.workers or request.options.estimate):
            say(
                "A dry run does not start Ray, so its plan is this process's. With --workers, it is for so many."
            )
        for name, (prepared, _) in examined.items():
            if (
                result := _run(request, name, prepared, stores[name], examination.located, backend)
            ) is not None:
                reports.append(report := _report(name, result))
                if not request.dry_run:
                    examination.scanned(result, stores[name].shards, backend)
                    stores[name].conclude(result, report.columns)
    examination.has_returned = True
    return reports


def stored_reports(path: Location, verify: bool) -> tuple[list[Report], bool]:
    """The report on each model of a store, and whether it is a store of several models."""
    from edcap_dist.store.opening import read_store

    results, several = read_store(path, verify)
    return [_report(name, result) for name, result in results.items()], several


@dataclass(frozen=True)
class _Rescan:
    """Scans a report's model on a baseline's grid. A pickle omits the model, and can then not."""

    scan: Callable[[Grid, bool], Report]

    def __call__(self, grid: Grid, exact: bool) -> Report:
        return self.scan(grid, exact)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _on_grid(
    request: ScanRequest,
    examination: Examination,
    name: str,
    model: Any,
    fingerprint: str,
    grid: Grid,
    exact: bool,
) -> Report:
    examination.require_unchanged(model, fingerprint)
    return run_scans(on_baseline_grid(request, grid, exact), {name: model}, subgroups=False)[0]


def _stores(
    request: ScanRequest, examined: Examined, several: bool
) -> AbstractContextManager[Mapping[str, Store]]:
    if request.location is None:
        return nullcontext({name: Store(inputs) for name, (_, inputs) in examined.items()})
    # Imported here, so that a scan without a store does not load the store's libraries.
    from edcap_dist.store.opening import open_stores

    return open_stores(request.location, examined, request.options, several, request.dry_run)


def _run(
    request: ScanRequest,
    name: str,
    prepared: PreparedModel,
    store: Store,
    located: np.ndarray | None,
    backend: Backend,
) -> ScanResult | None:
    """One model's scan or estimate. The dry run of an estimate has no result."""
    options = request.options
    if not options.estimate:
        observer = ShownScan(name, store.path, request.progress)
        return drive(prepared, store, options, backend, observer, request.dry_run)
    with closing(ShownEstimate(name, options.samples, request.progress)) as shown:
        shown.planned(store.inputs, store.path)
        if request.dry_run:
            return None
        return estimate(prepared, store, located, options, backend, shown.advanced)


def _report(name: str, result: ScanResult) -> Any:
    if is_pair(result.inputs.classes):
        return Diff(name, result)
    if result.estimate is None:
        return Report(name, result)
    return EstimateReport(name, result.inputs, result.estimate, result.seconds)
