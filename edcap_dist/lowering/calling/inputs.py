"""A model's input for cells and rows, in the form that it was fitted on: an array, or named columns."""

import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.axis import Axis
from edcap_dist.core.box import Box
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid, default_names
from edcap_dist.core.space import as_column, missing_mark, typed_values
from edcap_dist.core.values import listed
from edcap_dist.lowering.calling.library import package, stages

_MOST_SHAPES, _TRIED_ROWS = 4, 128
# The wrappers that hand their rows, unchecked, to these members.
_MEMBERS: dict[str, Callable[[Any], Iterable[Any]]] = {
    "CalibratedClassifierCV": lambda model: (fold.estimator for fold in model.calibrated_classifiers_),
    "FixedThresholdClassifier": lambda model: [getattr(model, "estimator_", model.estimator)],
    "StackingClassifier": lambda model: model.estimators_,
    "TunedThresholdClassifierCV": lambda model: [model.estimator_],
    "VotingClassifier": lambda model: model.estimators_,
}


@dataclass(frozen=True)
class Feed:
    """Makes a model's input from cells or rows."""

    values: list[Any]  # for each axis, what the model is given at each cell
    order: list[int]  # the axis behind each of the model's columns
    names: list[str] | None  # of the model's columns, if it takes a DataFrame
    dtype: str = "float64"  # that numbers within a box are rounded to
    in_polars: bool = False  # whether its DataFrame is of Polars

    def at(self, indices: np.ndarray) -> Any:
        """The model's input for the cells at the `(n, axes)` indices."""
        if self._numeric:
            values, starts = self._joined
            return self._named(values.take(indices + starts))
        return self._assemble([self.values[axis].take(indices[:, axis]) for axis in self.order])

    def within(self, box: Box) -> Any:
        """The model's input for the box's cells. It is always new, since a model may keep it or write to it."""
        if self._numeric:
            return self._named(self._points(box))
        return self._assemble([_spread(self.values[axis], box, axis) for axis in self.order])

    def rows(self, table: pd.DataFrame) -> Any:
        """The model's input for a table whose columns are the grid's axes."""
        if self.names is not None:
            return self._converted(table.iloc[:, self.order].set_axis(self.names, axis=1))
        text = any(axis.dtype == object for axis in self.values)
        return table.to_numpy(object if text else np.float64)[:, self.order]

    @property
    def is_in_order(self) -> bool:
        """Whether the model's columns are all the axes, in their order."""
        return self.order == list(range(len(self.values)))

    @cached_property
    def _templates(self) -> dict[tuple[int, ...], list[tuple[Box, np.ndarray]]]:
        """By shape, the last batches that no thread is working on."""
        return {}

    @cached_property
    def _numeric(self) -> bool:
        return all(isinstance(axis, np.ndarray) and axis.dtype == np.float64 for axis in self.values)

    @cached_property
    def _joined(self) -> tuple[np.ndarray, np.ndarray]:
        """All axes' values end to end, and where each starts."""
        return np.concatenate(self.values), np.cumsum([0, *map(len, self.values[:-1])])

    def _points(self, box: Box) -> np.ndarray:
        """The box's centres. A batch differs from the last in an axis or two, so the others are copied."""
        if box.shape not in self._templates and len(self._templates) >= _MOST_SHAPES:
            self._templates.clear()
        idle = self._templates.setdefault(box.shape, [])
        try:
            previous, template = idle.pop()
        except IndexError:
            previous, template = None, np.empty((box.cells, len(self.values)), self.dtype)
        points = box.fill(template, self.values, previous).copy()
        idle.append((box, template))
        return points

    def _named(self, points: np.ndarray) -> Any:
        points = points if self.is_in_order else points[:, self.order]
        if self.names is None:
            return points
        return self._converted(pd.DataFrame(points, columns=self.names, copy=False))

    def _assemble(self, columns: list[Any]) -> Any:
        if self.names is None:
            return np.column_stack(columns)
        named = dict(zip(self.names, map(as_column, columns), strict=True))
        return self._converted(pd.DataFrame(named, copy=False))

    def _converted(self, frame: pd.DataFrame) -> Any:
        return import_module("polars").from_pandas(frame) if self.in_polars else frame


def feed_for(model: Any, grid: Grid, table: pd.DataFrame | None, may_skip: bool = False) -> Feed:
    """The model's feed. Columns are matched by name where both sides have names, and else by position.

    With `may_skip`, the grid may have axes for which the model has no name.
    """
    names, expected = fitted_on(model)
    order = list(range(len(grid.axes)))
    has_header = table is not None and all(isinstance(name, str) for name in table.columns)
    named = has_header or grid.names != default_names(len(order))
    if names is not None and (named or (table is None and sorted(names) == sorted(grid.names))):
        used, axes = used_columns(model) or names, set(grid.names)
        names = names if len(used) == len(names) else [n for n in names if n in axes or n in used]
        meant = as_named_in(grid.names, names)
        if sorted(meant) != sorted(name for name in grid.names if name in meant or not may_skip):
            raise InputError(f"The model's features differ from the data's: {difference(meant, grid.names)}.")
        order = [grid.names.index(name) for name in meant]
    elif expected is not None and expected != len(grid.axes):
        raise InputError(
            f"The model takes {expected} features, but there are {len(grid.axes)}: {listed(grid.names)}."
        )
    elif expected is None and has_header and hasattr(model, "predict"):
        names = grid.names
    if categories := categorical_columns(model):
        _require_levels([grid.axes[order[column]] for column in categories])
        # An array would turn whole numbers into floats, which it refuses as categories.
        names = names or model.feature_names_
    feed = _feed(grid, table, order, names)
    is_function = callable(model) and not hasattr(model, "predict") and package(type(model)) != "edcap_dist"
    if is_function and names is None and table is not None and has_header:
        return _suited_to(model, feed, _feed(grid, table, order, grid.names), table)
    return feed


def fitted_on(model: Any) -> tuple[list[str] | None, int | None]:
    """The names and the number of a model's columns, as far as it tells them."""
    if _is_catboost(model):
        names = model.feature_names_
        return None if names == list(map(str, range(len(names)))) or "" in names else names, len(names)
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else list(map(str, names)), getattr(model, "n_features_in_", None)


def categorical_columns(model: Any) -> list[int]:
    """The positions of the columns that a model reads as categories whatever their type."""
    return model.get_cat_feature_indices() if _is_catboost(model) else []


def _is_catboost(model: Any) -> bool:
    return "catboost" in map(package, type(model).__mro__) and model.is_fitted()


def _require_levels(axes: list[Axis]) -> None:
    for axis in axes:
        if axis.levels is None:
            raise InputError(f"The model reads {axis.name} as categories, so the grid must list its levels.")
        if axis.missing:
            raise InputError(
                f"CatBoost takes no missing categories, but {axis.name} has some. Fill them in as for training,"
                " or leave those rows out: drop_missing=True, or --drop-missing."
            )


def used_columns(model: Any) -> list[str] | None:
    """The names of the columns that a model needs, if it has names. A ColumnTransformer does without those it drops."""
    if (names := fitted_on(model)[0]) is None:
        return None
    first = stages(model)[0]
    kind = type(first).__name__ if package(type(first)) == "sklearn" else ""
    if kind == "ColumnTransformer":
        kept = (name for name, part, _ in first.transformers_ if part != "drop")
        used = {names[position] for name in kept for position in first._transformer_to_input_indices[name]}
    elif kind in _MEMBERS and not getattr(first, "passthrough", False):
        used = {name for member in _MEMBERS[kind](first) for name in used_columns(member) or names}
    else:
        return names
    return [name for name in names if name in used]


def ignored_among(columns: Sequence[Any], needed: Collection[str] | None) -> list[str]:
    """The columns that are not needed. There are none if a needed one is absent, so that an error names both."""
    if not needed or not all(isinstance(name, str) for name in columns):
        return []
    kept = set(as_named_in(list(columns), list(needed)))
    return [name for name in columns if name not in kept] if kept <= set(columns) else []


def _feed(grid: Grid, table: pd.DataFrame | None, order: list[int], names: list[str] | None) -> Feed:
    values = [
        (_array_values if names is None else typed_values)(
            axis, None if table is None or axis.levels is None else table.iloc[:, position]
        )
        for position, axis in enumerate(grid.axes)
    ]
    return Feed(values, order, names)


def _suited_to(function: Any, plain: Feed, framed: Feed, table: pd.DataFrame) -> Feed:
    """An array, unless the function takes some rows only as a frame, or answers otherwise without their categories."""
    rows = table.iloc[:: 1 + len(table) // _TRIED_ROWS]
    rows = rows if (complete := rows.dropna()).empty else complete

    def answers(feed: Feed) -> np.ndarray | Exception:
        try:
            points = feed.rows(rows.copy()) if len(rows) else feed.at(np.zeros((2, table.shape[1]), int))
            return np.asarray(function(points))
        except Exception as error:
            return error

    if isinstance(on_array := answers(plain), np.ndarray):
        on_frame = answers(framed) if (table.dtypes == "category").any() else on_array
        is_alike = (
            on_frame is on_array or isinstance(on_frame, Exception) or np.array_equal(on_array, on_frame)
        )
        return plain if is_alike else framed
    for feed in [framed, *[replace(framed, in_polars=True)] * ("polars" in sys.modules)]:
        if isinstance(answers(feed), np.ndarray):
            return feed
    # It will fail again, and had best do so on the form that it was written for.
    return framed if isinstance(on_array, AttributeError) else plain


def _array_values(axis: Axis, column: pd.Series | None) -> np.ndarray:
    """The value at each cell, for a model that takes an array."""
    if axis.missing and axis.is_text:
        return np.append(axis.centres[:-1], np.array([missing_mark(column)], object))
    return axis.centres


def as_named_in(columns: list[str], names: list[str]) -> list[str]:
    """The columns that a model's names stand for. Exporters put _ for punctuation, and before a leading digit."""

    def key(name: str) -> str:
        return re.sub(r"[^\w+]", "_", name).lstrip("_")

    keys, exact = [key(column) for column in columns], set(columns)
    return [columns[keys.index(key(n))] if n not in exact and keys.count(key(n)) == 1 else n for n in names]


def difference(expected: list[str], given: list[str]) -> str:
    """The missing and the unexpected names, for an error message."""
    missing, extra = [n for n in expected if n not in given], [n for n in given if n not in expected]
    kinds = {"missing": missing, "unexpected": extra}
    parts = [f"{kind} {listed(names)}" for kind, names in kinds.items() if names]
    return "; ".join(parts) or "a name is repeated"


def _spread(values: Any, box: Box, axis: int) -> Any:
    """The axis's value at each of the box's cells."""
    inner = math.prod(box.shape[axis + 1 :])
    once = np.arange(box.start[axis], box.stop[axis]).repeat(inner)
    return values.take(np.tile(once, box.cells // len(once)))
