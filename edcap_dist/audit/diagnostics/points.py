"""Labels and distances for any points of the box, on the cells' centres or off them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from edcap_dist.core.space import Space
from edcap_dist.lowering.calling.labellers import ModelLabeller

# A model has the points in batches of this many numbers, so that wide rows take no more memory than narrow ones.
BATCH_VALUES = 1 << 20

_PAIRS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Rows:
    """Real rows, with their classes."""

    X: pd.DataFrame  # a column for each axis
    owners: np.ndarray  # each row's class; the number of classes for a row that should be rejected


@dataclass(frozen=True)
class PointLabeller:
    """A model that can be asked about any point of its box."""

    space: Space
    own: ModelLabeller

    @property
    def classes(self) -> int:
        """Also the label that means "rejected"."""
        return self.own.classes

    @property
    def batch(self) -> int:
        return max(1, BATCH_VALUES // len(self.space.low))

    def labels(self, points: np.ndarray) -> np.ndarray:
        """The model's own label for each point."""
        batches = (points[start : start + self.batch] for start in range(0, len(points), self.batch))
        labels = [self.own.label_rows(self.space.table(batch)) for batch in batches]
        return np.concatenate([np.empty(0, np.int64), *labels])


def spread(items: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the items, from all along them."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(np.int64)]


class DistanceMetric:
    """Euclidean distance, with each feature's range as the unit, and by rank on an axis with edges.

    Two texts are 0 or 1 apart, and a missing value is 1 from any other.
    """

    def __init__(self, space: Space) -> None:
        axes = space.grid.axes
        self._space, self._text = space, np.array([axis.is_text for axis in axes])
        self._levels = {
            column: _from_0_to_1(axis.centres)
            for column, axis in enumerate(axes)
            if axis.levels is not None and not axis.is_text
        }

    def between(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """The distances, with a row for each of these points and a column for each of those."""
        return np.sqrt(self._squares(self._placed(these), self._placed(those)).clip(0))

    def nearest(
        self, points: np.ndarray, rows: np.ndarray, apart: float = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each point, the nearest of the rows that are further than `apart` from it, and its distance."""
        best, least = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
        step, placed = max(1, _PAIRS_AT_ONCE // max(points.shape)), self._placed(points)
        for start in range(0, len(rows), step):
            squares = self._squares(placed, self._placed(rows[start : start + step]))
            if apart >= 0:
                np.putmask(squares, squares <= apart**2, np.inf)
            closest = squares.argmin(axis=1)
            found = squares[np.arange(len(points)), closest]
            best, least = np.where(found < least, start + closest, best), np.minimum(found, least)
        return best, np.sqrt(least.clip(0))

    def _squares(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        squares = _number_squares(these[:, ~self._text], those[:, ~self._text])
        if self._text.any():
            differing = np.zeros(squares.shape, np.min_scalar_type(self._text.sum()))
            a, b = (each[:, self._text].T.astype(np.int32, order="C") for each in (these, those))
            for one, other in zip(a, b, strict=True):
                differing += (one[:, None] != other).view(np.uint8)
            squares += differing
        return squares

    def _placed(self, points: np.ndarray) -> np.ndarray:
        unit = self._space.unit(points)
        for column, places in self._levels.items():
            unit[:, column] = places[points[:, column].astype(np.int64)]
        return unit


def _from_0_to_1(levels: np.ndarray) -> np.ndarray:
    above = levels - np.fmin.reduce(levels)
    return above / (np.fmax.reduce(above) or 1)


def _number_squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gaps = np.isnan(a).any(axis=0) | np.isnan(b).any(axis=0)
    lacks_a, lacks_b = np.isnan(a[:, gaps]), np.isnan(b[:, gaps])
    if gaps.any():
        a, b = np.nan_to_num(a), np.nan_to_num(b)
    lengths = [np.einsum("ij,ij->i", each, each) for each in (a, b)]
    # One product gives all three terms of |a - b|^2. The last two put 1 in place of a square that faces a gap.
    left = [a, lengths[0], np.ones(len(a)), lacks_a, ~lacks_a - a[:, gaps] ** 2]
    right = [-2 * b, np.ones(len(b)), lengths[1], ~lacks_b - b[:, gaps] ** 2, lacks_b]
    return np.column_stack(left) @ np.column_stack(right).T
