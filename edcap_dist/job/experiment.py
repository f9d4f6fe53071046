"""Runs a job: split the rows, train what is not trained yet, and scan every model on one grid."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from edcap_dist import durable
from edcap_dist.audit import Audit
from edcap_dist.cluster.connection import Cluster
from edcap_dist.errors import InputError
from edcap_dist.files.models import check_destination, load_model
from edcap_dist.files.recipes import build_estimator
from edcap_dist.files.tables import Table
from edcap_dist.grid import Grid
from edcap_dist.job.definition import Job
from edcap_dist.job.steps import cluster_from, read_rows, train_into
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.scanning.evidence import data_fingerprint
from edcap_dist.scanning.plan import refuse_the_impossible
from edcap_dist.scanning.store import safe_names


def run_job(job: Job, trust: bool, dry_run: bool) -> list[Report]:
    """Running it again continues: trained models and finished shards are kept."""
    output, cluster = Path(job.output).expanduser().resolve(), cluster_from(job.cluster)
    models = {
        name: load_model(entry.file, trust) for name, entry in job.models.items() if entry.file is not None
    }
    recipes = {
        name: build_estimator(entry.recipe) for name, entry in job.models.items() if entry.recipe is not None
    }
    training, test = _split(read_rows(job.data, job.table, models.values()), job.holdout, job.seed)
    # A wrong grid or a stale model should not wait for hours of training to be found.
    grid = Grid.from_data(training.X, job.scan.cells, step=job.scan.step)
    refuse_the_impossible(grid)
    files = {
        name: output / f"{stem}.safetensors" for name, stem in zip(recipes, safe_names(recipes), strict=True)
    }
    origins = {name: _origin(estimator, training) for name, estimator in recipes.items()}
    models |= {name: _trained(path, origins[name], trust) for name, path in files.items() if path.exists()}
    with ExitStack() as stack:
        for name in [name for name in recipes if name not in models]:
            if dry_run:
                say(f"{name} is not trained yet. It would be, and then scanned on {grid.describe()}.")
                continue
            with durable.writing(output):
                durable.replace(
                    check_destination(files[name], overwrite=False).with_suffix(".origin"), origins[name]
                )
            trainers: Cluster | None = cluster if job.models[name].train_on_cluster else None
            train_into(
                files[name],
                recipes[name],
                training.X,
                training.y,
                trainers and stack.enter_context(trainers),
                False,
            )
            models[name] = recipes[name]
        audit = Audit(
            training, test, None, job.scan, output / "scan.zarr", cluster, progress=True, dry_run=dry_run
        )
        return (
            audit.run({name: models[name] for name in job.models if name in models}, subgroups=True)
            if models
            else []
        )


def _split(table: Table, holdout: float, seed: int) -> tuple[Table, Table | None]:
    if not holdout:
        return table, None
    try:
        parts = train_test_split(
            np.arange(len(table.X)), test_size=holdout, random_state=seed, stratify=table.y
        )
    except ValueError as error:
        raise InputError(
            f"Cannot hold out {holdout:g} of each class: {error} With holdout = 0, none is."
        ) from error
    training, test = (
        replace(table, X=table.X.iloc[rows], y=None if table.y is None else table.y.iloc[rows])
        for rows in map(np.sort, parts)
    )
    return training, test


def _origin(estimator: Any, training: Table) -> bytes:
    """What a model is made from, kept beside it, so that a changed job never takes up an old model."""
    parameters = sorted(
        (key, value) for key, value in estimator.get_params(deep=False).items() if key != "device"
    )
    return f"{estimator.kind} {parameters}\n{data_fingerprint(training.X, training.y)}\n".encode()


def _trained(path: Path, origin: bytes, trust: bool) -> Any:
    kept = path.with_suffix(".origin")
    if not kept.exists() or kept.read_bytes() != origin:
        raise InputError(
            f"{path} was trained from another recipe or other rows. Choose another output, or delete it."
        )
    return load_model(path, trust)
