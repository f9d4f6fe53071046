"""What a model file is, by its first bytes, whatever it is called."""

import re
from pathlib import Path

from edcap_dist.core.errors import InputError

_START_BYTES = 4096
# Formats that are read, each with its usual ending.
_READ = {
    rb"(\xef\xbb\xbf)?\s*tree\s+version=v\d": ".txt",
    rb'\s*\{\s*"learner"\s*:': ".json",
    rb"(?s)\{[iUIlL].{1,8}learner\{": ".ubj",
    rb'CBM1|(\xef\xbb\xbf)?\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees|scale_and_bias)"\s*:': ".cbm",
}
_IN_CODE = "or load it in Python and name it as file.py:model"
_KERAS = f"a Keras or TensorFlow model. Export it to ONNX, {_IN_CODE}"
_NOT_READ = {
    rb"\x89HDF\r\n": f"an HDF5 file, such as {_KERAS}",
    rb"(?s)PK\x03\x04.{26}(metadata|config)\.json": _KERAS,
    rb'(?s)\s*\{.{0,200}("module": *"keras|"class_name": *"(Sequential|Functional|Model)")': _KERAS,
    rb"(?s).{4}TFL3": f"a TensorFlow Lite model. Convert it to ONNX, {_IN_CODE}",
    rb"(?s)[^<]{0,9}<.*<(\w+:)?PMML\b|[^<]{0,9}<PMML\b": f"a PMML model. Export the original to ONNX, {_IN_CODE}",
    rb'\s*\{\s*"name": *"tree",\s*"version"': "LightGBM's dump_model, which it cannot load. Use save_model",
    rb'\s*(booster\[0\]:|\[\s*\{\s*"nodeid")': "XGBoost's dump_model, which it cannot load. Use save_model",
}


def true_ending(path: Path) -> str:
    """The ending that the file's content calls for, or else its own. A format that is not read is refused."""
    if (path / "saved_model.pb").is_file() or path.name == "saved_model.pb":
        raise InputError(f"{path} is {_KERAS}.")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for pattern, what in _NOT_READ.items():
        if re.match(pattern, start):
            raise InputError(f"{path} is {what}.")
    return next(
        (ending for pattern, ending in _READ.items() if re.match(pattern, start)), path.suffix.lower()
    )
