"""The audit as HTML: a whole page that needs no network, or a fragment for a notebook."""

import base64
import hashlib
import io
from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
import numpy as np
import pandas as pd
from markupsafe import Markup

from edcap_dist.core.axis import Axis
from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.space import cells_at_steps
from edcap_dist.report import formatting, outputs, tables
from edcap_dist.report.formatting import TextTable, literal, share, span
from edcap_dist.report.measures import Measures
from edcap_dist.report.verdict import verdict_on
from edcap_dist.store.findings import OTHER, REJECTED, Example

_MOST_COLUMNS = 64


def page(reports: Mapping[str, Measures], attacks: outputs.AttackTables | None) -> str:
    folder = files(__package__) / "templates"
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    models = [_summary(name, report) | _details(report) for name, report in reports.items()]
    return _template("page.html").render(
        models=models,
        comparison=tables.by_model(reports),
        attacks=_attack_tables(attacks),
        drawings=[model.get("drawings") for model in models],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def fragment(reports: Mapping[str, Measures]) -> str:
    models = [_summary(name, report) for name, report in reports.items()]
    return _template("notebook.html").render(models=models, comparison=tables.by_model(reports))


@cache
def _template(name: str) -> jinja2.Template:
    def shown(value: Any) -> Any:
        return literal(value) if type(value) is str else value

    loader = jinja2.PackageLoader(__package__)
    return jinja2.Environment(
        loader=loader, autoescape=True, finalize=shown, trim_blocks=True, lstrip_blocks=True
    ).get_template(name)


def _summary(name: str, report: Measures) -> dict[str, Any]:
    about = {"name": name, "title": tables.title(report), "notes": report.notes}
    if not report.finished:
        return about | {"progress": str(report.progress)}
    headline = {
        "of the box accepted": share(report.acceptance.share),
        "held-out recall": "not measured" if report.recall is None else f"{report.recall:.2f}",
    }
    if report.excess_interval:
        headline |= {"Excess": span(*report.excess_interval), "Deficit": f"{report.deficit:.2f}"}
    return about | {
        "headline": headline,
        "verdict": verdict_on(report),
        "classes": tables.by_class(report),
        "causes": tables.deficit_causes(report),
    }


def _details(report: Measures) -> dict[str, Any]:
    if not report.finished:
        return {}
    if not report.inputs.may_quote_rows:
        return {"lacking": "Details are switched off, so this page has no counter-examples or pictures."}
    try:
        details = report.details
    except EdcapError as error:
        return {"lacking": str(error)}
    islands = [(_class(report, each.label), share(each.share)) for each in details.islands]
    shown = {"drawings": _drawings(report), "islands": islands}
    if details.spacing is None:
        return shown
    csv = outputs.as_csv(outputs.counterexamples(report)).encode(errors="backslashreplace")
    return shown | {
        "spacing": f"{details.spacing:.2g}",
        "examples": _example_rows(report),
        "csv": base64.b64encode(csv).decode(),
    }


def _attack_tables(attacks: outputs.AttackTables | None) -> dict[str, TextTable]:
    titled = {"": attacks} if isinstance(attacks, pd.DataFrame) else attacks or {}
    if not isinstance(titled, Mapping) or not all(
        isinstance(table, pd.DataFrame) and "incorrect" in table and "epsilon" in table
        for table in titled.values()
    ):
        raise InputError("attacks takes a result of ed.attack, or a mapping from titles to such results.")
    try:
        return {str(title): formatting.summarised(table) for title, table in titled.items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"An attack's results have a figure that is no number: {error}.") from error


def _drawings(report: Measures) -> dict[str, Any]:
    """The data from which the page's script draws the regions."""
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


def _example_rows(report: Measures) -> dict[str, Any]:
    details, names = report.details, report.grid.names
    columns = range(len(names)) if len(names) <= _MOST_COLUMNS else details.features
    is_image = _image_shape(details.image_shape) is not None

    def cells(values: list[Any]) -> dict[str, Any]:
        if is_image:
            return {"image": _png(report, values)}
        return {"cells": [_value(values[each]) for each in columns]}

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
        "hidden": 0 if is_image else len(names) - len(columns),
        "by_rank": report.grid.has_edges,
        "has_missing": any(axis.missing for axis in report.grid.axes),
    }


def _axis(axis: Axis, steps: int) -> dict[str, Any]:
    """A side of a picture: its ends, and the value at each step unless the steps are even."""
    side = {"name": literal(axis.name), "steps": steps, "missing": axis.missing, "ranked": bool(axis.edges)}
    if axis.levels is None and axis.edges is None:
        return side | {"low": axis.low, "high": axis.high}
    values = [*(axis.levels or axis.values or ()), None]
    labels = [_value(values[cell]) for cell in cells_at_steps(axis, steps)]
    return side | {"labels": labels, "ends": [_value(values[0]), _value(values[-2])]}


def _class(report: Measures, label: int | None) -> str:
    return "" if label is None else literal(report.classes[label])


def _row(report: Measures, label: int | None) -> str:
    if label is None:
        return "the middle of the box"
    return f"a row of class {_class(report, label)}" if label < len(report.classes) else "a row"


def _value(value: Any) -> str:
    if value is None:
        return "missing"
    return f"{value:.{7 if abs(value) < 1e4 else 12}g}" if isinstance(value, float) else literal(value)


def _image_shape(shape: list[int] | None) -> list[int] | None:
    """As channels, height and width, if it is grey or has three colours."""
    shape = [1, *shape] if shape and len(shape) == 2 else shape
    return shape if shape and len(shape) == 3 and shape[0] in (1, 3) else None


def _png(report: Measures, values: list[Any]) -> str:
    from PIL import Image

    axes = report.grid.axes
    low, high = min(axis.low or 0 for axis in axes), max(axis.high or 0 for axis in axes)
    pixels = (np.nan_to_num(np.array(values, np.float64), nan=low) - low) * 255 / (high - low or 1)
    planes = pixels.clip(0, 255).astype(np.uint8).reshape(_image_shape(report.details.image_shape) or -1)
    image = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
