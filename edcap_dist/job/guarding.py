"""Putting gates before a model, for the command and for jobs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edcap_dist.classifiers.guard import Guard
from edcap_dist.classifiers.parameters import check_parameters
from edcap_dist.cluster.connection import Cluster
from edcap_dist.durable import Location
from edcap_dist.errors import InputError
from edcap_dist.files.image_table import ImageTable
from edcap_dist.files.tables import Table
from edcap_dist.job.steps import train_into


def build_guard(model: Any, parameters: Mapping[str, Any]) -> Guard:
    """An unfitted Guard, or an error that names the wrong parameter."""
    if "estimator" in parameters:
        raise InputError("estimator is no parameter here: `guard` names the model.")
    check_parameters(Guard, parameters)
    guard = Guard(model, **parameters)
    guard.check_parameters()
    return guard


def guard_into(file: Location, guard: Guard, rows: Table, cluster: Cluster | None, overwrite: bool) -> Guard:
    """Fits and saves it."""
    if not rows.named and not isinstance(rows, ImageTable):
        # Made-up names would clash with those that the model was fitted with.
        rows = replace(rows, X=rows.X.set_axis(range(rows.X.shape[1]), axis=1))
    train_into(file, guard, rows, cluster, overwrite)
    return guard
