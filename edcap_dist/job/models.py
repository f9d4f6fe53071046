"""A job's models: opened, trained, fitted or guarded."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sklearn.base import clone

from edcap_dist.core.errors import InputError
from edcap_dist.files import embedded
from edcap_dist.files.tables import Table
from edcap_dist.job.definition import Job, build_recipes
from edcap_dist.job.steps import build_guard, open_model, open_with_network, train_into
from edcap_dist.lowering.calling.state import State
from edcap_dist.report.progress import say
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.arrays import safe_names
from edcap_dist.store.inputs import data_fingerprint
from edcap_dist.store.locations import Location

# Loading a pickle can run any code, so it needs --trust unless its hash shows that this user's job wrote it.
_OWN_PICKLES = "~/.cache/edcap-dist/fitted"


class JobModels:
    """The models of a job, for each of its splits."""

    def __init__(self, job: Job, trust: bool, folder: Path | None) -> None:
        """A wrong parameter or file is named here, before any rows are read. The folder is the job file's."""
        build_recipes(job)
        self._job, self._trust, entries = job, trust, job.models.items()
        self._guards = {name: build_guard(None, each.parameters) for name, each in entries if each.guard}
        sources = {name: each.file or each.estimator for name, each in entries}
        self.given = {name: open_model(source, trust, folder) for name, source in sources.items() if source}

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

        trained = {
            name: _RecipeModel(folder, stem, recipes[name], rows)
            for name, stem in zip(recipes, safe_names(recipes), strict=True)
        }
        # A stale model should not wait for hours of training to be found.
        models = {name: each.load(self._trust) for name, each in trained.items() if each.file.exists()}
        for name, model in self.given.items():
            if entries[name].estimator:
                copy = _FittedCopy(name, model, rows, (self._job.seed + split) % 2**32, folder / "fitted")
                model = copy.get(self._trust, self._job.scan.details, dry_run)
            models[name] = model
        if not dry_run:
            for name in [name for name in trained if name not in models]:
                models[name] = trained[name].train(cluster_for(name))
            for (name, bare), stem in zip(self._guards.items(), safe_names(self._guards), strict=True):
                inner = models[str(entries[name].guard)]
                guard = replace(bare, estimator=inner, random_state=bare.random_state + split)
                file = folder / f"{stem}.guard.safetensors"
                train_into(file, guard, rows, cluster_for(name), overwrite=True)
                models[name] = guard
        files = {name: each.file for name, each in trained.items()}
        return {name: models[name] for name in entries if name in models}, files


class _RecipeModel:
    """A model that the job trains. Its recipe and rows are recorded beside it, so a changed job never reuses it."""

    def __init__(self, output: Location, stem: str, estimator: Any, rows: Table) -> None:
        self.file, self._origin_file = output / f"{stem}.safetensors", output / f"{stem}.origin"
        self._estimator, self._rows = estimator, rows
        settings = estimator.get_params(deep=False)
        self._network = settings["network"] if callable(settings.get("network")) else None
        if self._network is not None:
            settings["network"] = State(self._network).digest()
        parameters = sorted(item for item in settings.items() if item[0] != "device")
        self._origin = f"{estimator.kind} {parameters}\n{data_fingerprint(rows.X, rows.y)}\n".encode()

    def load(self, trust: bool) -> Any:
        if self._origin_file.read() != self._origin:
            raise InputError(
                f"{self.file} was trained from another recipe or other rows. Choose another output, or delete it."
            )
        if self._network is not None:
            return open_with_network(str(self.file), self._network)
        return open_model(str(self.file), trust)

    def train(self, cluster: Cluster | None) -> Any:
        keep_origin = partial(self._origin_file.write, self._origin)
        train_into(self.file, self._estimator, self._rows, cluster, before_saving=keep_origin)
        return self._estimator


class _FittedCopy:
    """A fitted copy of a job's `estimator`. It is saved, so that a later run has the same model even if unseeded."""

    def __init__(self, name: str, estimator: Any, rows: Table, seed: int, folder: Location) -> None:
        self._name, self._rows, self._folder = name, rows, folder
        try:
            self._unfitted = clone(estimator)
        except TypeError as error:
            raise InputError(f"Cannot fit {name}: {error}") from error
        settings = self._unfitted.get_params()
        unseeded = [key for key in settings if key.endswith("random_state") and settings[key] is None]
        if unseeded:
            self._unfitted.set_params(**dict.fromkeys(unseeded, seed))
        # A changed job neither takes up the earlier model nor replaces it.
        origin = State([name, self._unfitted, rows.named, data_fingerprint(rows.X, rows.y)])
        self._stem = origin.digest()[:16]

    def get(self, trust: bool, keeps_rows: bool, dry_run: bool) -> Any:
        """A model may hold rows, so without `keeps_rows` it is saved only if another fit would not give it back."""
        saved = [self._folder / name for name in self._folder.names() if name.startswith(self._stem)]
        if not keeps_rows and State(self._fitted).digest() == State(self._fit()).digest():
            self._folder.each(lambda file: file.delete(), [] if dry_run else saved)
            return self._fitted
        for file in saved:
            content, name = file.read() or b"", Path(file.name)
            try:
                return embedded.unpack(name.suffix, content, name, trust or _is_own(content))
            except InputError as error:
                say(f"{self._name} is fitted again, and its store is refused if the fit differs. {error}")
        if not saved and not dry_run:
            self._save(self._fitted)
        return self._fitted

    @cached_property
    def _fitted(self) -> Any:
        return self._fit()

    def _fit(self) -> Any:
        rows = self._rows
        try:
            return clone(self._unfitted).fit(rows.X if rows.named else rows.X.to_numpy(), rows.y)
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot fit {self._name}: {error}") from error

    def _save(self, model: Any) -> None:
        try:
            suffix, content = embedded.pack(model)
        except InputError as error:
            say(f"{self._name} will be fitted again in every run. {error}")
            return
        if suffix != ".skops":
            with suppress(OSError, RuntimeError):  # There may be no home to write to.
                _mark_of(content).parent.mkdir(0o700, parents=True, exist_ok=True)
                _mark_of(content).touch()
        (self._folder / f"{self._stem}{suffix}").write(content)


def _is_own(content: bytes) -> bool:
    with suppress(OSError, RuntimeError):
        return _mark_of(content).exists()
    return False


def _mark_of(content: bytes) -> Path:
    return Path(_OWN_PICKLES, hashlib.sha256(content).hexdigest()).expanduser()
