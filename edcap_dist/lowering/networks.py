"""What torch modules and ONNX models have in common. Neither library is imported until its model appears."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edcap_dist.core.box import Box
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.engines.base import Labelled
from edcap_dist.graph import nodes, reference
from edcap_dist.graph.forests import Forest
from edcap_dist.lowering.inputs import Feed
from edcap_dist.lowering.labellers import ModelLabeller
from edcap_dist.lowering.outputs import Decoder
from edcap_dist.lowering.protocol import NotLowered

_LEAST_SHARE_OF_SAME_LABELS = 0.99
# A GPU batch holds a few tensors of the widest layer at once, and shares the card with other workers.
_SHARE_OF_FREE_MEMORY = 1 / 16
_LEAST_WIDTH, _MOST_GPU_BATCH_CELLS = 64, 1 << 22


class Network(ABC):
    """A model that is weights and a runtime.

    It has `classes_`, `n_features_in_` and `feature_names_in_` where its file states them.
    """

    bits: int  # of the narrowest floats that its runtime computes in, once it has a labeller
    can_use_gpu: bool

    @property
    def rounds(self) -> bool:
        return self.bits < 64

    @abstractmethod
    def __call__(self, points: Any) -> np.ndarray:
        """The runtime's `(n, outputs)` scores, or its `(n,)` labels."""

    @abstractmethod
    def trace(self, points: np.ndarray) -> nodes.Node:
        """The scores as a node, checked against the runtime at the `(n, features)` points."""

    @abstractmethod
    def labeller(self, feed: Feed, decoder: Decoder) -> ModelLabeller:
        """The network as a black box."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the weights."""

    def scoring(self) -> "Network":
        """The same network, giving scores even where it has labels too."""
        return self


class LogSoftmax(nodes.Softmax):
    """Evaluates to the probabilities, not their logarithms, so it only ever stands last."""


def wrapped(model: Any, input_shape: Sequence[int] | None = None) -> Any:
    """A torch or ONNX model as a `Network`, and any other as it is. A module gets rows of that shape."""
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from edcap_dist.lowering.replica import Replica

        if hasattr(model, "predict"):
            raise InputError(
                "The module has a predict of its own, which need not follow its scores. "
                "Give a function that calls it, or torch.nn.Sequential(module) to use the scores."
            )
        return Replica(model, input_shape)
    if onnx and isinstance(model, onnx.ModelProto):
        from edcap_dist.lowering.onnx.network import OnnxNetwork

        return OnnxNetwork(model)
    return model


def ranking(scores: nodes.Node) -> nodes.Node:
    """The scores without a last softmax, which never changes which is largest."""
    return scores.source if isinstance(scores, nodes.Softmax) and scores.width > 1 else scores


def check_trace(scores: nodes.Node, points: np.ndarray, own: np.ndarray, precision: np.dtype) -> None:
    """`own` holds the runtime's `(n, outputs)` scores, or the `(n,)` position of the score that it chose."""
    with np.errstate(all="ignore"):
        traced = reference.evaluate(points, scores)[0]
        if own.ndim == 1:
            gap = traced.max(axis=1) - traced[np.arange(len(own)), own]
        elif own.shape == traced.shape:
            gap = abs(traced - (np.exp(own) if isinstance(scores, LogSoftmax) else own)).max(axis=1)
        else:
            raise NotLowered("it does not give one row of scores for each point")
        agree = gap <= 4 * np.sqrt(np.finfo(precision).eps) * abs(traced).max()
    # Rounding excuses only a few labels, but for a forest's, whose ties the runtime itself will settle.
    if own.ndim == 1 and not any(isinstance(node, Forest) for node in nodes.walk(scores)):
        same = traced.argmax(axis=1) == own
        agree &= same | (same.mean() >= _LEAST_SHARE_OF_SAME_LABELS)
    if not agree.all():
        raise NotLowered(f"its graph disagreed with it at {points[~agree][0].tolist()}")


@dataclass
class NetworkLabeller(ModelLabeller):
    """A black box whose batches follow the device's free memory."""

    def fit_batch_to(self, device: str, item_bytes: int) -> None:
        import torch

        free_bytes, _ = torch.cuda.mem_get_info(device)
        row_bytes = max(_LEAST_WIDTH, self.widest) * item_bytes
        self.batch_cells = int(
            np.clip(free_bytes * _SHARE_OF_FREE_MEMORY / row_bytes, 1, _MOST_GPU_BATCH_CELLS)
        )

    @abstractmethod
    def is_out_of_memory(self, error: BaseException | None) -> bool: ...

    def within_memory(self, label: Callable[[Box, bool], Labelled], box: Box, keep_labels: bool) -> Labelled:
        """Labels the box in batches, which halve for good whenever memory runs out."""
        while True:
            try:
                parts = [label(batch, keep_labels) for batch, _ in box.slabs(self.batch_cells)]
            except Exception as error:
                if not (self.is_out_of_memory(error) or self.is_out_of_memory(error.__cause__)):
                    raise
                if min(self.batch_cells, box.cells) == 1:
                    raise RunError("The model runs out of memory on a single cell.") from error
                self.batch_cells = min(self.batch_cells, box.cells) // 2
            else:
                kept = [part.labels for part in parts if part.labels is not None]
                counts = np.sum([part.counts for part in parts], axis=0)
                return Labelled(counts, np.concatenate(kept) if kept else None)
