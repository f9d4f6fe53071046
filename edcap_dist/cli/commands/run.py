"""`edcap-dist run` runs a job file here."""

from argparse import Namespace
from pathlib import Path

from edcap_dist.cli.delivery import Ending, attack_lines, gated, rendered
from edcap_dist.cli.jobs import FENCE, overridden
from edcap_dist.core.values import json_lines
from edcap_dist.job.definition import SCAN_TABLE, load_job
from edcap_dist.job.experiment import run_job
from edcap_dist.report.frames import markdown


def perform(arguments: Namespace) -> Ending:
    job = overridden(load_job(Path(arguments.job), arguments.quick), arguments)
    done = run_job(job, arguments.trust, arguments.dry_run)
    tables = {name: table for name, table in done.tables.items() if name != SCAN_TABLE}
    if arguments.json:
        # Only the models of one split can be ranked.
        scans = (
            rendered(done.reports, True)
            if job.splits == 1
            else json_lines(each.to_dict() for each in done.reports)
        )
        parts = [scans, *(attack_lines(each, name) for name, each in tables.items())]
    else:
        # The reports of many splits are summed up by the scan's table.
        parts = [rendered(done.reports, False)] if job.splits == 1 and done.reports else []
        parts += [f"{name}\n\n{markdown(each)}" for name, each in (tables if parts else done.tables).items()]
    results = "" if arguments.dry_run else ("\n" if arguments.json else "\n\n").join(filter(None, parts))
    results, code = gated(results, None if arguments.dry_run else done.gate, done.reports, arguments.json)
    return Ending(f"\n{FENCE}\n{results}\n{FENCE}" if arguments.fenced else results, code)
