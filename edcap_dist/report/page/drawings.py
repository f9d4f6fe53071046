"""The data from which the page's script draws slices and volumes. The macro `pictures` puts them on a page."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import msgspec
import numpy as np

from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid
from edcap_dist.core.space import cells_at_steps
from edcap_dist.report.formatting import literal
from edcap_dist.report.page.document import value_text
from edcap_dist.report.page.ticks import round_ticks, shortened
from edcap_dist.store.findings import OTHER, REJECTED, Details

# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"]
_COLOURS += ["#7b4fb5", "#8c6d31", "#b5b800", "#00c2b8", "#c4173f", "#5fb233"]
_GOLDEN_ANGLE = 137.5
_TICKS, _LONGEST_CHOICE = 5, 30
# A side with fewer steps than the first shows little, and one with more levels than the second is hard to read.
_ENOUGH_STEPS, _MANY_LEVELS = 8, 16


class Palette(dict[Any, str]):
    """A colour for each thing that is asked about. One palette serves a whole page, so a colour has one meaning."""

    def __missing__(self, key: Any) -> str:
        count = len(self)
        further = f"hsl({count * _GOLDEN_ANGLE % 360:.0f} {90 - count % 2 * 35}% {(32, 68, 50)[count % 3]}%)"
        return self.setdefault(key, _COLOURS[count] if count < len(_COLOURS) else further)


def drawings(
    grid: Grid,
    details: Details,
    classes: Sequence[Any],
    palette: Palette,
    shares: Sequence[str] | None = None,
) -> dict[str, Any] | None:
    """None if no feature varies. `shares` says for each class how much of the grid it has."""
    if not details.features:
        return None
    names, axes = list(map(literal, classes)), [grid.axes[feature] for feature in details.features]
    return {
        "axes": list(map(_side, axes, details.steps)),
        "choices": shortened([literal(axis.name) for axis in axes], _LONGEST_CHOICE),
        "pair": opening_pair(axes, details.steps, [each.planes for each in details.slices]),
        "features": sum(axis.cells > 1 for axis in grid.axes),
        "classes": len(classes),
        "words": {"legend": "class", "caption": "Class", "other": "another class"},
        "other": OTHER,
        "rejected": REJECTED,
        "volumes": [
            msgspec.to_builtins(each)
            | {"name": names[each.label], "colour": palette[classes[each.label]]}
            | {"share": shares and shares[each.label]}
            for each in details.volumes
        ],
        "slices": [
            msgspec.to_builtins(each)
            | {"name": _through(names, each.label), "values": list(map(value_text, each.values))}
            for each in details.slices
        ],
    }


def opening_pair(axes: Sequence[Axis], steps: Sequence[int], slices: Sequence[bytes]) -> tuple[int, int]:
    """The features, across and up, whose planes have the most even mix of answers and change along both."""
    merits, start = {}, 0
    for first, second in combinations(range(len(axes)), 2):
        shape = steps[first], steps[second]
        planes = (np.frombuffer(each, np.uint8, math.prod(shape), start).reshape(shape) for each in slices)
        ease = math.prod(_ease(axes[each], steps[each]) for each in (first, second))
        # Levels are easier to read on the upright side.
        pair = (second, first) if axes[first].levels and not axes[second].levels else (first, second)
        merits[pair], start = (ease * sum(map(_variety, planes)), ease), start + math.prod(shape)
    return max(merits, key=merits.__getitem__, default=(0, 0))


def _variety(plane: np.ndarray) -> float:
    directions = sum(bool(np.diff(plane, axis=each).any()) for each in (0, 1))
    return directions * math.sqrt(1 - np.square(np.bincount(plane.ravel()) / plane.size).sum())


def _ease(axis: Axis, steps: int) -> float:
    return math.sqrt(min(1, steps / _ENOUGH_STEPS)) * (min(1, _MANY_LEVELS / steps) if axis.levels else 1)


def _through(names: Sequence[str], label: int | None) -> str:
    if label is None:
        return "the middle of the box"
    return f"a row of class {names[label]}" if label < len(names) else "a row"


def _side(axis: Axis, steps: int) -> dict[str, Any]:
    """A side of a picture: the value at each step, and ticks at shares of its length."""
    present = steps - axis.missing
    middles = (np.arange(steps) + 0.5) / steps
    if axis.low is not None and axis.high is not None and not axis.edges:
        span = axis.high - axis.low
        decimals = 2 - math.floor(math.log10(span))
        values: list[Any] = [
            round(axis.low + span * (step + 0.5) / present, decimals) for step in range(present)
        ]
        labels = list(map(value_text, [*values, None][:steps]))
        marks = round_ticks(axis.low, axis.high, _TICKS).items()
        ticks = [((value - axis.low) / span * present / steps, label) for value, label in marks]
    else:
        values = [*(axis.levels or axis.values or ()), None]
        labels = [value_text(values[cell]) for cell in cells_at_steps(axis, steps)]
        ticks = list(zip(middles[:present], shortened(labels[:present]), strict=True))
        if axis.values:
            cells = np.unique(np.linspace(0, len(axis.values) - 1, _TICKS).round().astype(int))
            ticks = [
                ((cell + 0.5) / len(axis.values) * present / steps, value_text(values[cell]))
                for cell in cells
            ]
    if axis.missing:
        # A number too close to this word would run into it.
        ticks = [each for each in ticks if axis.levels or middles[-1] - each[0] > 1 / _TICKS]
        ticks.append((middles[-1].item(), labels[-1]))
    return {
        "name": literal(axis.name),
        "ranked": bool(axis.edges),
        # Whether each step is one value, so that all its rows would lie on one line.
        "discrete": steps == axis.cells and (axis.levels is not None or axis.is_quantile),
        "missing": axis.missing,
        "labels": labels,
        "ticks": ticks,
    }
