"""Runs a job: split the rows, train what is not trained yet, scan every model on one grid, and attack them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs
from sklearn.model_selection import train_test_split

from edcap_dist.audit.attack import as_parquet, first_rows
from edcap_dist.audit.ignored import needed_columns
from edcap_dist.audit.outliers import with_outliers
from edcap_dist.audit.request import ScanRequest, scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.tables import Table
from edcap_dist.job.attacks import JobAttacks
from edcap_dist.job.definition import SCAN_TABLE, AttackEntry, Job
from edcap_dist.job.diffs import run_diffs
from edcap_dist.job.models import JobModels
from edcap_dist.job.steps import cluster_from, output_at, read_outside_rows, read_rows
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.formatting import markdown
from edcap_dist.report.gate import QualityGate, gate_from
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store import outputs
from edcap_dist.store.locations import Location, lease


@dataclass(frozen=True)
class JobResults:
    """What a job, or one of its splits, has found."""

    reports: list[Report]  # of each split in turn
    tables: dict[str, pd.DataFrame]  # the scan's and each attack's, with a column for the split
    gate: QualityGate | None = None
    diffs: Sequence[tuple[str, Diff]] = ()  # of each split in turn, under their names in the job


def run_job(job: Job, trust: bool, dry_run: bool, folder: Path | None = None) -> JobResults:
    """Runs every split, and writes the tables and the page.

    Running it again continues: trained models, finished shards and finished attacks are kept.
    """
    output, gate = output_at(job.output), gate_from(job.gate)
    if gate and not job.holdout:
        raise InputError("A gate needs held-out recall, so holdout cannot be 0.")
    models = JobModels(job, trust, folder)
    given, stores = models.given.values(), (output / outputs.SCAN, output / outputs.ESTIMATE)
    # Training and attacks keep every column.
    only_scans = not job.attacks and all(entry.file for entry in job.models.values())
    needed = needed_columns(given, job.scan, job.grid or None, stores, gate) if only_scans else None
    read = partial(read_rows, options=job.table, models=given, classes=job.scan.classes, needed=needed)
    rows = read(job.data, part="train" if job.holdout == "test" else None)
    test = read(job.data, part="test") if job.holdout == "test" else None
    named = dict.fromkeys([job.outliers, *(entry.data for entry in job.attacks.values())])
    outside = {source: read_outside_rows(source, rows) for source in named if source}
    if not job.scan.details and not dry_run:
        _delete_what_shows_rows(output)
    with ExitStack() as stack:
        if not dry_run:
            _show_as_running(output, stack)
        experiment = _Experiment(job, output, models, outside, gate, stack, dry_run)
        splits = [
            experiment.run(split, *_split_rows(job, split, rows, test))
            for split in range(1 if dry_run else job.splits)
        ]
    tables = {}
    for name in splits[0].tables:
        parts = [each.tables[name].assign(split=split) for split, each in enumerate(splits)]
        tables[name] = pd.concat(parts, ignore_index=True)
    _write_tables(output, tables)
    if splits[0].reports and job.scan.details and not dry_run:
        attacks = {name: table for name, table in tables.items() if name != SCAN_TABLE}
        for name, table in attacks.items():
            table.attrs["method"] = job.attacks[
                name if name in job.attacks else name.rpartition(".")[0]
            ].method
        Comparison(splits[0].reports).to_html(output / "report.html", attacks)
        say(f"Wrote {output / 'report.html'}.")
    reports = [report for each in splits for report in each.reports]
    return JobResults(reports, tables, gate, [diff for each in splits for diff in each.diffs])


def _show_as_running(output: Location, stack: ExitStack) -> None:
    """For `status` and `stop`. It keeps nobody out, since each step has a lease of its own for that."""
    with suppress(EdcapError):
        if output.make_folder():
            stack.callback(output.delete_if_empty)
        stack.enter_context(lease.held(output / outputs.JOB))


def _delete_what_shows_rows(output: Location) -> None:
    """The page and the probes' figures of an earlier run."""
    (output / "report.html").delete()
    for name in (figures := output / "figures").names():
        if name.endswith(".png") and (output / "tables" / f"{name[:-4]}.classes.parquet").exists():
            (figures / name).delete()


@dataclass(frozen=True)
class _Experiment:
    """What all splits of a job share."""

    job: Job
    output: Location
    models: JobModels
    outside: dict[str, Table]  # the rows behind `outliers` and each attack's `data`
    gate: QualityGate | None
    stack: ExitStack
    dry_run: bool

    def run(self, split: int, training: Table, test: Table | None) -> JobResults:
        """The first split lies in the output itself, so that more can be added later."""
        job, folder = self.job, self.output / f"split-{split}" if split else self.output
        if job.splits > 1:
            say(f"Split {split + 1} of {job.splits}")
        # A wrong grid should not wait for hours of training to be found.
        options = structs.replace(job.scan, details=job.scan.details and not split)
        request = self._request(folder, training, test, options) if job.scans else None
        models, files = self.models.of_split(split, folder, training, self._connected, self.dry_run)
        if self.dry_run:
            then = f"scanned on {request.grid.describe()}" if request else "attacked"
            for name in [name for name in job.models if name not in models]:
                say(f"{name} is not trained yet. It would be, and then {then}.")
        reports = self._scan(request, models) if models and request else []
        diffs = {}
        if request and job.diffs:
            cluster = None if self.dry_run else self._connected()
            diffs = run_diffs(job.diffs, replace(request, cluster=cluster), folder / "diffs", models)
        if self.dry_run:
            return JobResults(reports, {})
        tables = {SCAN_TABLE: _scan_table(reports)} if reports else {}
        if job.attacks:
            figures = self.output / "figures" if options.details else None
            rows = {name: self._rows_for(entry, training, test) for name, entry in job.attacks.items()}
            tables |= JobAttacks(job, folder, figures, models, files, training, self._connected()).run(rows)
        return JobResults(reports, tables, diffs=list(diffs.items()))

    def _request(
        self, folder: Location, training: Table, test: Table | None, options: ScanOptions
    ) -> ScanRequest:
        request = scan_request(
            training,
            test,
            options,
            self.job.grid or None,
            store=folder / outputs.SCAN,
            estimate_store=folder / outputs.ESTIMATE,
            progress=True,
            dry_run=self.dry_run,
            gate=self.gate,
        )
        return with_outliers(request, self.outside.get(self.job.outliers or ""))

    def _scan(self, request: ScanRequest, models: dict[str, Any]) -> list[Report]:
        # A lone scan connects for itself, and not at all if it is finished.
        more_follows = not self.dry_run and (self.job.splits > 1 or self.job.attacks or self.job.diffs)
        cluster = self._connected() if more_follows else cluster_from(self.job.cluster, self.dry_run)
        return run_scans(replace(request, cluster=cluster), models, subgroups=True)

    def _rows_for(self, attack: AttackEntry, training: Table, test: Table | None) -> Table:
        if attack.data:
            return self.outside[attack.data]
        return test if test and attack.on == "held-out" else training

    def _connected(self) -> Cluster | None:
        """The connection then stays open for the rest of the job."""
        cluster = cluster_from(self.job.cluster)
        return cluster and self.stack.enter_context(cluster)


def _split_rows(job: Job, split: int, table: Table, test: Table | None) -> tuple[Table, Table | None]:
    if job.holdout and test is None:
        seed = (job.seed + split) % 2**32
        try:
            parts = train_test_split(
                np.arange(len(table.X)), test_size=job.holdout, random_state=seed, stratify=table.y
            )
        except ValueError as error:
            raise InputError(
                f"Cannot hold out {job.holdout:g} of each class: {error} With holdout = 0, none is."
            ) from error
        table, test = (_taking(table, np.sort(rows)) for rows in parts)
    return _taking(table, first_rows(table, job.training_rows)) if job.training_rows else table, test


def _taking(table: Table, rows: np.ndarray) -> Table:
    return replace(table, X=table.X.iloc[rows], y=None if table.y is None else table.y.iloc[rows])


def _scan_table(reports: Sequence[Report]) -> pd.DataFrame:
    table = Comparison(reports).table
    figures = table.drop(columns=["engine", "exact", "rank", "why_unranked"], errors="ignore")
    return figures.astype(float).reset_index()


def _write_tables(output: Location, tables: Mapping[str, pd.DataFrame]) -> None:
    """Writes each as Parquet and Markdown, with a figure of its curves if it has thresholds."""
    for name, table in tables.items():
        files = {
            output / "tables" / f"{name}.parquet": as_parquet(table),
            output / "tables" / f"{name}.md": f"{markdown(table)}\n".encode(),
        }
        if "threshold" in table and "class" not in table:
            from edcap_dist.job.figures import threshold_curves

            files[output / "figures" / f"{name}.thresholds.png"] = threshold_curves(table)
        for file, content in files.items():
            file.update(content)
