"""The reports of several models on one grid, and on grids of several sizes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

import pandas as pd

from edcap_dist.core.criterion import MEASURES
from edcap_dist.core.errors import InputError
from edcap_dist.core.values import json_lines
from edcap_dist.report import outputs, tables
from edcap_dist.report.conclusion import conclusion
from edcap_dist.report.estimate import ENDS
from edcap_dist.report.formatting import literal
from edcap_dist.report.outputs import AttackTables, PathLike
from edcap_dist.report.ranking import Ranking
from edcap_dist.report.report import Report

_COLUMNS = (*MEASURES, "accepted_share", "precision", "recall", "f_score", "engine")
_OF_ESTIMATES = ("exact", *ENDS, "log10_excess", "log10_approx")


class Comparison(Mapping[str, Report]):
    """A mapping from names to the reports of several models, with their ranks by Excess.

    Parameters
    ----------
    reports
        The reports, by name or under their own names. They must share a grid and rows, since Excess depends on both.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> grid = ed.Grid([(0, 1)], 8)
    >>> old = ed.scan(lambda x: x[:, 0] > 0.5, grid=grid)
    >>> new = ed.scan(lambda x: x[:, 0] > 0.75, grid=grid)
    >>> ed.Comparison({"old": old, "new": new}).table.index.tolist()
    ['old', 'new']
    """

    def __init__(self, reports: Iterable[Report] | Mapping[str, Report]) -> None:
        named = reports.items() if isinstance(reports, Mapping) else ((each.name, each) for each in reports)
        pairs = list(named)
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
        """The rank by Excess of each of the models that can be compared."""
        return Ranking(self).ranks

    @property
    def why_unranked(self) -> dict[str, str]:
        """For each of the other models, the reason why it has no rank."""
        return {name: reason.brief for name, reason in Ranking(self).unranked.items()}

    @property
    def conclusion(self) -> list[str]:
        """Sentences that say which model to prefer, or why none can be. The first is the answer."""
        return conclusion(self) if len(self) > 1 and all(each.finished for each in self.values()) else []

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
        """Save a line for each model, as a baseline for a gate.

        Parameters
        ----------
        path
            A file or s3:// URL. An existing file is replaced only if it is of the same kind.
        """
        outputs.JSON.write(path, json_lines(self.to_dicts()) + "\n")

    def to_html(self, path: PathLike, attacks: AttackTables | None = None) -> None:
        """Write the audit as one page that needs no network.

        Parameters
        ----------
        path
            A file or s3:// URL. An existing file is replaced only if it is of the same kind.
        attacks
            A result of `ed.attack`, or a mapping from titles to several, to show on the page.
        """
        from edcap_dist.report.page.audit import page

        outputs.HTML.write(path, page(self, attacks))

    def __repr__(self) -> str:
        return tables.as_text(self, self.conclusion)

    def _repr_html_(self) -> str:
        from edcap_dist.report.page.audit import fragment

        return fragment(self)


class Sweep(Mapping[int, Comparison]):
    """A comparison for each number of cells an axis. Figures are never compared across them; only orders are."""

    def __init__(self, comparisons: Mapping[int, Comparison]) -> None:
        self._comparisons = dict(comparisons)
        self._rankings = {cells: Ranking(each) for cells, each in self.items()}

    def __getitem__(self, cells: int) -> Comparison:
        return self._comparisons[cells]

    def __iter__(self) -> Iterator[int]:
        return iter(self._comparisons)

    def __len__(self) -> int:
        return len(self._comparisons)

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat({cells: each.table for cells, each in self.items()}, names=["cells"])

    @property
    def holds(self) -> bool | None:
        """Whether no two models change places. None if no pair is in a certain order on two grids."""
        if self._reversals():
            return False
        return any(len(sizes) > 1 for sizes in self._orders().values()) or None

    @property
    def conclusion(self) -> str:
        if self.holds is None:
            return "There is no ranking to check: no two models have a certain order on two of the grids."
        if self.holds:
            steady = "no two models change places between the grids on which they are measured."
            if all(name in each.ranks for each in self._rankings.values() for name in each.measured):
                return f"The ranking holds: {steady}"
            return f"The order by Excess holds, though not every model has a rank: {steady}"
        return " ".join(["The ranking depends on the grid.", *self._reversals()])

    def __repr__(self) -> str:
        rows = []
        for cells, comparison in self.items():
            for name, report in comparison.items():
                rank = self._rankings[cells].shown(name)
                rows.append((cells, {"model": name, "rank": rank} | tables.summary(report)))
        shown = tables.table_of("cells", rows, ("coating", "approx", "pref", "precision", "f_score"))
        notes = list(dict.fromkeys(note for each in self._rankings.values() for note in each.notes))
        return f"{replace(shown, notes=notes)}\n{literal(self.conclusion)}"

    def _orders(self) -> dict[tuple[str, str], list[int]]:
        """For each pair of models, the sizes at which the first has the lower Excess."""
        orders: dict[tuple[str, str], list[int]] = {}
        for cells, comparison in self.items():
            ranked = {name: comparison[name].excess_interval for name in self._rankings[cells].measured}
            for (first, own), (second, other) in permutations(ranked.items(), 2):
                if own and other and own[1] < other[0]:
                    orders.setdefault((first, second), []).append(cells)
        return orders

    def _reversals(self) -> list[str]:
        orders = {pair: ", ".join(map(str, sizes)) for pair, sizes in self._orders().items()}
        return [
            f"{first} is ahead of {second} at {sizes} cells an axis, and behind at {orders[second, first]}."
            for (first, second), sizes in orders.items()
            if first < second and (second, first) in orders
        ]
