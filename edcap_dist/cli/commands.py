"""One function for each command."""

import json
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from msgspec import structs

from edcap_dist.api import open_scan
from edcap_dist.attacks.options import AttackOptions
from edcap_dist.audit import Audit
from edcap_dist.cli.flags import options_from
from edcap_dist.errors import InputError
from edcap_dist.options import ClusterOptions, ScanOptions, TableOptions
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.frames import markdown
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
    from edcap_dist.job.steps import cluster_from, output_at, read_rows

    options, columns = options_from(arguments, ScanOptions), options_from(arguments, TableOptions)
    models = _open_models(arguments)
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


def attack(arguments: Namespace) -> Ending:
    from edcap_dist.attacking import Attack, as_parquet, check_rows_file, joined
    from edcap_dist.job.steps import cluster_from, open_model, output_at, read_rows

    options, columns = options_from(arguments, AttackOptions), options_from(arguments, TableOptions)
    file, models = output_at(arguments.output) if arguments.output else None, _open_models(arguments)
    surrogate = open_model(arguments.surrogate, arguments.trust) if arguments.surrogate else None
    if file is not None:
        check_rows_file(file, arguments.overwrite)
    outcomes = Attack(
        table=read_rows(arguments.data, columns, models.values(), arguments.part),
        train=read_rows(arguments.train, columns, models.values()) if arguments.train else None,
        options=options,
        reading=options_from(arguments, ScanOptions),
        cluster=cluster_from(options_from(arguments, ClusterOptions)),
        progress=True,
        keeps_rows=file is not None,
    ).run(models, surrogate)
    if file is not None:
        rows = pd.concat({name: each.kept_rows() for name, each in outcomes.items()}, names=["attack.model"])
        file.write(as_parquet(rows.reset_index("attack.model")))
    table = joined(outcomes, options.per_class)
    return Ending(_json_lines(table) if arguments.json else markdown(table))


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
    from edcap_dist.job.definition import SCAN_TABLE, load_job
    from edcap_dist.job.experiment import run_job

    job = _overridden(load_job(Path(arguments.job), arguments.quick), arguments)
    done = run_job(job, arguments.trust, arguments.dry_run)
    tables = {name: table for name, table in done.tables.items() if name != SCAN_TABLE}
    if arguments.json:
        parts = [
            _render(done.reports, True),
            *(_json_lines(each, attack=name) for name, each in tables.items()),
        ]
    else:
        # The reports of many splits are summed up by the scan's table.
        parts = [_render(done.reports, False)] if job.splits == 1 and done.reports else []
        parts += [f"{name}\n\n{markdown(each)}" for name, each in (tables if parts else done.tables).items()]
    results = "" if arguments.dry_run else ("\n" if arguments.json else "\n\n").join(filter(None, parts))
    return Ending(f"\n{_FENCE}\n{results}\n{_FENCE}" if arguments.fenced else results)


def submit(arguments: Namespace) -> Ending:
    from edcap_dist.job import remote
    from edcap_dist.job.definition import load_job, read_job

    path = Path(arguments.job)
    # The output is a name on the cluster, so this machine's folders and links must not change it.
    job = structs.replace(load_job(path, arguments.quick), output=read_job(path, arguments.quick).output)
    job = _overridden(job, arguments)
    flags = [
        f"--{name.replace('_', '-')}" for name in ("trust", "dry_run", "json") if getattr(arguments, name)
    ]
    running = remote.submit(job, path.parent, arguments.dashboard, [*flags, "--fenced"])
    if not arguments.no_wait:
        return Ending(*remote.follow(running, _FENCE))
    say(f"`ray job logs --follow {running.id}` shows its log, and `ray job stop {running.id}` stops it.")
    return Ending(running.id)


def _overridden(job: "Job", arguments: Namespace) -> "Job":
    if arguments.splits is not None and arguments.splits < 1:
        raise InputError(f"--splits must be at least 1, not {arguments.splits}.")
    resized = "cells" in arguments or "step" in arguments
    return structs.replace(
        job,
        data=arguments.data or job.data,
        splits=arguments.splits or job.splits,
        output=arguments.output or job.output,
        table=options_from(arguments, TableOptions, job.table),
        scan=options_from(
            arguments, ScanOptions, structs.replace(job.scan, cells=None, step=None) if resized else job.scan
        ),
        cluster=options_from(arguments, ClusterOptions, job.cluster),
    )


def _open_models(arguments: Namespace) -> dict[str, Any]:
    from edcap_dist.files.models import model_name
    from edcap_dist.job.steps import open_model

    stems = [model_name(path) for path in arguments.models]
    names = stems if len(set(stems)) == len(stems) else arguments.models
    return {
        name: open_model(path, arguments.trust) for name, path in zip(names, arguments.models, strict=True)
    }


def _json_lines(table: pd.DataFrame, **about: str) -> str:
    """A line for each model."""
    return "\n".join(
        json.dumps(
            about
            | {
                "model": name,
                "results": json.loads(
                    rows.drop(columns="model").to_json(orient="records", double_precision=15)
                ),
            }
        )
        for name, rows in table.groupby("model", sort=False)
    )


def _render(reports: list[Report], as_json: bool) -> str:
    if as_json:
        return "\n".join(json.dumps(each.to_dict(), allow_nan=False) for each in reports)
    return repr(Comparison(reports))
