"""The steps that commands and jobs share: reading rows, and training a model into a file."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edcap_dist.cluster.connection import Cluster
from edcap_dist.errors import InputError
from edcap_dist.files.datasets import load_table
from edcap_dist.files.models import save_model
from edcap_dist.files.tables import Table
from edcap_dist.lowering.subject import stated_classes
from edcap_dist.options import ClusterOptions, TableOptions
from edcap_dist.report.progress import Meter, say


def cluster_from(options: ClusterOptions) -> Cluster | None:
    if options.address is None and options.workers is not None:
        raise InputError("workers counts Ray's workers, so it needs an address, such as 'local'.")
    return None if options.address is None else Cluster(options.address, options.workers)


def read_rows(source: str, options: TableOptions, models: Iterable[Any] = ()) -> Table:
    """Read the table that these models expect, and say what was read."""
    models = list(models)
    classes = next(filter(None, map(stated_classes, models)), None)
    features = next(
        (model.feature_names_in_ for model in models if hasattr(model, "feature_names_in_")), None
    )
    table = load_table(source, options, classes, features)
    say("\n".join(table.notes))
    return replace(table, notes=())


def train_into(path: Path, estimator: Any, X: Any, y: Any, cluster: Cluster | None, overwrite: bool) -> None:
    """Fit and save. An interrupted fit continues from a folder beside the file, which is removed at the end."""
    if y is None and estimator.__sklearn_tags__().target_tags.required:
        raise InputError(f"{type(estimator).__name__} needs labels. EnAE can learn a table that has none.")
    checkpoints, meter = path.with_name(f".{path.name}.checkpoints"), Meter(f"Training {path.stem}", "epochs")
    try:
        estimator.fit(X, y, cluster=cluster, checkpoints=checkpoints, progress=meter.update)
    finally:
        meter.close()
    save_model(estimator, path, overwrite=overwrite)
    shutil.rmtree(checkpoints, ignore_errors=True)
