"""The plan and the progress of long work, on standard error."""

import math
import sys
import time
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from edcap_dist.core.shards import Reducer
from edcap_dist.report.formatting import literal
from edcap_dist.runtime.cluster import metrics, shipping
from edcap_dist.scanning.driver import Observer
from edcap_dist.scanning.plan import Plan
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location, lease

# How `status` finds a meter's line in a job's log.
PROGRESS_LINE = r"^\S.*: \d+%(?:,.*)?$"
_SECONDS_BETWEEN_LINES = 5


def say(message: str) -> None:
    print("\n".join(map(literal, message.split("\n"))), file=sys.stderr, flush=True)


class Meter:
    """A bar with rate and time left on a terminal; elsewhere, a plain line every few seconds.

    Ray's metrics and `status` get the figures even if it is not `visible`.
    """

    def __init__(self, name: str, unit: str, visible: bool = True) -> None:
        self._name, self._unit, self._visible = literal(name), unit, visible
        self._first: tuple[float, int] | None = None
        self._last_line, self._said_done = 0.0, False
        self._bar: Progress | None = None

    def update(self, done: int, total: int, detail: str = "") -> None:
        now = time.perf_counter()
        if self._first is None:
            self._first, self._last_line = (now, done), -math.inf if shipping.is_submitted() else now
            self._open_bar(total)
        status = f"{100 * done // max(1, total)}%{detail}"
        gauge = partial(metrics.gauge, work=self._name, unit=self._unit)
        gauge("edcap_progress", done / max(1, total))
        if done > self._first[1]:
            seconds = now - self._first[0]
            rate = (done - self._first[1]) / seconds
            left = f"{duration((total - done) / rate)} left" if done < total else f"took {duration(seconds)}"
            status += f", {amount(rate)} {self._unit}/s, {left}"
            gauge("edcap_rate", rate)
            gauge("edcap_seconds_left", (total - done) / rate)
        if workers := metrics.workers():
            status += f", on {workers:,} worker{'s' * (workers > 1)}"
        lease.announce(f"{self._name}: {status}")
        if not self._visible:
            return
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, status=status)
        elif not self._said_done if done == total else now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, self._said_done = now, done == total
            say(f"{self._name}: {status}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _open_bar(self, total: int) -> None:
        if self._visible and sys.stderr.isatty():
            name = TextColumn("{task.description}", markup=False)
            columns = name, BarColumn(24), TextColumn("{task.fields[status]}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            self._bar.add_task(self._name, total=total, status="")
            self._bar.start()


class ShownScan(Observer):
    """Shows a scan's plan and progress, if it is `visible`."""

    def __init__(self, name: str, store: Location | None, visible: bool) -> None:
        self._name, self._store, self._visible = name, store, visible
        self._meter = Meter(name, "cells", visible)
        self._done: Reducer | None = None

    def planned(self, plan: Plan, notes: tuple[str, ...]) -> None:
        self._meter.close()
        self._plan, self._meter = plan, Meter(self._name, "cells", self._visible)
        if not self._visible:
            return
        finished = f", {plan.finished_shards:,} already finished" if plan.finished_shards else ""
        compiled = f", built in {duration(plan.compile_seconds)}" if plan.compile_seconds else ""
        size, seconds = (
            plan.label_bytes,
            plan.capacity.seconds(plan.seconds, plan.shards - plan.finished_shards),
        )
        labels = f"{amount(size)}B of labels before compression" if size else "counts alone"
        lines = {
            "cells": plan.grid.describe(),
            "shards": f"{plan.shards:,}{finished}",
            "engine": plan.engine + compiled,
            "workers": plan.capacity.description,
            "disk": f"{labels}, in {self._store}" if self._store else "nothing is stored",
            "time": f"about {duration(seconds)}",
        }
        if workers := plan.capacity.forecast_workers:
            hours = max(0.01, workers * seconds / 3600)
            lines["time"] += f", which is {hours:,.{0 if hours >= 10 else 2}f} worker-hours"
        _say_plan(self._name, lines, notes)

    def advanced(self, done: Reducer, share: float) -> None:
        self._done, cells = done, self._plan.grid.cells
        worth = cells if done.finished else min(int(share * cells), cells - 1)
        shards = max(done.shards, self._plan.shards)
        self._meter.update(worth, cells, f", {done.shards:,} of {shards:,} shards")

    def ended(self) -> None:
        self._meter.close()
        if self._visible and self._done is not None and not self._done.finished:
            stopped = f"Stopped at {self._done.shards:,} of {self._plan.shards:,} shards."
            if self._store:
                say(f"{stopped} Run the same command to continue.")
            else:
                say(f"{stopped} With a store (-o), a scan can continue.")


class ShownEstimate:
    """Shows an estimate's plan and progress, if it is `visible`."""

    def __init__(self, name: str, samples: int, visible: bool) -> None:
        self._name, self._samples, self._visible = name, samples, visible
        self._meter = Meter(name, "samples", visible)

    def planned(self, inputs: ReportInputs, store: Location | None) -> None:
        lines = {
            "cells": inputs.grid.describe(),
            "method": f"an estimate from at most {self._samples:,} of them",
            "disk": f"the results and the progress, in {store}" if store else "nothing is stored",
        }
        if self._visible:
            _say_plan(self._name, lines, inputs.notes)

    def advanced(self, draws: int) -> None:
        self._meter.update(draws, self._samples)

    def close(self) -> None:
        self._meter.close()


def _say_plan(name: str, lines: dict[str, str], notes: tuple[str, ...]) -> None:
    pairs = [*lines.items(), *(("note", note) for note in notes)]
    say("\n".join([f"Plan for {literal(name)}", *(f"  {key:8}{literal(value)}" for key, value in pairs)]))


def amount(number: float) -> str:
    if number >= 1e18:
        return f"{number:.3g}"
    power = (len(f"{number:.0f}") - 1) // 3
    return f"{number / 1000**power:.4g}{' kMGTP'[power].strip()}" if number >= 1 else f"{number:.2g}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            decimals = 0 if seconds >= 10 * length else 1
            return f"{seconds / length:.{decimals}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{max(seconds, 0.01):.2g} s"
