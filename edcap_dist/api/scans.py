"""The public functions for one model's scan or estimate, and for its grid."""

from typing import Any, Literal, cast

from edcap_dist.api.arguments import ListLike, PathLike, load_named, request_from, table_from
from edcap_dist.audit.request import advice_for
from edcap_dist.audit.run import run_scans, stored_reports
from edcap_dist.core.advice import Advice
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import Label, checks_keywords
from edcap_dist.files.grid_file import grid_as_json
from edcap_dist.report import outputs
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.estimate import EstimateReport
from edcap_dist.report.report import Report
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import store_path


@checks_keywords
def scan(
    model: Any,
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
) -> Report:
    """Label every cell of a grid, and compare each class's region with where its rows lie.

    Parameters
    ----------
    model
        An estimator or Pipeline, a torch module, a function of an (n, features) array, or a model's file.
    X, y
        The training rows, in the model's own units. Without them, the report has region sizes alone.
    cells, step, grid
        The cells along each axis, a cell's side as a share of each range, or an `ed.Grid` or its file.
        Give at most one of them. The default is the grid of an existing store, or else the one that
        `advise` chooses.
    spacing
        Whether the cells are of equal width, or cut at the rows' quantiles. By default the advisor
        chooses, and cells of a given size are equal.
    test
        The pair (X, y) of held-out rows, for precision, recall and F-score.
    outliers
        Your own rows that should be rejected, or their file. The report gives the share that gets an answer.
    store
        A folder or s3:// URL for the labels and results. The same call resumes an interrupted scan.
    estimate, samples, precision, random_state
        Whether to sample the grid, and how. See `estimate`.
    input_shape
        The shape of one row, for a module or function. The default is that of the images.
    classes, reject_label
        The labels that the model's scores or numbered classes stand for, in order, and the label that means "no class".
    threshold
        A model with a single output answers its last class above this value.
    confidence
        Reject where the model's largest probability is below this value.
    cluster
        An `ed.Cluster`. Without one, the scan runs in this process, on all cores.
    device, threads
        Where the model runs, and the number of threads of this process or of each actor.
    engine
        With "black-box", the model itself is called for every cell.
    prune
        Whether to label whole boxes of cells from sound bounds, where that saves time.
    details
        Whether to keep counter-examples and pictures in the store. They quote some real rows.
    disk_budget_gb
        If the raw labels would take more gigabytes than this, the store keeps counts alone.
    shard_cells
        The most cells in a shard. The default follows from the measured speed.
    drop_missing
        Whether to leave out rows with a missing value, instead of refusing them.
    progress
        Whether to show the plan and the progress on standard error.

    Returns
    -------
    Report
        The criterion's measures, the verdict and the counter-examples.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> report = ed.scan(svm.SVC().fit(X, y), X, y, cells=5)
    >>> report.cells, report.never_rejects
    (625, True)
    """
    arguments = locals()
    models = load_named(model)
    return run_scans(request_from(arguments, models), models, subgroups=False)[0]


@checks_keywords
def estimate(
    model: Any,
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
) -> EstimateReport:
    """Estimate region sizes by importance sampling, with 95% intervals, on a grid of any size.

    For several models, use `compare` with `estimate=True`. The keywords not described here are as in `scan`.

    Parameters
    ----------
    X
        Rows, or images of shape (n, channels, height, width), whose pixels then share one range.
    samples
        The most cells to evaluate, besides those that hold a row.
    precision
        Stop once each interval reaches no more than this share to either side, such as 0.01.
    random_state
        The seed, which gives the same result on any workers. None takes a new one.
    store
        A folder for the results. The same call resumes, and one with more samples adds to those that are there.

    Returns
    -------
    EstimateReport
        A `Report` that also has the ends of the intervals.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, svm
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> report = ed.estimate(svm.SVC().fit(X, y), X, y, cells=1000, samples=2000)
    >>> report.exact, report.excess_low < report.excess < report.excess_high
    (False, True)
    """
    return cast(EstimateReport, scan(**locals(), estimate=True))


@checks_keywords
def open_scan(store: PathLike, verify: bool = False) -> Any:
    """Open a stored scan or estimate, finished or not, without its model or rows.

    Parameters
    ----------
    store
        The folder or s3:// URL that the scan was given.
    verify
        Whether to read every stored label, and report the shards that are damaged.

    Returns
    -------
    Report or Comparison
        A comparison if the store was made for several models. Only the store says which, so the type is `Any`.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> _ = ed.scan(lambda x: x[:, 0] > 0.5, grid=ed.Grid([(0, 1)], 8), store="half.zarr")
    >>> ed.open_scan("half.zarr").per_class["region_cells"].tolist()
    [4, 4]
    """
    reports, several = stored_reports(store_path(store), verify)
    return Comparison(reports) if several else reports[0]


@checks_keywords
def advise(X: Any, y: Any = None, *, drop_missing: bool = False) -> Advice:
    """Choose a grid for these rows: equal cells if they describe them, and else cells cut at quantiles.

    Parameters
    ----------
    X, y, drop_missing
        As in `scan`.

    Returns
    -------
    Advice
        The `grid` and its `spacing`. Whatever that is, `cells` is the most equal cells along an axis that
        still show where each class lies, and `table` has the figures behind that number.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ed.advise(X, y).cells
    7
    """
    return advice_for(table_from((X, y), drop_missing))


@checks_keywords
def save_grid(grid: Grid, path: PathLike) -> None:
    """Write a grid to a JSON file, which `load_grid`, `grid=` and `--grid` read.

    Parameters
    ----------
    grid
        An `ed.Grid`, such as `report.grid`.
    path
        A file or s3:// URL. An existing file is replaced only if it is a saved grid.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> ed.save_grid(ed.Grid([(0, 1), (0, 5)], 10), "grid.json")
    >>> ed.load_grid("grid.json").cells
    100
    """
    if not isinstance(grid, Grid):
        raise InputError("save_grid takes an ed.Grid, such as report.grid, and then a file's name.")
    outputs.GRID.write(path, grid_as_json(grid))
