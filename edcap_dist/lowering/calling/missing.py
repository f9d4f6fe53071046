"""Tries a model on missing values, and refuses one that cannot take them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.grid import Grid
from edcap_dist.core.values import listed
from edcap_dist.lowering.calling.black_box import refuse_hidden_nan
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network, call
from edcap_dist.lowering.calling.library import is_all_library_code

_MISSING_SHARE, _TRIED_CELLS = 1 / 8, 16


def with_gaps(grid: Grid, cells: np.ndarray) -> np.ndarray:
    """The cells with some values made missing. A sample can pass over that one cell of a long axis."""
    chosen = np.random.RandomState(0).random(cells.shape) < _MISSING_SHARE
    return np.where(chosen & [axis.missing for axis in grid.axes], np.array(grid.shape) - 1, cells)


def try_cells(model: Any, own: ModelLabeller, cells: np.ndarray) -> None:
    """Raises an error if the model fails at these cells, or picks its labels there among scores that are NaN."""
    own.label_cells(cells)
    if is_all_library_code(model):
        refuse_hidden_nan(model, own.feed.at(cells))
    elif isinstance(model, Network):
        try:
            scoring = model.scoring()
        except InputError:  # It gives labels alone.
            return
        if scoring is not model and np.isnan(call(scoring, own.feed.at(cells))).any():
            raise InputError("The model's scores are NaN.")


def refuse_if_missing_is_the_cause(
    model: Any, grid: Grid, labeller_for: Callable[[np.ndarray], ModelLabeller]
) -> None:
    """For a model that has failed on this grid. `labeller_for` makes its labeller, given cells to try it on."""
    whole = grid.sample(_TRIED_CELLS) % [max(1, axis.present_cells) for axis in grid.axes]
    faults: dict[str, EdcapError] = {}
    # A model that fails without missing values too has another fault.
    with suppress(EdcapError):
        try_cells(model, own := labeller_for(whole), whole)
        for position, axis in enumerate(grid.axes):
            try:
                if axis.missing:
                    try_cells(
                        model, own, np.where(np.arange(len(grid.axes)) == position, axis.cells - 1, whole)
                    )
            except EdcapError as error:
                faults[axis.name] = error
    _refuse(faults)


def labels_of_rows(own: ModelLabeller, table: pd.DataFrame) -> np.ndarray:
    """As `own.label_rows`, but the columns are named if their missing values make the model fail."""
    try:
        return own.label_rows(table)
    except EdcapError:
        absent, faults = table.isna().to_numpy(), {}
        with suppress(EdcapError):
            own.label_rows(table[~absent.any(axis=1)][:_TRIED_CELLS])
            for position in np.flatnonzero(absent.any(axis=0)):
                # Of the rows that lack it, the one that lacks least else.
                lacking = np.flatnonzero(absent[:, position])
                try:
                    own.label_rows(table.iloc[[lacking[absent[lacking].sum(axis=1).argmin()]]])
                except EdcapError as error:
                    faults[str(table.columns[position])] = error
        _refuse(faults)
        raise


def _refuse(faults: dict[str, EdcapError]) -> None:
    for fault in faults.values():
        raise InputError(
            f"The model cannot take the missing values in {listed(faults)}. Put an imputer before it, or leave "
            f"those rows out with drop_missing=True (--drop-missing). {str(fault).splitlines()[0]}"
        ) from fault.__cause__
