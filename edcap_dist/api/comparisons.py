"""The public functions that scan several models, or one model at several recalls."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pandas as pd

from edcap_dist.api.arguments import (
    ListLike,
    PathLike,
    check_types,
    load_all,
    options_from,
    request_from,
    table_from,
)
from edcap_dist.audit.ignored import needed_columns
from edcap_dist.audit.run import run_scans
from edcap_dist.audit.sweep import RECALLS, at_recalls, curve_table, run_sweep
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import Label, ScanOptions, checks_keywords
from edcap_dist.report.comparison import Comparison, Sweep
from edcap_dist.runtime.cluster.connection import Cluster


@checks_keywords
def compare(
    models: Mapping[str, Any],
    X: Any = None,
    y: Any = None,
    *,
    cells: int | ListLike[int] | None = None,
    step: float | None = None,
    spacing: Literal["auto", "equal", "quantile"] = "auto",
    grid: Grid | PathLike | None = None,
    test: tuple[Any, Any] | None = None,
    outliers: Any = None,
    store: PathLike | None = None,
    estimate: bool = False,
    samples: int = 1_000_000,
    precision: float | None = None,
    random_state: int | None = 0,
    input_shape: ListLike[int] | None = None,
    classes: ListLike[Label] | None = None,
    reject_label: Label | None = None,
    threshold: float | None = None,
    confidence: float | None = None,
    cluster: Cluster | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    threads: int | None = None,
    engine: Literal["auto", "black-box"] = "auto",
    prune: bool = True,
    details: bool = True,
    disk_budget_gb: float = 50.0,
    shard_cells: int | None = None,
    drop_missing: bool = False,
    progress: bool = False,
) -> Comparison:
    """Scan several models on one grid. The arguments not described here are as in `scan`.

    Parameters
    ----------
    models
        The models by name. A store gets a subgroup for each of them.

    Returns
    -------
    Comparison
        The reports by name, with a table and ranks.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> models = {"plain": svm.SVC().fit(X, y), "guarded": ed.Guard(svm.SVC()).fit(X, y)}
    >>> compared = ed.compare(models, X, y)
    >>> compared["guarded"].excess < compared["plain"].excess
    True
    """
    arguments = locals()
    loaded = load_all(models, "compare")
    return Comparison(run_scans(request_from(arguments, loaded), loaded, subgroups=True))


@checks_keywords
def sweep(
    models: Mapping[str, Any],
    X: Any,
    y: Any = None,
    *,
    cells: int | ListLike[int] | None = None,
    steps: ListLike[float] | None = None,
    spacing: Literal["auto", "equal", "quantile"] = "auto",
    test: tuple[Any, Any] | None = None,
    outliers: Any = None,
    estimate: bool = False,
    samples: int = 1_000_000,
    precision: float | None = None,
    random_state: int | None = 0,
    input_shape: ListLike[int] | None = None,
    classes: ListLike[Label] | None = None,
    reject_label: Label | None = None,
    threshold: float | None = None,
    confidence: float | None = None,
    cluster: Cluster | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    threads: int | None = None,
    engine: Literal["auto", "black-box"] = "auto",
    prune: bool = True,
    details: bool = True,
    disk_budget_gb: float = 50.0,
    shard_cells: int | None = None,
    drop_missing: bool = False,
    progress: bool = False,
) -> Sweep:
    """Compare models on grids of several sizes, to see whether their ranking holds.

    The arguments not described here are as in `compare`.

    Parameters
    ----------
    cells, steps
        The sizes of the grids, in either form. The default is the advised size and three finer ones.

    Returns
    -------
    Sweep
        A comparison for each number of cells along an axis. Its `holds` says whether the ranking does.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> guard = ed.Guard(svm.SVC()).fit(X, y)
    >>> ed.sweep({"tight": guard.at(0.8), "loose": guard.at(0.99)}, X, y, cells=[7, 10]).holds
    True
    """
    options = options_from(locals(), ScanOptions)
    check_types(test, "test", cluster)
    loaded = load_all(models, "sweep")
    needed = needed_columns(loaded.values(), options) if steps is None else None
    table = table_from((X, y), drop_missing, needed, loaded.values())
    held_out = None if test is None else table_from(test, drop_missing, needed, loaded.values())
    return run_sweep(loaded, table, held_out, options, steps, cluster, progress, outliers)


@checks_keywords
def recall_curve(
    model: Any,
    X: Any,
    y: Any = None,
    recalls: Iterable[float] = RECALLS,
    *,
    cells: int | ListLike[int] | None = None,
    step: float | None = None,
    spacing: Literal["auto", "equal", "quantile"] = "auto",
    grid: Grid | PathLike | None = None,
    test: tuple[Any, Any] | None = None,
    outliers: Any = None,
    store: PathLike | None = None,
    estimate: bool = False,
    samples: int = 1_000_000,
    precision: float | None = None,
    random_state: int | None = 0,
    input_shape: ListLike[int] | None = None,
    classes: ListLike[Label] | None = None,
    reject_label: Label | None = None,
    threshold: float | None = None,
    confidence: float | None = None,
    cluster: Cluster | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    threads: int | None = None,
    engine: Literal["auto", "black-box"] = "auto",
    prune: bool = True,
    details: bool = True,
    disk_budget_gb: float = 50.0,
    shard_cells: int | None = None,
    drop_missing: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Scan a model at several recalls on one grid, to show what each recall costs in Excess.

    The arguments not described here are as in `scan`.

    Parameters
    ----------
    model
        A fitted Guard or EnAE.
    recalls
        The recalls to scan. `model.at(recall)` gives the model of each.

    Returns
    -------
    pandas.DataFrame
        For each recall: `excess`, `deficit`, `accepted_share` and, with test rows, the held-out `test_recall`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> curve = ed.recall_curve(ed.Guard(svm.SVC()).fit(X, y), X, y, [0.9, 0.99])
    >>> curve["excess"].is_monotonic_increasing
    True
    """
    arguments = locals()
    models = at_recalls(model, recalls)
    return curve_table(run_scans(request_from(arguments, models), models, subgroups=True))
