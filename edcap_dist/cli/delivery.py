"""What a command does with its reports: prints them, writes the files that were asked for, and applies the gate."""

import json
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from edcap_dist.cli.flags import options_from
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import GateOptions, Options
from edcap_dist.core.values import json_lines
from edcap_dist.files.contents import read_json_records
from edcap_dist.report import examples, outputs
from edcap_dist.report.basis import FORMAT_VERSION
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.gate import QualityGate, gate_from
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.store.locations import Location

CHECK_FAILED = 1
_ATTACK_FORMAT = "edcap-dist-attack"


class Ending(NamedTuple):
    results: str = ""  # for standard output
    code: int = 0


class _SavedAttack(Options, frozen=True, kw_only=True, forbid_unknown_fields=False):
    attack: str
    model: str
    results: list[dict[str, int | float | str | bool | None]]


@dataclass(frozen=True)
class Delivery:
    """Made before the work, so that a wrong name or limit does not wait for it."""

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

    def deliver(self, reports: Sequence[Report]) -> Ending:
        if self.html:
            Comparison(reports).to_html(self.html, self.attacks)
            say(f"Wrote {self.html}.")
        if self.csv:
            outputs.CSV.write(self.csv, examples.as_csv(examples.of_several(reports)))
            say(f"Wrote {self.csv}.")
        return gated(rendered(reports, self.as_json), self.gate, reports, self.as_json)


def gated(results: str, gate: QualityGate | None, reports: Sequence[Report], as_json: bool) -> Ending:
    if gate is None:
        return Ending(results)
    decision = gate.decide(reports)
    if as_json:
        say(repr(decision))
    return Ending(results if as_json else f"{results}\n\n{decision!r}", 0 if decision else CHECK_FAILED)


def rendered(reports: Sequence[Report], as_json: bool) -> str:
    compared = Comparison(reports)
    return json_lines(compared.to_dicts()) if as_json else repr(compared)


def attack_lines(table: pd.DataFrame, attack: str) -> str:
    """A line of JSON for each model."""
    about = {"format": _ATTACK_FORMAT, "format_version": FORMAT_VERSION, "attack": attack}
    results = {
        name: json.loads(rows.drop(columns="model").to_json(orient="records", double_precision=15))
        for name, rows in table.groupby("model", sort=False)
    }
    return json_lines(about | {"model": name, "results": each} for name, each in results.items())


def _saved_attacks(paths: Iterable[str]) -> dict[str, pd.DataFrame]:
    tables = {}
    for path in paths:
        lines: dict[str, list[dict[str, object]]] = {}
        for each in read_json_records(
            path, _SavedAttack, _ATTACK_FORMAT, FORMAT_VERSION, "an attack's --json"
        ):
            lines.setdefault(each.attack, []).extend({"model": each.model} | line for line in each.results)
        for title, rows in lines.items():
            tables[f"{title} ({path})" if title in tables else title] = pd.DataFrame(rows)
    return tables
