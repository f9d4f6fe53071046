"""A diff's rules in words, over the user's own columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid
from edcap_dist.core.values import json_value, listed
from edcap_dist.store.changes import Condition

_MOST_LEVELS = 8


def in_words(conditions: Sequence[Condition], grid: Grid) -> str:
    """Such as "glucose 127 to 154 and age up to 29". A range includes its ends."""
    parts = [_worded(grid.axes[each.axis], each.mask(grid.axes[each.axis])) for each in conditions]
    has_commas = any(" or " in part for part in parts)
    return ("; and " if has_commas and len(parts) > 1 else " and ").join(parts) or "anywhere"


def as_values(conditions: Sequence[Condition], grid: Grid) -> dict[str, dict[str, Any]]:
    """By column, `low` and `high` (None at an open end) or `levels`, and whether `missing` values are included."""
    return {
        grid.names[each.axis]: _bounds(grid.axes[each.axis], each.mask(grid.axes[each.axis]))
        for each in conditions
    }


def _bounds(axis: Axis, mask: np.ndarray) -> dict[str, Any]:
    cells, centres = np.flatnonzero(mask[: axis.present_cells]), axis.centres
    missing = {"missing": bool(axis.missing and mask[-1])}
    is_value = axis.levels is not None or axis.is_quantile
    if not axis.is_ordered or not len(cells) or (len(cells) == 1 and is_value):
        return {"levels": [json_value((axis.levels or axis.values or ())[cell]) for cell in cells]} | missing
    first, last = cells[0], cells[-1]
    low = None if first == 0 else _roundest(centres[first], centres[first - 1])
    high = None if last == axis.present_cells - 1 else _roundest(centres[last], centres[last + 1])
    return {"low": low, "high": high} | missing


def _roundest(inside: float, outside: float) -> float:
    """A number with few digits that parts two cells' values, or is the first. It lies near the middle if it can."""
    middle, gap = inside + (outside - inside) / 2, abs(outside - inside)
    if gap <= 1 and inside == round(inside) and outside == round(outside):
        return float(inside)
    for digits in range(-math.floor(math.log10(gap)) - 1, 330):
        if abs((number := round(float(middle), digits)) - middle) <= gap / 4:
            return number + 0.0
    return float(inside)


def _worded(axis: Axis, mask: np.ndarray) -> str:
    bounds, name = _bounds(axis, mask), axis.name
    if "levels" in bounds:
        others = [] if axis.is_ordered else _bounds(axis, ~mask)["levels"]
        if axis.is_ordered or len(bounds["levels"]) <= max(1, len(others)):
            return f"{name} is {_either(bounds['levels'], bounds['missing'])}"
        return f"{name} is not {_either(others, axis.missing and not bounds['missing'])}"
    low, high = (None if bounds[end] is None else shown(bounds[end]) for end in ("low", "high"))
    if low is None and high is None:
        return f"{name} is not missing"
    span = f"up to {high}" if low is None else f"at least {low}" if high is None else f"{low} to {high}"
    return f"{name} {span}{' or missing' * bounds['missing']}"


def _either(levels: list[Any], missing: bool) -> str:
    # In a list that is cut short, "missing" must still show.
    words = list(
        map(shown, levels + [None] * missing if len(levels) < _MOST_LEVELS else [None] * missing + levels)
    )
    return " or ".join(listed(words, most=_MOST_LEVELS).rsplit(" and ", 1)) if len(words) > 1 else words[0]


def shown(value: Any) -> str:
    if value is None:
        return "missing"
    return f"{value:,.12g}" if isinstance(value, float) else str(value).strip()
