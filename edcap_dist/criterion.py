"""The EDCAP criterion, from counts of cells. An undefined measure is NaN, and so is any aggregate of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MEASURES = ("excess", "deficit", "coating", "approx", "pref")
_AGGREGATE = {"excess": np.sum, "deficit": np.max, "coating": np.min, "approx": np.min, "pref": np.max}


@dataclass(frozen=True)
class TrainingCells:
    """One entry for each pair of a cell and a class that has a training row in it."""

    indices: np.ndarray  # (n, axes)
    owners: np.ndarray  # (n,) the rows' class
    labels: np.ndarray  # (n,) the model's label at the cell's centre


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


def ratio(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def aggregate(per_class: Sequence[Counts]) -> dict[str, float]:
    """The sum of Excess over the classes, and the worst of each other measure."""
    measures = [counts.measures() for counts in per_class]
    return {name: float(_AGGREGATE[name]([row[name] for row in measures])) for name in MEASURES}  # type: ignore[operator]


def count_classes(training: TrainingCells, region_cells: Sequence[int]) -> list[Counts]:
    _, cell, owners_of_cell = distinct_rows(training.indices)
    covered, shared = training.labels == training.owners, owners_of_cell[cell] > 1
    training_cells, *others = (
        np.bincount(training.owners[chosen], minlength=len(region_cells)).tolist()
        for chosen in (slice(None), covered, shared, shared & covered)
    )
    return [Counts(*counts) for counts in zip(training_cells, region_cells, *others, strict=True)]


def count_any_class(training: TrainingCells, region_cells: Sequence[int]) -> Counts:
    """The counts of "some class" against "rejected"."""
    first, _, _ = distinct_rows(training.indices)
    accepted = training.labels[first] < len(region_cells)
    return Counts(len(first), sum(region_cells), int(accepted.sum()))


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
    # Comparing rows as byte strings is several times faster than np.unique(axis=0).
    packed = np.ascontiguousarray(rows, ">u4").view(f"V{4 * rows.shape[1]}").ravel()
    return np.unique(packed, return_index=True, return_inverse=True, return_counts=True)[1:]
