"""An ONNX model in onnxruntime, on a table of points."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from onnx import helper

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.lowering.onnx.protos import Port

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4


def has_cuda() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


def open_session(model: bytes, device: str = "cpu") -> onnxruntime.InferenceSession:
    """A session whose calls run on the caller's thread alone, since a scan has threads of its own."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    # TF32 keeps ten bits of each product's factors, which changes labels.
    cuda = [] if device == "cpu" else [(_CUDA, {"device_id": device.partition(":")[2] or 0, "use_tf32": 0})]
    session = onnxruntime.InferenceSession(model, options, [*cuda, "CPUExecutionProvider"], enable_fallback=0)
    if cuda and _CUDA not in session.get_providers():
        raise RunError("onnxruntime could not start its CUDA provider.")
    return session


def run_node(node: onnx.NodeProto, model: onnx.ModelProto, inputs: Sequence[Any]) -> list[np.ndarray]:
    """One of the model's nodes on its own. An input that is left out is None."""
    given = {f"input {place}": np.asarray(value) for place, value in enumerate(inputs) if value is not None}
    names = [f"input {place}" if value is not None else "" for place, value in enumerate(inputs)]
    alone = helper.make_node(node.op_type, names, node.output, domain=node.domain)
    alone.attribute.extend(node.attribute)
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in given.items()}
    takes = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    gives = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([alone], "node", takes, gives)
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return open_session(single.SerializeToString()).run(None, given)


@dataclass(frozen=True)
class OnnxSession:
    """An ONNX model as a function of points. Threads may share it, and it pickles without its session."""

    model: bytes
    ports: list[Port]
    device: str = "cpu"
    most_rows: int | None = None  # in one run of the session

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        return open_session(self.model, self.device)

    @property
    def takes_any_batch(self) -> bool:
        return self.ports[0].rows == (-1,)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def __call__(self, points: Any) -> np.ndarray:
        """The model's one output, `(n, values)`, for an array or DataFrame of `n` points."""
        feeds = self._feeds(points)
        if self.takes_any_batch:
            runs = ceil(len(points) / (self.most_rows or len(points)))
            size = ceil(len(points) / runs)
            parts = [{n: x[at : at + size] for n, x in feeds.items()} for at in range(0, len(points), size)]
            return np.concatenate([self._run(part, len(part[self.ports[0].name])) for part in parts])
        (size,) = self.ports[0].rows or (1,)
        # The last batch is filled up with the first rows.
        batches = np.arange(ceil(len(points) / size) * size).reshape(-1, *self.ports[0].rows) % len(points)
        results = [self._run({name: x[batch] for name, x in feeds.items()}, size) for batch in batches]
        return np.concatenate(results)[: len(points)]

    def _run(self, feeds: dict[str, np.ndarray], rows: int) -> np.ndarray:
        (result,) = self.session.run(None, feeds)
        # A lookup of labels leaves them in one row.
        if rows > 1 and result.shape[:1] != (rows,) and result.size != rows:
            raise InputError(f"Given {rows} rows, the ONNX model returned shape {result.shape}.")
        return result.reshape(rows, -1)

    def _feeds(self, points: Any) -> dict[str, np.ndarray]:
        table = points.iloc if isinstance(points, pd.DataFrame) else points
        feeds, start = {}, 0
        for port in self.ports:
            columns = points if len(self.ports) == 1 else table[:, start : start + port.width]
            feeds[port.name] = _typed(np.asarray(columns), port).reshape(len(points), *port.row_shape)
            start += port.width
        return feeds


def _typed(columns: np.ndarray, port: Port) -> np.ndarray:
    if port.dtype == object:
        is_text = columns.dtype == object and isinstance(columns.flat[0], str)
        return columns if is_text else columns.astype(str)
    try:
        typed = np.ascontiguousarray(columns, port.dtype)
    except ValueError as error:
        raise InputError(f"The ONNX model takes numbers as {port.name}, but a feature holds text.") from error
    if port.dtype.kind != "f" and (typed != columns).any():
        raise InputError(
            f"The ONNX model takes whole numbers as {port.name}, but there is a cell at "
            f"{columns[typed != columns][0]}. Give that axis levels, or cells whose centres are whole."
        )
    return typed
