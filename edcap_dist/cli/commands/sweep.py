"""`edcap-dist sweep` scans on grids of several sizes."""

from argparse import Namespace

from edcap_dist.audit.sweep import run_sweep
from edcap_dist.cli.delivery import Ending
from edcap_dist.cli.flags import options_from
from edcap_dist.cli.inputs import open_models, read_both
from edcap_dist.core.options import ClusterOptions, ScanOptions
from edcap_dist.core.values import json_lines
from edcap_dist.job.steps import cluster_from
from edcap_dist.report.progress import say


def perform(arguments: Namespace) -> Ending:
    options, models = options_from(arguments, ScanOptions), open_models(arguments)
    cluster = cluster_from(options_from(arguments, ClusterOptions))
    swept = run_sweep(models, *read_both(arguments, models), options, arguments.steps, cluster, progress=True)
    if arguments.json:
        say(swept.conclusion)
        return Ending(json_lines(line for each in swept.values() for line in each.to_dicts()))
    return Ending(repr(swept))
