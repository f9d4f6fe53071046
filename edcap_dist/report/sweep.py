"""The same models on grids of several sizes, and whether their ranking holds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations

import pandas as pd

from edcap_dist.report import tables, text
from edcap_dist.report.comparison import Comparison
from edcap_dist.report.ranking import Ranking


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
        rows = [
            (
                cells,
                {"model": name, "rank": self._rankings[cells].shown(name)} | tables.summary(comparison[name]),
            )
            for cells, comparison in self.items()
            for name in comparison
        ]
        shown = tables.TextTable.of(
            "cells", rows, leave_out=("coating", "approx", "pref", "precision", "f_score")
        )
        notes = list(dict.fromkeys(note for each in self._rankings.values() for note in each.notes))
        return f"{text.table(replace(shown, notes=notes))}\n{text.literal(self.conclusion)}"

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
