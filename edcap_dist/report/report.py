"""The results of one model's scan."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from edcap_dist import criterion
from edcap_dist.criterion import MEASURES, Counts
from edcap_dist.grid import Grid
from edcap_dist.report import text
from edcap_dist.scanning.driver import Outcome

_LARGEST_EXACT_FLOAT = 2**53
_TEST_SCORES = ("precision", "recall", "f_score")


class _Figure:
    """One figure over all classes."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, report: "Report | None", _: type) -> float | None:
        return self if report is None else report._figures.get(self._name)  # type: ignore[return-value]


class Report:
    """A figure is None where the scan is unfinished or lacks the rows for it, and NaN where it is undefined."""

    excess, deficit, coating, approx, pref = _Figure(), _Figure(), _Figure(), _Figure(), _Figure()
    log10_excess, log10_approx = _Figure(), _Figure()
    precision, recall, f_score = _Figure(), _Figure(), _Figure()
    exact = True

    def __init__(self, name: str, outcome: Outcome) -> None:
        evidence, done = outcome.evidence, outcome.done
        self.name = name
        self.grid: Grid = evidence.grid
        self.classes: list[Any] = list(evidence.classes)
        self.reject_label: Any = evidence.reject_label
        self.finished: bool = done.finished
        self.cells: int = evidence.grid.cells
        self.scanned_cells: int = done.scanned_cells
        self.rejected_cells: int | None = done.counts[-1] if done.finished else None
        self.shards: int = done.shards
        self.engine: str = ", ".join(done.engines)
        self.seconds, self.compile_seconds = outcome.seconds, outcome.compile_seconds
        self._evidence, self._regions = evidence, done.counts[:-1]

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """Counts and measures, indexed by the user's labels."""
        return pd.DataFrame(self._rows, index=pd.Index(self.classes, name="class", tupleize_cols=False))

    @cached_property
    def any_class(self) -> dict[str, float] | None:
        """The counts and the four EDCA measures of "some class" against "rejected"."""
        if not self.finished or self._evidence.training is None:
            return None
        row = _row(criterion.count_any_class(self._evidence.training, self._regions))
        return {
            key: value for key, value in row.items() if key not in ("shared_cells", "preferred_cells", "pref")
        }

    @property
    def accepted_share(self) -> float | None:
        return None if self.rejected_cells is None else (self.cells - self.rejected_cells) / self.cells

    @cached_property
    def notes(self) -> list[str]:
        """What was left out or is undefined, and why."""
        consequences = {
            "training_cells": "no training rows, so its measures are",
            "region_cells": "no cell, so Approx is",
        }
        undefined = [
            f"Class {label!r} has {consequence} undefined."
            for label, row in zip(self.classes, self._rows, strict=True)
            for count, consequence in consequences.items()
            if "approx" in row and not row[count]
        ]
        return [*self._evidence.notes, *undefined]

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: what is undefined is None, and counts past 2^53 are decimal strings."""
        scalars = (
            "name",
            "finished",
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
            "seconds",
            "compile_seconds",
        )
        rows = zip(self.classes, self._rows, strict=True)
        return {
            **_strict({name: getattr(self, name) for name in (*scalars, *figures)}),
            "per_class": [{"class": _json_label(label), **_strict(row)} for label, row in rows],
            "any_class": self.any_class and _strict(self.any_class),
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
        for name in ("excess", "approx") if figures else ():
            figures[f"log10_{name}"] = math.log10(figures[name]) if figures[name] else -math.inf
        # As in scikit-learn, the mean is over the classes that the test rows or their labels mention, and
        # a score that is undefined for one of them counts as 0.
        mentioned = [row for row in self._rows if row.get("test_rows") or row.get("predicted_rows")]
        for name in _TEST_SCORES if mentioned else ():
            figures[name] = sum(row[name] for row in mentioned if not math.isnan(row[name])) / len(mentioned)
        return figures


def _row(counts: Counts) -> dict[str, Any]:
    return vars(counts) | counts.measures()


def _strict(row: dict[str, Any]) -> dict[str, Any]:
    def strict(value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return str(value) if isinstance(value, int) and value > _LARGEST_EXACT_FLOAT else value

    return {name: strict(value) for name, value in row.items()}


def _json_label(label: Any) -> Any:
    finite = not isinstance(label, float) or math.isfinite(label)
    return label if finite and isinstance(label, str | int | float | None) else str(label)
