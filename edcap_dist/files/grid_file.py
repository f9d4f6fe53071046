"""A grid as a JSON file, which users may also write by hand."""

import json
import os
from typing import Annotated

from msgspec import Meta, Struct, to_builtins

from edcap_dist.core.axis import MOST_CELLS_PER_AXIS
from edcap_dist.core.grid import NEWEST_FORMAT, Grid
from edcap_dist.core.options import Label, checks_keywords
from edcap_dist.files.contents import naming, read_json_records

FORMAT = "edcap-dist-grid"


class _SavedAxis(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    cells: Annotated[int, Meta(ge=1, le=MOST_CELLS_PER_AXIS)] | None = None
    low: float | None = None
    high: float | None = None
    levels: Annotated[list[Label], Meta(max_length=MOST_CELLS_PER_AXIS)] | None = None
    edges: list[float] | None = None
    values: list[float] | None = None
    missing: bool = False


class _SavedGrid(Struct):
    grid: Annotated[list[_SavedAxis], Meta(min_length=1)]


def grid_as_json(grid: Grid) -> str:
    saved = {"format": FORMAT, "format_version": grid.format_version, "grid": grid.to_json_records()}
    return json.dumps(saved, indent=2, ensure_ascii=False) + "\n"


@checks_keywords
def load_grid(path: str | os.PathLike[str]) -> Grid:
    """Read a grid from a JSON file.

    Parameters
    ----------
    path : str or Path
        A file from `save_grid` or `edcap-dist grid`, or one written by hand in the same form.

    Returns
    -------
    Grid

    Examples
    --------
    >>> import edcap_dist as ed
    >>> ed.save_grid(ed.Grid([(0, 1), (0, 5)], 10), "grid.json")
    >>> ed.load_grid("grid.json").shape
    (10, 10)
    """
    saved = read_json_records(path, _SavedGrid, FORMAT, NEWEST_FORMAT, "a saved grid")[0]
    with naming(path):
        return Grid.from_records(to_builtins(saved.grid))
