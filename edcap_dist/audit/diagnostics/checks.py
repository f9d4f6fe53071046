"""The checks behind a verdict, which every scan runs. Each covers a way in which the bare criterion misleads."""

import math
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.audit.diagnostics.points import PointLabeller, Rows, spread
from edcap_dist.core.advice import fit_of
from edcap_dist.core.criterion import TrainingCells, distinct_rows
from edcap_dist.core.errors import EdcapError
from edcap_dist.core.grid import Grid
from edcap_dist.store.findings import Checks, DeficitCauses, Outlier

# The points off the centres cost no more than the scan, unless that is tiny.
_FEWEST_POINTS, _MOST_POINTS = 1024, 4096
_RECALLED_ROWS = 2048
# One row in so many may be an outlier. Without them, the range must shrink by this factor.
_ROWS_AN_OUTLIER, _FEWEST_ROWS, _STRETCH = 200, 20, 2.0
_MOST_OUTLIERS = 20

# Copies count if a random split has less than this chance of so many, and they add this share to a class's rows.
_CHANCE, _SHARE = 1e-3, 0.05
_EXPONENTS = np.geomspace(0.02, 20, 24)[:, None]
# Values this near, as a share of their range, differ only by how they were written or parsed.
_GRAIN = 2.0**-30


def off_centre(labeller: PointLabeller) -> list[int] | None:
    """The counts by label of random points. They are all 0 if the model answers only at the centres."""
    decoder, space, batch = labeller.own.decoder, labeller.space, labeller.batch
    if decoder.reject_label is None and labeller.classes not in decoder.score_labels:
        return None
    random, wanted = np.random.default_rng(0), min(max(_FEWEST_POINTS, space.grid.cells), _MOST_POINTS)
    batches = (space.draw(random, min(batch, left)) for left in range(wanted, 0, -batch))
    try:
        labels = np.concatenate(list(map(labeller.labels, batches)))
    except EdcapError:
        return [0] * (labeller.classes + 1)
    return np.bincount(labels, minlength=labeller.classes + 1).tolist()


def check_rows(
    labeller: PointLabeller, rows: Rows, located: np.ndarray, used: np.ndarray, training: TrainingCells
) -> Checks:
    """The checks that need labelled rows. `used` lists the rows behind the training cells."""
    owners, (_, cell, _) = rows.owners[used], training.distinct
    # The training cells were made by the same call, so they are in this order.
    entry = distinct_rows(np.column_stack([located[used], owners]))[1]
    missed = training.labels != training.owners
    won = np.bincount(cell, ~missed)[cell] > 0
    suspects, sample = np.flatnonzero((missed & ~won)[entry]), spread(np.arange(len(used)), _RECALLED_ROWS)
    asked, labels = np.union1d(suspects, sample), owners.copy()
    labels[asked] = labeller.own.label_rows(rows.X.iloc[used[asked]])
    wrong = labels != owners
    has_wrong_row = np.bincount(entry, wrong) > 0
    causes = (missed & won, missed & ~won & ~has_wrong_row, missed & ~won & has_wrong_row)
    by_class = (np.bincount(training.owners[each], minlength=labeller.classes).tolist() for each in causes)
    return Checks(
        deficit_causes=DeficitCauses(*by_class),
        training_recall=float(1 - wrong[sample].mean()),
        fit=fit_of(cell[entry, None], owners),
        **_agreement(labels[sample], training.labels[entry[sample]], labeller.classes),
    )


def check_unlabelled_rows(labeller: PointLabeller, X: pd.DataFrame, located: np.ndarray) -> Checks:
    own, sample = labeller.own, spread(np.flatnonzero((located >= 0).all(axis=1)), _RECALLED_ROWS)
    try:
        return Checks(
            **_agreement(own.label_rows(X.iloc[sample]), own.label_cells(located[sample]), own.classes)
        )
    except EdcapError:  # It answers only at the cells' centres.
        return Checks()


def _agreement(at_rows: np.ndarray, at_cells: np.ndarray, classes: int) -> dict[str, Any]:
    same = at_rows == at_cells
    parts = {"agreement": same, "answered_agreement": same[at_rows < classes]}
    return {name: float(part.mean()) for name, part in parts.items() if len(part)}


def outliers(X: pd.DataFrame, grid: Grid) -> tuple[Outlier, ...]:
    """The features whose range a few rows have set. Every other row is then crowded into a part of the equal cells."""
    found = []
    for axis, (_, column) in zip(grid.axes, X.items(), strict=True):
        if axis.low is None or axis.high is None or axis.edges:
            continue
        values = np.sort(
            column.dropna().to_numpy(np.float64) if axis.missing else column.to_numpy(np.float64)
        )
        if len(values) < _FEWEST_ROWS:
            continue
        few = max(1, len(values) // _ROWS_AN_OUTLIER)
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


def copied_rows(X: pd.DataFrame, owners: np.ndarray, test: pd.DataFrame, test_owners: np.ndarray) -> int:
    """The test rows that are training rows too, or 0 if the table's own repeats explain them."""
    classes = np.concatenate([owners, test_owners])
    keys = classes.astype(np.uint64)
    for (_, column), (_, other) in zip(X.items(), test.items(), strict=True):
        keys = pd.util.hash_array(keys) + _codes(np.asarray(column), np.asarray(other)).astype(np.uint64)
    rows, distinct = pd.factorize(keys)
    trained, tested = (np.bincount(part, minlength=len(distinct)) for part in np.split(rows, [len(X)]))
    copies = int(tested[trained > 0].sum())
    # An even split of very few distinct rows can give the same half twice.
    is_same = np.array_equal(trained, tested) and len(distinct) > 2 * (classes.max() + 1)
    if not copies or is_same or (copies == len(test) and trained.max() == 1):
        return copies
    owner = np.zeros(len(distinct), np.intp)
    owner[rows] = classes
    return copies if _are_too_many(trained, tested, owner) else 0


def _are_too_many(trained: np.ndarray, tested: np.ndarray, owner: np.ndarray) -> bool:
    """Whether a random split of each class would seldom put the distinct rows on the two sides in this way."""
    times, in_test = trained + tested, np.bincount(owner, tested > 0)
    to_test = np.bincount(owner, tested)[owner] / np.bincount(owner, times)[owner]
    # Too many rows are on both sides, or too many of those that occur once are on the training side.
    for seen, chances in (
        ((trained > 0) & (tested > 0), np.maximum(1 - to_test**times - (1 - to_test) ** times, 0)),
        ((times == 1) & (tested == 0), (times == 1) * (1 - to_test)),
    ):
        surplus = np.bincount(owner, seen - chances)[in_test > 0] / in_test[in_test > 0]
        # Chernoff's bound on the chance of so many.
        each, repeats = np.unique(chances, return_counts=True)
        logs = np.log1p(each * np.expm1(_EXPONENTS)) @ repeats - _EXPONENTS[:, 0] * seen.sum()
        if surplus.mean() > _SHARE and logs.min() < math.log(_CHANCE):
            return True
    return False


def _codes(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A whole number for each value of both columns, which is the same for a value in any type."""
    try:
        values = np.concatenate([one.astype(np.float64), other.astype(np.float64)])
    except (TypeError, ValueError):
        return pd.factorize(np.concatenate([one.astype(object), other.astype(object)]))[0]
    with np.errstate(all="ignore"):
        for narrow in (np.float32, np.float16):
            rounded = values.astype(narrow)
            kept = rounded == values
            if kept.all() or not (kept[: len(one)].all() or kept[len(one) :].all()):
                continue
            values = rounded.astype(np.float64) if np.isfinite(rounded).all() else values
        return pd.factorize(np.rint((values - values.min()) / (np.ptp(values) * _GRAIN or 1)))[0]
