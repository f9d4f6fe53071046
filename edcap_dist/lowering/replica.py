"""A torch module as a black box. Cells are made, scored and counted where the module lives."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from edcap_dist.box import Box
from edcap_dist.engines.base import Labelled, label_type
from edcap_dist.errors import InputError
from edcap_dist.lowering.labellers import ModelLabeller, call

# A GPU batch is sized to this much of the card's memory, going by the module's widest tensor.
_GPU_BATCH_BYTES = 1 << 30
_LEAST_WIDTH = 64


class Replica:
    """Our own copy of a module, in evaluation mode, so that the user's is left as it is."""

    def __init__(self, module: torch.nn.Module, device: str = "cpu") -> None:
        with torch.no_grad():
            self.module, self.device = call(copy.deepcopy, module).to(device).eval(), device
        tensors = [*self.module.parameters(), *self.module.buffers()]
        self.dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())

    def __call__(self, points: np.ndarray) -> np.ndarray:
        scores = self.scores(torch.tensor(points, dtype=self.dtype, device=self.device))
        return (scores.double() if scores.is_floating_point() else scores).cpu().numpy()

    def scores(self, points: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            scores = self.module(points)
        if not isinstance(scores, torch.Tensor):
            raise InputError(f"The module returned a {type(scores).__name__}, not a tensor of scores.")
        return scores


@dataclass
class ReplicaLabeller(ModelLabeller):
    predict: Replica

    def __post_init__(self) -> None:
        super().__post_init__()
        replica = self.predict
        self._values = [
            torch.tensor(axis, dtype=replica.dtype, device=replica.device) for axis in self.feed.values
        ]
        self._score_labels = torch.tensor(self.decoder.score_labels, device=replica.device)
        if replica.device != "cpu":
            self.batch_cells = max(
                1, _GPU_BATCH_BYTES // (max(_LEAST_WIDTH, self.widest) * replica.dtype.itemsize)
            )

    def on(self, device: str) -> Self:
        return self if device == "cpu" else replace(self, predict=Replica(self.predict.module, device))

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        if self.predict.device == "cpu":
            return super().label_box(box, keep_labels)
        return self.label_box_in_place(box, keep_labels)

    def label_box_in_place(self, box: Box, keep_labels: bool) -> Labelled:
        points = box.fill(self._values[0].new_empty(box.cells, len(self._values)), self._values)
        scores: Any = call(self.predict.scores, points)
        ordinary = self.decoder.threshold is None and scores.shape == (box.cells, len(self._score_labels))
        if ordinary and not scores.isnan().any():
            labels = self._score_labels[scores.argmax(1)]
        else:
            labels = torch.tensor(self.decoder.decode(scores.double().cpu().numpy(), box.cells))
        narrow = torch.uint8 if label_type(self.classes).itemsize == 1 else torch.int16
        counts = torch.bincount(labels, minlength=self.classes + 1).cpu().numpy()
        return Labelled(counts, labels.to(narrow).cpu().numpy() if keep_labels else None)
