"""The audit as HTML: a whole page that needs no network, or a fragment for a notebook."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, TypeAlias

import jinja2
import pandas as pd
from markupsafe import Markup

from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.report import drawings, examples, frames, tables
from edcap_dist.report.numbers import share, span
from edcap_dist.report.text import literal

if TYPE_CHECKING:
    from edcap_dist.report.report import Report

Attacks: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame]


def page(reports: Mapping[str, "Report"], attacks: Attacks | None) -> str:
    style, script = (
        (files(__package__) / "templates" / name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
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


def fragment(reports: Mapping[str, "Report"]) -> str:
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


def _summary(name: str, report: "Report") -> dict[str, Any]:
    about = {"name": name, "title": tables.title(report), "notes": report.notes}
    if not report.finished:
        return about | {"progress": tables.progress(report)}
    headline = {
        "of the box accepted": share(report.reach.share),
        "held-out recall": "not measured" if report.recall is None else f"{report.recall:.2f}",
    }
    if report.excess_interval:
        headline |= {"Excess": span(*report.excess_interval), "Deficit": f"{report.deficit:.2f}"}
    return about | {
        "headline": headline,
        "verdict": report.verdict,
        "classes": tables.by_class(report),
        "causes": tables.deficit_causes(report),
    }


def _details(report: "Report") -> dict[str, Any]:
    if not report.finished:
        return {}
    if not report.inputs.may_quote_rows:
        return {"lacking": "Details are switched off, so this page has no counter-examples or pictures."}
    try:
        details = report.details
    except EdcapError as error:
        return {"lacking": str(error)}
    shown = {"drawings": drawings.for_script(report), "islands": drawings.islands(report)}
    if details.spacing is None:
        return shown
    csv = examples.as_csv(examples.table(report)).encode(errors="backslashreplace")
    return shown | {
        "spacing": f"{details.spacing:.2g}",
        "examples": drawings.example_rows(report),
        "csv": base64.b64encode(csv).decode(),
    }


def _attack_tables(attacks: Attacks | None) -> dict[str, tables.TextTable]:
    titled = {"": attacks} if isinstance(attacks, pd.DataFrame) else attacks or {}
    if not isinstance(titled, Mapping) or not all(
        isinstance(table, pd.DataFrame) and "incorrect" in table and "epsilon" in table
        for table in titled.values()
    ):
        raise InputError("attacks takes a result of ed.attack, or a mapping from titles to such results.")
    try:
        return {str(title): frames.figures(table) for title, table in titled.items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"An attack's results have a figure that is no number: {error}.") from error
