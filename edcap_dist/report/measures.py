"""The figures that follow from one model's result. The verdict, the tables, the page and the gate all read these."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import msgspec
import pandas as pd
from msgspec import Struct

from edcap_dist.core import criterion
from edcap_dist.core.criterion import Counts
from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid, grid_difference
from edcap_dist.core.values import counted
from edcap_dist.report.formatting import named
from edcap_dist.report.rows import RowMeasures, at_least
from edcap_dist.report.unfinished import Progress
from edcap_dist.store.findings import Details
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.results import ScanResult

TEST_SCORES = ("precision", "recall", "f_score")

FORMAT = "edcap-dist-report"

# An estimate's bound can lie far above its Excess. As a baseline, it then allows only so many times that Excess.
LOOSEST_BASELINE = Decimal("1.25")
# The two shares disagree if, but for a small chance, one is so many times the other.
_FACTOR = Fraction(3, 2)
# An interval says little if its ends are further apart than this factor.
ROUGH = 10


class ComparisonBasis(Struct, frozen=True):
    """The grid and the rows, which two reports must share before their figures can be compared."""

    grid: list[dict[str, Any]]
    data_fingerprint: str | None

    @classmethod
    def of(cls, grid: Grid, data_fingerprint: str | None) -> Self:
        return cls(grid.to_json_records(), data_fingerprint)

    def difference(self, other: "ComparisonBasis") -> str | None:
        """What differs, in words. Axes' names do not count, since an array has none."""
        own, others = ([axis | {"name": ""} for axis in each.grid] for each in (self, other))
        differences = ["other rows"] if self.data_fingerprint != other.data_fingerprint else []
        if own != others:
            grids = map(Grid.from_records, (other.grid, self.grid))
            differences.append(f"another grid ({grid_difference(*grids)})")
        return " and ".join(differences) or None


@dataclass(frozen=True)
class Acceptance:
    """The accepted share of the box by the grid, and by random points off the cells' centres."""

    # By the grid. Only an estimate's three differ.
    low: Fraction
    share: Fraction
    high: Fraction
    points: int = 0  # off the centres
    accepted_points: int = 0
    is_understated: bool = False  # the model accepts far more of them than of the cells
    is_overstated: bool = False
    # What a gate goes by: the report's bound, raised by what those points add where the grid understates it.
    excess_bound: Fraction | None = None
    excess_off_centre: Fraction = Fraction(0)

    @property
    def is_rough(self) -> bool:
        return self.high > ROUGH * self.low


class Overall:
    """An attribute that gives the figure of its name over all classes."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, report: "Measures | None", _: type) -> float | None:
        return self if report is None else report._figures.get(self._name)  # type: ignore[return-value]


class Measures(RowMeasures):
    """The figures of a report.

    A figure is None where the scan is unfinished or lacks the rows for it, and NaN where it is undefined.
    """

    excess, deficit, coating, approx, pref = Overall(), Overall(), Overall(), Overall(), Overall()
    log10_excess, log10_approx = Overall(), Overall()
    precision, recall, f_score = Overall(), Overall(), Overall()

    exact = True

    # What only a scan has.
    shards: int = 0
    compile_seconds: float | None = None
    running: bool = False
    damaged_shards: int | None = None
    progress: Progress | None = None  # until it is finished

    def __init__(self, name: str, result: ScanResult) -> None:
        done = result.done
        self._set_counts(name, result.inputs, done.counts if done.finished else None)
        self.scanned_cells: int = done.scanned_cells
        self.engine: str = ", ".join(done.engines)
        self.shards, self.running = done.shards, result.running
        self.seconds, self.compile_seconds = result.seconds, result.compile_seconds
        self.progress = None if done.finished else Progress(result)
        self.damaged_shards = None if result.damaged is None else len(result.damaged)

    def _set_counts(self, name: str, inputs: ReportInputs, counts: list[int] | None) -> None:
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
        names = self._rows[0] if self._rows else ()
        return pd.DataFrame(
            {name: _column([row[name] for row in self._rows], index) for name in names}, index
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
        """The ends of Excess as fractions, since it can pass the range of a float. None where it is undefined."""
        excess = criterion.exact_aggregate(self._counts)["excess"] if self._counts else None
        return None if excess is None else (excess, excess)

    @cached_property
    def excess_bound(self) -> Fraction | None:
        """The most that Excess on this grid can be."""
        return None if self.excess_interval is None else self.excess_interval[1]

    @property
    def accepted_bound(self) -> Fraction:
        """The most that the accepted share of a finished scan can be, also by the points off the centres."""
        acceptance = self.acceptance
        return (
            at_least(acceptance.accepted_points, acceptance.points)
            if acceptance.is_understated
            else acceptance.high
        )

    @property
    def basis(self) -> ComparisonBasis:
        return ComparisonBasis.of(self.grid, self.inputs.data_fingerprint)

    @cached_property
    def acceptance(self) -> Acceptance:
        """How much of the box the model accepts, on the cells' centres and off them."""
        return _acceptance_of(self)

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

    def _remarks(self) -> list[str]:
        pairs = zip(self.classes, self._rows, strict=True)
        untrained = [label for label, row in pairs if row.get("training_cells") == 0]
        remark = f"No training row has {named(untrained)}, so some measures are undefined."
        return [remark] if untrained else []

    @cached_property
    def _any_counts(self) -> Counts | None:
        training, regions = self.inputs.training, self._regions
        if not (self.finished and training):
            return None
        return criterion.count_any_class(training, len(regions), sum(regions))

    @cached_property
    def _counts(self) -> list[Counts] | None:
        training = self.inputs.training
        return criterion.count_classes(training, self._regions) if self.finished and training else None

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        if not self.finished:
            return [{} for _ in self.classes]
        counts = self._counts
        rows = list(map(_row, counts)) if counts else [{"region_cells": cells} for cells in self._regions]
        if held_out := self.inputs.held_out:
            for index, row in enumerate(rows):
                tested = {name: values[index] for name, values in held_out.counts.items()}
                row |= tested | criterion.score_test_rows(**tested)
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


def _acceptance_of(report: Measures) -> Acceptance:
    """Of a finished scan."""
    cells, bound, counts = report.cells, report.excess_bound, report.inputs.checks.off_centre
    rejected = (report.rejected_high, report.rejected_cells, report.rejected_low)
    low, share, high = (Fraction(cells - (each or 0), cells) for each in rejected)
    if counts is None or not (points := sum(counts)):
        return Acceptance(low, share, high, excess_bound=bound)
    accepted = points - counts[-1]
    least, most = at_least(accepted, points), 1 - at_least(points - accepted, points)
    understated = least > _FACTOR * high and (least - high) * cells >= 1
    more = Fraction(0)
    if understated and bound is not None:
        regions, training = (report.per_class[f"{name}_cells"].tolist() for name in ("region", "training"))
        sizes = zip(counts, regions, training, strict=False)
        more += sum(max(0, at_least(hits, points) * cells - region) / own for hits, region, own in sizes)
        bound += more
    return Acceptance(low, share, high, points, accepted, understated, _FACTOR * most < low, bound, more)


def recall_flaw(inputs: ReportInputs) -> str | None:
    """Why the test rows do not give the held-out recall of every class, and what to do about it."""
    held_out = inputs.held_out
    if held_out is None or not any(by_class := held_out.counts["test_rows"]):
        return "There are no test rows of any class. Give some: test=(X, y), or --test."
    if held_out.copies or held_out.fingerprint == inputs.data_fingerprint:
        return (
            f"{held_out.copies or held_out.rows:,} of {counted(held_out.rows, 'test row')} are training rows too,"
            " more than the table's own repeats explain, so this recall is not held-out."
            " Test on rows that were set aside before training."
        )
    if lacking := [label for label, rows in zip(inputs.classes, by_class, strict=True) if not rows]:
        return (
            f"No test row has {named(lacking)}, so this recall would not notice a model that rejects them all."
            " Give test rows of every class, as a stratified split does."
        )
    return None
