"""The page of an audit, which leads with its answer, and the fragment for a notebook."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import quote

import edcap_dist
from edcap_dist.core.errors import EdcapError
from edcap_dist.report import outputs, tables
from edcap_dist.report.conclusion import best_first, conclusion
from edcap_dist.report.formatting import odds, percent
from edcap_dist.report.measures import Measures
from edcap_dist.report.page.attacks import attack_sections
from edcap_dist.report.page.document import document, rendered
from edcap_dist.report.page.drawings import Palette, drawings
from edcap_dist.report.page.examples import examples_section
from edcap_dist.report.page.recall_chart import (
    OperatingPoints,
    operating_points,
    recall_chart,
    settings_table,
)
from edcap_dist.report.ranking import Ranking
from edcap_dist.report.rows import by_kind, grouped
from edcap_dist.report.summary import FAULTS
from edcap_dist.report.verdict import verdict_on
from edcap_dist.store.findings import OUTLIERS, Details

_LONGEST_FILE_NAME = 60


class Term(NamedTuple):
    name: str
    meaning: str


# The figures that lead, by their names in `tables.summary`.
_TERMS = {
    "corrupted_share": Term("Corrupted rows answered", "real rows with a mistake put in; lower is better"),
    "test_accepted": Term("Real rows answered", "held-out rows that it does not reject"),
    "accepted_accuracy": Term("Right when it answers", "of those held-out rows"),
    "recall": Term("Recall", "held-out rows that get their own class, as a mean over the classes"),
    "excess": Term(
        "Excess", "empty cells accepted for each cell with data, summed over the classes; lower is better"
    ),
}
_OF_THE_BOX = "of the box, which is all inputs within the features' ranges; lower is better"
_OF_COMBINATIONS = "of all combinations of the values that the columns have; lower is better"
_HEADLINE = ("accepted_share", "corrupted_share", "test_accepted", "accepted_accuracy")
_COMPARED = ("accepted_share", "corrupted_share", "test_accepted", "recall", "excess")


def page(reports: Mapping[str, Measures], attacks: outputs.AttackTables | None) -> str:
    reports = {name: reports[name] for name in best_first(reports)}
    found = {name: _details(report) for name, report in reports.items() if report.finished}
    details = {name: each for name, each in found.items() if isinstance(each, Details)}
    points = {name: operating_points(reports[name], details.get(name)) for name in found}
    palette, models = Palette(), []
    for name, report in reports.items():
        model = _summary(name, report)
        if name in details:
            model |= {
                "drawings": _drawings(report, details[name], palette),
                "examples": examples_section(report),
                "csv_name": re.sub(r"\W+", "-", f"{name[:_LONGEST_FILE_NAME]} counterexamples").strip("-"),
            }
            if details[name].curve:
                model |= {
                    "curve": recall_chart({name: points[name]}),
                    "settings": settings_table(points[name]),
                }
        models.append(model | {"lacking": None if name in details else found.get(name)})
    return document(
        "page.html",
        models=models,
        comparison=_comparison(reports, models, points) if len(found) > 1 else None,
        attacks=attack_sections(attacks),
        faults=FAULTS | {OUTLIERS: "your own outliers"},
        quotes_rows=any(each.spacing is not None for each in details.values()),
        fingerprint=next((each.inputs.data_fingerprint for each in reports.values()), None),
        version=edcap_dist.__version__,
    )


def fragment(reports: Mapping[str, Measures]) -> str:
    models, comparison = (
        [_summary(name, report) for name, report in reports.items()],
        tables.by_model(reports),
    )
    return rendered(
        "notebook.html", models=models, comparison=comparison, conclusion=comparison and conclusion(reports)
    )


def _summary(name: str, report: Measures) -> dict[str, Any]:
    """What needs no details."""
    anchor = f"model-{quote(name, safe='', errors='backslashreplace')}"
    about = {"name": name, "anchor": anchor, "title": tables.title(report), "notes": report.notes}
    if not report.finished:
        return about | {"progress": str(report.progress), "figures": {}, "kinds": {}}
    figures, terms, checks = tables.summary(report), _terms(report), report.inputs.checks
    if report.accepted_accuracy is not None:
        figures["accepted_accuracy"] = percent(report.accepted_accuracy)
    return about | {
        "figures": figures,
        "headline": [(terms[key], figures[key]) for key in _HEADLINE if key in figures],
        "verdict": verdict_on(report),
        "kinds": by_kind(checks),
        "worst_cases": {
            kind: tables.worst_case(cases) for kind, cases in grouped(checks.corruptions).items()
        },
        "corruptions": tables.corruptions(report),
        "rejections": tables.rejections(report),
        "classes": tables.by_class(report),
        "class_count": len(report.classes),
        "causes": tables.deficit_causes(report) if report.is_carried else None,
        "by_quantile": report.grid.has_edges,
    }


def _terms(report: Measures) -> dict[str, Term]:
    return {
        "accepted_share": Term("Accepts", _OF_COMBINATIONS if report.grid.has_edges else _OF_THE_BOX)
    } | _TERMS


def _comparison(
    reports: Mapping[str, Measures], models: list[dict[str, Any]], points: Mapping[str, OperatingPoints]
) -> dict[str, Any]:
    ranking, terms = Ranking(reports), _terms(next(iter(reports.values())))
    return {
        "conclusion": conclusion(reports),
        "terms": {key: terms[key] for key in _COMPARED if any(key in each["figures"] for each in models)},
        "ranks": {name: ranking.shown(name) for name in reports},
        "notes": ranking.notes,
        "chart": None if all(each.never_rejects for each in reports.values()) else recall_chart(points),
        "kinds": list({kind: None for each in models for kind in each["kinds"]}),
    }


def _details(report: Measures) -> Details | str:
    """Or why there are none."""
    if not report.inputs.may_quote_rows:
        return "Details are switched off, so this page has no counter-examples or pictures."
    try:
        return report.details
    except EdcapError as error:
        return str(error)


def _drawings(report: Measures, details: Details, palette: Palette) -> dict[str, Any] | None:
    cells = report.per_class["region_cells"].tolist()
    shares = [odds(Fraction(each, report.cells)) for each in cells] if report.is_carried else None
    return drawings(report.grid, details, report.classes, palette, shares)
