"""The figures that follow from one model's counts of cells and of test rows."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import pandas as pd

from edcap_dist.core import criterion
from edcap_dist.core.criterion import Counts
from edcap_dist.core.grid import Grid
from edcap_dist.store.inputs import ReportInputs

TEST_SCORES = ("precision", "recall", "f_score")


class Figure:
    """One figure over all classes."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, report: "Measures | None", _: type) -> float | None:
        return self if report is None else report._figures.get(self._name)  # type: ignore[return-value]


class Measures:
    """A figure is None where the scan is unfinished or lacks the rows for it, and NaN where it is undefined."""

    excess, deficit, coating, approx, pref = Figure(), Figure(), Figure(), Figure(), Figure()
    log10_excess, log10_approx = Figure(), Figure()
    precision, recall, f_score = Figure(), Figure(), Figure()

    def _adopt(self, name: str, inputs: ReportInputs, counts: list[int] | None) -> None:
        """`counts` are by label, with "rejected" last, once they are complete."""
        self.name = name
        self.grid: Grid = inputs.grid
        self.classes: list[Any] = list(inputs.classes)
        self.reject_label: Any = inputs.reject_label
        self.finished: bool = counts is not None
        self.cells: int = inputs.grid.cells
        self.rejected_cells: int | None = counts[-1] if counts else None
        self.rejected_low = self.rejected_high = self.rejected_cells
        self.inputs, self._regions = inputs, (counts or [])[:-1]

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """Counts and measures, indexed by the user's labels."""
        index = pd.Index(self.classes, name="class", tupleize_cols=False)
        return pd.DataFrame(
            {name: _column([row[name] for row in self._rows], index) for name in self._rows[0]}
            if self._rows
            else {},
            index,
        )

    @cached_property
    def any_class(self) -> dict[str, Any] | None:
        """The counts and the four EDCA measures of "some class" against "rejected"."""
        if self._any_counts is None:
            return None
        left_out = ("shared_cells", "preferred_cells", "pref")
        return {key: value for key, value in _row(self._any_counts).items() if key not in left_out}

    @property
    def accepted_share(self) -> float | None:
        return None if self.rejected_cells is None else (self.cells - self.rejected_cells) / self.cells

    @property
    def never_rejects(self) -> bool | None:
        return None if self.rejected_cells is None else self.rejected_cells == 0

    @cached_property
    def excess_interval(self) -> tuple[Fraction, Fraction] | None:
        """Exactly, since it can pass the range of a float. None where Excess is undefined."""
        excess = criterion.exact_aggregate(self._counts)["excess"] if self._counts else None
        return None if excess is None else (excess, excess)

    @cached_property
    def excess_bound(self) -> Fraction | None:
        """The most that Excess on this grid can be."""
        return None if self.excess_interval is None else self.excess_interval[1]

    @cached_property
    def _any_counts(self) -> Counts | None:
        training, regions = self.inputs.training, self._regions
        return (
            criterion.count_any_class(training, len(regions), sum(regions))
            if self.finished and training
            else None
        )

    @cached_property
    def _counts(self) -> list[Counts] | None:
        training = self.inputs.training
        return criterion.count_classes(training, self._regions) if self.finished and training else None

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        if not self.finished:
            return [{} for _ in self.classes]
        rows = (
            list(map(_row, self._counts))
            if self._counts
            else [{"region_cells": cells} for cells in self._regions]
        )
        if held_out := self.inputs.held_out:
            for index, row in enumerate(rows):
                counts = {name: values[index] for name, values in held_out.counts.items()}
                row |= counts | criterion.score_test_rows(**counts)
        return rows

    @cached_property
    def _figures(self) -> dict[str, float]:
        figures = criterion.aggregate(self._counts) if self._counts else {}
        for name, value in (criterion.exact_aggregate(self._counts) if self._counts else {}).items():
            figures[f"log10_{name}"] = criterion.log10(value)
        # As in scikit-learn, the mean is over the classes that the test rows or their labels mention, and
        # a score that is undefined for one of them counts as 0.
        mentioned = [row for row in self._rows if row.get("test_rows") or row.get("predicted_rows")]
        for name in TEST_SCORES if mentioned else ():
            figures[name] = sum(row[name] for row in mentioned if not math.isnan(row[name])) / len(mentioned)
        return figures


def _row(counts: Counts) -> dict[str, Any]:
    return vars(counts) | counts.measures()


def _column(values: list[Any], index: pd.Index) -> pd.Series:
    """pandas would turn a count past int64 into an unsigned one or a float, or fail on it."""
    huge = any(isinstance(value, int) and value >= 2**63 for value in values)
    return pd.Series(values, index, dtype=object if huge else None)
