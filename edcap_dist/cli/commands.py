"""One function for each command. Each returns the reports to print, if it has any."""

import json
from argparse import Namespace
from pathlib import Path

from msgspec import structs

from edcap_dist.api import open_scan
from edcap_dist.audit import Audit
from edcap_dist.cli.flags import options_from
from edcap_dist.durable import store_path
from edcap_dist.files.images import is_image_source, load_images
from edcap_dist.options import ClusterOptions, ScanOptions, TableOptions
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report


def scan(arguments: Namespace) -> list[Report]:
    from edcap_dist.files.models import load_model
    from edcap_dist.job.steps import cluster_from, read_rows

    options, columns = options_from(arguments, ScanOptions), options_from(arguments, TableOptions)
    stems = [Path(path).stem for path in arguments.models]
    names = stems if len(set(stems)) == len(stems) else arguments.models
    models = {
        name: load_model(path, arguments.trust) for name, path in zip(names, arguments.models, strict=True)
    }
    audit = Audit(
        table=read_rows(arguments.data, columns, models.values()),
        test=read_rows(arguments.test, columns, models.values()) if arguments.test else None,
        grid=None,
        options=options,
        store=store_path(arguments.output) if arguments.output else None,
        cluster=cluster_from(options_from(arguments, ClusterOptions)),
        progress=True,
        dry_run=arguments.dry_run,
    )
    return audit.run(models, subgroups=len(models) > 1)


def train(arguments: Namespace) -> None:
    from edcap_dist.files.models import check_destination
    from edcap_dist.files.recipes import build_estimator
    from edcap_dist.job.steps import cluster_from, read_rows, train_into

    estimator, cluster = (
        build_estimator(arguments.recipe),
        cluster_from(options_from(arguments, ClusterOptions)),
    )
    path = check_destination(arguments.output, arguments.overwrite)
    if is_image_source(arguments.data):
        images, labels = load_images(arguments.data)
        say(f"Read {len(images):,} images of {' x '.join(map(str, images.shape[1:]))}.")
        train_into(path, estimator, images, labels, cluster, arguments.overwrite)
    else:
        table = read_rows(arguments.data, options_from(arguments, TableOptions))
        train_into(path, estimator, table.X, table.y, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}.")


def report(arguments: Namespace) -> list[Report]:
    stored = open_scan(arguments.store)
    return [stored] if isinstance(stored, Report) else list(stored.values())


def run(arguments: Namespace) -> list[Report]:
    from edcap_dist.job.definition import load_job
    from edcap_dist.job.experiment import run_job

    job = load_job(Path(arguments.job))
    resized = "cells" in arguments or "step" in arguments
    job = structs.replace(
        job,
        data=arguments.data or job.data,
        output=arguments.output or job.output,
        table=options_from(arguments, TableOptions, job.table),
        scan=options_from(
            arguments, ScanOptions, structs.replace(job.scan, cells=None, step=None) if resized else job.scan
        ),
        cluster=options_from(arguments, ClusterOptions, job.cluster),
    )
    return run_job(job, arguments.trust, arguments.dry_run)


def render(reports: list[Report], as_json: bool) -> str:
    if as_json:
        return "\n".join(json.dumps(each.to_dict(), allow_nan=False) for each in reports)
    return repr(Comparison(reports))
