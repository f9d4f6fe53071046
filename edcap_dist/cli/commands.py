"""One function for each command."""

import json
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from edcap_dist.api import open_scan
from edcap_dist.audit import Audit
from edcap_dist.cli.flags import options_from
from edcap_dist.options import ClusterOptions, ScanOptions, TableOptions
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report

if TYPE_CHECKING:
    from edcap_dist.job.definition import Job

CHECK_FAILED = 1
_FENCE = "-------- results --------"


class Ending(NamedTuple):
    results: str = ""  # for standard output
    code: int = 0


def scan(arguments: Namespace) -> Ending:
    from edcap_dist.files.models import model_name
    from edcap_dist.job.steps import cluster_from, open_model, output_at, read_rows

    options, columns = options_from(arguments, ScanOptions), options_from(arguments, TableOptions)
    stems = [model_name(path) for path in arguments.models]
    names = stems if len(set(stems)) == len(stems) else arguments.models
    models = {
        name: open_model(path, arguments.trust) for name, path in zip(names, arguments.models, strict=True)
    }
    audit = Audit(
        table=read_rows(arguments.data, columns, models.values()),
        test=read_rows(arguments.test, columns, models.values()) if arguments.test else None,
        grid=None,
        options=options,
        store=output_at(arguments.output) if arguments.output else None,
        cluster=cluster_from(options_from(arguments, ClusterOptions)),
        progress=True,
        dry_run=arguments.dry_run,
    )
    reports = audit.run(models, subgroups=len(models) > 1)
    return Ending("" if arguments.dry_run else _render(reports, arguments.json))


def train(arguments: Namespace) -> Ending:
    from edcap_dist.files.recipes import build_estimator
    from edcap_dist.job.steps import check_model_file, cluster_from, output_at, read_rows, train_into

    estimator, file = build_estimator(arguments.recipe), output_at(arguments.output)
    cluster = cluster_from(options_from(arguments, ClusterOptions))
    check_model_file(file, arguments.overwrite)
    rows = read_rows(arguments.data, options_from(arguments, TableOptions))
    train_into(file, estimator, rows, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}.")
    return Ending()


def report(arguments: Namespace) -> Ending:
    stored = open_scan(arguments.store, verify=arguments.verify)
    reports = [stored] if isinstance(stored, Report) else list(stored.values())
    damaged = any(each.damaged_shards for each in reports)
    return Ending(_render(reports, arguments.json), CHECK_FAILED if damaged else 0)


def run(arguments: Namespace) -> Ending:
    from edcap_dist.job.definition import load_job
    from edcap_dist.job.experiment import run_job

    reports = run_job(
        _overridden(load_job(Path(arguments.job)), arguments), arguments.trust, arguments.dry_run
    )
    results = "" if arguments.dry_run else _render(reports, arguments.json)
    return Ending(f"\n{_FENCE}\n{results}\n{_FENCE}" if arguments.fenced else results)


def submit(arguments: Namespace) -> Ending:
    from edcap_dist.job import remote
    from edcap_dist.job.definition import load_job, read_job

    path = Path(arguments.job)
    # The output is a name on the cluster, so this machine's folders and links must not change it.
    job = _overridden(structs.replace(load_job(path), output=read_job(path).output), arguments)
    flags = [
        f"--{name.replace('_', '-')}" for name in ("trust", "dry_run", "json") if getattr(arguments, name)
    ]
    running = remote.submit(job, path.parent, arguments.dashboard, [*flags, "--fenced"])
    if not arguments.no_wait:
        return Ending(*remote.follow(running, _FENCE))
    say(f"`ray job logs --follow {running.id}` shows its log, and `ray job stop {running.id}` stops it.")
    return Ending(running.id)


def _overridden(job: "Job", arguments: Namespace) -> "Job":
    resized = "cells" in arguments or "step" in arguments
    return structs.replace(
        job,
        data=arguments.data or job.data,
        output=arguments.output or job.output,
        table=options_from(arguments, TableOptions, job.table),
        scan=options_from(
            arguments, ScanOptions, structs.replace(job.scan, cells=None, step=None) if resized else job.scan
        ),
        cluster=options_from(arguments, ClusterOptions, job.cluster),
    )


def _render(reports: list[Report], as_json: bool) -> str:
    if as_json:
        return "\n".join(json.dumps(each.to_dict(), allow_nan=False) for each in reports)
    return repr(Comparison(reports))
