"""`edcap-dist submit` runs a job file on a cluster."""

from argparse import Namespace
from pathlib import Path

from msgspec import structs

from edcap_dist.cli.delivery import Ending
from edcap_dist.cli.jobs import FENCE, overridden
from edcap_dist.job import remote
from edcap_dist.job.definition import load_job, read_job
from edcap_dist.report.progress import say


def perform(arguments: Namespace) -> Ending:
    path = Path(arguments.job)
    # The output is a name on the cluster, so this machine's folders and links must not change it.
    job = structs.replace(load_job(path, arguments.quick), output=read_job(path, arguments.quick).output)
    job = overridden(job, arguments)
    flags = [
        f"--{name.replace('_', '-')}" for name in ("trust", "dry_run", "json") if getattr(arguments, name)
    ]
    running = remote.submit(job, path.parent, arguments.dashboard, [*flags, "--fenced"])
    if not arguments.no_wait:
        return Ending(*remote.follow(running, FENCE))
    say(f"`ray job logs --follow {running.id}` shows its log, and `ray job stop {running.id}` stops it.")
    return Ending(running.id)
