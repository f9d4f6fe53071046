"""The report on one model, and the forms in which it is handed on."""

import os
from functools import cached_property
from typing import Any

import msgspec
import pandas as pd

from edcap_dist.core.criterion import MEASURES
from edcap_dist.core.options import checks_keywords
from edcap_dist.core.values import json_lines, json_value, strict
from edcap_dist.report import outputs, tables
from edcap_dist.report.gate import Decision, GateFigures, QualityGate
from edcap_dist.report.measures import FORMAT, TEST_SCORES, Measures
from edcap_dist.report.outputs import AttackTables, PathLike
from edcap_dist.report.verdict import Verdict, verdict_on

_SCALARS = ["name", "finished", "running", "exact", "engine", "cells", "scanned_cells", "rejected_cells"]
_SCALARS += ["accepted_share", *MEASURES, "log10_excess", "log10_approx", *TEST_SCORES]
_SCALARS += ["test_accepted", "accepted_accuracy", "corrupted_share", "agreement", "is_carried"]
_SCALARS += ["shards", "damaged_shards", "seconds", "compile_seconds"]


class Report(Measures):
    """The result of one model's scan: its figures, its verdict and its counter-examples.

    `scan`, `estimate` and `open_scan` make reports. docs/api.md lists all their attributes.

    Attributes
    ----------
    excess, deficit, coating, approx, pref
        The criterion's measures over all classes. They are NaN if undefined, and None without labelled rows.
    per_class
        A DataFrame of the counts and measures of each class.
    precision, recall, f_score
        Scores of the test rows, as means over the classes.
    accepted_share
        The share of the cells that get a class.
    test_accepted, accepted_accuracy, rejections
        The share of the test rows that get an answer, the accuracy on those, and a DataFrame of the groups.
    corruptions, corrupted_share
        A DataFrame of the share of each kind of corrupted row that gets an answer, and its mean.
    agreement, is_carried
        The share of training rows that get the same answer at their cell's point, and whether that is enough.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> report = ed.scan(lambda x: x[:, 0] > 0.5, [[0.0], [1.0]], [False, True], grid=ed.Grid([(0, 1)], 8))
    >>> report.excess, report.deficit, report.verdict.warnings
    (6.0, 0.0, ['never-rejects'])
    """

    @cached_property
    def verdict(self) -> Verdict:
        """What the figures mean, in plain words."""
        return verdict_on(self)

    def to_dict(self) -> dict[str, Any]:
        """Give the figures, the verdict and the grid as plain values.

        Returns
        -------
        dict
            Strict JSON: what is undefined is None, and counts past 2^53 are decimal strings.
        """
        return {
            **strict({name: getattr(self, name) for name in _SCALARS}),
            "per_class": self._records(),
            "any_class": self.any_class and strict(self.any_class),
            "reject_label": json_value(self.reject_label),
            "progress": self.progress and self.progress.to_dict(),
            "notes": self.notes,
            "never_rejects": self.never_rejects,
            "verdict": [finding._asdict() for finding in self.verdict],
            "format": FORMAT,
            "format_version": self.grid.format_version,
            **msgspec.to_builtins(GateFigures.of_report(self)),
        }

    def to_json(self, path: PathLike) -> None:
        """Save `to_dict()`, as a baseline for `gate`.

        Parameters
        ----------
        path
            A file or s3:// URL. An existing file is replaced only if it is of the same kind.
        """
        outputs.JSON.write(path, json_lines([self.to_dict()]) + "\n")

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

        outputs.HTML.write(path, page({self.name: self}, attacks))

    def counterexamples(self, count: int = 10, save: PathLike | None = None) -> pd.DataFrame:
        """Give varied points far from the data that the model accepts.

        Parameters
        ----------
        count
            The most points to give, up to 100.
        save
            A CSV file to write them to.

        Returns
        -------
        pandas.DataFrame
            Each point in the rows' own units, with the model's answer and the nearest row.
        """
        table = outputs.counterexamples(self, count)
        if save is not None:
            outputs.CSV.write(save, outputs.as_csv(table))
        return table

    @checks_keywords
    def gate(
        self,
        *,
        max_excess: float | None = None,
        min_recall: float | None = None,
        max_accepted: float | None = None,
        max_corrupted: float | None = None,
        baseline: "Report | str | os.PathLike[str] | None" = None,
        tolerance: float = 0.0,
    ) -> Decision:
        """Check that the model meets these limits, as a step of continuous integration.

        Parameters
        ----------
        max_excess, min_recall
            The highest Excess and the lowest held-out recall that pass. Each ceiling needs a floor for recall.
        max_accepted
            The highest share of the grid that the model may accept.
        max_corrupted
            The highest share of corrupted rows, and of your outliers, that may get an answer.
        baseline
            A report, or a file from `to_json`, than which the model must be no worse.
        tolerance
            The share by which each figure may be worse than the baseline's.

        Returns
        -------
        Decision
            True if the gate is passed. Its `failures` give the reasons if it is not.
        """
        limits = {"max_excess": max_excess, "max_accepted": max_accepted, "max_corrupted": max_corrupted}
        limits |= {"min_recall": min_recall, "tolerance": tolerance}
        return QualityGate.of(limits, baseline).decide([self])

    def columns(self) -> dict[str, list[Any]]:
        """The results by class, each column of one type, for Parquet."""
        return outputs.as_columns(self._records())

    def __repr__(self) -> str:
        return tables.as_text({self.name: self})

    def _repr_html_(self) -> str:
        from edcap_dist.report.page.audit import fragment

        return fragment({self.name: self})

    def _records(self) -> list[dict[str, Any]]:
        rows = zip(self.classes, self._rows, strict=True)
        return [{"class": json_value(label), **strict(row)} for label, row in rows]
