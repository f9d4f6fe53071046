"""ONNX files, whose weights may lie in other files of the same folder."""

from pathlib import Path

# This comes first, since it says what to install.
from edcap_dist.lowering.onnx import signature  # isort: skip

import onnx
from google.protobuf.message import DecodeError

from edcap_dist.errors import InputError
from edcap_dist.lowering.onnx.network import OnnxNetwork


def load(path: Path) -> OnnxNetwork:
    model, _ = read(path)
    onnx.load_external_data_for_model(model, str(path.parent))
    try:
        return OnnxNetwork(model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The model without its external data, and the files that hold that."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}") from error
    files = sorted({path.parent / name for name in signature.external_locations(model)})
    for file in files:
        if not file.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(f"{path} takes weights from {file}, which is outside its folder.")
    return model, files
