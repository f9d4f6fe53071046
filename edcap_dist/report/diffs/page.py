"""The page of a diff. Its frame, styles and pictures are those of an audit's page."""

import base64
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import pandas as pd

import edcap_dist
from edcap_dist.report import outputs
from edcap_dist.report.diffs import words
from edcap_dist.report.diffs.figures import sizes_of
from edcap_dist.report.formatting import TextTable, literal, odds, percent
from edcap_dist.report.page.audit import Term
from edcap_dist.report.page.document import document, rendered, value_text
from edcap_dist.report.page.drawings import Palette, drawings
from edcap_dist.store.changes import Change, ChangedPoint, ChangedRow, changed_labels
from edcap_dist.store.findings import MOST_EXAMPLES

if TYPE_CHECKING:
    from edcap_dist.report.diffs.diff import Diff

_SHOWN_ROWS, _SHOWN_COLUMNS = 12, 64
_ROWS = {"training": "Training rows", "test": "Held-out rows", "outliers": "Your outliers"}


def page(diff: "Diff") -> str:
    context, where = _summary(diff), words.details_or_why_not(diff)
    if isinstance(where, Change):
        context |= {
            "drawings": _drawings(diff),
            "rows": _listing(diff, where, where.rows, diff.rows),
            "examples": _listing(diff, where, where.examples, diff.examples(MOST_EXAMPLES)),
        }
    return document("diff.html", **context, version=edcap_dist.__version__)


def fragment(diff: "Diff") -> str:
    return rendered("diff_notebook.html", **_summary(diff))


def _summary(diff: "Diff") -> dict[str, Any]:
    about = {"name": diff.name, "names": diff.record.names, "title": words.title(diff), "notes": diff.notes}
    about |= {"answer": words.headline(diff), "findings": list(words.findings(diff))}
    if not diff.finished:
        return about
    where = words.details_or_why_not(diff)
    terms = [
        (
            Term("Cells", "that change label, mostly far from the data"),
            odds(Fraction(diff.changed.value, diff.cells)),
        )
    ]
    if isinstance(where, Change) and where.near:
        terms += [
            (Term("Near the rows", "points between neighbouring rows that change"), percent(where.near.share))
        ]
    terms += [
        (Term(_ROWS[part], f"{rows.changed:,} of {rows.rows:,} change"), percent(rows.changed / rows.rows))
        for part, rows in diff.record.rows.items()
    ]
    return about | {
        "terms": terms,
        "table": words.cross_table(diff),
        "lacking": where if isinstance(where, str) else None,
        "rule_sets": [] if isinstance(where, str) else list(words.rule_sets(diff, where)),
    }


def _drawings(diff: "Diff") -> dict[str, Any] | None:
    names = [words.change_in_words(diff, label) for label in range(len(diff.inputs.classes))]
    shares = [odds(Fraction(size.value, diff.cells)) for size in sizes_of(diff.result)]
    if (drawn := drawings(diff.grid, diff.details, names, Palette(), shares)) is None:
        return None
    changes = {
        label
        for label, size in enumerate(sizes_of(diff.result))
        if size.value and changed_labels(diff.inputs.classes)[label]
    }
    is_whole = changes <= {each.label for each in diff.details.volumes}
    for each in drawn["slices"]:
        each["name"] = f"a point that goes from {literal(names[each['label']])}"
    return drawn | {
        "words": {
            "other": "no change" if is_whole else "no change, or a rarer one",
            "legend": "from",
            "caption": "From",
        }
    }


def _listing(
    diff: "Diff", where: Change, points: Sequence[ChangedPoint | ChangedRow], whole: pd.DataFrame
) -> dict[str, Any] | None:
    """The first few as a table, with the columns that the rules name first, and all as a file."""
    if not points:
        return None
    rules = [*(where.near.rules if where.near else ()), *where.rules]
    named = (each.axis for rule in rules for each in rule.conditions)
    columns = list(dict.fromkeys([*named, *range(len(diff.grid.axes))]))[:_SHOWN_COLUMNS]

    def line(point: ChangedPoint | ChangedRow) -> list[str]:
        if isinstance(point, ChangedRow):
            about = [f"{point.part} {point.position}", "" if point.truth is None else value_text(point.truth)]
        else:
            about = ["" if point.distance is None else f"{point.distance:.2f}"]
        return [
            words.change_in_words(diff, point.label),
            *about,
            *(value_text(point.values[each]) for each in columns),
        ]

    headings = ["row", "true label"] if isinstance(points[0], ChangedRow) else ["from a row"]
    names = [diff.grid.names[each] for each in columns]
    return {
        "table": TextTable(["change", *headings, *names], list(map(line, points[:_SHOWN_ROWS]))),
        "count": len(points),
        "csv": base64.b64encode(outputs.as_csv(whole).encode(errors="backslashreplace")).decode(),
    }
