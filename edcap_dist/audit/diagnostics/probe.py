"""A model that can be asked about any point of its box, and the rows that it is compared with."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from edcap_dist.core.space import Space
from edcap_dist.lowering.calling.labellers import ModelLabeller

# A model has the points in batches of this many numbers, so that wide rows take no more memory than narrow ones.
BATCH_VALUES = 1 << 20


@dataclass(frozen=True)
class Rows:
    X: pd.DataFrame  # a column for each axis
    owners: np.ndarray  # each row's class; the number of classes for a row that should be rejected


@dataclass(frozen=True)
class Probe:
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
        return np.concatenate(
            [np.empty(0, np.int64), *(self.own.label_rows(self.space.table(batch)) for batch in batches)]
        )


def spread(items: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the items, from all along them."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(np.int64)]
