"""The figures of a diff, from the counts of the pairs of labels."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.values import unused_text
from edcap_dist.estimation.intervals import upper_bound
from edcap_dist.report.unfinished import Progress
from edcap_dist.store.changes import Change, PairRecord, changed_labels
from edcap_dist.store.findings import Details
from edcap_dist.store.results import ScanResult, Size


def sizes_of(result: ScanResult) -> list[Size]:
    """The cells of each pair of labels. The last are those that both models reject."""
    if result.estimate is None:
        return [Size(count, count, count) for count in result.done.counts]
    figures, cells = result.estimate.figures, result.inputs.grid.cells
    accepted = figures.accepted
    return [*figures.regions, Size(cells - accepted.high, cells - accepted.value, cells - accepted.low)]


class DiffFigures:
    """Until a diff is finished, its figures are None."""

    def __init__(self, name: str, result: ScanResult) -> None:
        self.name, self.inputs, self.result = name, result.inputs, result
        self.grid, self.cells, self.notes = (
            result.inputs.grid,
            result.inputs.grid.cells,
            list(result.inputs.notes),
        )
        self.exact, self.seconds, self.running = result.estimate is None, result.seconds, result.running
        self.finished = not self.exact or result.done.finished
        self.engine = result.estimate.engine if result.estimate else ", ".join(result.done.engines)
        self.scanned_cells = result.estimate.evaluations if result.estimate else result.done.scanned_cells
        self.damaged_shards = None if result.damaged is None else len(result.damaged)
        # A store that is only being set up has no record yet.
        self.record = result.inputs.pair or PairRecord(("old", "new"), {})

    @cached_property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The old and the new label that each index of the scan stands for."""
        pairs = [*self.inputs.classes, (None, None)]
        return [
            (self.rejected if old is None else old, self.rejected if new is None else new)
            for old, new in pairs
        ]

    @cached_property
    def progress(self) -> Progress | None:
        """Until it is finished. Its classes are the pairs, in words."""
        inputs = replace(self.inputs, classes=tuple(f"{old} to {new}" for old, new in self.pairs[:-1]))
        return None if self.finished else Progress(replace(self.result, inputs=inputs))

    @cached_property
    def rejected(self) -> str:
        """What stands for "no class"."""
        return unused_text("rejected", [label for pair in self.inputs.classes for label in pair])

    @cached_property
    def table(self) -> pd.DataFrame | None:
        if not self.finished:
            return None
        labels = dict.fromkeys(label for half in zip(*self.pairs, strict=True) for label in half)
        order = [*(label for label in labels if label != self.rejected), self.rejected]
        counts = dict(zip(self.pairs, (size.value for size in sizes_of(self.result)), strict=True))
        rows = [[counts.get((old, new), 0) for new in order] for old in order]
        sides = (pd.Index(order, object, name=name) for name in ("old", "new"))
        return pd.DataFrame(rows, *sides, dtype="int64" if self.cells < 2**63 else object)

    @cached_property
    def changed(self) -> Size:
        """The changed cells. An interval joins those of the pairs in quadrature, by the method called MOVER."""
        sizes = zip(sizes_of(self.result), changed_labels(self.inputs.classes), strict=True)
        parts = [size for size, is_change in sizes if is_change]
        value = min(self.cells, sum(size.value for size in parts))
        below = math.isqrt(sum((size.value - size.low) ** 2 for size in parts))
        above = math.isqrt(sum((size.high - size.value) ** 2 for size in parts))
        return Size(max(0, value - below), value, min(self.cells, value + above))

    @property
    def changed_cells(self) -> int | None:
        return self.changed.value if self.finished else None

    @property
    def changed_share(self) -> float | None:
        return self.changed.value / self.cells if self.finished else None

    @property
    def changed_interval(self) -> tuple[float, float] | None:
        return (self.changed.low / self.cells, self.changed.high / self.cells) if self.finished else None

    @property
    def changed_bound(self) -> Fraction:
        """The most that the changed share can be. For an estimate, this 95% bound holds for a change of any shape."""
        unseen = self.result.estimate.figures.unseen_cells if self.result.estimate else 0
        value, high, unseen_share = (
            Fraction(each, self.cells) for each in (self.changed.value, self.changed.high, unseen)
        )
        return min(Fraction(1), max(high, upper_bound(value, unseen_share)))

    @property
    def answered_cells(self) -> int:
        """Those that either model gives a class."""
        return sum(size.value for size in sizes_of(self.result)[:-1])

    @property
    def changed_rows(self) -> int | None:
        """Among the training and the test rows."""
        real = [each.changed for part, each in self.record.rows.items() if part != "outliers"]
        return sum(real) if real else None

    @cached_property
    def details(self) -> Details:
        if not self.finished or (found := self.inputs.details and self.inputs.details()) is None:
            raise InputError(
                f"The diff of {self.name} has no rules, examples or pictures. A store gets them when it is"
                " finished, unless details are switched off; running the diff again adds them."
            )
        return found

    @property
    def where(self) -> Change:
        assert self.details.change is not None
        return self.details.change
