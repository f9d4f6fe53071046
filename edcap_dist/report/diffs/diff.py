"""The diff of two models, the forms in which it is handed on, and its gate."""

from collections.abc import Iterator
from fractions import Fraction
from numbers import Integral
from typing import Any

import msgspec
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import DiffGateOptions, checked, checks_keywords
from edcap_dist.core.values import json_lines, json_value, strict
from edcap_dist.report import outputs
from edcap_dist.report.diffs import conditions, words
from edcap_dist.report.diffs.figures import DiffFigures, sizes_of
from edcap_dist.report.gate import Decision, not_carried, share_within
from edcap_dist.report.outputs import PathLike
from edcap_dist.store.changes import Change
from edcap_dist.store.findings import MOST_EXAMPLES

_SCALARS = ["name", "finished", "running", "exact", "engine", "cells", "scanned_cells", "seconds"]
_SCALARS += ["changed_cells", "changed_share", "changed_interval", "changed_rows"]
_RULE_COLUMNS = ["near_rows", "where", "old", "new", "share", "purity", "rows", "conditions"]


class Diff(DiffFigures):
    """What changed between two models. `diff` and `open_scan` make one, and `print` shows it in words.

    Attributes
    ----------
    changed_cells, changed_share, changed_interval
        The cells whose label differs, their share of all, and the ends of its 95% interval.
    exact
        Whether every cell was labelled. Only then does a count of 0 prove that no cell differs.
    table
        A DataFrame of cells by old label (rows) and new label (columns), "rejected" included.
    rules
        A DataFrame of boxes that hold most of the change, near the rows and over the whole grid.
    changed_rows, rows
        The number of training and test rows whose label differs, and a DataFrame of them.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> change = ed.diff(lambda x: x[:, 0] > 0.5, lambda x: x[:, 0] > 0.7, grid=ed.Grid([(0, 1)], 10))
    >>> change.changed_cells, change.rules["where"].tolist()
    (2, ['x1 0.5 to 0.7'])
    """

    @property
    def rules(self) -> pd.DataFrame:
        return pd.DataFrame(self._rules(self.where), columns=_RULE_COLUMNS)

    @property
    def rows(self) -> pd.DataFrame:
        lines = [
            [*each.values, *self.pairs[each.label], each.truth, each.part, each.position]
            for each in self.where.rows
        ]
        return pd.DataFrame(
            lines, columns=outputs.distinct([*self.grid.names, "old", "new", "label", "part", "row"])
        )

    def examples(self, count: int = 10, save: PathLike | None = None) -> pd.DataFrame:
        """Give varied cells whose label differs. Both models were asked about each.

        Parameters
        ----------
        count
            The most cells to give, up to 100.
        save
            A CSV file to write them to.

        Returns
        -------
        pandas.DataFrame
            Each cell's point in the rows' own units, its `old` and `new` label, whether it is `near_rows`, and its
            `distance` from the nearest row.
        """
        if not isinstance(count, Integral) or not 1 <= count <= MOST_EXAMPLES:
            raise InputError(f"A diff has up to {MOST_EXAMPLES} examples, so it cannot give {count!r}.")
        reach = self.where.near and self.where.near.reach
        lines = [
            [
                *each.values,
                *self.pairs[each.label],
                each.distance is not None and each.distance <= (reach or 0),
                each.distance,
            ]
            for each in self.where.examples[:count]
        ]
        table = pd.DataFrame(
            lines, columns=outputs.distinct([*self.grid.names, "old", "new", "near_rows", "distance"])
        )
        if save is not None:
            outputs.CHANGES.write(save, outputs.as_csv(table))
        return table

    @checks_keywords
    def gate(self, *, max_changed: float | None = None, max_changed_rows: float | None = None) -> Decision:
        """Check that little has changed, as a step of continuous integration.

        Parameters
        ----------
        max_changed
            The highest share of changed cells that passes. An estimate is judged by its 95% upper bound, so only
            an exact diff can pass 0. With 0, no real row may change either.
        max_changed_rows
            The highest share of the training and test rows that may change.

        Returns
        -------
        Decision
            True if the gate is passed. Its `failures` give the reasons if it is not.
        """
        limits = checked(DiffGateOptions, {"max_changed": max_changed, "max_changed_rows": max_changed_rows})
        if limits == DiffGateOptions():
            raise InputError("A diff's gate needs max_changed or max_changed_rows.")
        return Decision.of((passed, f"{self.name}: {reason}.") for passed, reason in self._results(limits))

    def to_dict(self) -> dict[str, Any]:
        """Give the figures, the rules and the grid as plain values.

        Returns
        -------
        dict
            Strict JSON: what is undefined is None, and counts past 2^53 are decimal strings.
        """
        where = words.details_or_why_not(self)
        return {
            **strict({name: getattr(self, name) for name in _SCALARS}),
            "table": self._pairs() if self.finished else None,
            "rows": msgspec.to_builtins(self.record.rows),
            "rules": None if isinstance(where, str) else self._rules(where),
            "summary": [words.headline(self), *words.findings(self)],
            "notes": self.notes,
            "progress": self.progress and self.progress.to_dict(),
            "grid": self.grid.to_records(),
            "format": outputs.DIFF_FORMAT,
            "format_version": 1,
        }

    def to_json(self, path: PathLike) -> None:
        """Save `to_dict()`.

        Parameters
        ----------
        path
            A file or s3:// URL. An existing file is replaced only if it is of the same kind.
        """
        outputs.DIFF.write(path, json_lines([self.to_dict()]) + "\n")

    def to_html(self, path: PathLike) -> None:
        """Write the diff as one page that needs no network. It quotes some real rows.

        Parameters
        ----------
        path
            A file or s3:// URL. An existing file is replaced only if it is of the same kind.
        """
        from edcap_dist.report.diffs.page import page

        outputs.HTML.write(path, page(self))

    def columns(self) -> dict[str, list[Any]]:
        """The cells of each pair, each column of one type, for Parquet."""
        return outputs.as_columns(self._pairs())

    def __repr__(self) -> str:
        return words.as_text(self)

    def _repr_html_(self) -> str:
        from edcap_dist.report.diffs.page import fragment

        return fragment(self)

    def _pairs(self) -> list[dict[str, Any]]:
        return [
            {
                "old": json_value(old),
                "new": json_value(new),
                **strict({"cells": size.value, "low": size.low, "high": size.high}),
            }
            for (old, new), size in zip(self.pairs, sizes_of(self.result), strict=True)
        ]

    def _rules(self, where: Change) -> list[dict[str, Any]]:
        lines = [
            [
                is_near,
                conditions.in_words(rule.conditions, self.grid),
                *map(json_value, self.pairs[rule.label]),
                rule.share,
                rule.purity,
                rule.rows,
                conditions.as_values(rule.conditions, self.grid),
            ]
            for is_near, rules in ((False, where.rules), (True, where.near.rules if where.near else []))
            for rule in rules
        ]
        return [dict(zip(_RULE_COLUMNS, line, strict=True)) for line in lines]

    def _results(self, limits: DiffGateOptions) -> Iterator[tuple[bool, str]]:
        real = sum(each.rows for part, each in self.record.rows.items() if part != "outliers")
        of_rows = "the share of real rows that change", Fraction(self.changed_rows or 0, real or 1)
        if limits.max_changed_rows is not None and not real:
            raise InputError("max_changed_rows needs rows, and none were compared.")
        if not self.finished:
            yield False, "the diff is unfinished"
            return
        if limits.max_changed is not None:
            figure = "the changed share" if self.exact else "the 95% upper bound of the changed share"
            yield share_within(figure, self.changed_bound, limits.max_changed)
            if not self.inputs.checks.is_carried:
                yield False, not_carried("the models", self.inputs.checks)
        ceiling = (
            0 if limits.max_changed == 0 and limits.max_changed_rows is None else limits.max_changed_rows
        )
        if real and ceiling is not None:
            yield share_within(*of_rows, ceiling)
