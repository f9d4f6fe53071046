"""A grid as a JSON file, which users may also write by hand."""

import json
import os
from typing import Annotated

from msgspec import Meta, Struct

from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import MOST_CELLS_PER_AXIS, Axis, Grid
from edcap_dist.core.options import Label
from edcap_dist.files.contents import read_json_records

FORMAT, FORMAT_VERSION = "edcap-dist-grid", 1


class _SavedAxis(Struct, forbid_unknown_fields=True):
    name: str
    cells: Annotated[int, Meta(ge=1, le=MOST_CELLS_PER_AXIS)] | None = None
    low: float | None = None
    high: float | None = None
    levels: Annotated[list[Label], Meta(max_length=MOST_CELLS_PER_AXIS)] | None = None

    def axis(self) -> Axis:
        if self.levels is not None:
            return Axis.at(self.name, self.levels)
        if self.cells is None:
            raise InputError(f"{self.name} needs cells, low and high, or levels.")
        return Axis.between(self.name, (self.low, self.high), self.cells)


class _SavedGrid(Struct):
    grid: Annotated[list[_SavedAxis], Meta(min_length=1)]


def grid_as_json(grid: Grid) -> str:
    saved = {"format": FORMAT, "format_version": FORMAT_VERSION, "grid": grid.to_json_records()}
    return json.dumps(saved, indent=2, ensure_ascii=False) + "\n"


def load_grid(path: str | os.PathLike[str]) -> Grid:
    """The grid in a file from `save_grid` or `edcap-dist grid`."""
    saved = read_json_records(path, _SavedGrid, FORMAT, FORMAT_VERSION, "a saved grid")[0]
    try:
        return Grid.from_axes([each.axis() for each in saved.grid])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
