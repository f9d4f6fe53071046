"""The chart of Excess against recall: a point for each model, and a curve through it for a guard."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edcap_dist.report.formatting import TextTable, percent, rounded
from edcap_dist.report.measures import Measures
from edcap_dist.report.operating_points import operating_point
from edcap_dist.report.page.drawings import Palette
from edcap_dist.report.page.ticks import round_ticks
from edcap_dist.store.findings import Details, OperatingPoint

_WIDTH, _HEIGHT, _BADGE = 360, 200, 16
# The room beside the outermost points, in recall.
_MARGIN = 0.02


class OperatingPoints(NamedTuple):
    """A model as it is, and at all the settings that were tried, in their order."""

    own: OperatingPoint
    tried: list[OperatingPoint]


class Mark(NamedTuple):
    """A point's place in the chart, with the ends of its interval."""

    setting: float | None
    x: float
    low: float
    y: float
    high: float


def operating_points(report: Measures, details: Details | None) -> OperatingPoints:
    curve = details.curve if details else None
    own = operating_point(curve.setting if curve else None, report)
    return OperatingPoints(
        own, sorted([own, *(curve.others if curve else ())], key=lambda each: each.setting or 0)
    )


def recall_chart(models: Mapping[str, OperatingPoints]) -> dict[str, Any] | None:
    """The places of its points and ticks, with Excess on a log scale. None with fewer than two points."""
    is_held_out = any(each.own.recall is not None for each in models.values())
    drawn = {name: _drawable(each.tried, is_held_out) for name, each in models.items()}
    points = [point for each in drawn.values() for point in each]
    if len(points) < 2:
        return None
    left, right = (
        max(0, min(x for _, x, _ in points) - _MARGIN),
        min(1, max(x for _, x, _ in points) + _MARGIN),
    )
    bottom = math.floor(min(logs[0] for *_, logs in points))
    top = max(bottom + 1, math.ceil(max(logs[-1] for *_, logs in points)))

    def across(recall: float) -> float:
        return round(_WIDTH * (recall - left) / (right - left), 1)

    def up(log: float) -> float:
        return round(_HEIGHT * (top - log) / (top - bottom), 1)

    palette, series = Palette(), list[dict[str, Any]]()
    for name in filter(drawn.get, drawn):
        marks = {each: Mark(each.setting, across(x), *map(up, logs)) for each, x, logs in drawn[name]}
        about = {"name": name, "number": len(series) + 1, "colour": palette[name]}
        own = marks.get(models[name].own)
        badge = own and _free_place(
            own.x - _BADGE, own.y, [each["badge"] for each in series if each["badge"]]
        )
        series.append(about | {"points": list(marks.values()), "own": own, "badge": badge})
    powers = [tick for tick in round_ticks(bottom, top) if round(tick, 6) % 1 == 0]
    return {
        "is_held_out": is_held_out,
        "x_ticks": [(across(tick), label) for tick, label in round_ticks(left, right).items()],
        "y_ticks": [(up(power), rounded(power, 1)) for power in powers],
        "series": series,
    }


def settings_table(points: OperatingPoints) -> TextTable:
    lines = [
        {
            "guard's recall": f"{each.setting:g}" + " (now)" * (each is points.own),
            "real rows answered": "" if each.test_accepted is None else percent(each.test_accepted),
            "corrupted rows answered": "" if each.corrupted_share is None else percent(each.corrupted_share),
            "Excess": "" if each.log10_excess is None else rounded(each.log10_excess[1], 2),
        }
        for each in points.tried
    ]
    return TextTable.of(lines)


def _free_place(x: float, y: float, taken: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """For a model's number: here, or further left, since models can share a point."""
    while any(math.dist((x, y), each) < _BADGE - 1 for each in taken):
        x -= _BADGE
    return round(x, 1), y


def _drawable(
    points: Sequence[OperatingPoint], is_held_out: bool
) -> list[tuple[OperatingPoint, float, tuple[float, float, float]]]:
    """Each with its recall and its logs of Excess. Without held-out rows, a guard's setting stands for its recall."""
    recalls = (each.recall if is_held_out else each.setting for each in points)
    pairs = zip(points, recalls, strict=True)
    return [
        (each, recall, each.log10_excess)
        for each, recall in pairs
        if recall is not None and each.log10_excess
    ]
