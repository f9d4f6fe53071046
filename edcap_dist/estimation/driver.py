"""One estimate from start to end: a count of every cell if the samples allow it, and importance sampling otherwise."""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from threadpoolctl import threadpool_limits

from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.faults import KernelFault
from edcap_dist.estimation.annealing import gate_of
from edcap_dist.estimation.enclosure import enclosure_of
from edcap_dist.estimation.intervals import SizeEstimator, census, precision_of
from edcap_dist.estimation.labelling import KnownCells
from edcap_dist.estimation.plan import Planner
from edcap_dist.estimation.progress import Progress
from edcap_dist.estimation.sampler import Sampler, enclosed_draws
from edcap_dist.estimation.tasks import Tasks
from edcap_dist.graph import members
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.driver import Observer, drive, with_fallback
from edcap_dist.scanning.worker import labelling
from edcap_dist.store.base import Store
from edcap_dist.store.inputs import training_cells
from edcap_dist.store.results import Estimate, ScanResult

# With a precision, the budget may never be needed, so pilots are sized for no more than this.
_MOST_PLANNED_FOR_PRECISION = 1_000_000
# Its first round has so many draws, and each later one multiplies them.
_FIRST_ROUND, _GROWTH = 20_000, 1.4
# A rough estimate starts again, with longer pilots, for a budget so many times as large.
_WORTH_A_NEW_PLAN = 4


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
    progress = _starting_point(store.earlier(Progress), options)

    def sampled(model: PreparedModel) -> Estimate:
        nonlocal progress
        try:
            return _sampled(model, store, located, options, backend, advanced, progress)
        except KernelFault:
            store.keep(
                progress := Progress(progress.seed, progress.planned, progress.favours_common), at_once=True
            )
            raise

    if cells <= options.samples:
        done = drive(prepared, store, options, backend, Observer(), dry_run=False).done
        figures = census(done.counts, store.inputs.training)
        found = Estimate(figures, options.samples, progress.seed, cells, ", ".join(done.engines))
    else:
        found = with_fallback(prepared, store, sampled)
    return ScanResult(store.inputs, store.done, time.perf_counter() - began, estimate=found)


def _starting_point(earlier: Progress | None, options: ScanOptions) -> Progress:
    seed, samples, has_precision = options.random_state, options.samples, options.precision is not None
    planned = min(samples, _MOST_PLANNED_FOR_PRECISION) if has_precision else samples
    if earlier and seed in (None, earlier.seed) and max(earlier.planned, earlier.target) <= samples:
        is_outgrown = samples > earlier.target and planned >= _WORTH_A_NEW_PLAN * earlier.planned
        if not (earlier.is_rough and is_outgrown):
            return earlier
    return Progress(secrets.randbits(32) if seed is None else seed, planned, not has_precision)


def _sampled(
    prepared: PreparedModel,
    store: Store,
    located: np.ndarray | None,
    options: ScanOptions,
    backend: Backend,
    advanced: Callable[[int], None],
    progress: Progress,
) -> Estimate:
    def record(spent: int) -> None:
        progress.spent = max(progress.spent, spent)
        progress.engines |= tasks.engines
        store.keep(progress)
        advanced(spent)

    grid, inputs, classes = prepared.grid, store.inputs, len(store.inputs.classes)
    # Rows without labels give no measures, but still show where the regions are.
    rows = np.empty((0, len(grid.axes)), np.int64) if located is None else located
    no_class, inside = np.full(len(rows), classes), rows.min(axis=1) >= 0
    known = KnownCells(inputs.training or training_cells(prepared, rows, no_class, inside))
    counted, enclosure = [known.count(label) for label in range(classes + 1)], enclosure_of(prepared)
    with ExitStack() as stack:
        executor = stack.enter_context(backend.executor(labelling(prepared, options, options.samples)))
        if prepared.lowered is not None:
            # The workers fill the cores already. A black box's threads are the executor's to set.
            stack.enter_context(threadpool_limits(1, "blas"))
        work = None if prepared.lowered is None else members.work(*prepared.lowered.graph.nodes)
        tasks = Tasks(executor, grid, known, progress.seed, work)
        planner = Planner(tasks, classes, progress, store.needs_recheck, record)
        enclosed = enclosed_draws(enclosure, tasks.shape, progress.planned)
        # Gates with an enclosure have a separate region for each class.
        plan = planner.plan(progress.planned - enclosed, None if enclosure else gate_of(prepared))
        sampler = Sampler(tasks, classes, plan, enclosure, enclosed, progress.tallies)
        progress.target = progress.target or _next_target(planner.spent, 0, options)
        while True:
            sampler.extend(progress.target - planner.spent, lambda: record(planner.spent + sampler.draws))
            figures = SizeEstimator(sampler.sample(), counted, grid.cells).figures(inputs.training)
            reached = precision_of(figures)
            if progress.target >= options.samples or reached <= (options.precision or -1):
                break
            progress.target = _next_target(planner.spent, sampler.draws, options)
    sizes = zip(figures.regions, counted, strict=False)
    progress.is_rough = any(size.rough and (size.effective_hits or cells) for size, cells in sizes)
    record(progress.target)
    if options.precision is not None and reached > options.precision:
        store.add_note(_shortfall(options.precision, reached, options.samples))
    evaluations, engines = planner.evaluations + sampler.evaluations, ", ".join(sorted(progress.engines))
    return Estimate(figures, options.samples, progress.seed, evaluations, engines)


def _next_target(for_plan: int, drawn: int, options: ScanOptions) -> int:
    if options.precision is None:
        return options.samples
    return min(options.samples, for_plan + max(_FIRST_ROUND, math.ceil(_GROWTH * drawn)))


def _shortfall(wanted: float, reached: float, samples: int) -> str:
    opening = f"The {samples:,} samples were spent before the precision of {wanted:g} was reached."
    if math.isinf(reached):
        return f"{opening} Some sizes are still rough."
    return f"{opening} It is {reached:.2g}, and needs about {samples * (reached / wanted) ** 2:.1e} samples."
