"""A job's models: opened, trained, fitted or guarded."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from edcap_dist.core.errors import InputError
from edcap_dist.files.tables import Table
from edcap_dist.job.definition import Job, build_recipes
from edcap_dist.job.fitting import FittedCopy
from edcap_dist.job.steps import build_guard, open_model, train_into
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.arrays import safe_names
from edcap_dist.store.inputs import data_fingerprint
from edcap_dist.store.locations import Location


class JobModels:
    def __init__(self, job: Job, trust: bool) -> None:
        """A wrong parameter or file is named here, before any rows are read."""
        build_recipes(job)
        self._job, self._trust, entries = job, trust, job.models.items()
        self._guards = {name: build_guard(None, each.parameters) for name, each in entries if each.guard}
        self.given = {
            name: open_model(source, trust)
            for name, each in entries
            if (source := each.file or each.estimator)
        }

    def of_split(
        self,
        split: int,
        folder: Location,
        rows: Table,
        connected: Callable[[], Cluster | None],
        dry_run: bool,
    ) -> tuple[dict[str, Any], dict[str, Location]]:
        """The models, and the files of those with a recipe. A dry run leaves out what it would have to train."""
        entries, recipes = self._job.models, build_recipes(self._job, split)

        def cluster_for(name: str) -> Cluster | None:
            return connected() if entries[name].train_on_cluster else None

        trainees = {
            name: _Trainee(folder, stem, recipes[name], rows)
            for name, stem in zip(recipes, safe_names(recipes), strict=True)
        }
        # A stale model should not wait for hours of training to be found.
        models = {name: each.load(self._trust) for name, each in trainees.items() if each.file.exists()}
        for name, model in self.given.items():
            if entries[name].estimator:
                copy = FittedCopy(name, model, rows, (self._job.seed + split) % 2**32, folder / "fitted")
                model = copy.get(self._trust, self._job.scan.details, dry_run)
            models[name] = model
        if not dry_run:
            models |= {
                name: each.train(cluster_for(name)) for name, each in trainees.items() if name not in models
            }
            for (name, bare), stem in zip(self._guards.items(), safe_names(self._guards), strict=True):
                guard = replace(
                    bare, estimator=models[str(entries[name].guard)], random_state=bare.random_state + split
                )
                file = folder / f"{stem}.guard.safetensors"
                train_into(file, guard, rows, cluster_for(name), overwrite=True)
                models[name] = guard
        files = {name: each.file for name, each in trainees.items()}
        return {name: models[name] for name in entries if name in models}, files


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
