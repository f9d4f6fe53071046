"""Scans the same models on grids of several sizes."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from msgspec import structs

from edcap_dist.audit.grid_choice import GridChoice, advice_for, choose_grid, grid_over, sampled_if_large
from edcap_dist.audit.run import Audit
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
    steps: Sequence[float] | None,
    cluster: Cluster | None,
    progress: bool,
) -> Sweep:
    """`options.cells` lists the sizes. Every grid is checked before the first is scanned."""
    layouts = _layouts(table, options, steps)
    with cluster or nullcontext():
        return Sweep(
            {
                cells: Comparison(
                    Audit(table, test, layout, None, cluster, progress).run(models, subgroups=True)
                )
                for cells, layout in layouts.items()
            }
        )


def _layouts(table: Table, options: ScanOptions, steps: Sequence[float] | None) -> dict[int, GridChoice]:
    if options.step is not None or (options.cells is not None and steps is not None):
        raise InputError("A sweep takes a list of either cells (an axis) or steps.")
    if options.cells is None and steps is None:
        advised = advice_for(table).cells
        sizes = [round(advised * factor) for factor in _TIMES_THE_ADVISED]
        return {cells: sampled_if_large(GridChoice(grid_over(table, cells), options)) for cells in sizes}
    sizes = sorted(
        set(np.ravel(options.cells or []).tolist() if steps is None else map(cells_at, np.ravel(steps)))
    )
    if len(sizes) < 2:
        raise InputError(f"A sweep needs two or more sizes of grid, not {sizes}.")
    return {cells: choose_grid(table, None, structs.replace(options, cells=cells)) for cells in sizes}
