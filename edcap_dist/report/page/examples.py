"""The page's counter-examples: a card for each of the first few, and all of them as a file."""

import base64
import io
import json
from collections import Counter
from typing import Any

import numpy as np

from edcap_dist.report import outputs
from edcap_dist.report.measures import Measures
from edcap_dist.report.page.document import value_text
from edcap_dist.store.findings import Example

_CARDS, _MOST_FEATURES = 9, 256


def examples_section(report: Measures) -> dict[str, Any] | None:
    """None for a scan without rows."""
    details, grid = report.details, report.grid
    if details.spacing is None:
        return None
    csv = outputs.as_csv(outputs.counterexamples(report)).encode(errors="backslashreplace")
    return {
        "cards": [_card(report, each) for each in _telling(details.examples)],
        "count": len(details.examples),
        "features": len(grid.axes),
        "islands": [(str(report.classes[each.label]), each.share) for each in details.islands],
        "spacing": f"{details.spacing:.2g}",
        "has_missing": any(axis.missing for axis in grid.axes),
        "csv": base64.b64encode(csv).decode(),
    }


def _telling(examples: list[Example]) -> list[Example]:
    """A few, preferring those that a guard would reject, for a fact and not a prediction, and for various features."""
    blamed = Counter[int]()

    def dullness(example: Example) -> tuple[bool, bool, int]:
        if not (reason := example.reason):
            return True, True, 0
        blamed[reason.feature] += 1
        return not reason.is_rejected, "columns suggest" in reason.text, blamed[reason.feature]

    return sorted(examples, key=dullness)[:_CARDS]


def _card(report: Measures, example: Example) -> dict[str, Any]:
    names, nearest = report.grid.names, example.nearest_label
    card = {
        "label": str(report.classes[example.label]),
        "island": example.island is not None,
        "distance": f"{example.distance:.2f}",
        "nearest_label": None if nearest is None else str(report.classes[nearest]),
    }
    if shape := _image_shape(report.details.image_shape):
        return card | {"images": [_png(report, each, shape) for each in (example.values, example.nearest)]}
    marked = [example.reason.feature] if example.reason else []
    features = list(dict.fromkeys([*marked, *range(len(names))]))[:_MOST_FEATURES]
    return card | {
        "reason": example.reason,
        "table": [
            (names[each], value_text(example.values[each]), value_text(example.nearest[each]), each in marked)
            for each in features
        ],
        "json": json.dumps(dict(zip(names, example.values, strict=True))),
    }


def _image_shape(shape: list[int] | None) -> list[int] | None:
    """As channels, height and width, if it is grey or has three colours."""
    shape = [1, *shape] if shape and len(shape) == 2 else shape
    return shape if shape and len(shape) == 3 and shape[0] in (1, 3) else None


def _png(report: Measures, values: list[Any], shape: list[int]) -> str:
    from PIL import Image

    axes = report.grid.axes
    low, high = min(axis.low or 0 for axis in axes), max(axis.high or 0 for axis in axes)
    pixels = (np.nan_to_num(np.array(values, np.float64), nan=low) - low) * 255 / (high - low or 1)
    planes = pixels.clip(0, 255).astype(np.uint8).reshape(shape)
    image = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
