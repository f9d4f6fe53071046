"""The engine for any model at all: call it on batches of cells."""

import numpy as np

from edcap_dist.box import Box
from edcap_dist.engines.base import Engine, Labelled, Labeller


class BlackBoxEngine(Engine):
    def __init__(self, labeller: Labeller, device: str) -> None:
        self.name, self.device = "black box", device
        self.batch_cells, self.thread_safe = labeller.batch_cells, labeller.thread_safe
        self._labeller = labeller

    def label(self, box: Box, keep_labels: bool) -> Labelled:
        return self._labeller.label_box(box, keep_labels)

    def label_cells(self, indices: np.ndarray) -> np.ndarray:
        return self._labeller.label_cells(indices)
