"""What a diff finds out about two models, as the records that stores keep and reports show.

A `label` is the index of a pair of labels, among the classes of the diff's scan.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from edcap_dist.core.axis import Axis
from edcap_dist.core.options import Share

Index = Annotated[int, Meta(ge=0, le=2**32)]
Part = Literal["training", "test", "outliers"]


def is_pair(classes: Sequence[Any]) -> bool:
    """Whether these are the classes of a diff. No model's own labels are lists."""
    return bool(classes) and isinstance(classes[0], list | tuple)


def changed_labels(classes: Sequence[Any]) -> np.ndarray:
    """For each label, whether its two halves differ. The last is that of the cells which both models reject."""
    return np.array([*(old != new for old, new in classes), False])


class RowChanges(Struct, frozen=True):
    """How the two models answer one table's rows. An outlier is right if it is rejected."""

    rows: Index
    changed: Index
    # Of the changed rows, those that only the new model gets right, and only the old one. None without labels.
    fixed: Index | None = None
    broken: Index | None = None


class PairRecord(Struct, frozen=True):
    """What is known of a pair besides the counts of cells. It quotes no row."""

    names: tuple[str, str]
    rows: dict[Part, RowChanges]


class Condition(Struct, frozen=True):
    """Some cells of one axis."""

    axis: Index
    runs: list[tuple[Index, Index]]  # each from its start up to, but not including, its stop

    @staticmethod
    def of(axis: int, mask: np.ndarray) -> "Condition":
        ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        return Condition(axis, list(zip(ends[::2], ends[1::2], strict=True)))

    def mask(self, axis: Axis) -> np.ndarray:
        mask = np.zeros(axis.cells, bool)
        for start, stop in self.runs:
            mask[start:stop] = True
        return mask


class Rule(Struct, frozen=True):
    """A box in which much of one change lies."""

    label: Index
    conditions: list[Condition]
    share: Share  # of all the change, without what earlier rules cover
    purity: Share  # of the box's points, those that change in this way
    rows: Index  # the real rows in the box that do


class ChangedPoint(Struct, frozen=True):
    """A cell's point, at which both models were asked."""

    label: Index
    values: list[Any]
    distance: float | None  # from the nearest row, if there are any


class ChangedRow(Struct, frozen=True):
    label: Index
    values: list[Any]
    position: Index  # in its table
    part: Part
    truth: Any


class NearRows(Struct, frozen=True):
    """The change among points between neighbouring rows."""

    share: Share  # of those points, the ones that change
    rules: list[Rule]
    reach: float  # the distance within which nearly every row has another
    share_of_cells: Share | None  # of the changed cells, those within that distance of a row


class Change(Struct, frozen=True):
    """Where two models differ."""

    rules: list[Rule]  # over the whole grid
    near: NearRows | None
    examples: list[ChangedPoint]
    rows: list[ChangedRow]

    def fits(self, axes: int, labels: int) -> bool:
        rules = [*self.rules, *(self.near.rules if self.near else ())]
        points: list[ChangedPoint | ChangedRow] = [*self.examples, *self.rows]
        return (
            all(each.label < labels for each in rules)
            and all(each.label < labels and len(each.values) == axes for each in points)
            and all(each.axis < axes and each.runs for rule in rules for each in rule.conditions)
        )
