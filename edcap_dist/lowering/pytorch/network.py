"""A torch module as a `Network`. As a black box, its cells are made, scored and counted on its device."""

import contextlib
import copy
import hashlib
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from edcap_dist.core.box import Box
from edcap_dist.core.errors import InputError
from edcap_dist.engines.base import Labelled, label_type
from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import refuse_stand_ins
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import Network, NetworkLabeller, call
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.pytorch.calls import BatchBehaviour
from edcap_dist.lowering.pytorch.devices import deciding_on, move
from edcap_dist.lowering.pytorch.tracing import measure, trace


class TorchNetwork(Network):
    """A copy of a torch module, in evaluation mode. The user's module is left as it is."""

    can_use_gpu = True

    def __init__(
        self, module: torch.nn.Module | torch.export.ExportedProgram, input_shape: Sequence[int] | None = None
    ) -> None:
        self.row_shape: Sequence[int] = (-1,)
        if isinstance(module, torch.export.ExportedProgram):
            inputs = module.graph_signature.user_inputs
            example = next(node for node in module.graph.nodes if node.name in inputs)
            input_shape = tuple(map(int, example.meta["val"].shape[1:]))
            self.n_features_in_ = math.prod(input_shape)
            # A plain module of the same graph, which does not insist on the example's batch size.
            unlifted = module.module(check_guards=False)
            # Unpickling traces the code again, and the exporter's own tracer cannot be made without arguments.
            unlifted.graph._tracer_cls = None
            module = torch.fx.GraphModule(unlifted, unlifted.graph)
        with torch.no_grad():
            self.module, self.device = move(call(copy.deepcopy, module), "cpu"), "cpu"
        # An exported module's mode is fixed.
        with contextlib.suppress(NotImplementedError):
            self.module.eval()
        dtypes = (tensor.dtype for tensor in self._tensors if tensor.is_floating_point())
        self.dtype = next(dtypes, torch.get_default_dtype())
        self.bits = 8 * self.dtype.itemsize
        for name in ("classes_", "n_features_in_", "feature_names_in_", "reject_label_"):
            if hasattr(module, name):
                setattr(self, name, getattr(module, name))
        # A dense network may have been trained on flattened images.
        with contextlib.suppress(Exception):
            if input_shape and self.module(torch.zeros(2, *input_shape, dtype=self.dtype)).ndim <= 2:
                self.row_shape = input_shape

    def on(self, device: str) -> Self:
        moved = copy.deepcopy(self)
        moved.module, moved.device = move(moved.module, device), device
        return moved

    def __call__(self, points: Any) -> np.ndarray:
        scores = self.scores(self._tensor(points))
        # numpy has no bfloat16.
        return (scores.float() if scores.dtype == torch.bfloat16 else scores).cpu().numpy()

    def scores(self, points: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), deciding_on(points.device):
            scores = self.module(points.reshape(len(points), *self.row_shape))
        if not isinstance(scores, torch.Tensor):
            raise InputError(f"The module returned a {type(scores).__name__}, not a tensor of scores.")
        return scores

    def trace(self, points: np.ndarray, limits: np.ndarray | float = np.inf) -> nodes.Node:
        refuse_stand_ins(limits)
        shaped = points.reshape(len(points), *self.row_shape)
        return trace(self.module, shaped, self.behaviour(points))

    def labeller(self, feed: Feed, decoder: Decoder) -> "TorchLabeller":
        if any(axis.dtype == object for axis in feed.values):
            raise InputError("A torch module takes numbers, but a feature holds text.")
        pair = self._tensor(feed.at(np.zeros((2, len(feed.values)), int)))
        widest, self.bits = call(partial(measure, self.scores), pair)
        feed = replace(feed, dtype="float32") if self.dtype == torch.float32 else feed
        return TorchLabeller(self, feed, decoder, thread_safe=False, widest=widest // 2)

    @property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in self._tensors:
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.digest()

    def behaviour(self, points: Any) -> BatchBehaviour:
        return BatchBehaviour(self.module, self._tensor(points[:1]).reshape(1, *self.row_shape))

    def _tensor(self, points: Any) -> torch.Tensor:
        # A copy, since the module may write to it.
        values = np.asarray(points)
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    @property
    def _tensors(self) -> list[torch.Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]

    # TorchScript refuses to be pickled, and has a format of its own.
    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self.module, torch.jit.ScriptModule):
            return vars(self)
        return vars(self) | {"module": self.module.save_to_buffer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["module"], bytes):
            self.module = torch.jit.load(io.BytesIO(state["module"]))


@dataclass
class TorchLabeller(NetworkLabeller):
    """The labeller of a torch module that runs as a black box."""

    predict: TorchNetwork

    def __post_init__(self) -> None:
        super().__post_init__()
        network = self.predict
        self._values = [
            torch.tensor(np.asarray(axis, float), dtype=network.dtype, device=network.device)
            for axis in self.feed.values
        ]
        self._score_labels = torch.tensor(self.decoder.score_labels, device=network.device)
        if network.device != "cpu":
            self.fit_batch_to(network.device, network.dtype.itemsize)

    def odd_batches(self, cells: np.ndarray) -> tuple[int, ...]:
        sizes = self.predict.behaviour(self.feed.at(cells)).odd_sizes
        return (1, *sizes) if sizes else ()

    def on(self, device: str) -> Self:
        if device == "cpu":
            return self
        moved = replace(self, predict=self.predict.on(device))
        # Only running it shows whether a module can leave the CPU.
        moved.label_cells(np.zeros((2, len(self._values)), int))
        return moved

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        if self.predict.device == "cpu":
            return super().label_box(box, keep_labels)
        return self.label_box_in_place(box, keep_labels)

    def label_box_in_place(self, box: Box, keep_labels: bool) -> Labelled:
        return self.within_memory(self._label_batch, box, keep_labels)

    def is_out_of_memory(self, error: BaseException | None) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def _label_batch(self, box: Box, keep_labels: bool) -> Labelled:
        points = box.fill(self._values[0].new_empty(box.cells, len(self._values)), self._values)
        scores: Any = call(
            self.predict.scores, points if self.feed.is_in_order else points[:, self.feed.order]
        )
        ordinary = self.decoder.is_argmax and scores.shape == (box.cells, len(self._score_labels))
        if ordinary and not scores.isnan().any():
            labels = self._score_labels[scores.argmax(1)]
        else:
            labels = torch.tensor(self.decoder.decode(scores.double().cpu().numpy(), box.cells))
        narrow = torch.uint8 if label_type(self.classes).itemsize == 1 else torch.int16
        counts = torch.bincount(labels, minlength=self.classes + 1).cpu().numpy()
        return Labelled(counts, labels.to(narrow).cpu().numpy() if keep_labels else None)
