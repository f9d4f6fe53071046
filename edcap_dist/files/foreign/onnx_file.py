"""ONNX files, whose weights may lie in other files of the same folder."""

from pathlib import Path

# This comes first, since it says what to install.
from edcap_dist.lowering.onnx import protos  # isort: skip

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import naming, read_contents
from edcap_dist.files.limits import MODEL_BYTES, check_bytes
from edcap_dist.lowering.onnx.network import OnnxNetwork


def load(path: Path) -> OnnxNetwork:
    model, files = read(path)
    with naming(path):
        if files:
            check_bytes(path.stat().st_size + _external_bytes(model, path.parent), MODEL_BYTES)
            onnx.load_external_data_for_model(model, str(path.parent))
        # onnxruntime passes over a tensor that nothing reads, but tracing does not.
        for tensor in protos.constants(model.graph).values():
            onnx.numpy_helper.to_array(tensor)
        return OnnxNetwork(model)


def read(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The model without its external data, and the files that hold that."""
    with naming(path):
        contents = read_contents(path, MODEL_BYTES)
    try:
        model = onnx.load_model_from_string(contents)
    except DecodeError as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}") from error
    files = sorted({path.parent / name for name in protos.external_locations(model)})
    for file in files:
        if not file.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(f"{path} takes weights from {file}, which is outside its folder.")
    return model, files


def _external_bytes(model: onnx.ModelProto, folder: Path) -> int:
    """The size of the weights in other files. A tensor that states no length takes the rest of its file."""
    tensors = filter(uses_external_data, protos.messages(model, onnx.TensorProto))
    places = map(ExternalDataInfo, tensors)
    return sum(each.length or (folder / each.location).stat().st_size - (each.offset or 0) for each in places)
