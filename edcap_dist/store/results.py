"""The result of one model's scan or estimate."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.criterion import Counts
from edcap_dist.core.errors import RunError
from edcap_dist.core.shards import FinishedShard, Reducer
from edcap_dist.store.findings import require
from edcap_dist.store.inputs import ReportInputs


@dataclass(frozen=True)
class Size:
    """A number of cells, with its 95% interval."""

    low: int
    value: int
    high: int
    effective_hits: float | None = None
    rough: bool = False  # a few weights decide the size, or none


@dataclass(frozen=True)
class EstimatedCounts:
    """The sizes of the regions, and the criterion's counts that follow from them."""

    regions: list[Size]
    accepted: Size
    unseen_cells: int
    counts: list[Counts] | None  # None without labelled rows
    any_class: Counts | None
    # Of the intervals of overall Excess and Approx; None where undefined. An enclosure adds the upper bounds
    # "excess_enclosed" and "accepted_enclosed".
    ends: dict[str, Fraction | None]

    def check(self, classes: int, cells: int) -> None:
        """Raises ValueError if stored figures do not fit their grid and classes."""
        sizes = [*self.regions, self.accepted]
        require(len(self.regions) == classes and 0 <= self.unseen_cells <= cells)
        require(all(0 <= end <= cells for size in sizes for end in (size.low, size.value, size.high)))
        require(all(end is None or end >= 0 for end in self.ends.values()))
        if self.counts is None or self.any_class is None:
            require(self.counts is self.any_class is None)
            return
        for counts, size in zip([*self.counts, self.any_class], sizes, strict=True):
            # msgspec lets a field be left out if it has a default.
            require(vars(counts) == asdict(counts) and counts.region_cells == size.value)
            require(0 <= counts.covered_cells <= min(counts.training_cells, size.low, size.value, size.high))


@dataclass(frozen=True)
class Estimate:
    """An estimate's figures, and how they were sampled."""

    figures: EstimatedCounts
    samples: int
    random_state: int
    evaluations: int
    engine: str


@dataclass(frozen=True)
class Outlook:
    """An unfinished scan at one moment. It stays true as the ledger moves on, since it is about the final counts."""

    share: float  # of the work
    cells_per_second: float
    seconds_left: float
    counts: tuple[int, ...]  # by label, of the finished shards
    hits: tuple[int, ...]  # by label, of cells drawn evenly from the rest

    def check(self, classes: int, cells: int) -> None:
        """Raises ValueError if a stored one does not fit its grid and classes."""
        require(len(self.counts) == len(self.hits) == classes + 1 and sum(self.counts) <= cells)
        figures = self.share, self.cells_per_second, self.seconds_left, *self.counts, *self.hits
        require(all(0 <= figure < math.inf for figure in figures) and self.share <= 1)


@dataclass(frozen=True)
class ScanResult:
    """All that a report is made from, whether it was just computed or read from a store."""

    inputs: ReportInputs
    done: Reducer
    seconds: float | None = None  # that this run's shards took
    compile_seconds: float | None = None
    running: bool = False  # a driver is writing to the store
    damaged: tuple[Box, ...] | None = None  # shards whose labels failed verification; None if not verified
    estimate: Estimate | None = None  # if there is one, the figures are its own and not those of `done`
    outlook: Outlook | None = None  # of an unfinished scan, if a run recorded one

    def __post_init__(self) -> None:
        training, counts = self.inputs.training, self.done.counts
        if training is None or not self.done.finished:
            return
        known = np.bincount(training.labels[training.distinct[0]], minlength=len(counts)).tolist()
        for name, found, least in zip((*self.inputs.classes, "rejected"), counts, known, strict=True):
            if found < least:
                raise RunError(
                    f"The scan's totals are impossible: {found:,} cells have the label {name!r}, but so have "
                    f"{least:,} of the cells that hold a row. Scan again, into a new store if there was one."
                )


def reduced(inputs: ReportInputs, shards: Sequence[FinishedShard]) -> Reducer:
    done = Reducer(inputs.grid.shape, len(inputs.classes))
    for shard in shards:
        done.add(shard)
    return done
