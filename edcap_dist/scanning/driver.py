"""One scan from start to end: plan it, run the shards that are missing, and record each."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import Reducer
from edcap_dist.engines.faults import KernelFault
from edcap_dist.engines.merging.merger import Merger, SplitPartition
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.outlook import Tracker
from edcap_dist.scanning.plan import Plan, make_plan
from edcap_dist.scanning.schedule import Schedule
from edcap_dist.scanning.shortcuts import merged_cells, refuse_the_impossible
from edcap_dist.scanning.worker import Worker, labelling, merger_of
from edcap_dist.store.base import Store
from edcap_dist.store.results import ScanResult

Result = TypeVar("Result")


class Observer:
    """Receives a scan's progress. This base class shows nothing."""

    def planned(self, plan: Plan, notes: tuple[str, ...]) -> None:
        """Before anything is written, and again if a kernel fails."""

    def advanced(self, done: Reducer, share: float) -> None:
        """At the start, and after each shard. The share is of the work, which pruning spreads unevenly."""

    def ended(self) -> None:
        """The scan has finished, failed or been interrupted."""


def drive(
    prepared: PreparedModel,
    store: Store,
    options: ScanOptions,
    backend: Backend,
    observer: Observer,
    dry_run: bool,
) -> ScanResult:
    """Scan the cells that the store lacks."""
    # Shards may follow the model's splits, and must go on doing so if it ends up as a black box.
    merger = cache(partial(merger_of, prepared))
    try:
        return with_fallback(
            prepared, store, lambda model: _scan(model, merger, store, options, backend, observer, dry_run)
        )
    finally:
        observer.ended()


def with_fallback(prepared: PreparedModel, store: Store, work: Callable[[PreparedModel], Result]) -> Result:
    """Do the work. Whenever a kernel fails a check, retract what it may have done, and start again without it."""
    earlier = {shard.first for shard in store.shards}
    while True:
        try:
            return work(prepared)
        except KernelFault as fault:
            prepared = prepared.without(fault)
            # A kernel that fails its first check here may have passed it on another worker of this run.
            earlier = set() if fault.was_trusted else earlier
            store.retract([shard for shard in store.shards if shard.first not in earlier])
            if (training := store.inputs.training) is not None:
                relabelled = replace(training, labels=prepared.label_cells(training.indices))
                store.inputs = replace(store.inputs, training=relabelled)
            store.add_note(fault.note)


def _scan(
    prepared: PreparedModel,
    merger: Callable[[], Merger | None],
    store: Store,
    options: ScanOptions,
    backend: Backend,
    observer: Observer,
    dry_run: bool,
) -> ScanResult:
    done = store.done
    if done.finished and not store.needs_recheck and not dry_run:
        store.start(store.chunk, store.follows_splits)
        return ScanResult(store.inputs, done)
    refuse_the_impossible(prepared, options)
    merged = merged_cells(prepared, options)
    merges = merged < math.inf
    workload = labelling(prepared, options, min(merged, prepared.grid.cells))
    workload = replace(workload, warm_up=Worker.measure, stores_labels=store.has_labels)
    with backend.executor(workload) as executor:
        if store.needs_recheck:
            # Imported here, so that a scan without a store does not load the store's libraries.
            from edcap_dist.scanning.rechecking import recheck

            recheck(store, executor)
            done = store.done
        plan = make_plan(
            prepared.grid,
            executor,
            store,
            options,
            merger() if merges or store.follows_splits else None,
            merges,
        )
        observer.planned(plan, store.inputs.notes)
        if dry_run:
            return ScanResult(store.inputs, done)
        store.start(plan.partition.chunk, isinstance(plan.partition, SplitPartition))
        began, schedule = time.perf_counter(), Schedule(plan, done)
        # Only a store is ever read before the end.
        is_tracked = store.path is not None and plan.shards > done.shards + 1
        tracker = Tracker(plan, schedule, done, prepared.label_cells) if is_tracked else None
        observer.advanced(done, schedule.share_done)
        with closing(executor.run(schedule.take, store.labels)) as results:
            for shard in filter(None, map(schedule.accept, results)):
                store.outlook = tracker.after(shard) if tracker else None
                store.record(shard)
                observer.advanced(done, schedule.share_done)
        return ScanResult(store.inputs, done, time.perf_counter() - began, plan.compile_seconds)
