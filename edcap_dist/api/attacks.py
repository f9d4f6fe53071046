"""The public function that attacks models."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

from edcap_dist.api.arguments import (
    ListLike,
    PathLike,
    check_types,
    load,
    load_all,
    load_named,
    options_from,
    table_from,
)
from edcap_dist.attacks.options import AttackOptions
from edcap_dist.core.options import Label, ScanOptions, checks_keywords
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import store_path


@checks_keywords
def attack(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    method: Literal[
        "linf-pgd", "l2-pgd", "boundary", "one-feature", "noise", "shuffled", "clean"
    ] = "linf-pgd",
    epsilons: ListLike[float] | None = None,
    objective: Literal["aware", "paper"] = "aware",
    steps: int | None = None,
    step_size: float | None = None,
    restarts: int = 0,
    sweep: bool = False,
    thresholds: ListLike[float] | None = None,
    surrogate: Any = None,
    train: tuple[Any, Any] | None = None,
    bounds: ListLike[float | tuple[float, float]] | None = None,
    rows: int | None = None,
    per_class: bool = False,
    save: PathLike | None = None,
    overwrite: bool = False,
    random_state: int | None = 0,
    input_shape: ListLike[int] | None = None,
    classes: ListLike[Label] | None = None,
    reject_label: Label | None = None,
    threshold: float | None = None,
    confidence: float | None = None,
    cluster: Cluster | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    threads: int | None = None,
    drop_missing: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Attack rows or images, and give the shares that end up correct, rejected and incorrect.

    The keywords not described here are as in `scan`.

    Parameters
    ----------
    model
        A model, or a mapping from names to models, each of which also judges the rows found against the others.
    X, y
        The rows and their labels. Without labels the rows belong to no class, so any answer is incorrect.
    method
        The attack. docs/attacks.md describes each one.
    epsilons
        How far a row may move, in shares of each feature's range. Each method has its own default.
    objective
        "aware" seeks a wrong answer that is not rejected. "paper" seeks any change, as the papers do.
    steps, step_size, restarts
        The steps of the search, a constant step of PGD as a share of epsilon, and further runs from random starts.
    sweep, thresholds
        Score the same rows at all of the model's thresholds, or at these.
    surrogate
        A model that is attacked in the place of `model`, which then only judges the rows.
    train, bounds
        The pair (X, y) of training rows, which count towards the features' ranges, or those ranges themselves.
    rows
        The most rows to attack.
    per_class
        Whether each class gets a line of its own, with precision, recall and F-score.
    save, overwrite
        A .parquet file for the attacked rows, and whether to replace it if it exists.

    Returns
    -------
    pandas.DataFrame
        A line for each epsilon and threshold, and for each model if there are several.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> ed.attack(ed.Guard(svm.SVC()).fit(X, y), X, method="noise")["rejected"].item() > 0.5
    True
    """
    arguments = locals()
    # Imported here, so that a scan does not wait for the attacks to load.
    from edcap_dist.audit.attack import AttackRequest

    check_types(train, "train", cluster)
    request = AttackRequest(
        table=table_from((X, y), drop_missing),
        train=None if train is None else table_from(train, drop_missing),
        options=options_from(arguments, AttackOptions),
        reading=options_from(arguments, ScanOptions),
        cluster=cluster,
        progress=progress,
    )
    several, file = isinstance(model, Mapping), None if save is None else store_path(save)
    models = load_all(model, "attack") if several else load_named(model)
    return request.run(models, load(surrogate), file, overwrite, model_column=several)
