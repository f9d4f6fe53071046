"""A report's details in the forms that its page shows: data for the script, and rows of counter-examples."""

import base64
import io
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from edcap_dist.core.grid import Axis
from edcap_dist.report.numbers import share
from edcap_dist.report.text import literal
from edcap_dist.store.findings import OTHER, REJECTED, Example

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

_MOST_COLUMNS = 32


def for_script(report: "Report") -> dict[str, Any]:
    details, cells = report.details, report.per_class["region_cells"].tolist()
    axes = [report.grid.axes[feature] for feature in details.features]
    return {
        "axes": [_axis(axis, steps) for axis, steps in zip(axes, details.steps, strict=True)],
        "hiddenFeatures": sum(axis.cells > 1 for axis in report.grid.axes) - len(axes),
        "hiddenClasses": len(report.classes) - len(details.volumes),
        "other": OTHER,
        "rejected": REJECTED,
        "volumes": [
            msgspec.to_builtins(each)
            | {"name": _class(report, each.label), "share": share(Fraction(cells[each.label], report.cells))}
            for each in details.volumes
        ],
        "slices": [
            msgspec.to_builtins(each)
            | {"name": _row(report, each.label), "values": list(map(_value, each.values))}
            for each in details.slices
        ],
    }


def islands(report: "Report") -> list[tuple[str, str]]:
    return [(_class(report, each.label), share(each.share)) for each in report.details.islands]


def example_rows(report: "Report") -> dict[str, Any]:
    details, names = report.details, report.grid.names
    columns = range(len(names)) if len(names) <= _MOST_COLUMNS else details.features
    is_image = _image_shape(details.image_shape) is not None

    def cells(values: list[Any]) -> dict[str, Any]:
        return (
            {"image": _png(report, values)}
            if is_image
            else {"cells": [_value(values[each]) for each in columns]}
        )

    def row(each: Example) -> dict[str, Any]:
        return {
            "label": _class(report, each.label),
            "island": each.island is not None,
            "distance": f"{each.distance:.2f}",
            "point": cells(each.values),
            "nearest": cells(each.nearest) | {"label": _class(report, each.nearest_label)},
        }

    return {
        "headings": ["image"] if is_image else [names[each] for each in columns],
        "rows": list(map(row, details.examples)),
    }


def _axis(axis: Axis, steps: int) -> dict[str, Any]:
    if axis.levels is None:
        return {"name": literal(axis.name), "steps": steps, "low": axis.low, "high": axis.high}
    levels = [axis.levels[(2 * step + 1) * axis.cells // (2 * steps)] for step in range(steps)]
    return {"name": literal(axis.name), "steps": steps, "levels": list(map(_value, levels))}


def _class(report: "Report", label: int | None) -> str:
    return "" if label is None else literal(report.classes[label])


def _row(report: "Report", label: int | None) -> str:
    if label is None:
        return "the middle of the box"
    return f"a row of class {_class(report, label)}" if label < len(report.classes) else "a row"


def _value(value: Any) -> str:
    return f"{value:.{7 if abs(value) < 1e4 else 12}g}" if isinstance(value, float) else literal(value)


def _image_shape(shape: list[int] | None) -> list[int] | None:
    """As channels, height and width, if it is grey or has three colours."""
    shape = [1, *shape] if shape and len(shape) == 2 else shape
    return shape if shape and len(shape) == 3 and shape[0] in (1, 3) else None


def _png(report: "Report", values: list[Any]) -> str:
    from PIL import Image

    axes = report.grid.axes
    low, high = min(axis.low or 0 for axis in axes), max(axis.high or 0 for axis in axes)
    pixels = (np.array(values, np.float64) - low) * 255 / (high - low or 1)
    planes = pixels.clip(0, 255).astype(np.uint8).reshape(_image_shape(report.details.image_shape) or -1)
    Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)).save(
        file := io.BytesIO(), "PNG"
    )
    return base64.b64encode(file.getvalue()).decode()
