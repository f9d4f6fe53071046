"""`edcap-dist scan` labels every cell with each model."""

from argparse import Namespace

from edcap_dist.audit.request import scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.cli.delivery import Delivery, Ending
from edcap_dist.cli.flags import options_from
from edcap_dist.cli.inputs import open_models, read_both
from edcap_dist.core.options import ClusterOptions, ScanOptions
from edcap_dist.job.steps import cluster_from, output_at


def perform(arguments: Namespace) -> Ending:
    options, delivery, models = (
        options_from(arguments, ScanOptions),
        Delivery.of(arguments),
        open_models(arguments),
    )
    table, test = read_both(arguments, models)
    request = scan_request(
        table,
        test,
        options,
        arguments.grid or None,
        store=output_at(arguments.output) if arguments.output else None,
        cluster=cluster_from(options_from(arguments, ClusterOptions)),
        progress=True,
        dry_run=arguments.dry_run,
        gate=delivery.gate,
    )
    reports = run_scans(request, models, subgroups=len(models) > 1)
    return Ending() if arguments.dry_run else delivery.deliver(reports)
