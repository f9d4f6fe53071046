"""The models that a job fits."""

from functools import partial
from typing import Any

from sklearn.base import clone

from edcap_dist.cluster.connection import Cluster
from edcap_dist.durable import Location
from edcap_dist.errors import InputError
from edcap_dist.files.tables import Table
from edcap_dist.job.steps import open_model, train_into
from edcap_dist.scanning.evidence import data_fingerprint


class Trainee:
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


def fitted_copy(name: str, estimator: Any, rows: Table) -> Any:
    try:
        return clone(estimator).fit(rows.X if rows.named else rows.X.to_numpy(), rows.y)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot fit {name}: {error}") from error
