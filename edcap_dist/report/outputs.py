"""The files that a report is written to, and its counter-examples as a table and as CSV."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.files.grid_file import FORMAT as GRID_FORMAT
from edcap_dist.report.measures import FORMAT, Measures
from edcap_dist.store.findings import MOST_EXAMPLES
from edcap_dist.store.locations import Location, store_path

PathLike = str | os.PathLike[str] | Location
AttackTables = pd.DataFrame | Mapping[str, pd.DataFrame]
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Output:
    """A kind of file. Writing one replaces only an earlier file of the same kind."""

    what: str
    mark: str  # that every such file contains

    def checked(self, path: PathLike) -> Location:
        """Refuses now what could not be written after a long scan."""
        file = store_path(path)
        if file.local and file.local.is_dir():
            raise InputError(f"{file} is a folder. Name a file for {self.what}.")
        if (content := file.read()) and self.mark.encode() not in content:
            raise InputError(f"{file} exists, and is not {self.what}. Choose another name, or delete it.")
        return file

    def write(self, path: PathLike, content: str) -> None:
        self.checked(path).update(content.encode(errors="backslashreplace"))


HTML = Output("an audit's page", '<meta name="generator" content="edcap-dist">')
CSV = Output("a table of counter-examples", "nearest.class")
JSON = Output("a saved report", f'"format": "{FORMAT}"')
DIFF_FORMAT = "edcap-dist-diff"
DIFF = Output("a saved diff", f'"format": "{DIFF_FORMAT}"')
CHANGES = Output("a table of changed cells", "near_rows")
REJECTED = Output("a table of rejected rows", "rejected.reason")
GRID = Output("a saved grid", f'"format": "{GRID_FORMAT}"')


def counterexamples(report: Measures, count: int = MOST_EXAMPLES) -> pd.DataFrame:
    if not isinstance(count, Integral) or not 1 <= count <= MOST_EXAMPLES:
        raise InputError(f"A report has up to {MOST_EXAMPLES} counter-examples, so it cannot give {count!r}.")
    if report.details.spacing is None:
        raise InputError("Counter-examples are points far from the rows, and this scan had no rows.")
    features, classes = report.grid.names, report.classes
    lines = [
        [
            *each.values,
            classes[each.label],
            "far" if each.island is None else "island",
            each.distance,
            each.reason.text if each.reason else pd.NA,
            pd.NA if each.nearest_label is None else classes[each.nearest_label],
            *each.nearest,
        ]
        for each in report.details.examples[:count]
    ]
    ours = ["class", "kind", "distance", "reason", "nearest.class", *(f"nearest.{name}" for name in features)]
    return pd.DataFrame(lines, columns=distinct([*features, *ours]))


def all_counterexamples(reports: Sequence[Measures]) -> pd.DataFrame:
    """One below the other, with a last column for the model."""
    parts = [counterexamples(report) for report in reports]
    column = distinct([*parts[0], "model"])[-1]
    return pd.concat([part.assign(**{column: each.name}) for part, each in zip(parts, reports, strict=True)])


def as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each column of one type, for Parquet."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    types = {name: {type(each) for each in values} - {type(None)} for name, values in columns.items()}
    mixed = {name for name in columns if len(types[name]) > 1}
    return {name: list(map(str, values)) if name in mixed else values for name, values in columns.items()}


def as_csv(examples: pd.DataFrame) -> str:
    """CSV in which a spreadsheet cannot take any text for a formula."""
    # Excel reads UTF-8 only after a byte order mark.
    return "\ufeff" + examples.map(_escaped).rename(columns=_escaped).to_csv(
        index=False, lineterminator="\r\n"
    )


def _escaped(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_SIGNS) else value


def distinct(names: list[str]) -> list[str]:
    """The features come first, so they keep their names."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
