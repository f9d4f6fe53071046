"""Which columns an audit needs. The others, such as ids, dates and free text, are left out before they are read."""

import os
from collections.abc import Iterable
from typing import Any

from edcap_dist.core.grid import Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.files.grid_file import load_grid
from edcap_dist.lowering.calling.inputs import used_columns
from edcap_dist.report.gate import QualityGate
from edcap_dist.store import manifest
from edcap_dist.store.locations import Location


def needed_columns(
    models: Iterable[Any],
    options: ScanOptions,
    grid: Any = None,
    stores: Iterable[Location | None] = (),
    gate: QualityGate | None = None,
) -> set[str] | None:
    """Those that a model reads, or that a given grid, a store or a baseline has an axis for. None means all."""
    used = [used_columns(model) for model in models]
    if None in used or options.cells is not None or options.step is not None:
        return None
    grid = load_grid(grid) if isinstance(grid, str | os.PathLike) else grid
    if isinstance(grid, Grid):
        return set(grid.names).union(*filter(None, used))
    earlier = [stored["grid"] for stored in filter(None, map(manifest.read_any, filter(None, stores)))]
    earlier += [baseline.grid for baseline in (gate.baselines if gate else ())]
    return {axis["name"] for axes in earlier[:1] for axis in axes}.union(*filter(None, used))
