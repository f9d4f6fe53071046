"""Scans the same models on grids of several sizes."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from edcap_dist.audit.request import ScanRequest, advice_for, grid_over, sampled_if_large, scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import cells_at
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.tables import Table
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.sweep import Sweep
from edcap_dist.runtime.cluster.connection import Cluster

_TIMES_THE_ADVISED = (1, 1.5, 2, 3)


def run_sweep(
    models: Mapping[str, Any],
    table: Table,
    test: Table | None,
    options: ScanOptions,
    steps: Sequence[float] | np.ndarray | None,
    cluster: Cluster | None,
    progress: bool,
) -> Sweep:
    """`options.cells` lists the sizes. Every grid is checked before the first is scanned."""
    requests = _requests(table, test, options, steps)
    comparisons = {}
    with cluster or nullcontext():
        for cells, request in requests.items():
            reports = run_scans(replace(request, cluster=cluster, progress=progress), models, subgroups=True)
            comparisons[cells] = Comparison(reports)
    return Sweep(comparisons)


def _requests(
    table: Table, test: Table | None, options: ScanOptions, steps: Sequence[float] | np.ndarray | None
) -> dict[int, ScanRequest]:
    if options.step is not None or (options.cells is not None and steps is not None):
        raise InputError("A sweep takes a list of either cells (an axis) or steps.")
    if options.cells is None and steps is None:
        advised = advice_for(table).cells
        sizes = [round(advised * factor) for factor in _TIMES_THE_ADVISED]
        return {
            cells: sampled_if_large(ScanRequest(table, test, options, grid_over(table, cells)))
            for cells in sizes
        }
    sizes = sorted(
        set(np.ravel(options.cells or []).tolist() if steps is None else map(cells_at, np.ravel(steps)))
    )
    if len(sizes) < 2:
        raise InputError(f"A sweep needs two or more sizes of grid, not {sizes}.")
    return {cells: scan_request(table, test, structs.replace(options, cells=cells)) for cells in sizes}
