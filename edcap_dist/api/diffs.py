"""The public function for the diff of two models."""

from typing import Any, Literal, cast

from edcap_dist.api.arguments import ListLike, PathLike, load_named, request_from
from edcap_dist.audit.diff import run_diff
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import Label, checks_keywords
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.runtime.cluster.connection import Cluster


@checks_keywords
def diff(
    old: Any,
    new: Any,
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
) -> Diff:
    """Find where two models give different labels: exactly where the grid can be scanned, and else by sampling.

    The models may differ in their kind, their classes and the columns that they use.
    The keywords not described here are as in `scan`.

    Parameters
    ----------
    old, new
        Each is a model as `scan` takes one.
    X, y
        Rows, which set the grid and are compared too. With `y`, a changed row is counted as mended or broken.
    test, outliers
        Further rows to compare: the pair (X, y) of held-out rows, and rows that should be rejected.

    Returns
    -------
    Diff
        The changed cells, the table of old against new labels, rules for where they lie, and examples.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn import datasets, tree
    >>> X, y = datasets.load_iris(return_X_y=True, as_frame=True)
    >>> old, new = (tree.DecisionTreeClassifier(max_depth=n, random_state=0).fit(X, y) for n in (1, 2))
    >>> change = ed.diff(old, new, X, y, cells=10)
    >>> change.exact, change.changed_share, change.rules.loc[0, "where"]
    (True, 0.3, 'petal width (cm) at least 1.8')
    """
    arguments = locals()
    names, models = zip(*load_named(old).items(), *load_named(new).items(), strict=True)
    request = request_from(arguments, dict(zip(("old", "new"), models, strict=True)))
    return cast(Diff, run_diff(request, names, models))
