"""Runs a job: split the rows, train what is not trained yet, scan every model on one grid, and attack them."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from msgspec import structs

from edcap_dist.audit.request import ScanRequest, scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import Table
from edcap_dist.job.attacks import Attacks
from edcap_dist.job.definition import SCAN_TABLE, AttackEntry, Job
from edcap_dist.job.models import JobModels
from edcap_dist.job.rows import outside_rows, split_rows
from edcap_dist.job.steps import cluster_from, output_at, read_rows
from edcap_dist.job.tables import scan_table, write_tables
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.gate import QualityGate, gate_from
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location


@dataclass(frozen=True)
class Results:
    reports: list[Report]  # of each split in turn
    tables: dict[str, pd.DataFrame]  # the scan's and each attack's, with a column for the split
    gate: QualityGate | None = None


def run_job(job: Job, trust: bool, dry_run: bool) -> Results:
    """Running it again continues: trained models, finished shards and finished attacks are kept."""
    output, gate = output_at(job.output), gate_from(job.gate)
    if gate and not job.holdout:
        raise InputError("A gate needs held-out recall, so holdout cannot be 0.")
    models = JobModels(job, trust)
    read = partial(read_rows, options=job.table, models=models.given.values())
    rows = read(job.data, part="train" if job.holdout == "test" else None)
    test = read(job.data, part="test") if job.holdout == "test" else None
    named = dict.fromkeys(entry.data for entry in job.attacks.values() if entry.data)
    outside = {source: outside_rows(source, rows) for source in named}
    if not job.scan.details and not dry_run:
        _delete_what_shows_rows(output)
    with ExitStack() as stack:
        experiment = _Experiment(job, output, models, outside, gate, stack, dry_run)
        splits = [
            experiment.run(split, *split_rows(job, split, rows, test))
            for split in range(1 if dry_run else job.splits)
        ]
    tables = {
        name: pd.concat(
            [each.tables[name].assign(split=split) for split, each in enumerate(splits)], ignore_index=True
        )
        for name in splits[0].tables
    }
    write_tables(output, tables)
    if splits[0].reports and job.scan.details and not dry_run:
        attacks = {name: table for name, table in tables.items() if name != SCAN_TABLE}
        Comparison(splits[0].reports).to_html(output / "report.html", attacks)
        say(f"Wrote {output / 'report.html'}.")
    return Results([report for each in splits for report in each.reports], tables, gate)


def _delete_what_shows_rows(output: Location) -> None:
    """The page and the probes' figures of an earlier run."""
    (output / "report.html").delete()
    for name in (figures := output / "figures").names():
        if name.endswith(".png") and (output / "tables" / f"{name[:-4]}.classes.parquet").exists():
            (figures / name).delete()


@dataclass(frozen=True)
class _Experiment:
    job: Job
    output: Location
    models: JobModels
    outside: dict[str, Table]  # the rows behind each attack's `data`
    gate: QualityGate | None
    stack: ExitStack
    dry_run: bool

    def run(self, split: int, training: Table, test: Table | None) -> Results:
        """The first split lies in the output itself, so that more can be added later."""
        job, folder = self.job, self.output / f"split-{split}" if split else self.output
        if job.splits > 1:
            say(f"Split {split + 1} of {job.splits}")
        # A wrong grid should not wait for hours of training to be found.
        options = structs.replace(job.scan, details=job.scan.details and not split)
        request = (
            scan_request(
                training, test, options, job.grid or None, progress=True, dry_run=self.dry_run, gate=self.gate
            )
            if job.scans
            else None
        )
        models, files = self.models.of_split(split, folder, training, self._connected, self.dry_run)
        if self.dry_run:
            then = f"scanned on {request.grid.describe()}" if request else "attacked"
            for name in [name for name in job.models if name not in models]:
                say(f"{name} is not trained yet. It would be, and then {then}.")
        reports = self._scan(folder, request, models) if models and request else []
        if self.dry_run:
            return Results(reports, {})
        tables = {SCAN_TABLE: scan_table(reports)} if reports else {}
        if job.attacks:
            figures = self.output / "figures" if options.details else None
            rows = {name: self._rows_for(entry, training, test) for name, entry in job.attacks.items()}
            tables |= Attacks(job, folder, figures, models, files, training, self._connected()).run(rows)
        return Results(reports, tables)

    def _scan(self, folder: Location, request: ScanRequest, models: dict[str, Any]) -> list[Report]:
        store = folder / ("estimate" if request.options.estimate else "scan.zarr")
        # A lone scan connects for itself, and not at all if it is finished.
        more_follows = not self.dry_run and (self.job.splits > 1 or self.job.attacks)
        cluster = self._connected() if more_follows else cluster_from(self.job.cluster)
        return run_scans(replace(request, store=store, cluster=cluster), models, subgroups=True)

    def _rows_for(self, attack: AttackEntry, training: Table, test: Table | None) -> Table:
        if attack.data:
            return self.outside[attack.data]
        return test if test and attack.on == "held-out" else training

    def _connected(self) -> Cluster | None:
        """The connection then stays open for the rest of the job."""
        cluster = cluster_from(self.job.cluster)
        return cluster and self.stack.enter_context(cluster)
