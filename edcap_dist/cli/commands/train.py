"""`edcap-dist train` fits a classifier into a file."""

from argparse import Namespace

from edcap_dist.cli.delivery import Ending
from edcap_dist.cli.flags import options_from
from edcap_dist.core.options import ClusterOptions, TableOptions
from edcap_dist.files.recipes import build_estimator
from edcap_dist.job.steps import check_model_file, cluster_from, output_at, read_rows, train_into
from edcap_dist.report.progress import say


def perform(arguments: Namespace) -> Ending:
    estimator, file = build_estimator(arguments.recipe), output_at(arguments.output)
    cluster = cluster_from(options_from(arguments, ClusterOptions))
    check_model_file(file, arguments.overwrite)
    rows = read_rows(arguments.data, options_from(arguments, TableOptions))
    train_into(file, estimator, rows, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}.")
    return Ending()
