"""A job's attacks on the models of one split."""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from msgspec import structs

from edcap_dist.attacks.options import METHODS, MODEL_OPTIONS, AttackOptions
from edcap_dist.attacks.results import AttackResult
from edcap_dist.audit.attack import AttackRequest, as_parquet, joined
from edcap_dist.files.tables import Table
from edcap_dist.job.definition import AttackEntry, Job
from edcap_dist.report.progress import say
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.inputs import data_fingerprint
from edcap_dist.store.locations import Location

_FIGURE_ROWS, _FIGURE_VALUES = 500, 1 << 27


@dataclass(frozen=True)
class JobAttacks:
    """The attacks of one split, with the models and files that they need."""

    job: Job
    folder: Location  # the split's
    figures: Location | None
    models: Mapping[str, Any]
    files: Mapping[str, Location]  # of the models that the job has trained
    training: Table
    cluster: Cluster | None

    def run(self, rows_of: Mapping[str, Table]) -> dict[str, pd.DataFrame]:
        """The tables by name, given each attack's rows. One set of actors serves them all."""
        tables: dict[str, pd.DataFrame] = {}
        with Backend(self.cluster) as backend:
            for name, entry in self.job.attacks.items():
                perform = self._probe if METHODS[entry.method].probes else self._cached
                tables |= perform(name, entry, rows_of[name], backend)
        return tables

    def _probe(self, name: str, entry: AttackEntry, rows: Table, backend: Backend) -> dict[str, pd.DataFrame]:
        results = self._attack(entry, rows, backend, keeps_rows=False)
        if self.figures is not None:
            from edcap_dist.job.figures import probe_map

            # The figure needs the probes themselves, of which a sample is all that it can show.
            values = rows.X.shape[1] * sum(each.search.points_a_row for each in results.values())
            shown = min(entry.rows or _FIGURE_ROWS, _FIGURE_ROWS, _FIGURE_VALUES // values)
            if shown:
                sample = self._attack(structs.replace(entry, rows=shown), rows, backend, keeps_rows=True)
                (self.figures / f"{name}.png").update(probe_map(sample, rows))
            else:
                say(f"{name} has too many probes for a figure.")
        return {name: joined(results, False), f"{name}.classes": joined(results, True)}

    def _cached(
        self, name: str, entry: AttackEntry, rows: Table, backend: Backend
    ) -> dict[str, pd.DataFrame]:
        """An attack can take hours, so its table is kept under a hash of all that it depends on."""
        origin = self._origin(entry, rows)
        file = self.folder / "attacks" / f"{name}.{origin}.parquet"
        if origin and (content := file.read()):
            say(f"{name} is finished already.")
            return {name: pd.read_parquet(io.BytesIO(content))}
        table = joined(self._attack(entry, rows, backend, keeps_rows=False), entry.per_class)
        if origin:
            file.write(as_parquet(table))
        return {name: table}

    def _attack(
        self, entry: AttackEntry, rows: Table, backend: Backend, keeps_rows: bool
    ) -> dict[str, AttackResult]:
        options = AttackOptions(**{name: getattr(entry, name) for name in AttackOptions.__struct_fields__})
        train = None if rows is self.training else self.training
        request = AttackRequest(rows, train, options, self.job.scan, self.cluster, progress=not keeps_rows)
        models = {name: self.models[name] for name in entry.models or self.models}
        surrogate = None if entry.surrogate is None else self.models[entry.surrogate]
        return request.run_on(backend, models, surrogate, keeps_rows)

    def _origin(self, entry: AttackEntry, rows: Table) -> str | None:
        """None where a model comes from outside the job, and so may have changed unseen."""
        names = [*(entry.models or self.models), *filter(None, [entry.surrogate])]
        if self.job.scan.random_state is None or not all(name in self.files for name in names):
            return None
        reading = [
            getattr(self.job.scan, name) for name in MODEL_OPTIONS if name not in ("device", "threads")
        ]
        digest = hashlib.sha256(repr((entry, names, reading, data_fingerprint(rows.X, rows.y))).encode())
        if len(names) > 1 and entry.seeks_errors and entry.surrogate is None:
            # A table of models that were each attacked alone has other figures.
            digest.update(b"pooled")
        for name in names:
            digest.update(self.files[name].read() or b"")
        return digest.hexdigest()[:16]
