"""The request for an attack, as the function, the command and jobs all make it, and how it is run."""

import io
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from edcap_dist.attacks.campaign import Campaign
from edcap_dist.attacks.options import METHODS, AttackOptions
from edcap_dist.attacks.results import AttackCounts, AttackResult
from edcap_dist.attacks.search import Search
from edcap_dist.attacks.victim import AttackSpace, Victim
from edcap_dist.core import hardware
from edcap_dist.core.errors import EdcapError, InputError, blaming
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.tables import ImageTable, Table
from edcap_dist.lowering.calling.inputs import difference
from edcap_dist.report.progress import Meter
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location

# So many rows go to every worker, for the Boundary attack to start from and for shuffling.
_OTHER_ROWS = 1000
# Kept rows are held in memory, where these are 2 GiB.
_MOST_KEPT_VALUES = 1 << 28


@dataclass(frozen=True)
class AttackRequest:
    """Everything that an attack needs but the models."""

    table: Table
    train: Table | None  # which widens the features' ranges
    options: AttackOptions
    reading: ScanOptions  # of which only the `MODEL_OPTIONS` count
    cluster: Cluster | None
    progress: bool

    def run(
        self,
        models: Mapping[str, Any],
        surrogate: Any,
        file: Location | None,
        overwrite: bool,
        model_column: bool = True,
    ) -> pd.DataFrame:
        """Returns the table of results, and saves the attacked rows in the file."""
        if file is not None:
            _check_rows_file(file, overwrite)
        with Backend(self.cluster) as backend:
            results = self.run_on(backend, models, surrogate, keeps_rows=file is not None)
        first, per_class = next(iter(results.values())), self.options.per_class
        if file is not None:
            file.write(as_parquet(_joined_rows(results) if model_column else first.kept_rows()))
        table = joined(results, per_class) if model_column else first.table(per_class)
        table.attrs = {"method": self.options.method} | (
            {} if model_column else {"model": next(iter(models))}
        )
        return table

    def run_on(
        self, backend: Backend, models: Mapping[str, Any], surrogate: Any, keeps_rows: bool
    ) -> dict[str, AttackResult]:
        """Every model is checked before the first is attacked. One search of a surrogate serves them all.

        Otherwise each model is searched, and also judges the points that were found against the others.
        """
        with hardware.asked_for(self.reading.device):
            return self._results(backend, models, surrogate, keeps_rows)

    def _results(
        self, backend: Backend, models: Mapping[str, Any], surrogate: Any, keeps_rows: bool
    ) -> dict[str, AttackResult]:
        rows, X = first_rows(self.table, self.options.rows), self._all_rows()
        y = None if self.table.y is None else self.table.y.iloc[rows]
        space = AttackSpace(X, self.options.bounds, isinstance(self.table, ImageTable))
        points, others = space.points(X.iloc[rows]), space.points(X.iloc[_spread(len(X), _OTHER_ROWS)])
        if METHODS[self.options.method].distance and not space.movable(points).any():
            raise InputError(
                "No feature can move: each has text, missing values or only a few values in these rows. "
                "Give train or bounds."
            )
        search_type: type[Search] = resolve_name(f"edcap_dist.attacks.{METHODS[self.options.method].search}")
        judges: dict[str, Victim] = {}
        truths, searches, campaigns = {}, {}, {}
        for name, model in models.items():
            with blaming(name if len(models) > 1 else None, EdcapError):
                judge = judges[name] = self._victim(model, space, X, self.options)
                truths[name] = judge.truth(y, len(rows))
                if surrogate is None:
                    searches[name] = search_type(judge, self.options, False, others)
        pooled = len(searches) > 1 and self.options.seeks_errors
        for name, search in searches.items():
            asked = judges if pooled else {name: judges[name]}
            campaigns[name] = Campaign(search, asked, keeps_rows, pooled), truths[name]
        if surrogate is not None:
            with blaming("The surrogate", EdcapError):
                unswept = structs.replace(self.options, sweep=False, thresholds=None)
                source = self._victim(surrogate, space, X, unswept)
                search = search_type(source, self.options, True, others)
                campaigns["the surrogate"] = Campaign(search, judges, keeps_rows), source.truth(y, len(rows))
        if keeps_rows:
            _check_room(points.size * search.points_a_row * len(models))
        found: dict[str, dict[str, AttackCounts]] = {}
        for name, (campaign, truth) in campaigns.items():
            with closing(Meter(f"{self.options.method} on {name}", "rows", self.progress)) as meter:
                found[name] = campaign.run(points, truth, truths, self.reading, backend, meter.update)
        results = {}
        for name, judge in judges.items():
            searched = name if surrogate is None else "the surrogate"
            tally = found[searched].pop(name)
            if pooled:
                tally.count_strongest([each.pop(name) for each in found.values() if name in each])
            results[name] = AttackResult(campaigns[searched][0].search, judge, tally, rows)
        return results

    def _all_rows(self) -> pd.DataFrame:
        """The table's rows and then the training rows, under the table's names if it has any."""
        X = self.table.X if self.table.named else self.table.X.set_axis(range(self.table.X.shape[1]), axis=1)
        if self.train is None:
            return X
        train = self.train.X
        if train.shape[1] != X.shape[1]:
            raise InputError(f"The rows have {X.shape[1]} features, and the training rows {train.shape[1]}.")
        if self.table.named and self.train.named:
            if set(train) != set(X):
                raise InputError(f"The training rows have other columns: {difference(list(X), list(train))}.")
            train = train[list(X)]
        if isinstance(self.table, ImageTable):
            # Pixels share one range, for which the darkest and the brightest image are enough.
            pixels = train.to_numpy()
            train = train.iloc[[pixels.min(axis=1).argmin(), pixels.max(axis=1).argmax()]]
        return pd.concat([X, train.set_axis(X.columns, axis=1)], ignore_index=True)

    def _victim(self, model: Any, space: AttackSpace, X: pd.DataFrame, options: AttackOptions) -> Victim:
        reading = self.reading
        if reading.input_shape is None and isinstance(self.table, ImageTable):
            reading = structs.replace(reading, input_shape=list(self.table.shape))
        labels = [table.y for table in (self.table, self.train) if table is not None and table.y is not None]
        return Victim(model, space, X, pd.concat(labels) if labels else None, options, reading)


def first_rows(table: Table, most: int | None) -> np.ndarray:
    """The positions of the first rows; or, where the classes follow each other, of rows from all of them."""
    rows = len(table.X)
    if table.y is not None and np.count_nonzero(np.diff(pd.factorize(table.y)[0])) < table.y.nunique():
        return _spread(rows, most or rows)
    return np.arange(rows)[:most]


def joined(results: Mapping[str, AttackResult], per_class: bool) -> pd.DataFrame:
    """The models' tables, one below the other. A model without a threshold has none in that column."""
    tables = {name: result.table(per_class) for name, result in results.items()}
    columns = max((list(table) for table in tables.values()), key=len)
    return pd.concat(tables, names=["model"])[columns].reset_index("model").reset_index(drop=True)


def _joined_rows(results: Mapping[str, AttackResult]) -> pd.DataFrame:
    rows = pd.concat({name: each.kept_rows() for name, each in results.items()}, names=["attack.model"])
    return rows.reset_index("attack.model")


def as_parquet(table: pd.DataFrame) -> bytes:
    table.to_parquet(content := io.BytesIO(), index=False)
    return content.getvalue()


def _check_rows_file(file: Location, overwrite: bool) -> None:
    """Refuses now what could not be saved after a long attack."""
    if not file.name.endswith(".parquet"):
        raise InputError(f"Let the name of {file} end in .parquet.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists already. Choose another name, or pass --overwrite (overwrite=True).")
    file.parent.make_folder()


def _check_room(values: int) -> None:
    if values > _MOST_KEPT_VALUES:
        raise InputError(
            f"The rows to save could have {values:,} values, and the limit is {_MOST_KEPT_VALUES:,}. "
            "Attack fewer rows (rows) or epsilons, or save none."
        )


def _spread(rows: int, most: int) -> np.ndarray:
    return np.arange(min(rows, most)) * rows // min(rows, most)
