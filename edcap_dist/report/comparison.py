"""The results of several models on one grid."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from edcap_dist.core.criterion import MEASURES
from edcap_dist.core.errors import InputError
from edcap_dist.core.values import json_lines
from edcap_dist.report import outputs, text
from edcap_dist.report.estimate import ENDS
from edcap_dist.report.outputs import PathLike
from edcap_dist.report.ranking import Ranking
from edcap_dist.report.report import Report

if TYPE_CHECKING:
    from edcap_dist.report.page import Attacks

_COLUMNS = (*MEASURES, "accepted_share", "precision", "recall", "f_score", "engine")
_OF_ESTIMATES = ("exact", *ENDS, "log10_excess", "log10_approx")


class Comparison(Mapping[str, Report]):
    """Each model's report, by name. Reports of other grids or rows are refused, since Excess depends on both."""

    def __init__(self, reports: Iterable[Report] | Mapping[str, Report]) -> None:
        pairs = list(
            reports.items() if isinstance(reports, Mapping) else ((each.name, each) for each in reports)
        )
        self._reports = dict(pairs)
        if len(self._reports) < len(pairs):
            raise InputError("Two reports have one name. Give a mapping from names to reports.")
        for name, report in pairs[1:]:
            if difference := pairs[0][1].basis.difference(report.basis):
                raise InputError(
                    f"{name} was scanned with {difference}, so it cannot be compared with {pairs[0][0]}."
                )

    def __getitem__(self, name: str) -> Report:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def ranks(self) -> dict[str, int]:
        """By Excess, of the models that can be compared."""
        return Ranking(self).ranks

    @property
    def why_unranked(self) -> dict[str, str]:
        """The reason for each of the other models."""
        return {name: reason.brief for name, reason in Ranking(self).unranked.items()}

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model, with the figures that any of them has."""
        columns = _COLUMNS if all(report.exact for report in self.values()) else (*_COLUMNS, *_OF_ESTIMATES)
        rows = [{name: getattr(report, name, None) for name in columns} for report in self.values()]
        known = [name for name in columns if any(row[name] is not None for row in rows)]
        table = pd.DataFrame(rows, index=pd.Index(list(self), name="model"), columns=known)
        if "excess" not in known:
            return table
        ranks, reasons = pd.Series(self.ranks, dtype="Int64"), pd.Series(self.why_unranked, dtype="string")
        return table.assign(rank=ranks, why_unranked=reasons)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Each report's `to_dict()`, with its rank if there are several."""
        records = {name: report.to_dict() | {"name": name} for name, report in self.items()}
        ranks, reasons = self.ranks, self.why_unranked
        for name in records if len(records) > 1 else ():
            records[name] |= {"rank": ranks.get(name), "why_unranked": reasons.get(name)}
        return list(records.values())

    def to_json(self, path: PathLike) -> None:
        """Save a line for each model, as a baseline for a gate."""
        outputs.JSON.write(path, json_lines(self.to_dicts()) + "\n")

    def to_html(self, path: PathLike, attacks: "Attacks | None" = None) -> None:
        """Write the audit as one page that needs no network. `attacks` are results of `ed.attack`, by title."""
        from edcap_dist.report.page import page

        outputs.HTML.write(path, page(self, attacks))

    def __repr__(self) -> str:
        return text.comparison(self)

    def _repr_html_(self) -> str:
        from edcap_dist.report.page import fragment

        return fragment(self)
