"""One function for each command."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from msgspec import structs

from edcap_dist.api import open_scan, save_grid
from edcap_dist.attacks.options import AttackOptions
from edcap_dist.audit.layout import advice_for, grid_over, layout_of
from edcap_dist.audit.run import Audit
from edcap_dist.audit.sweeping import run_sweep
from edcap_dist.cli.delivery import CHECK_FAILED, Delivery, Ending, attack_lines, gated, rendered
from edcap_dist.cli.flags import options_from
from edcap_dist.cli.guarding import guard as guard
from edcap_dist.errors import InputError
from edcap_dist.files.grid_file import load_grid
from edcap_dist.files.tables import Table
from edcap_dist.options import ClusterOptions, GateOptions, ScanOptions, TableOptions
from edcap_dist.report.frames import markdown
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report

if TYPE_CHECKING:
    from edcap_dist.job.definition import Job

_FENCE = "-------- results --------"


def scan(arguments: Namespace) -> Ending:
    from edcap_dist.job.steps import cluster_from, output_at

    options, delivery, models = (
        options_from(arguments, ScanOptions),
        Delivery.of(arguments),
        _open_models(arguments),
    )
    table, test = _rows(arguments, models)
    audit = Audit(
        table=table,
        test=test,
        layout=layout_of(table, load_grid(arguments.grid) if arguments.grid else None, options),
        store=output_at(arguments.output) if arguments.output else None,
        cluster=cluster_from(options_from(arguments, ClusterOptions)),
        progress=True,
        dry_run=arguments.dry_run,
        gate=delivery.gate,
    )
    reports = audit.run(models, subgroups=len(models) > 1)
    return Ending() if arguments.dry_run else delivery.deliver(reports)


def sweep(arguments: Namespace) -> Ending:
    from edcap_dist.job.steps import cluster_from

    options, models = options_from(arguments, ScanOptions), _open_models(arguments)
    cluster = cluster_from(options_from(arguments, ClusterOptions))
    swept = run_sweep(models, *_rows(arguments, models), options, arguments.steps, cluster, progress=True)
    if arguments.json:
        say(swept.conclusion)
        return Ending(rendered([report for each in swept.values() for report in each.values()], as_json=True))
    return Ending(repr(swept))


def grid(arguments: Namespace) -> Ending:
    from edcap_dist.job.steps import read_rows

    options, table = (
        options_from(arguments, ScanOptions),
        read_rows(arguments.data, options_from(arguments, TableOptions)),
    )
    if options.cells is None and options.step is None:
        advice = advice_for(table)
        chosen, reasons = advice.grid, f"{advice!r}\n\n{markdown(advice.table.reset_index())}\n\n"
    else:
        chosen, reasons = grid_over(table, options.cells, options.step), ""
    if arguments.output:
        save_grid(chosen, arguments.output)
        say(f"Saved {arguments.output}.")
    return Ending(reasons + chosen.describe())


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
    return Ending(attack_lines(table, options.method) if arguments.json else markdown(table))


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
    delivery, stored = Delivery.of(arguments), open_scan(arguments.store, verify=arguments.verify)
    reports = [stored] if isinstance(stored, Report) else list(stored.values())
    results, code = delivery.deliver(reports)
    return Ending(results, CHECK_FAILED if any(each.damaged_shards for each in reports) else code)


def run(arguments: Namespace) -> Ending:
    from edcap_dist.job.definition import SCAN_TABLE, load_job
    from edcap_dist.job.experiment import run_job

    job = _overridden(load_job(Path(arguments.job), arguments.quick), arguments)
    done = run_job(job, arguments.trust, arguments.dry_run)
    tables = {name: table for name, table in done.tables.items() if name != SCAN_TABLE}
    if arguments.json:
        parts = [
            rendered(done.reports, True),
            *(attack_lines(each, name) for name, each in tables.items()),
        ]
    else:
        # The reports of many splits are summed up by the scan's table.
        parts = [rendered(done.reports, False)] if job.splits == 1 and done.reports else []
        parts += [f"{name}\n\n{markdown(each)}" for name, each in (tables if parts else done.tables).items()]
    results = "" if arguments.dry_run else ("\n" if arguments.json else "\n\n").join(filter(None, parts))
    results, code = gated(results, None if arguments.dry_run else done.gate, done.reports, arguments.json)
    return Ending(f"\n{_FENCE}\n{results}\n{_FENCE}" if arguments.fenced else results, code)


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
    resized = "cells" in arguments or "step" in arguments or arguments.grid
    return structs.replace(
        job,
        data=arguments.data or job.data,
        grid=arguments.grid if resized else job.grid,
        gate=options_from(arguments, GateOptions, job.gate),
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


def _rows(arguments: Namespace, models: dict[str, Any]) -> tuple[Table, Table | None]:
    """The training rows and the held-out ones."""
    from edcap_dist.job.steps import read_rows

    read = partial(read_rows, options=options_from(arguments, TableOptions), models=models.values())
    return read(arguments.data), read(arguments.test) if arguments.test else None
