"""The functions that users call. docs/scanning.md describes their arguments."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import pandas as pd

from edcap_dist.attacks.options import MODEL_OPTIONS, AttackOptions
from edcap_dist.audit.curve import RECALLS, curve_table, opened
from edcap_dist.audit.request import ScanRequest, advice_for, scan_request
from edcap_dist.audit.run import run_scans, stored_reports
from edcap_dist.audit.sweep import run_sweep
from edcap_dist.core.advice import Advice
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions, checked
from edcap_dist.files.grid_file import grid_as_json
from edcap_dist.files.tables import Table, are_images, as_table, image_table
from edcap_dist.report import outputs
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.report import Report
from edcap_dist.report.sweep import Sweep
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import store_path

PathLike = str | os.PathLike[str]


def scan(model: Any, X: Any = None, y: Any = None, **arguments: Any) -> Report:
    """Label every cell of a grid, and compare each class's region with where its rows lie.

    model: an estimator or Pipeline, a torch module, a function of an (n, features) array, or a model file.
    X, y: the training rows, in the model's own units. Without them the report has region sizes alone.
    cells, step or grid: the cells an axis, a cell's side as a share of each range, or an `ed.Grid` or its file.
        With none of them, the grid is the advised one.
    test: (X, y) of held-out rows, for precision, recall and F-score.
    store: a folder or s3:// URL for the labels and results. The same call resumes an interrupted scan.
    cluster: an `ed.Cluster`. Without one, the scan runs in this process, on all cores.
    progress: show the plan and the progress on standard error.
    drop_missing: leave out rows with a missing value, instead of refusing them.

    The other keywords are those of `edcap_dist.core.options.ScanOptions`: classes, reject_label, threshold,
    confidence, input_shape, device, threads, engine, prune, details, disk_budget_gb and shard_cells.
    """
    models = {_name(model): _loaded(model)}
    return run_scans(_request(X, y, **arguments), models, subgroups=False)[0]


def estimate(model: Any, X: Any = None, y: Any = None, **arguments: Any) -> EstimateReport:
    """Like `scan`, for a grid of any size: region sizes come from a sample of cells, with 95% intervals.

    X: rows, or images of shape (n, channels, height, width), whose pixels then share one range.
    samples: the most cells to evaluate, besides those that hold a row. The default is a million.
    random_state: the same seed gives the same result on any workers. None takes a new one.
    store: a folder for the results. It never holds an exact scan too.

    For several models, use `compare` with estimate=True.
    """
    return cast(EstimateReport, scan(model, X, y, **arguments | {"estimate": True}))


def compare(models: Mapping[str, Any], X: Any = None, y: Any = None, **arguments: Any) -> Comparison:
    """Scan several models on one grid. Takes the arguments of `scan`; a store gets a subgroup for each model."""
    loaded = _all_loaded(models, "compare")
    return Comparison(run_scans(_request(X, y, **arguments), loaded, subgroups=True))


def sweep(
    models: Mapping[str, Any],
    X: Any,
    y: Any = None,
    *,
    steps: Sequence[float] | None = None,
    test: tuple[Any, Any] | None = None,
    cluster: Cluster | None = None,
    progress: bool = False,
    drop_missing: bool = False,
    **options: Any,
) -> Sweep:
    """Compare models on grids of several sizes, to see whether their ranking holds.

    cells or steps: a list of the sizes. By default, the advised one and three finer ones.
    """
    _check_kinds(test, "test", cluster)
    table, held_out = _table(X, y, drop_missing), None if test is None else _table(*test, drop_missing)
    loaded = _all_loaded(models, "sweep")
    return run_sweep(loaded, table, held_out, checked(ScanOptions, options), steps, cluster, progress)


def advise(X: Any, y: Any = None, *, drop_missing: bool = False) -> Advice:
    """The finest grid on which these rows still say where each class lies, and why."""
    return advice_for(_table(X, y, drop_missing))


def save_grid(grid: Grid, path: PathLike) -> None:
    """Write a JSON file that `grid=` and `--grid` take."""
    if not isinstance(grid, Grid):
        raise InputError("save_grid takes an ed.Grid, such as report.grid, and then a file's name.")
    outputs.GRID.write(path, grid_as_json(grid))


def attack(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    surrogate: Any = None,
    train: tuple[Any, Any] | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    cluster: Cluster | None = None,
    progress: bool = False,
    drop_missing: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Attack rows or images, and give the shares that end up correct, rejected and incorrect at each epsilon.

    model: a model, or a mapping from names to models, each of which also gets the rows found against the others.
    y: the rows' labels. Without them the rows belong to no class, so any answer is incorrect.
    method: "linf-pgd", "l2-pgd", "boundary", "one-feature", "noise", "shuffled" or "clean".
    epsilons: how far a row may move, in shares of each feature's range.
    objective: "aware" seeks a wrong answer that is not rejected; "paper" is the papers' form.
    sweep, thresholds: score the same rows at all of the model's thresholds, or at these.
    surrogate: a model that is attacked in the place of `model`, which only judges the rows.
    train: (X, y) of the training rows, which count towards the features' ranges.
    save: a .parquet file for the attacked rows.

    docs/attacks.md has the other keywords. Those on reading a model are the same as in `scan`.
    """
    from edcap_dist.audit.attack import Attack, as_parquet, check_rows_file, joined, joined_rows

    _check_kinds(train, "train", cluster)
    reading = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    plan = Attack(
        table=_table(X, y, drop_missing),
        train=None if train is None else _table(*train, drop_missing),
        options=checked(AttackOptions, options),
        reading=checked(ScanOptions, reading),
        cluster=cluster,
        progress=progress,
        keeps_rows=save is not None,
    )
    file = None if save is None else store_path(save)
    if file is not None:
        check_rows_file(file, overwrite)
    several, per_class = isinstance(model, Mapping), plan.options.per_class
    models = _all_loaded(model, "attack") if several else {_name(model): _loaded(model)}
    outcomes = plan.run(models, _loaded(surrogate))
    first = next(iter(outcomes.values()))
    if file is not None:
        file.write(as_parquet(joined_rows(outcomes) if several else first.kept_rows()))
    return joined(outcomes, per_class) if several else first.table(per_class)


def open_scan(store: PathLike, verify: bool = False) -> Report | Comparison:
    """The report of a stored scan or estimate, finished or not; a comparison where there are several models.

    verify: read every stored label, and report the shards that are damaged.
    """
    reports, several = stored_reports(store_path(store), verify)
    return Comparison(reports) if several else reports[0]


def _request(
    X: Any,
    y: Any,
    *,
    grid: Grid | PathLike | None = None,
    test: tuple[Any, Any] | None = None,
    store: PathLike | None = None,
    cluster: Cluster | None = None,
    progress: bool = False,
    drop_missing: bool = False,
    **options: Any,
) -> ScanRequest:
    if X is None and y is not None:
        raise InputError("y was given without X.")
    _check_kinds(test, "test", cluster)
    table = None if X is None else _table(X, y, drop_missing)
    return scan_request(
        table,
        None if test is None else _table(*test, drop_missing),
        checked(ScanOptions, options),
        grid,
        store=None if store is None else store_path(store),
        cluster=cluster,
        progress=progress,
    )


def _check_kinds(pair: Any, name: str, cluster: Any) -> None:
    if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{name} takes a pair: (X_{name}, y_{name}).")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise InputError(f"cluster takes an ed.Cluster, such as ed.Cluster({cluster!r}).")


def _table(X: Any, y: Any, drop_missing: bool) -> Table:
    return image_table(X, y) if are_images(X) else as_table(X, y, drop_missing=drop_missing)


def _name(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "__name__", type(model).__name__)
    from edcap_dist.files.models import model_name

    return model_name(os.fspath(model))


def _all_loaded(models: Mapping[str, Any], function: str) -> dict[str, Any]:
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise InputError(f"{function} takes a mapping from names to models.")
    return {name: _loaded(model) for name, model in models.items()}


def _loaded(model: Any) -> Any:
    if not isinstance(model, str | os.PathLike):
        return model
    from edcap_dist.files.models import load_model

    return load_model(os.fspath(model))


def recall_curve(
    model: Any, X: Any, y: Any = None, recalls: Iterable[float] = RECALLS, **arguments: Any
) -> pd.DataFrame:
    """Scan a fitted Guard or EnAE at each of these recalls, on one grid. `model.at(recall)` is the model of a line.

    Takes the arguments of `scan`. With `test`, `test_recall` is the report's held-out recall.
    """
    return curve_table(compare(opened(model, recalls), X, y, **arguments).values())
