"""Turns the arguments of the public functions into models, tables, options and requests."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from edcap_dist.audit.ignored import needed_columns
from edcap_dist.audit.outliers import with_outliers
from edcap_dist.audit.request import ScanRequest, scan_request
from edcap_dist.core.errors import InputError
from edcap_dist.core.frames import as_pandas
from edcap_dist.core.options import Checked, ScanOptions, checked
from edcap_dist.core.values import listed, quoted
from edcap_dist.files.datasets import with_categories
from edcap_dist.files.tables import Table, are_images, as_table, image_table
from edcap_dist.lowering.calling.inputs import ignored_among
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import store_path

_Item = TypeVar("_Item")
ListLike = Sequence[_Item] | np.ndarray
PathLike = str | os.PathLike[str]


def request_from(arguments: Mapping[str, Any], models: Mapping[str, Any]) -> ScanRequest:
    """The request for a function that has the keywords of `scan`, given its arguments by name."""
    X, y, test, store, cluster = (arguments[name] for name in ("X", "y", "test", "store", "cluster"))
    if X is None and y is not None:
        raise InputError("y was given without X.")
    check_types(test, "test", cluster)
    options, store = options_from(arguments, ScanOptions), None if store is None else store_path(store)
    needed = needed_columns(models.values(), options, arguments["grid"], [store])
    request = scan_request(
        None if X is None else table_from((X, y), arguments["drop_missing"], needed, models.values()),
        None if test is None else table_from(test, arguments["drop_missing"], needed, models.values()),
        options,
        arguments["grid"],
        store=store,
        cluster=cluster,
        progress=arguments["progress"],
    )
    return with_outliers(request, arguments["outliers"])


def options_from(arguments: Mapping[str, Any], kind: type[Checked]) -> Checked:
    return checked(kind, {name: arguments[name] for name in kind.__struct_fields__ if name in arguments})


def check_types(pair: Any, name: str, cluster: Any) -> None:
    if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{name} takes a pair: (X_{name}, y_{name}).")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise InputError(f"cluster takes an ed.Cluster, such as ed.Cluster({cluster!r}).")


def table_from(
    pair: tuple[Any, Any],
    drop_missing: bool,
    needed: Collection[str] | None = None,
    models: Iterable[Any] = (),
) -> Table:
    """The table of these rows and labels, with only the `needed` columns if it has them all."""
    X, y = as_pandas(pair[0]), pair[1]
    if isinstance(X, pd.DataFrame) and (ignored := ignored_among(list(X), needed)):
        table = as_table(X.drop(columns=ignored), y, drop_missing=drop_missing)
        note = f"Left out {listed(map(quoted, ignored))}, which no model reads."
        return with_categories(replace(table, notes=(note, *table.notes)), models)
    return (
        image_table(X, y)
        if are_images(X)
        else with_categories(as_table(X, y, drop_missing=drop_missing), models)
    )


def load(model: Any) -> Any:
    """The model itself, or the one in the file that it names."""
    if not isinstance(model, str | os.PathLike):
        return model
    from edcap_dist.files.models import load_model

    return load_model(os.fspath(model))


def load_named(model: Any) -> dict[str, Any]:
    """One model, under the name of its function, class or file."""
    if not isinstance(model, str | os.PathLike):
        return {getattr(model, "__name__", type(model).__name__): model}
    from edcap_dist.files.models import model_name

    return {model_name(os.fspath(model)): load(model)}


def load_all(models: Mapping[str, Any], function: str) -> dict[str, Any]:
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise InputError(f"{function} takes a mapping from names to models.")
    return {name: load(model) for name, model in models.items()}
