"""Series of scans: the same models on grids of several sizes, and one gated model at several recalls."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from edcap_dist.audit.outliers import with_outliers
from edcap_dist.audit.request import (
    ScanRequest,
    advice_for,
    asked_spacing,
    grid_over,
    sampled_if_large,
    scan_request,
)
from edcap_dist.audit.run import run_scans
from edcap_dist.core.advice import QUANTILE_CELLS
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import cells_at
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.tables import Table
from edcap_dist.report.comparison import Comparison, Sweep
from edcap_dist.report.report import Report
from edcap_dist.runtime.cluster.connection import Cluster

_TIMES_THE_ADVISED = (1, 1.5, 2, 3)
_QUANTILE_SIZES = [30, 100, 300, QUANTILE_CELLS]
RECALLS = (0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995)


def run_sweep(
    models: Mapping[str, Any],
    table: Table,
    test: Table | None,
    options: ScanOptions,
    steps: Sequence[float] | np.ndarray | None,
    cluster: Cluster | None,
    progress: bool,
    outliers: Any,
) -> Sweep:
    """Scans on each size that `options.cells` or `steps` lists. Every grid is checked before the first is scanned."""
    requests = _requests(table, test, options, steps)
    comparisons = {}
    with cluster or nullcontext():
        for cells, request in requests.items():
            asked = with_outliers(replace(request, cluster=cluster, progress=progress), outliers)
            reports = run_scans(asked, models, subgroups=True)
            comparisons[cells] = Comparison(reports)
    return Sweep(comparisons)


def _requests(
    table: Table, test: Table | None, options: ScanOptions, steps: Sequence[float] | np.ndarray | None
) -> dict[int, ScanRequest]:
    if options.step is not None or (options.cells is not None and steps is not None):
        raise InputError("A sweep takes a list of either cells (an axis) or steps.")
    if options.cells is None and steps is None:
        advice = advice_for(table, asked_spacing(options))
        sizes = _QUANTILE_SIZES
        if advice.spacing == "equal":
            sizes = [round(advice.cells * factor) for factor in _TIMES_THE_ADVISED]
        return {
            cells: sampled_if_large(
                ScanRequest(table, test, options, grid_over(table, cells, advice.spacing))
            )
            for cells in sizes
        }
    listed = np.ravel(options.cells or []).tolist() if steps is None else map(cells_at, np.ravel(steps))
    sizes = sorted(set(listed))
    if len(sizes) < 2:
        raise InputError(f"A sweep needs two or more sizes of grid, not {sizes}.")
    return {cells: scan_request(table, test, structs.replace(options, cells=cells)) for cells in sizes}


def at_recalls(model: Any, recalls: Iterable[float]) -> dict[str, Any]:
    """The model at each recall, which is its name."""
    # Imported here, since scikit-learn is slow to load and a sweep does without it.
    from edcap_dist.classifiers.gated import GatedClassifier

    if not isinstance(model, GatedClassifier) or not model.is_calibrated:
        raise InputError("A curve takes a fitted Guard, or an EnAE that is not of the plain form.")
    models = {float(each.recall): each for each in map(model.at, recalls)}
    if not models:
        raise InputError("A curve needs at least one recall.")
    return {str(recall): models[recall] for recall in sorted(models)}


def curve_table(reports: Iterable[Report]) -> pd.DataFrame:
    lines = {
        float(each.name): {
            "excess": each.excess,
            "deficit": each.deficit,
            "accepted_share": each.accepted_share,
            "test_recall": each.recall,
        }
        for each in reports
    }
    return pd.DataFrame.from_dict(lines, "index").dropna(axis=1, how="all").rename_axis("recall")
