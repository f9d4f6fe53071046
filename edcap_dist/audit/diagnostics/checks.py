"""The checks behind a verdict: each is a way in which the bare criterion is known to mislead."""

import numpy as np
import pandas as pd

from edcap_dist.audit.diagnostics.probe import Probe, Rows, spread
from edcap_dist.core.advice import Fit, fit_of
from edcap_dist.core.criterion import TrainingCells, distinct_rows
from edcap_dist.core.errors import EdcapError
from edcap_dist.core.grid import Grid
from edcap_dist.store.findings import DeficitCauses, Outlier

# The points off the centres cost no more than the scan, unless that is tiny.
_FEWEST_POINTS, _MOST_POINTS = 1024, 4096
_RECALLED_ROWS = 2048
# One row in so many may be an outlier. Without them, the range must shrink by this factor.
_ROWS_AN_OUTLIER, _FEWEST_ROWS, _STRETCH = 200, 20, 2.0
_MOST_OUTLIERS = 20


def off_centre(probe: Probe) -> list[int] | None:
    """Counts by label. They are all 0 if the model answers only at the centres."""
    if probe.own.decoder.reject_label is None and probe.classes not in probe.own.decoder.score_labels:
        return None
    random, wanted = np.random.default_rng(0), min(max(_FEWEST_POINTS, probe.space.grid.cells), _MOST_POINTS)
    batches = (probe.space.draw(random, min(probe.batch, left)) for left in range(wanted, 0, -probe.batch))
    try:
        labels = np.concatenate(list(map(probe.labels, batches)))
    except EdcapError:
        return [0] * (probe.classes + 1)
    return np.bincount(labels, minlength=probe.classes + 1).tolist()


def check_rows(
    probe: Probe, rows: Rows, located: np.ndarray, used: np.ndarray, training: TrainingCells
) -> tuple[DeficitCauses, float, Fit]:
    """Deficit by cause, the recall of the rows and the grid's fit. `used` lists the rows behind the training cells."""
    owners, (_, cell, _) = rows.owners[used], training.distinct
    # The training cells were made by the same call, so they are in this order.
    entry = distinct_rows(np.column_stack([located[used], owners]))[1]
    missed = training.labels != training.owners
    won = np.bincount(cell, ~missed)[cell] > 0
    suspects, sample = np.flatnonzero((missed & ~won)[entry]), spread(np.arange(len(used)), _RECALLED_ROWS)
    asked, wrong = np.union1d(suspects, sample), np.zeros(len(used), bool)
    wrong[asked] = probe.own.label_rows(rows.X.iloc[used[asked]]) != owners[asked]
    has_wrong_row = np.bincount(entry, wrong) > 0
    causes = (missed & won, missed & ~won & ~has_wrong_row, missed & ~won & has_wrong_row)
    return (
        DeficitCauses(
            *(np.bincount(training.owners[each], minlength=probe.classes).tolist() for each in causes)
        ),
        float(1 - wrong[sample].mean()),
        fit_of(cell[entry, None], owners),
    )


def outliers(X: pd.DataFrame, grid: Grid) -> tuple[Outlier, ...]:
    """The features whose range a few rows have set. Every other row is then crowded into a part of the cells."""
    found, few = [], max(1, len(X) // _ROWS_AN_OUTLIER)
    for axis, (_, column) in zip(grid.axes, X.items(), strict=True):
        if axis.low is None or axis.high is None or len(X) < _FEWEST_ROWS:
            continue
        values = np.sort(column.to_numpy(np.float64))
        low, high = values[few], values[-1 - few]
        # A box that the user gave was not set by these values.
        is_their_range = (values[0], values[-1]) == (axis.low, axis.high)
        if not is_their_range or axis.high - axis.low <= _STRETCH * (high - low):
            continue
        reach = (high - low) * (_STRETCH - 1) / 2
        kept = values[(low - reach <= values) & (values <= high + reach)]
        furthest = values[0] if low - values[0] > values[-1] - high else values[-1]
        if kept[-1] > kept[0]:
            stretch = (axis.high - axis.low) / (kept[-1] - kept[0])
            found.append(Outlier(axis.name, len(values) - len(kept), float(furthest), float(stretch)))
    return tuple(sorted(found, key=lambda outlier: -outlier.stretch)[:_MOST_OUTLIERS])
