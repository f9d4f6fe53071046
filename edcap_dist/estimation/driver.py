"""One estimate from start to end: a count of every cell if the samples allow it, and importance sampling otherwise."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from threadpoolctl import threadpool_limits

from edcap_dist.core.options import ScanOptions
from edcap_dist.estimation.enclosure import enclosure_of
from edcap_dist.estimation.intervals import SizeEstimator, census
from edcap_dist.estimation.labelling import KnownCells
from edcap_dist.estimation.sampler import Sampler
from edcap_dist.graph import members
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.driver import Observer, drive, with_fallback
from edcap_dist.scanning.worker import labelling
from edcap_dist.store.base import Store
from edcap_dist.store.inputs import ReportInputs, training_cells
from edcap_dist.store.results import Estimate, ScanResult


def estimate(
    prepared: PreparedModel,
    store: Store,
    located: np.ndarray | None,
    options: ScanOptions,
    backend: Backend,
    advanced: Callable[[int], None],
) -> ScanResult:
    """Estimate the regions' sizes. `located` has the cell of each row, and `advanced` is told the draws so far."""
    began, cells = time.perf_counter(), prepared.grid.cells
    seed = secrets.randbits(32) if options.random_state is None else options.random_state
    if cells <= options.samples:
        done = drive(prepared, store, options, backend, Observer(), dry_run=False).done
        figures = census(done.counts, store.inputs.training)
        found = Estimate(figures, options.samples, seed, cells, ", ".join(done.engines))
    else:
        found = with_fallback(
            prepared,
            store,
            lambda model: _sampled(model, store.inputs, located, options, backend, advanced, seed),
        )
    return ScanResult(store.inputs, store.done, time.perf_counter() - began, estimate=found)


def _sampled(
    prepared: PreparedModel,
    inputs: ReportInputs,
    located: np.ndarray | None,
    options: ScanOptions,
    backend: Backend,
    advanced: Callable[[int], None],
    seed: int,
) -> Estimate:
    grid, classes = prepared.grid, len(inputs.classes)
    # Rows without labels give no measures, but still show where the regions are.
    rows = np.empty((0, len(grid.axes)), np.int64) if located is None else located
    no_class, inside = np.full(len(rows), classes), rows.min(axis=1) >= 0
    known = KnownCells(inputs.training or training_cells(prepared, rows, no_class, inside))
    with ExitStack() as stack:
        executor = stack.enter_context(backend.executor(labelling(prepared, options, options.samples)))
        if prepared.lowered is not None:
            # The workers fill the cores already. A black box's threads are the executor's to set.
            stack.enter_context(threadpool_limits(1, "blas"))
        work = None if prepared.lowered is None else members.work(*prepared.lowered.graph.nodes)
        sampler = Sampler(executor, grid, classes, known, seed, advanced, work)
        sample = sampler.sample(options.samples, enclosure_of(prepared))
    counted = [known.count(label) for label in range(classes + 1)]
    figures = SizeEstimator(sample, counted, grid.cells).figures(inputs.training)
    return Estimate(figures, options.samples, seed, sampler.evaluations, ", ".join(sorted(sampler.engines)))
