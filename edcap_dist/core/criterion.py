"""The EDCAP criterion, from counts of cells. An undefined measure is NaN, and so is any aggregate of it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

MEASURES = ("excess", "deficit", "coating", "approx", "pref")
_AGGREGATE = {"excess": np.sum, "deficit": np.max, "coating": np.min, "approx": np.min, "pref": np.max}
_LARGEST_FLOAT = int(sys.float_info.max)


@dataclass(frozen=True)
class TrainingCells:
    """One entry for each pair of a cell and a class that has a training row in it."""

    indices: np.ndarray  # (n, axes)
    owners: np.ndarray  # (n,) the rows' class
    labels: np.ndarray  # (n,) the model's label at the cell's centre

    @cached_property
    def distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return distinct_rows(self.indices)


@dataclass(frozen=True)
class Counts:
    """For one class, with T its training cells, D its region, and A the part of T that another class shares."""

    training_cells: int  # |T|
    region_cells: int  # |D|
    covered_cells: int  # |T and D|
    shared_cells: int = 0  # |A|
    preferred_cells: int = 0  # |A and D|

    def measures(self) -> dict[str, float]:
        return {
            "excess": ratio(self.region_cells - self.covered_cells, self.training_cells),
            "deficit": ratio(self.training_cells - self.covered_cells, self.training_cells),
            "coating": ratio(self.covered_cells, self.training_cells),
            "approx": ratio(self.training_cells, self.region_cells),
            "pref": self.preferred_cells / self.shared_cells if self.shared_cells else 0.0,
        }

    def exact_measures(self) -> dict[str, Fraction | None]:
        """The two measures that can pass the range of a float. None where undefined."""
        training, region = self.training_cells, self.region_cells
        return {
            "excess": Fraction(region - self.covered_cells, training) if training else None,
            "approx": Fraction(training, region) if region else None,
        }


def ratio(part: int, whole: int) -> float:
    return as_float(Fraction(part, whole) if whole else None)


def as_float(number: Fraction | None) -> float:
    if number is None:
        return math.nan
    return float(number) if number <= _LARGEST_FLOAT else math.inf


def log10(number: Fraction | None) -> float:
    if not number:
        return math.nan if number is None else -math.inf
    return math.log10(number.numerator) - math.log10(number.denominator)


def aggregate(per_class: Sequence[Counts]) -> dict[str, float]:
    """The sum of Excess over the classes, and the worst of each other measure."""
    measures = [counts.measures() for counts in per_class]
    return {name: float(_AGGREGATE[name]([row[name] for row in measures])) for name in MEASURES}  # type: ignore[operator]


def exact_aggregate(per_class: Sequence[Counts]) -> dict[str, Fraction | None]:
    rows = [counts.exact_measures() for counts in per_class]
    columns = {name: np.array([row[name] for row in rows], object) for name in rows[0]}
    return {name: None if None in column else _AGGREGATE[name](column) for name, column in columns.items()}  # type: ignore[operator]


def count_classes(training: TrainingCells, region_cells: Sequence[int]) -> list[Counts]:
    _, cell, owners_of_cell = training.distinct
    covered, shared = training.labels == training.owners, owners_of_cell[cell] > 1
    training_cells, *others = (
        np.bincount(training.owners[chosen], minlength=len(region_cells)).tolist()
        for chosen in (slice(None), covered, shared, shared & covered)
    )
    return [Counts(*counts) for counts in zip(training_cells, region_cells, *others, strict=True)]


def count_any_class(training: TrainingCells, classes: int, accepted_cells: int) -> Counts:
    """The counts of "some class" against "rejected"."""
    first, _, _ = training.distinct
    return Counts(len(first), accepted_cells, int(np.sum(training.labels[first] < classes)))


def count_test_rows(truth: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, list[int]]:
    """By class: its test rows, the rows given its label, and the rows that are both."""
    chosen = {"test_rows": truth, "predicted_rows": labels, "correct_rows": truth[truth == labels]}
    return {
        name: np.bincount(rows, minlength=classes + 1)[:classes].tolist() for name, rows in chosen.items()
    }


def score_test_rows(test_rows: int, predicted_rows: int, correct_rows: int) -> dict[str, float]:
    """One class's scores. A rejected row lowers recall and leaves precision alone."""
    return {
        "precision": ratio(correct_rows, predicted_rows),
        "recall": ratio(correct_rows, test_rows),
        "f_score": ratio(2 * correct_rows, test_rows + predicted_rows),
    }


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each distinct row of small non-negative integers first is, which one each row is, and how many."""
    # Both keys sort as the rows do, and many times faster than np.unique(axis=0).
    sides = (rows.max(axis=0, initial=0) + 1).tolist()
    if math.prod(sides) < 2**63:
        keys = rows @ np.cumprod([1, *sides[:0:-1]])[::-1]
    else:
        narrow = np.ascontiguousarray(rows, np.min_scalar_type(max(sides)).newbyteorder(">"))
        keys = narrow.view(f"V{narrow.itemsize * rows.shape[1]}").ravel()
    return np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:]
