"""What an unfinished scan already shows: its pace, certain bounds on each region, and an estimate."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import pandas as pd

from edcap_dist.core.values import counted, json_value, strict
from edcap_dist.estimation.intervals import MISS
from edcap_dist.report.formatting import TextTable, few_digits, share
from edcap_dist.report.progress import amount, duration
from edcap_dist.store.results import Outlook, ScanResult

_ESTIMATED = ("estimate_low", "estimate", "estimate_high")


class Progress:
    """How far an unfinished scan has come. `str` gives it in one line.

    Attributes
    ----------
    share
        The share of the work that is done.
    cells_per_second, seconds_left
        At the pace of the latest run. They are None where the store does not record it.
    regions
        A DataFrame of cells by class, and then "rejected". `at_least` and `at_most` are certain. `estimate` has a
        95% interval from `estimate_low` to `estimate_high`, and is None where the store has no sample.
    """

    def __init__(self, result: ScanResult) -> None:
        self._result, self._cells, outlook = result, result.inputs.grid.cells, result.outlook
        self.share: float = outlook.share if outlook else result.done.scanned_cells / self._cells
        self.cells_per_second = outlook.cells_per_second if outlook else None
        self.seconds_left = outlook.seconds_left if outlook else None

    @cached_property
    def regions(self) -> pd.DataFrame:
        index = pd.Index([*self._result.inputs.classes, "rejected"], name="class", tupleize_cols=False)
        return pd.DataFrame(self._rows, index, dtype=object)

    def to_dict(self) -> dict[str, Any]:
        """Give the same as plain values.

        Returns
        -------
        dict
            Strict JSON, in which counts past 2^53 are decimal strings.
        """
        *regions, rejected = map(strict, self._rows)
        classes = map(json_value, self._result.inputs.classes)
        return {
            **{name: getattr(self, name) for name in ("share", "cells_per_second", "seconds_left")},
            "per_class": [{"class": label, **row} for label, row in zip(classes, regions, strict=True)],
            "rejected": rejected,
        }

    def __repr__(self) -> str:
        result, done = self._result, math.floor(1000 * self.share) / 10
        line = f"{done}% of the work is done, in {counted(result.done.shards, 'shard')}"
        if self.cells_per_second and self.seconds_left is not None:
            line += f", at {amount(self.cells_per_second)} cells/s; about {duration(self.seconds_left)} left"
        return (
            f"Running: {line}." if result.running else f"Unfinished: {line}. Run the scan again to continue."
        )

    @property
    def table(self) -> TextTable | None:
        """None until a shard is finished."""
        if not self._result.done.shards:
            return None
        headings = ["class", "cells so far", "certain share of all cells"]
        headings += ["ESTIMATE of cells", "95% interval"] * (self._result.outlook is not None)
        lines = []
        for label, row in zip(self.regions.index, self._rows, strict=True):
            least, most = (share(Fraction(row[name], self._cells)) for name in ("at_least", "at_most"))
            lines.append([str(label), few_digits(row["at_least"]), f"{least} to {most}"])
            if row["estimate"] is not None:
                low, value, high = (few_digits(row[name]) for name in _ESTIMATED)
                lines[-1] += [value, f"{low} to {high}"]
        return TextTable(headings, lines)

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        done, outlook, rows = self._result.done, self._result.outlook, []
        for label, least in enumerate(done.counts):
            most, estimated = least + self._cells - done.scanned_cells, dict.fromkeys(_ESTIMATED)
            if outlook:
                ends = (min(max(end, least), most) for end in _estimate(outlook, label, self._cells))
                estimated = dict(zip(_ESTIMATED, ends, strict=True))
            rows.append({"at_least": least, "at_most": most, **estimated})
        return rows


def _estimate(outlook: Outlook, label: int, cells: int) -> tuple[int, int, int]:
    """The cells found so far, and the sample's share of the rest, with its Clopper-Pearson interval."""
    from scipy.special import betaincinv

    found, scanned, hits = outlook.counts[label], sum(outlook.counts), outlook.hits[label]
    misses, rest = sum(outlook.hits) - hits, cells - scanned
    low = Fraction(betaincinv(hits, misses + 1, MISS / 2) if hits else 0)
    high = Fraction(betaincinv(hits + 1, misses, 1 - MISS / 2) if misses else 1)
    # The scattered shards say more than the sample of a region that it misses, or that fills it.
    value = Fraction(hits, hits + misses) if hits and misses else Fraction(found, max(1, scanned))
    value = min(max(value, low), high)
    return found + math.floor(low * rest), found + round(value * rest), found + math.ceil(high * rest)
