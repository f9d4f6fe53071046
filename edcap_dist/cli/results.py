"""What a command does with its reports: prints them, writes the files that were asked for, and applies the gate."""

import json
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from edcap_dist.cli.parser import options_from
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import DiffGateOptions, GateOptions, Options
from edcap_dist.core.values import json_lines
from edcap_dist.files.contents import read_json_records
from edcap_dist.report import outputs
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.gate import Decision, QualityGate, gate_from
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.store.findings import MOST_EXAMPLES
from edcap_dist.store.locations import Location

CHECK_FAILED = 1
_ATTACK_FORMAT, _ATTACK_VERSION = "edcap-dist-attack", 1


class CommandResult(NamedTuple):
    """What a command prints, and its exit code."""

    results: str = ""  # for standard output
    code: int = 0


class _SavedAttack(Options, frozen=True, kw_only=True, forbid_unknown_fields=False):
    attack: str
    model: str
    results: list[dict[str, int | float | str | bool | None]]


@dataclass(frozen=True)
class ReportOutputs:
    """The outputs and the gate that the flags ask for. It is made first, so that a wrong flag is refused at once."""

    as_json: bool
    gate: QualityGate | None
    html: Location | None
    csv: Location | None
    attacks: Mapping[str, pd.DataFrame]

    @classmethod
    def of(cls, arguments: Namespace) -> Self:
        if arguments.attacks and not arguments.html:
            raise InputError("--attacks adds to the page, so it needs --html.")
        return cls(
            arguments.json,
            gate_from(options_from(arguments, GateOptions)),
            arguments.html and outputs.HTML.checked(arguments.html),
            arguments.counterexamples and outputs.CSV.checked(arguments.counterexamples),
            _saved_attacks(arguments.attacks),
        )

    def write(self, reports: Sequence[Report]) -> CommandResult:
        compared = Comparison(reports)
        if self.html:
            compared.to_html(self.html, self.attacks)
            say(f"Wrote {self.html}.")
        if self.csv:
            outputs.CSV.write(self.csv, outputs.as_csv(outputs.all_counterexamples(reports)))
            say(f"Wrote {self.csv}.")
        results = json_lines(compared.to_dicts()) if self.as_json else repr(compared)
        return gated(results, [self.gate.decide(reports)] if self.gate else [], self.as_json)


@dataclass(frozen=True)
class DiffOutputs:
    """The same for a diff."""

    as_json: bool
    limits: DiffGateOptions
    html: Location | None
    csv: Location | None

    @classmethod
    def of(cls, arguments: Namespace) -> Self:
        return cls(
            arguments.json,
            options_from(arguments, DiffGateOptions),
            arguments.html and outputs.HTML.checked(arguments.html),
            arguments.examples and outputs.CHANGES.checked(arguments.examples),
        )

    def write(self, diff: Diff) -> CommandResult:
        if self.html:
            diff.to_html(self.html)
            say(f"Wrote {self.html}.")
        if self.csv:
            diff.examples(MOST_EXAMPLES, save=self.csv)
            say(f"Wrote {self.csv}.")
        results = json_lines([diff.to_dict()]) if self.as_json else repr(diff)
        return gated(results, decisions_on(diff, self.limits), self.as_json)


def decisions_on(diff: Diff, limits: DiffGateOptions) -> list[Decision]:
    """None without limits."""
    given = {name: getattr(limits, name) for name in DiffGateOptions.__struct_fields__}
    return [] if set(given.values()) == {None} else [diff.gate(**given)]


def gated(results: str, decisions: Sequence[Decision], as_json: bool) -> CommandResult:
    if not decisions:
        return CommandResult(results)
    decision = Decision(
        [text for each in decisions for text in each.failures],
        [text for each in decisions for text in each.passes],
    )
    if as_json:
        say(repr(decision))
    return CommandResult(
        results if as_json else f"{results}\n\n{decision!r}", 0 if decision else CHECK_FAILED
    )


def attack_lines(table: pd.DataFrame, attack: str) -> str:
    """A line of JSON for each model."""
    about = {"format": _ATTACK_FORMAT, "format_version": _ATTACK_VERSION, "attack": attack}
    results = {
        name: json.loads(rows.drop(columns="model").to_json(orient="records", double_precision=15))
        for name, rows in table.groupby("model", sort=False)
    }
    return json_lines(about | {"model": name, "results": each} for name, each in results.items())


def _saved_attacks(paths: Iterable[str]) -> dict[str, pd.DataFrame]:
    tables = {}
    for path in paths:
        lines: dict[str, list[dict[str, object]]] = {}
        saved = read_json_records(path, _SavedAttack, _ATTACK_FORMAT, _ATTACK_VERSION, "an attack's --json")
        for each in saved:
            lines.setdefault(each.attack, []).extend({"model": each.model} | line for line in each.results)
        for title, rows in lines.items():
            table = tables[f"{title} ({path})" if title in tables else title] = pd.DataFrame(rows)
            table.attrs["method"] = title
    return tables
