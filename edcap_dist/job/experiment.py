"""Runs a job: split the rows, train what is not trained yet, and scan every model on one grid."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from edcap_dist.audit import Audit, checked_grid
from edcap_dist.cluster.connection import Cluster
from edcap_dist.durable import Location
from edcap_dist.errors import InputError
from edcap_dist.files.tables import Table
from edcap_dist.job.definition import Job, build_recipes
from edcap_dist.job.steps import cluster_from, open_model, output_at, read_rows, train_into
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.scanning.evidence import data_fingerprint
from edcap_dist.scanning.store import safe_names


def run_job(job: Job, trust: bool, dry_run: bool) -> list[Report]:
    """Running it again continues: trained models and finished shards are kept."""
    output, cluster = output_at(job.output), cluster_from(job.cluster)
    models = {
        name: open_model(entry.file, trust) for name, entry in job.models.items() if entry.file is not None
    }
    recipes = build_recipes(job)
    training, test = _split(read_rows(job.data, job.table, models.values()), job.holdout, job.seed)
    # A wrong grid or a stale model should not wait for hours of training to be found.
    grid = checked_grid(training, None, job.scan)
    trainees = {
        name: _Trainee(output, stem, estimator, training)
        for (name, estimator), stem in zip(recipes.items(), safe_names(recipes), strict=True)
    }
    models |= {name: each.load(trust) for name, each in trainees.items() if each.file.exists()}
    with ExitStack() as stack:
        for name in [name for name in recipes if name not in models]:
            if dry_run:
                say(f"{name} is not trained yet. It would be, and then scanned on {grid.describe()}.")
            else:
                trainers = cluster if job.models[name].train_on_cluster else None
                models[name] = trainees[name].train(trainers and stack.enter_context(trainers))
        if not models:
            return []
        store = output / ("estimate" if job.scan.estimate else "scan.zarr")
        audit = Audit(training, test, None, job.scan, store, cluster, progress=True, dry_run=dry_run)
        return audit.run({name: models[name] for name in job.models if name in models}, subgroups=True)


class _Trainee:
    """A model of the job. What it is made from is kept beside it, so that a changed job never takes it up."""

    def __init__(self, output: Location, stem: str, estimator: Any, rows: Table) -> None:
        self.file, self._origin_file = output / f"{stem}.safetensors", output / f"{stem}.origin"
        self._estimator, self._rows = estimator, rows
        parameters = sorted(item for item in estimator.get_params(deep=False).items() if item[0] != "device")
        self._origin = f"{estimator.kind} {parameters}\n{data_fingerprint(rows.X, rows.y)}\n".encode()

    def load(self, trust: bool) -> Any:
        if self._origin_file.read() != self._origin:
            raise InputError(
                f"{self.file} was trained from another recipe or other rows. Choose another output, or delete it."
            )
        return open_model(str(self.file), trust)

    def train(self, cluster: Cluster | None) -> Any:
        keep_origin = partial(self._origin_file.write, self._origin)
        train_into(self.file, self._estimator, self._rows, cluster, before_saving=keep_origin)
        return self._estimator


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
