"""Fits a job's `estimator`, so that a later run of the job has the same model whether or not it was seeded."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sklearn.base import clone

from edcap_dist.core.errors import InputError
from edcap_dist.files import embedded
from edcap_dist.files.tables import Table
from edcap_dist.lowering.calling.state import State
from edcap_dist.report.progress import say
from edcap_dist.store.inputs import data_fingerprint
from edcap_dist.store.locations import Location

# Loading a pickle can run any code, so it needs --trust unless its hash shows that this user's job wrote it.
_OWN_PICKLES = "~/.cache/edcap-dist/fitted"


class FittedCopy:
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
