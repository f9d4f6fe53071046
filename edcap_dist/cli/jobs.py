"""What `run` and `submit` share."""

from argparse import Namespace

from msgspec import structs

from edcap_dist.cli.flags import options_from
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ClusterOptions, GateOptions, ScanOptions, TableOptions
from edcap_dist.job.definition import Job

# Around the results of a submitted job, whose log has both streams.
FENCE = "-------- results --------"


def overridden(job: Job, arguments: Namespace) -> Job:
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
