"""The cells that hold a row. Their labels are counted exactly, and they show the pilot where to begin."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edcap_dist.core.criterion import TrainingCells
from edcap_dist.estimation.probing import keys_of
from edcap_dist.estimation.tasks import places_by_label

_NONE = np.empty(0, np.intp)
# Weighing a cell costs time for each anchor, and more in many dimensions.
_MOST_ANCHORS, _ANCHOR_VALUES, _FEWEST_ANCHORS = 2048, 1 << 17, 128


@dataclass(frozen=True)
class Known:
    rows: TrainingCells

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted keys and their places. Being hashes, they also give an order that is as good as random."""
        return np.unique(keys_of(self.rows.indices.T), return_index=True)

    @cached_property
    def _labelled(self) -> dict[int, np.ndarray]:
        return places_by_label(self.rows.labels[self._distinct[1]])

    @cached_property
    def _owned(self) -> dict[int, np.ndarray]:
        return places_by_label(self.rows.owners[self._distinct[1]])

    def keys(self) -> dict[int | None, np.ndarray]:
        """Those of each label that a cell has, and under None those of all."""
        keys = self._distinct[0]
        return {None: keys, **{label: keys[places] for label, places in self._labelled.items()}}

    def count(self, label: int) -> int:
        return len(self._labelled.get(label, _NONE))

    def members(self, label: int) -> np.ndarray:
        """A sample of the cells that have this label, from the other end than the anchors, to check those by."""
        return self._sample(self._labelled.get(label, _NONE)[::-1])

    def anchors(self, label: int) -> np.ndarray:
        """With those of the class's rows too: a thin region may pass near them and miss their centres."""
        labelled, owned = (
            places.get(label, _NONE)[:_MOST_ANCHORS] for places in (self._labelled, self._owned)
        )
        return self._sample(np.union1d(labelled, owned))

    def _sample(self, places: np.ndarray) -> np.ndarray:
        most = np.clip(_ANCHOR_VALUES // self.rows.indices.shape[1], _FEWEST_ANCHORS, _MOST_ANCHORS)
        return np.ascontiguousarray(self.rows.indices[self._distinct[1][places[:most]]].T, np.float64)
