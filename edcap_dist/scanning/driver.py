"""One scan from start to end: plan it, run the shards that are missing, and record each."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

from edcap_dist.box import Box
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.plan import Plan, make_plan
from edcap_dist.scanning.reducer import Reducer
from edcap_dist.scanning.runner import Runner
from edcap_dist.scanning.schedule import Schedule

# Takes whether labels will be stored, too.
OpenRunner = Callable[[Subject, ScanOptions, bool], AbstractContextManager[Runner]]


class Observer:
    """Is told how a scan goes. This one shows nothing."""

    def planned(self, plan: Plan, notes: tuple[str, ...]) -> None:
        """Before anything is written."""

    def advanced(self, done: Reducer, share: float) -> None:
        """At the start, and after each shard. The share is of the work, which pruning spreads unevenly."""

    def ended(self) -> None:
        """The scan has finished, failed or been interrupted."""


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    done: Reducer
    seconds: float | None = None  # that this run's shards took
    compile_seconds: float | None = None
    running: bool = False  # a driver is writing to the store
    damaged: tuple[Box, ...] | None = None  # shards whose labels failed verification; None if not verified


def drive(
    subject: Subject,
    keeper: Keeper,
    options: ScanOptions,
    open_runner: OpenRunner,
    observer: Observer,
    dry_run: bool,
) -> Outcome:
    done = keeper.done
    if done.finished and not keeper.needs_recount and not dry_run:
        keeper.start(keeper.chunk)
        return Outcome(keeper.evidence, done)
    with open_runner(subject, options, keeper.has_labels) as runner:
        if keeper.needs_recount:
            keeper.recount(runner)
        plan = make_plan(subject.grid, runner, done, keeper.chunk, keeper.has_labels, options)
        observer.planned(plan, keeper.evidence.notes)
        if dry_run:
            return Outcome(keeper.evidence, done)
        keeper.start(plan.partition.chunk)
        began, schedule = time.perf_counter(), Schedule(plan, done)
        try:
            observer.advanced(done, schedule.share_done)
            with closing(runner.perform(schedule.take, keeper.labels)) as results:
                for shard in filter(None, map(schedule.accept, results)):
                    keeper.record(shard)
                    observer.advanced(done, schedule.share_done)
        finally:
            observer.ended()
        return Outcome(keeper.evidence, done, time.perf_counter() - began, plan.compile_seconds)
