"""The results of one model's scan."""

import math
from decimal import Decimal
from functools import cached_property
from typing import Any

import pandas as pd

from edcap_dist import criterion
from edcap_dist.criterion import MEASURES, Counts
from edcap_dist.grid import Grid
from edcap_dist.report import text
from edcap_dist.scanning.driver import Outcome
from edcap_dist.scanning.evidence import Evidence

_LARGEST_EXACT_FLOAT = 2**53
_TEST_SCORES = ("precision", "recall", "f_score")


class Figure:
    """One figure over all classes."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, report: "Report | None", _: type) -> float | None:
        return self if report is None else report._figures.get(self._name)  # type: ignore[return-value]


class Report:
    """A figure is None where the scan is unfinished or lacks the rows for it, and NaN where it is undefined."""

    excess, deficit, coating, approx, pref = Figure(), Figure(), Figure(), Figure(), Figure()
    log10_excess, log10_approx = Figure(), Figure()
    precision, recall, f_score = Figure(), Figure(), Figure()
    exact = True

    # What only a scan has.
    shards: int = 0
    compile_seconds: float | None = None
    running: bool = False
    damaged_shards: int | None = None

    def __init__(self, name: str, outcome: Outcome) -> None:
        done = outcome.done
        self._adopt(name, outcome.evidence, done.counts if done.finished else None)
        self.scanned_cells: int = done.scanned_cells
        self.engine: str = ", ".join(done.engines)
        self.shards, self.running = done.shards, outcome.running
        self.seconds, self.compile_seconds = outcome.seconds, outcome.compile_seconds
        self.damaged_shards = None if outcome.damaged is None else len(outcome.damaged)

    def _adopt(self, name: str, evidence: Evidence, counts: list[int] | None) -> None:
        """`counts` are by label, with "rejected" last, once they are complete."""
        self.name = name
        self.grid: Grid = evidence.grid
        self.classes: list[Any] = list(evidence.classes)
        self.reject_label: Any = evidence.reject_label
        self.finished: bool = counts is not None
        self.cells: int = evidence.grid.cells
        self.rejected_cells: int | None = counts[-1] if counts else None
        self._evidence, self._regions = evidence, (counts or [])[:-1]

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

    @cached_property
    def notes(self) -> list[str]:
        """What was left out or is undefined, and why."""
        return [*self._evidence.notes, *self._remarks()]

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is undefined is None, and counts past 2^53 are decimal strings."""
        scalars = (
            "name",
            "finished",
            "running",
            "exact",
            "engine",
            "cells",
            "scanned_cells",
            "rejected_cells",
            "accepted_share",
        )
        figures = (
            *MEASURES,
            "log10_excess",
            "log10_approx",
            *_TEST_SCORES,
            "shards",
            "damaged_shards",
            "seconds",
            "compile_seconds",
        )
        rows = zip(self.classes, self._rows, strict=True)
        return {
            **strict({name: getattr(self, name) for name in (*scalars, *figures)}),
            "per_class": [{"class": _json_label(label), **strict(row)} for label, row in rows],
            "any_class": self.any_class and strict(self.any_class),
            "reject_label": _json_label(self.reject_label),
            "grid": [
                axis | {"levels": list(map(_json_label, axis["levels"]))} if "levels" in axis else axis
                for axis in self.grid.to_records()
            ],
            "notes": self.notes,
        }

    def columns(self) -> dict[str, list[Any]]:
        """The results by class, each column of one type, for Parquet."""
        rows = self.to_dict()["per_class"]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        mixed = {
            name for name, values in columns.items() if len({type(v) for v in values if v is not None}) > 1
        }
        return {name: list(map(str, values)) if name in mixed else values for name, values in columns.items()}

    def __repr__(self) -> str:
        return text.plain(text.report(self))

    def _remarks(self) -> list[str]:
        consequences = {
            "training_cells": "no training rows, so its measures are",
            "region_cells": "no cell, so Approx is" if self.exact else "no known cell, so Approx is",
        }
        return [
            f"Class {label!r} has {consequence} undefined."
            for label, row in zip(self.classes, self._rows, strict=True)
            for count, consequence in consequences.items()
            if "approx" in row and not row[count]
        ]

    @cached_property
    def _any_counts(self) -> Counts | None:
        training, regions = self._evidence.training, self._regions
        return (
            criterion.count_any_class(training, len(regions), sum(regions))
            if self.finished and training
            else None
        )

    @cached_property
    def _counts(self) -> list[Counts] | None:
        training = self._evidence.training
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
        if tests := self._evidence.test_counts:
            for index, row in enumerate(rows):
                counts = {name: values[index] for name, values in tests.items()}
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
        for name in _TEST_SCORES if mentioned else ():
            figures[name] = sum(row[name] for row in mentioned if not math.isnan(row[name])) / len(mentioned)
        return figures


def _row(counts: Counts) -> dict[str, Any]:
    return vars(counts) | counts.measures()


def _column(values: list[Any], index: pd.Index) -> pd.Series:
    """pandas would turn a count past int64 into an unsigned one or a float, or fail on it."""
    huge = any(isinstance(value, int) and value >= 2**63 for value in values)
    return pd.Series(values, index, dtype=object if huge else None)


def strict(row: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        # str() refuses an int of over 4,300 digits.
        return str(Decimal(value)) if isinstance(value, int) and value > _LARGEST_EXACT_FLOAT else value

    return {name: plain(value) for name, value in row.items()}


def _json_label(label: Any) -> Any:
    finite = not isinstance(label, float) or math.isfinite(label)
    return label if finite and isinstance(label, str | int | float | None) else str(label)
