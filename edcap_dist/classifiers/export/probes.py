"""The values at which a model's own steps are run, to learn what they make of each column.

A column's line is cut wherever the model may jump: between levels, at a bin's edge, around a number that an encoder
knows. The probes lie at both ends of every piece, and all over the range.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from edcap_dist.classifiers.export.gates import takes_new_levels
from edcap_dist.core.values import plain, unused_label
from edcap_dist.lowering.calling.library import fitted_parts, package
from edcap_dist.lowering.trees.arrays import at_most_in_float32, before

if TYPE_CHECKING:
    from edcap_dist.classifiers.guard import Guard

# No gate accepts a larger number, and float32 holds this one.
LARGEST = 1e30
_SPREAD = np.linspace(0, 1, 33) ** 3


@dataclass(frozen=True)
class Probes:
    """One column's probes. A missing value comes last, if the gates let one through."""

    values: Any  # as the model takes them
    points: np.ndarray  # as the file reads them
    cuts: np.ndarray  # the last is above every number, so that a missing value has a piece of its own
    levels: list[Any] | None = None  # the guard's, and then any that only the model knows
    is_closed: bool = False  # whether the model raises on any number but these

    @property
    def pieces(self) -> np.ndarray:
        return self.cuts.searchsorted(self.points)

    @property
    def present(self) -> int:
        return int((~np.isnan(self.points)).sum())


def probes_of(guard: "Guard", names: list[str]) -> list[Probes]:
    parts, is_open = list(fitted_parts([guard.estimator_])), takes_new_levels(guard)
    cuts: defaultdict[str | None, list[np.ndarray]] = defaultdict(list)
    known: defaultdict[str | None, list[Any]] = defaultdict(list)
    closed = set()
    for part in parts:
        # What a step does not name may concern any column.
        read = getattr(part, "__dict__", {}).get("feature_names_in_", ())
        own: dict[int | None, str] = {position: name for position, name in enumerate(read) if name in names}
        for position, found in _cuts(part):
            cuts[own.get(position)].append(found)
        for position, levels in enumerate(getattr(part, "__dict__", {}).get("categories_", ())):
            known[name := own.get(position)] += map(plain, levels)
            closed |= {name} if getattr(part, "handle_unknown", "") == "error" else set()
    marks = [getattr(part, "missing_values", np.nan) for part in parts if package(type(part)) == "sklearn"]
    probes = []
    for column, name in enumerate(names):
        seen, missing = known[name] or known[None], column in guard.fills_
        if column in guard.feature_levels_:
            as_none = any(each is None for each in [*seen, *marks])
            probes.append(_of_levels(guard.feature_levels_[column], seen, is_open[column], missing, as_none))
        else:
            spots = np.array([float(x) for x in [*seen, *marks] if isinstance(x, Real) and math.isfinite(x)])
            edges = np.concatenate([before(spots), spots, *cuts[name], *cuts[None]])
            low, high = guard.shift_[column], guard.shift_[column] + 1 / guard.scale_[column]
            probes.append(_of_numbers(low, high, edges, spots if name in closed else None, missing))
    return probes


def _cuts(part: Any) -> Iterator[tuple[int | None, np.ndarray]]:
    """Where a fitted step puts numbers into bins, by its column."""
    kind = type(part).__name__
    if kind == "KBinsDiscretizer":
        yield from enumerate(before(edges[1:-1]) for edges in getattr(part, "bin_edges_", ()))
    elif kind == "Binarizer":
        yield None, np.array([part.threshold], float)
    elif kind == "CatBoostClassifier" and part.is_fitted():
        yield from ((at, at_most_in_float32(borders)) for at, borders in part.get_borders().items())


def _of_levels(own: list[Any], seen: list[Any], is_open: bool, missing: bool, as_none: bool) -> Probes:
    alike = (each for each in seen if not pd.isna(each) and isinstance(each, str) == isinstance(own[0], str))
    levels = list(dict.fromkeys([*own, *alike])) if is_open else own
    values = list(levels)
    # With two unseen levels, a model that tells them apart is found out.
    for _ in range(2 * is_open):
        values.append(unused_label(values))
    points = np.r_[np.arange(len(levels)), [-1.0] * (2 * is_open), [np.nan] * missing]
    given = [*values, *[None] * missing]
    typed = np.array(given, object) if as_none and missing else pd.Categorical(given, values)
    return Probes(typed, points, np.append(np.arange(len(levels)) - 0.5, LARGEST), levels)


def _of_numbers(low: float, high: float, edges: np.ndarray, only: np.ndarray | None, missing: bool) -> Probes:
    cuts, span = np.unique(edges[abs(edges) < LARGEST]), high - low
    # A logarithm may follow, so the sign is kept. A tree's stand-in for a missing value must be above any number.
    beyond = [low / 1000 if low >= 0 else low - 10 * span, LARGEST if missing else high + 10 * span]
    everywhere = np.r_[low + span * _SPREAD, beyond, cuts, np.nextafter(cuts, np.inf)]
    points = np.r_[np.unique(everywhere if only is None else only), [np.nan] * missing]
    return Probes(points, points, np.append(cuts, LARGEST), is_closed=only is not None)
