"""One scan from start to end: plan it, run the shards that are missing, and record each."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import Reducer
from edcap_dist.engines.faults import KernelFault
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.plan import Plan, make_plan
from edcap_dist.scanning.schedule import Schedule
from edcap_dist.scanning.worker import Worker, labelling
from edcap_dist.store.inputs import ScanResult

Result = TypeVar("Result")


class Observer:
    """Is told how a scan goes. This one shows nothing."""

    def planned(self, plan: Plan, notes: tuple[str, ...]) -> None:
        """Before anything is written, and again if a kernel fails."""

    def advanced(self, done: Reducer, share: float) -> None:
        """At the start, and after each shard. The share is of the work, which pruning spreads unevenly."""

    def ended(self) -> None:
        """The scan has finished, failed or been interrupted."""


def drive(
    prepared: PreparedModel,
    keeper: Keeper,
    options: ScanOptions,
    backend: Backend,
    observer: Observer,
    dry_run: bool,
) -> ScanResult:
    try:
        return with_fallback(
            prepared, keeper, lambda prepared: _scan(prepared, keeper, options, backend, observer, dry_run)
        )
    finally:
        observer.ended()


def with_fallback(prepared: PreparedModel, keeper: Keeper, work: Callable[[PreparedModel], Result]) -> Result:
    """Whenever a kernel fails a check, this takes back what it may have done, and starts the work again without it."""
    earlier = {shard.first for shard in keeper.shards}
    while True:
        try:
            return work(prepared)
        except KernelFault as fault:
            prepared = prepared.without(fault)
            # A kernel that fails its first check here may have passed it on another worker of this run.
            earlier = set() if fault.was_trusted else earlier
            keeper.retract([shard for shard in keeper.shards if shard.first not in earlier])
            if (training := keeper.inputs.training) is not None:
                relabelled = replace(training, labels=prepared.label_cells(training.indices))
                keeper.inputs = replace(keeper.inputs, training=relabelled)
            keeper.add_note(fault.note)


def _scan(
    prepared: PreparedModel,
    keeper: Keeper,
    options: ScanOptions,
    backend: Backend,
    observer: Observer,
    dry_run: bool,
) -> ScanResult:
    done = keeper.done
    if done.finished and not keeper.needs_recount and not dry_run:
        keeper.start(keeper.chunk)
        return ScanResult(keeper.inputs, done)
    workload = labelling(prepared, options, prepared.grid.cells)
    with backend.executor(
        replace(workload, warm_up=Worker.measure, stores_labels=keeper.has_labels)
    ) as executor:
        if keeper.needs_recount:
            keeper.recount(executor)
            done = keeper.done
        plan = make_plan(prepared.grid, executor, done, keeper.chunk, keeper.has_labels, options)
        observer.planned(plan, keeper.inputs.notes)
        if dry_run:
            return ScanResult(keeper.inputs, done)
        keeper.start(plan.partition.chunk)
        began, schedule = time.perf_counter(), Schedule(plan, done)
        observer.advanced(done, schedule.share_done)
        with closing(executor.run(schedule.take, keeper.labels)) as results:
            for shard in filter(None, map(schedule.accept, results)):
                keeper.record(shard)
                observer.advanced(done, schedule.share_done)
        return ScanResult(keeper.inputs, done, time.perf_counter() - began, plan.compile_seconds)
