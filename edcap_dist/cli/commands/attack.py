"""`edcap-dist attack` attacks each model."""

from argparse import Namespace

from edcap_dist.attacks.options import AttackOptions
from edcap_dist.audit.attack import Attack, as_parquet, check_rows_file, joined, joined_rows
from edcap_dist.cli.delivery import Ending, attack_lines
from edcap_dist.cli.flags import options_from
from edcap_dist.cli.inputs import open_models
from edcap_dist.core.options import ClusterOptions, ScanOptions, TableOptions
from edcap_dist.job.steps import cluster_from, open_model, output_at, read_rows
from edcap_dist.report.frames import markdown


def perform(arguments: Namespace) -> Ending:
    options, columns = options_from(arguments, AttackOptions), options_from(arguments, TableOptions)
    file, models = output_at(arguments.output) if arguments.output else None, open_models(arguments)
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
        file.write(as_parquet(joined_rows(outcomes)))
    table = joined(outcomes, options.per_class)
    return Ending(attack_lines(table, options.method) if arguments.json else markdown(table))
