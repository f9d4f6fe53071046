"""The commands that take a job file: `run` runs it here, and `submit` on a cluster."""

from argparse import Namespace
from pathlib import Path

from msgspec import structs

from edcap_dist.cli.parser import options_from
from edcap_dist.cli.results import CHECK_FAILED, CommandResult, attack_lines, decisions_on, gated
from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.core.options import ClusterOptions, GateOptions, ScanOptions, TableOptions
from edcap_dist.core.values import json_lines
from edcap_dist.job.definition import SCAN_TABLE, Job, load_job, read_job
from edcap_dist.job.results import Copy
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.formatting import markdown
from edcap_dist.report.progress import say

# Around the results of a submitted job, whose log has both streams.
_FENCE = "-------- results --------"


def run(arguments: Namespace) -> CommandResult:
    from edcap_dist.job.experiment import run_job

    job = _overridden(load_job(Path(arguments.job), arguments.quick), arguments)
    done = run_job(job, arguments.trust, arguments.dry_run, Path(arguments.job).parent)
    reports = done.reports
    tables = {name: table for name, table in done.tables.items() if name != SCAN_TABLE}
    if arguments.json:
        # Only the models of one split can be ranked.
        records = Comparison(reports).to_dicts() if job.splits == 1 else [each.to_dict() for each in reports]
        parts = [json_lines(records), *(attack_lines(each, name) for name, each in tables.items())]
    else:
        # The reports of many splits are summed up by the scan's table.
        parts = [repr(Comparison(reports))] if job.splits == 1 and reports else []
        parts += [f"{name}\n\n{markdown(each)}" for name, each in (tables if parts else done.tables).items()]
    parts += [json_lines([each.to_dict()]) if arguments.json else repr(each) for _, each in done.diffs]
    decisions = [done.gate.decide(reports)] if done.gate and not arguments.dry_run else []
    decisions += [each for name, diff in done.diffs for each in decisions_on(diff, job.diffs[name])]
    results = "" if arguments.dry_run else ("\n" if arguments.json else "\n\n").join(filter(None, parts))
    results, code = gated(results, decisions, arguments.json)
    return CommandResult(f"\n{_FENCE}\n{results}\n{_FENCE}" if arguments.fenced else results, code)


def submit(arguments: Namespace) -> CommandResult:
    from edcap_dist.job import remote

    path = Path(arguments.job)
    job = _overridden(load_job(path, arguments.quick), arguments)
    written, copy = arguments.output or read_job(path, arguments.quick).output, None
    if remote.is_on_cluster(written):
        # This machine's folders and links must not change it.
        job = structs.replace(job, output=written)
    else:
        copy = Copy(job.output)
    switches = {"--trust": arguments.trust, "--dry-run": arguments.dry_run, "--json": arguments.json}
    flags = [flag for flag, is_on in switches.items() if is_on]
    running = remote.submit(job, path, arguments.dashboard, [*flags, "--fenced"], copy)
    if arguments.no_wait:
        say(
            f"`edcap-dist status {running.id}` shows how far it has got; `stop` and `fetch` take that id too."
        )
        return CommandResult(running.id)
    printed, code = remote.follow(running, _FENCE)
    if copy is not None and code in (0, CHECK_FAILED) and not arguments.dry_run:
        try:
            say(copy.save(running.output, remote.results_of(running)))
        except EdcapError as error:
            say(printed)
            raise RunError(
                f"The job has ended, but `edcap-dist fetch {running.id}` is still to do. {error}"
            ) from error
    return CommandResult(printed, code)


def _overridden(job: Job, arguments: Namespace) -> Job:
    if arguments.splits is not None and arguments.splits < 1:
        raise InputError(f"--splits must be at least 1, not {arguments.splits}.")
    resized = "cells" in arguments or "step" in arguments or arguments.grid
    scan = structs.replace(job.scan, cells=None, step=None) if resized else job.scan
    return structs.replace(
        job,
        data=arguments.data or job.data,
        grid=arguments.grid if resized else job.grid,
        outliers=arguments.outliers or job.outliers,
        gate=options_from(arguments, GateOptions, job.gate),
        splits=arguments.splits or job.splits,
        output=arguments.output or job.output,
        table=options_from(arguments, TableOptions, job.table),
        scan=options_from(arguments, ScanOptions, scan),
        cluster=options_from(arguments, ClusterOptions, job.cluster),
    )
