"""From the user's rows to points (numbers, with text as level indices), and from points to the unit cube."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from edcap_dist.core.errors import InputError
from edcap_dist.graph import nodes, reference

Levels = dict[int, list[Any]]
_MOST_LEVELS = 1000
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


def find_levels(X: Any) -> Levels:
    """The values of each text or categorical column of a DataFrame."""
    levels: Levels = {}
    for position, (name, column) in enumerate(X.items() if isinstance(X, pd.DataFrame) else ()):
        kind = pd.api.types.infer_dtype(column)
        if kind in ("string", "categorical"):
            levels[position] = pd.Categorical(column).remove_unused_categories().categories.tolist()
            if len(levels[position]) > _MOST_LEVELS:
                raise InputError(f"Column {name!r} has {len(levels[position])} different texts. Is it an ID?")
        elif kind.startswith(("date", "time", "period")) or kind in ("mixed", "mixed-integer"):
            raise InputError(f"Column {name!r} holds {kind} values. A feature is all numbers or all text.")
    return levels


def index_levels(X: Any, levels: Levels, refuse_unseen: bool = True) -> Any:
    """`X` with each level replaced by its index, and an unseen one by -1."""
    if not levels:
        return X
    table = X.copy() if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X, object))
    for position, known in levels.items():
        if position < table.shape[1]:  # Too few columns get scikit-learn's message later.
            column = table.iloc[:, position]
            indices = pd.Index(known).get_indexer(column.astype(object))
            for row in np.flatnonzero(indices < 0 if refuse_unseen else column.isna()):
                found = "a missing value" if pd.isna(column.iloc[row]) else repr(column.tolist()[row])
                raise InputError(f"Column {column.name!r} has {found} in row {row}. Its levels are {known}.")
            table.isetitem(position, indices)
    return table if isinstance(X, pd.DataFrame) else table.to_numpy()


def check_finite(points: np.ndarray, names: np.ndarray | None) -> None:
    if not np.isfinite(points).all():
        row, position = np.argwhere(~np.isfinite(points))[0]
        column = int(position) if names is None else names[position]
        found = "a missing value (NaN)" if np.isnan(points[row, position]) else "an infinite value"
        raise InputError(f"Column {column!r} has {found} in row {row}.")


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
