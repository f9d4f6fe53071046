"""Another library's model inside a file of ours: the bytes of its own format, read under that format's rules."""

import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle

from edcap_dist.core.errors import InputError
from edcap_dist.files.foreign import loading
from edcap_dist.files.foreign.checks import require_trust
from edcap_dist.lowering.calling.labellers import Network

_PICKLE = ".pkl"


def pack(model: Any) -> tuple[str, bytes]:
    """The ending of the format and the bytes. It is a pickle only where no safe format gives the model back."""
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    proto = getattr(model, "model", None) if isinstance(model, Network) else model
    if onnx and isinstance(proto, onnx.ModelProto):
        return ".onnx", proto.SerializeToString()
    if torch and isinstance(model, torch.jit.ScriptModule):
        return ".pt", model.save_to_buffer()
    if torch and isinstance(model, torch.export.ExportedProgram):
        with TemporaryDirectory(prefix="edcap-dist-") as scratch:
            torch.export.save(model, file := Path(scratch, "model.pt2"))
            return ".pt2", file.read_bytes()
    if not callable(model):
        from edcap_dist.files.foreign.skops_file import skops

        # skops takes more than it can load again, such as a lambda within a Pipeline, and can raise anything.
        with suppress(Exception):
            unpack(".skops", content := skops.io.dumps(model), Path(), trust=False)
            return ".skops", content
    try:
        return _PICKLE, cloudpickle.dumps(model)
    except Exception as error:
        raise InputError(f"Cannot save the {type(model).__name__} inside the model: {error}") from error


def unpack(suffix: str, content: bytes, source: Path, trust: bool) -> Any:
    if suffix not in (".skops", ".onnx"):
        require_trust(source, trust, "holds a pickled module, function or estimator")
    if suffix not in loading.SUFFIXES:
        raise InputError(f"it holds a model of the unknown format {suffix!r}")
    with TemporaryDirectory(prefix="edcap-dist-") as scratch:
        (file := Path(scratch, f"model{suffix}")).write_bytes(content)
        try:
            return loading.load(file, trust)
        except InputError as error:
            raise InputError(str(error).replace(str(file), f"the model inside {source}")) from error
