"""A diff in words and tables of text, for a terminal and for the page."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from edcap_dist.core.errors import EdcapError
from edcap_dist.core.values import counted, listed
from edcap_dist.report.diffs.conditions import in_words, shown
from edcap_dist.report.diffs.figures import DiffFigures
from edcap_dist.report.formatting import TextTable, literal, odds, percent, portion, share
from edcap_dist.report.rows import poor_agreement
from edcap_dist.store.changes import Change, RowChanges, Rule

_PARTS = {"training": "training row", "test": "held-out row", "outliers": "outlier"}
# So few changed cells are listed in place of rules.
FEW_CELLS = 5
# A table of more labels than this is given as a list of the commonest changes.
_MOST_LABELS = 12
_PURE = 0.3


class RuleSet(NamedTuple):
    """Rules, with the sentence that introduces them."""

    title: str
    lead: str
    table: TextTable | None


def title(diff: DiffFigures) -> str:
    kind = "" if diff.exact else f", ESTIMATE from {diff.scanned_cells:,} evaluations"
    return diff.grid.describe() + f", {diff.engine}{kind}" * diff.finished


def headline(diff: DiffFigures) -> str:
    if not diff.finished:
        return f"{diff.progress} So far, {counted(diff.changed.value, 'cell')} changed."
    low, value, high = (
        Fraction(each, diff.cells) for each in (diff.changed.low, diff.changed.value, diff.changed.high)
    )
    if not value and diff.exact:
        return f"No cell differs: both models give the same label at all {diff.cells:,} cells."
    if not value:
        return (
            "No change was found. An estimate cannot prove that there is none: up to"
            f" {portion(diff.changed_bound, diff.grid)} may differ."
        )
    if diff.exact and diff.changed.value < 10**12:
        return f"The label changes in {portion(value, diff.grid)}: {diff.changed.value:,} of {diff.cells:,} cells."
    interval = "" if diff.exact else f" (95% interval: {odds(low, value)} to {odds(high, value)})"
    return f"The label changes in {portion(value, diff.grid)}{interval}."


def findings(diff: DiffFigures) -> Iterator[str]:
    """What follows the headline."""
    if diff.finished and diff.changed.value and 2 * diff.answered_cells < diff.cells:
        answered = Fraction(diff.changed.value, diff.answered_cells)
        yield f"Both reject most of the cells. Of those that either answers, {odds(answered)} change."
    if not diff.inputs.checks.is_carried:
        yield f"The cells say little of these models, since {poor_agreement(diff.inputs.checks)}."
    for part, rows in diff.record.rows.items():
        yield _on_rows(rows, part)
    if diff.finished and not diff.changed.value and diff.changed_rows:
        yield "So the models do differ, between the points that stand for the cells."
    for name, other, own, others in zip(
        diff.record.names, diff.record.names[::-1], _halves(diff), _halves(diff)[::-1], strict=True
    ):
        if only := [repr(label) for label in own if label not in others and label != diff.rejected]:
            yield f"{name} has the class{'es' * (len(only) > 1)} {listed(only)}, which {other} lacks."


def _halves(diff: DiffFigures) -> list[dict[object, None]]:
    return [dict.fromkeys(half) for half in zip(*diff.pairs, strict=True)]


def _on_rows(rows: RowChanges, part: str) -> str:
    whole = counted(rows.rows, _PARTS[part])
    if not rows.changed:
        return f"None of the {whole} changes."
    text = f"Of {whole}, {rows.changed:,} change{'s' * (rows.changed == 1)} ({percent(rows.changed / rows.rows)})"
    if rows.fixed is None:
        return f"{text}."
    good, bad = ("rejected", "answered") if part == "outliers" else ("right", "wrong")
    return f"{text}: {rows.fixed:,} now {good} and {rows.broken:,} now {bad}."


def cross_table(diff: DiffFigures) -> TextTable:
    """Counts where they are exact and short enough to read, and else shares."""
    assert diff.table is not None
    table = diff.table.loc[diff.table.any(axis=1), diff.table.any(axis=0)]
    as_counts = diff.exact and diff.cells < 10**12

    def text(cells: int) -> str:
        return f"{cells:,}" if as_counts or not cells else share(Fraction(int(cells), diff.cells))

    if max(table.shape) <= _MOST_LABELS:
        rows = [
            [str(label), *map(text, row)]
            for label, row in zip(table.index, table.to_numpy().tolist(), strict=True)
        ]
        return TextTable(["old \\ new", *map(literal, table.columns)], rows)
    changes = [(cells, f"{a} to {b}") for (a, b), cells in table.stack().items() if a != b and cells]
    changes.sort(key=lambda each: -each[0])
    notes = [f"These are the commonest of {len(changes):,} changes."] * (len(changes) > _MOST_LABELS)
    return TextTable(
        ["change", "cells"], [[name, text(cells)] for cells, name in changes[:_MOST_LABELS]], notes
    )


def rule_sets(diff: DiffFigures, where: Change) -> Iterator[RuleSet]:
    """The changes near the rows first, since those are the ones that new rows will meet."""
    if (near := where.near) and (near.share or diff.changed.value):
        found = f"{percent(near.share)} change" if near.share else "none that was tried changes"
        lead = f"Of the points between neighbouring rows, {found}."
        yield _rule_set(diff, "Near the rows", lead, near.rules, bool(near.share))
    if diff.changed.value:
        lead = ""
        if near and (close := near.share_of_cells) is not None:
            far = (
                "Nearly all"
                if close < 0.01
                else "Hardly any"
                if close > 0.99
                else f"About {percent(1 - close)}"
            )
            lead = f"{far} of the changed cells lie in empty space, away from the rows."
        yield _rule_set(diff, "Over the whole grid", lead, where.rules, diff.changed.value > FEW_CELLS)


def _rule_set(diff: DiffFigures, name: str, lead: str, rules: Sequence[Rule], needs_rules: bool) -> RuleSet:
    if not rules or not needs_rules:
        return RuleSet(name, (lead + " No short rule describes them." * needs_rules).strip(), None)
    covered = percent(min(1, sum(rule.share for rule in rules)))
    has_rows = bool(diff.record.rows)
    rows = [
        [
            in_words(rule.conditions, diff.grid),
            change_in_words(diff, rule.label),
            percent(rule.share),
            percent(rule.purity),
            *[f"{rule.rows:,}"] * has_rows,
        ]
        for rule in rules
    ]
    headings = ["where", "change", "share of the change", "holds for", *["real rows"] * has_rows]
    lead += f" {'This rule covers' if len(rules) == 1 else 'These rules cover'} {covered} of the change"
    is_scattered = max(rule.purity for rule in rules) < _PURE
    lead += ", which is scattered: most points there keep their label." if is_scattered else "."
    return RuleSet(name, lead.strip(), TextTable(headings, rows))


def change_in_words(diff: DiffFigures, label: int) -> str:
    return " to ".join(
        str(each) if isinstance(each, str | bool) else f"class {each}" for each in diff.pairs[label]
    )


def details_or_why_not(diff: DiffFigures) -> Change | str:
    if not diff.inputs.may_quote_rows:
        return "Details are switched off, so there are no rules, examples or pictures."
    try:
        return diff.where
    except EdcapError as error:
        return str(error)


def as_text(diff: DiffFigures) -> str:
    blocks = [[f"{diff.name}: {title(diff)}"], [headline(diff), *findings(diff)]]
    if diff.finished:
        blocks.append(str(cross_table(diff)).split("\n"))
        if isinstance(where := details_or_why_not(diff), str):
            blocks.append([where])
        else:
            blocks += [
                [f"{each.title}. {each.lead}", *_rule_lines(each.table)]
                for each in rule_sets(diff, where)
                if each.lead
            ]
            if 0 < diff.changed.value <= FEW_CELLS or (diff.exact and not where.rules):
                blocks.append(
                    [
                        f"  {_point(diff, each.values)}: {change_in_words(diff, each.label)}"
                        for each in where.examples[:FEW_CELLS]
                    ]
                )
    blocks.append([f"Note: {note}" for note in diff.notes])
    return "\n\n".join("\n".join(map(literal, block)) for block in blocks if block)


def _rule_lines(table: TextTable | None) -> Iterator[str]:
    """A rule is too long for a column, so its figures go below it."""
    for number, (where, change, part, purity, *rows) in enumerate(table.rows if table else (), 1):
        real = f"; {rows[0]} real row{'s' * (rows[0] != '1')}" if rows and rows[0] != "0" else ""
        yield f"  {number}. {where}: {change}"
        yield f"     {part} of the change; holds for {purity} of such points{real}"


def _point(diff: DiffFigures, values: Sequence[object]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in zip(diff.grid.names, values, strict=True))
