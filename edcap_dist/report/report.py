"""The results of one model's scan."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from edcap_dist.core.criterion import MEASURES
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import checks_keywords
from edcap_dist.core.values import json_lines, json_value, strict
from edcap_dist.report import examples, outputs, text
from edcap_dist.report.basis import FORMAT, FORMAT_VERSION, Basis
from edcap_dist.report.gate import Decision, QualityGate, Standing
from edcap_dist.report.measures import TEST_SCORES, Measures
from edcap_dist.report.outputs import PathLike
from edcap_dist.report.reach import Reach, reach_of
from edcap_dist.report.recall import recall_flaw
from edcap_dist.report.verdict import Verdict, named, verdict_on
from edcap_dist.store.findings import Details
from edcap_dist.store.results import ScanResult

if TYPE_CHECKING:
    from edcap_dist.report.page import Attacks


class Report(Measures):
    """The figures, what they mean, and the forms in which they are handed on. docs/api.md lists them."""

    exact = True

    # What only a scan has.
    shards: int = 0
    compile_seconds: float | None = None
    running: bool = False
    damaged_shards: int | None = None

    def __init__(self, name: str, outcome: ScanResult) -> None:
        done = outcome.done
        self._adopt(name, outcome.inputs, done.counts if done.finished else None)
        self.scanned_cells: int = done.scanned_cells
        self.engine: str = ", ".join(done.engines)
        self.shards, self.running = done.shards, outcome.running
        self.seconds, self.compile_seconds = outcome.seconds, outcome.compile_seconds
        self.damaged_shards = None if outcome.damaged is None else len(outcome.damaged)

    @property
    def basis(self) -> Basis:
        return Basis.of(self.grid, self.inputs.data_fingerprint)

    @cached_property
    def reach(self) -> Reach:
        """How much of the box the model accepts, on the cells' centres and off them."""
        return reach_of(self)

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_on(self)

    @property
    def recall_flaw(self) -> str | None:
        """Why `recall` is not the held-out recall of every class."""
        return recall_flaw(self.inputs)

    @cached_property
    def deficit_causes(self) -> pd.DataFrame | None:
        """By class, the training cells that have another label, by the reason."""
        causes = self.inputs.checks.deficit_causes
        return causes and pd.DataFrame(msgspec.structs.asdict(causes), self.per_class.index)

    @cached_property
    def details(self) -> Details:
        if (found := self.inputs.details and self.inputs.details()) is None:
            raise InputError(
                f"{self.name} has no counter-examples or pictures. A store gets them when its scan finishes,"
                " unless details are switched off; running the scan again adds them."
            )
        return found

    @cached_property
    def notes(self) -> list[str]:
        """What was left out or is undefined, and why."""
        return [*self.inputs.notes, *self._remarks()]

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
            *TEST_SCORES,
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
            "checks": msgspec.to_builtins(self.inputs.checks),
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **msgspec.to_builtins(Standing.of_report(self)),
        }

    def to_json(self, path: PathLike) -> None:
        """Save `to_dict()`, as a baseline for `gate`."""
        outputs.JSON.write(path, json_lines([self.to_dict()]) + "\n")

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

    @checks_keywords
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
        return QualityGate.of(limits, baseline).decide([self])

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
