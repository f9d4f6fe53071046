"""The results of one model's scan."""

import json
import math
import os
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from edcap_dist import criterion
from edcap_dist.criterion import MEASURES, Counts
from edcap_dist.errors import InputError
from edcap_dist.findings.details import Details
from edcap_dist.grid import Grid
from edcap_dist.report import examples, outputs, text
from edcap_dist.report.basis import FORMAT, FORMAT_VERSION, Basis
from edcap_dist.report.gate import Decision, Gate, Standing
from edcap_dist.report.outputs import PathLike
from edcap_dist.report.reach import Reach, reach_of
from edcap_dist.report.verdict import Verdict, named, verdict_on
from edcap_dist.scanning.driver import Outcome
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.strict_json import json_value, strict

if TYPE_CHECKING:
    from edcap_dist.report.page import Attacks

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
        self.rejected_low = self.rejected_high = self.rejected_cells
        self.evidence, self._regions = evidence, (counts or [])[:-1]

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

    @property
    def basis(self) -> Basis:
        return Basis.of(self.grid, self.evidence.data_fingerprint)

    @property
    def excess_interval(self) -> tuple[Fraction, Fraction] | None:
        """Exactly, since it can pass the range of a float. None where Excess is undefined."""
        excess = criterion.exact_aggregate(self._counts)["excess"] if self._counts else None
        return None if excess is None else (excess, excess)

    @cached_property
    def reach(self) -> Reach:
        """How much of the box the model accepts, on the cells' centres and off them."""
        return reach_of(self)

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_on(self)

    @cached_property
    def deficit_causes(self) -> pd.DataFrame | None:
        """By class, the training cells that have another label, by the reason."""
        causes = self.evidence.checks.deficit_causes
        return causes and pd.DataFrame(msgspec.structs.asdict(causes), self.per_class.index)

    @cached_property
    def details(self) -> Details:
        if (found := self.evidence.details and self.evidence.details()) is None:
            raise InputError(
                f"{self.name} has no counter-examples or pictures. A store gets them when its scan finishes,"
                " unless details are switched off; running the scan again adds them."
            )
        return found

    @cached_property
    def notes(self) -> list[str]:
        """What was left out or is undefined, and why."""
        return [*self.evidence.notes, *self._remarks()]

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
        return {
            **strict({name: getattr(self, name) for name in (*scalars, *figures)}),
            "per_class": self._records(),
            "any_class": self.any_class and strict(self.any_class),
            "reject_label": json_value(self.reject_label),
            "notes": self.notes,
            "never_rejects": self.never_rejects,
            "verdict": [finding._asdict() for finding in self.verdict],
            "checks": msgspec.to_builtins(self.evidence.checks),
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **msgspec.to_builtins(Standing.of_report(self)),
        }

    def to_json(self, path: PathLike) -> None:
        """Save `to_dict()`, as a baseline for `gate`."""
        outputs.JSON.write(path, json.dumps(self.to_dict(), allow_nan=False) + "\n")

    def to_html(self, path: PathLike, attacks: "Attacks | None" = None) -> None:
        """Write the audit as one page that needs no network. `attacks` are results of `ed.attack`."""
        from edcap_dist.report.page import page

        outputs.HTML.write(path, page({self.name: self}, attacks))

    def counterexamples(self, count: int = 10, save: PathLike | None = None) -> pd.DataFrame:
        """Varied points far from the data that the model accepts, each with the nearest row. `save` is a CSV file."""
        table = examples.table(self, count)
        if save is not None:
            outputs.CSV.write(save, examples.as_csv(table))
        return table

    def gate(
        self,
        *,
        max_excess: float | None = None,
        min_recall: float | None = None,
        baseline: "Report | str | os.PathLike[str] | None" = None,
        tolerance: float = 0.0,
    ) -> Decision:
        """Whether the model meets these limits, and is no worse than a report or a file from `to_json`."""
        limits = {"max_excess": max_excess, "min_recall": min_recall, "tolerance": tolerance}
        return Gate.of(limits, baseline).decide([self])

    def columns(self) -> dict[str, list[Any]]:
        """The results by class, each column of one type, for Parquet."""
        rows = self._records()
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        mixed = {
            name for name, values in columns.items() if len({type(v) for v in values if v is not None}) > 1
        }
        return {name: list(map(str, values)) if name in mixed else values for name, values in columns.items()}

    def __repr__(self) -> str:
        return text.report(self, self.name)

    def _repr_html_(self) -> str:
        from edcap_dist.report.page import fragment

        return fragment({self.name: self})

    def _records(self) -> list[dict[str, Any]]:
        rows = zip(self.classes, self._rows, strict=True)
        return [{"class": json_value(label), **strict(row)} for label, row in rows]

    def _remarks(self) -> list[str]:
        pairs = zip(self.classes, self._rows, strict=True)
        untrained = [label for label, row in pairs if row.get("training_cells") == 0]
        return (
            [f"No training row has {named(untrained)}, so some measures are undefined."] if untrained else []
        )

    @cached_property
    def _any_counts(self) -> Counts | None:
        training, regions = self.evidence.training, self._regions
        return (
            criterion.count_any_class(training, len(regions), sum(regions))
            if self.finished and training
            else None
        )

    @cached_property
    def _counts(self) -> list[Counts] | None:
        training = self.evidence.training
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
        if held_out := self.evidence.held_out:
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
        for name in _TEST_SCORES if mentioned else ():
            figures[name] = sum(row[name] for row in mentioned if not math.isnan(row[name])) / len(mentioned)
        return figures


def _row(counts: Counts) -> dict[str, Any]:
    return vars(counts) | counts.measures()


def _column(values: list[Any], index: pd.Index) -> pd.Series:
    """pandas would turn a count past int64 into an unsigned one or a float, or fail on it."""
    huge = any(isinstance(value, int) and value >= 2**63 for value in values)
    return pd.Series(values, index, dtype=object if huge else None)
