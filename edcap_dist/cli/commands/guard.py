"""`edcap-dist guard` puts gates before a model."""

from argparse import Namespace

from edcap_dist.audit.curve import RECALLS, curve_table, opened
from edcap_dist.audit.request import scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.cli.delivery import Ending
from edcap_dist.cli.flags import options_from
from edcap_dist.cli.inputs import read_both
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ClusterOptions, ScanOptions
from edcap_dist.job.steps import (
    build_guard,
    check_model_file,
    cluster_from,
    open_model,
    output_at,
    train_into,
)
from edcap_dist.report.progress import say

_PARAMETERS = ("recall", "gate", "log_scale", "threshold", "reject_label")


def perform(arguments: Namespace) -> Ending:
    if not arguments.curve and (arguments.test or "cells" in arguments or "step" in arguments):
        raise InputError("--test, --cells and --step are for --curve.")
    model, file = open_model(arguments.model, arguments.trust), output_at(arguments.output)
    guarded = build_guard(
        model, {name: getattr(arguments, name) for name in _PARAMETERS if name in arguments}
    )
    cluster = cluster_from(options_from(arguments, ClusterOptions))
    check_model_file(file, arguments.overwrite)
    rows, test = read_both(arguments, {arguments.model: model})
    size = ScanOptions(cells=getattr(arguments, "cells", None), step=getattr(arguments, "step", None))
    request = scan_request(rows, test, size, cluster=cluster) if arguments.curve else None
    train_into(file, guarded, rows, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}, with gates that accept {guarded.recall:.1%} of rows like these.")
    if request is None:
        return Ending()
    reports = run_scans(request, opened(guarded, {*RECALLS, guarded.recall}), subgroups=True)
    return Ending(curve_table(reports).reset_index().to_string(index=False, float_format="{:.4g}".format))
