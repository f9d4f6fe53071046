"""An ONNX model as a `Network`."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import onnx
import pandas as pd

from edcap_dist.core.box import Box
from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.engines.base import Labelled
from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.blocks.layers import check_trace
from edcap_dist.lowering.calling.inputs import Feed
from edcap_dist.lowering.calling.labellers import Network, NetworkLabeller, call
from edcap_dist.lowering.calling.outputs import Decoder
from edcap_dist.lowering.onnx import protos
from edcap_dist.lowering.onnx.runtime import OnnxSession, has_cuda
from edcap_dist.lowering.onnx.tracing import trace

# A prime, so that no layer is as wide by chance.
_COMPARED_CELLS = 251
_SAME_SCORES = 1e-5
# On the CPU, a run is quickest while a layer's inputs and outputs stay in the second-level cache.
_CACHED_VALUES, _FEWEST_ROWS = 1 << 18, 256


class OnnxNetwork(Network):
    """An ONNX model, which answers with its first output of labels, or else its first of scores."""

    def __init__(self, model: onnx.ModelProto, scoring: bool = False) -> None:
        if protos.external_locations(model):
            raise InputError(
                "The ONNX model's weights are in other files. Give the path of the model itself."
            )
        try:
            self.model = protos.with_real_inputs(model)
            labels, self._scores = protos.outputs(model.graph)
            self._labels = "" if scoring else labels
            if classes := protos.stated_classes(model.graph):
                self.classes_ = np.array(classes, object)
            self._output = self._labels or self._scores
            self._runtime = self._runtime_for(self._output)
            self._runtime.session.get_outputs()  # so that a faulty graph fails here
        except EdcapError:
            raise
        except Exception as error:  # A damaged graph can raise anything.
            raise InputError(f"onnxruntime cannot run the model: {error}") from error
        ports = self._runtime.ports
        if ports[0].width > 0:
            self.n_features_in_ = sum(port.width for port in ports)
        if len(ports) > 1 and self.n_features_in_ == len(ports):
            self.feature_names_in_ = [port.name for port in ports]
        kinds = [port.dtype for port in ports if port.dtype.kind == "f"]
        kinds += map(_narrowed_to, chain(model.graph.node, *(function.node for function in model.functions)))
        self._precision = min(kinds, key=lambda kind: kind.itemsize, default=np.dtype(np.float32))
        self.can_use_gpu = has_cuda()

    @cached_property
    def bits(self) -> int:  # type: ignore[override]
        """Derived on first use, since the pickle of an earlier version lacks it."""
        return 8 * self._precision.itemsize

    def __call__(self, points: Any) -> np.ndarray:
        return self._runtime(points)

    def scoring(self) -> Network:
        if not self._scores:
            raise InputError("The ONNX model gives labels alone, and no scores.")
        return OnnxNetwork(self.model, scoring=True) if self._labels else self

    def trace(self, points: np.ndarray, limits: np.ndarray | float = np.inf) -> nodes.Node:
        model = self.model
        if self._runtime.ports[0].rows not in ((), (1,), (-1,)):
            model = protos.with_free_batch(model)
        scores = trace(model, self._output, np.full(points.shape[1], limits), labels=bool(self._labels))
        # The graph is compared at the points that the runtime really sees.
        with np.errstate(over="ignore"):
            points = points.astype(self._precision).astype(np.float64)
        own = call(self, np.where(points > limits, np.nan, points))
        if self._labels:
            own = pd.Index(getattr(self, "classes_", [])).get_indexer(own.ravel())
            if len(own) != len(points) or not 0 <= own.min() <= own.max() < scores.width:
                raise NotLowered("its labels do not stand for its scores one by one")
        check_trace(scores, points, own, self._precision)
        return scores

    def labeller(self, feed: Feed, decoder: Decoder) -> "OnnxLabeller":
        runtime = self._runtime
        if not runtime.takes_any_batch and self._batches_alike(feed):
            runtime = self._runtime_for(self._output, free=True)
        widest = max((max(each.dims, default=1) for each in self.model.graph.initializer), default=1)
        runtime = replace(runtime, most_rows=max(_FEWEST_ROWS, _CACHED_VALUES // widest))
        if all(port.dtype == np.float32 for port in runtime.ports):
            feed = replace(feed, dtype="float32")
        return OnnxLabeller(runtime, feed, decoder, thread_safe=True, widest=widest)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.model.graph.SerializeToString(deterministic=True)).digest()

    def _runtime_for(self, output: str, free: bool = False) -> OnnxSession:
        model = protos.giving(self.model, [output])
        model = protos.with_free_batch(model) if free else model
        return OnnxSession(model.SerializeToString(), protos.ports(model.graph))

    def _batches_alike(self, feed: Feed) -> bool:
        """Whether the model answers as before once its batch is free."""
        sizes = [len(axis) for axis in feed.values]
        points = feed.at(np.random.default_rng(0).integers(sizes, size=(_COMPARED_CELLS, len(sizes))))
        for output in filter(None, (self._labels, self._scores)):
            expected = call(self._runtime_for(output), points)
            try:
                batched = self._runtime_for(output, free=True)(points)
            except Exception:
                return False
            if not (np.array_equal(batched, expected) or _close(batched, expected)):
                return False
        return True


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or b.dtype.kind != "f":
        return False
    return bool((abs(a - b) <= _SAME_SCORES * abs(b).max()).all() and (a.argmax(1) == b.argmax(1)).all())


def _narrowed_to(node: onnx.NodeProto) -> np.dtype:
    """The type that a node rounds to. The operators of the ML domain give float32 whatever they are given."""
    cast = protos.attributes(node).get("to") if node.op_type == "Cast" else onnx.TensorProto.DOUBLE
    if cast in (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16):
        return np.dtype(np.float16)
    is_double = cast == onnx.TensorProto.DOUBLE and node.domain != "ai.onnx.ml"
    return np.dtype(np.float64 if is_double else np.float32)


@dataclass
class OnnxLabeller(NetworkLabeller):
    """The labeller of an ONNX model that runs as a black box."""

    predict: OnnxSession

    def on(self, device: str) -> Self:
        if device == "cpu":
            return self
        moved = replace(self, predict=replace(self.predict, device=device, most_rows=None))
        moved.fit_batch_to(device, item_bytes=4)
        return moved

    def label_box(self, box: Box, keep_labels: bool) -> Labelled:
        return self.within_memory(super().label_box, box, keep_labels)

    def is_out_of_memory(self, error: BaseException | None) -> bool:
        return re.search("Failed to allocate memory|out of memory|bad_alloc", str(error)) is not None
