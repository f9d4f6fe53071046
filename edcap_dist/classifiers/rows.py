"""The user's rows and labels: checking them, and turning rows into points and points into the unit cube."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import unused_label
from edcap_dist.graph import nodes, reference

Levels = dict[int, list[Any]]
MOST_LEVELS = 1000
_BATCH_VALUES = 1 << 22


@contextmanager
def as_input_errors() -> Iterator[None]:
    """scikit-learn's complaints about data are clear already; they only need our type."""
    try:
        yield
    except (InputError, NotFittedError):
        raise
    except ValueError as error:
        raise InputError(str(error)) from error


def find_levels(X: Any, most: int | None = MOST_LEVELS) -> Levels:
    """The values of each text or categorical column of a DataFrame."""
    levels: Levels = {}
    for position, (name, column) in enumerate(X.items() if isinstance(X, pd.DataFrame) else ()):
        kind = pd.api.types.infer_dtype(column)
        if kind in ("string", "categorical"):
            levels[position] = pd.Categorical(column).remove_unused_categories().categories.tolist()
            if most and len(levels[position]) > most:
                raise InputError(f"Column {name!r} has {len(levels[position])} different texts. Is it an ID?")
        elif kind.startswith(("date", "time", "period")) or kind in ("mixed", "mixed-integer"):
            raise InputError(f"Column {name!r} holds {kind} values. A feature is all numbers or all text.")
    return levels


def index_levels(X: Any, levels: Levels) -> Any:
    """`X` with each level replaced by its index, and a missing one by NaN."""
    if not levels:
        return X
    table = X.copy() if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X, object))
    for position, known in levels.items():
        if position < table.shape[1]:  # Too few columns get scikit-learn's message later.
            column = table.iloc[:, position]
            indices = pd.Index(known).get_indexer(column.astype(object))
            for row in np.flatnonzero((indices < 0) & column.notna()):
                found = repr(column.tolist()[row])
                raise InputError(f"Column {column.name!r} has {found} in row {row}. Its levels are {known}.")
            table.isetitem(position, np.where(indices < 0, np.nan, indices))
    return table if isinstance(X, pd.DataFrame) else table.to_numpy()


def check_finite(points: np.ndarray, names: np.ndarray | None) -> None:
    if not np.isfinite(points).all():
        row, position = np.argwhere(~np.isfinite(points))[0]
        column = int(position) if names is None else names[position]
        found = "a missing value (NaN)" if np.isnan(points[row, position]) else "an infinite value"
        raise InputError(
            f"Column {column!r} has {found} in row {row}. Fill it in or leave the row out,"
            " or use a Guard around a model that takes such rows."
        )


def unit_map(points: np.ndarray, pixels: bool) -> tuple[np.ndarray, np.ndarray]:
    """The shift and scale that take each feature to [0, 1]. Pixels share one range."""
    low, high = points.min(axis=0).astype(np.float64), points.max(axis=0).astype(np.float64)
    if pixels:
        low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
    with np.errstate(over="ignore"):
        scale = 1 / np.where(high > low, high - low, 1)
    for position in np.flatnonzero((scale == 0) | np.isinf(scale)):
        raise InputError(
            f"Column {position} runs from {low[position]} to {high[position]}, which cannot be scaled."
        )
    return low, scale


def unit_node(point: nodes.Node, shift: np.ndarray, scale: np.ndarray, levels: Levels) -> nodes.Node:
    """What the members see: numbers scaled to [0, 1], and a unit for each level of a text feature."""
    if not levels:
        return nodes.Rescale(point, shift, scale)
    parts: list[nodes.Node] = []
    for textual, run in groupby(range(len(shift)), levels.__contains__):
        positions = list(run)
        if textual:
            parts += [_one_hot(nodes.Slice(point, each, each + 1), len(levels[each])) for each in positions]
        else:
            numbers = nodes.Slice(point, positions[0], positions[-1] + 1)
            parts.append(nodes.Rescale(numbers, shift[positions], scale[positions]))
    return nodes.Concat(tuple(parts))


def _one_hot(index: nodes.Node, count: int) -> nodes.Node:
    # Level i has reached i - 1/2 and has not reached i + 1/2.
    reached = nodes.Step(nodes.Affine(index, np.ones((1, count)), 0.5 - np.arange(count)))
    return nodes.Affine(reached, np.eye(count) - np.eye(count, k=-1), np.zeros(count))


def unit_inputs(points: np.ndarray, unit: nodes.Node) -> np.ndarray:
    """The float32 value of `unit`, in batches so that a large set of images is never whole in float64."""
    inputs = np.empty((len(points), unit.width), np.float32)
    rows = max(1, _BATCH_VALUES // unit.width)
    for start in range(0, len(points), rows):
        inputs[start : start + rows] = reference.evaluate(points[start : start + rows], unit)[0]
    return inputs


def check_labels(y: Any) -> None:
    """Refuses labels that cannot be sorted, which scikit-learn reports as a failed comparison."""
    labels = np.asarray(y)
    if labels.dtype == object and labels.ndim:
        for row in np.argwhere(pd.isna(labels))[:, 0]:
            raise InputError(f"The label of row {row} is missing.")
        if len({isinstance(label, str) for label in labels.flat}) > 1:
            raise InputError("The labels are a mix of text and other values.")


def reject_label_for(classes: np.ndarray, wanted: Any) -> Any:
    """The wanted label; by default -1 among numbers and "rejected" among text, or the like if taken."""
    taken = classes.tolist()
    if wanted is None:
        return unused_label(taken)
    if wanted in taken:
        raise InputError(f"reject_label {wanted!r} is one of the classes.")
    return wanted


def with_reject_label(classes: np.ndarray, reject_label: Any) -> np.ndarray:
    """The classes and then the reject label, in a type that holds them all unchanged."""
    labels = [*classes.tolist(), reject_label]
    if classes.dtype != object:
        narrowest = (
            np.min_scalar_type(reject_label)
            if isinstance(reject_label, int)
            else np.array(reject_label).dtype
        )
        if (narrowest.kind == "U") == (classes.dtype.kind == "U"):
            common = np.int64 if classes.dtype == np.uint64 and classes.max() < 1 << 63 else classes.dtype
            candidate = np.array(labels, np.result_type(common, narrowest))
            if candidate.tolist() == labels:
                return candidate
    return np.array(labels, object)
