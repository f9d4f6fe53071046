"""Model files of other libraries, known by their ending. Pickles load only where the user trusts them."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edcap_dist.core.errors import InputError
from edcap_dist.files.foreign import catboost_file, lightgbm_file, xgboost_file
from edcap_dist.files.foreign.checks import require_trust


def load(path: Path, trust: bool, ending: str | None = None) -> Any:
    try:
        return _LOADERS[ending or path.suffix.lower()](path, trust)
    except InputError:
        raise
    except Exception as error:  # Unpickling can raise anything, and so can a damaged file.
        lacks_key = isinstance(error, KeyError) and isinstance(error.args[0], str)
        reason = f"it lacks {error}" if lacks_key else f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError):
            reason += (
                ". Install it, or put your own module beside this file or the job's. "
                "A submitted job sends it if it is in pip or include."
            )
        # XGBoost adds the whole document, and the stack of its native code.
        reason = reason.partition("Stack trace:")[0][:500].strip()
        raise InputError(f"Cannot load {path}: {reason}") from error


def _load_onnx(path: Path, trust: bool) -> Any:
    from edcap_dist.files.foreign import onnx_file

    return onnx_file.load(path)


def _load_skops(path: Path, trust: bool) -> Any:
    from edcap_dist.files.foreign import skops_file

    return skops_file.load(path, trust)


def _load_pickle(path: Path, trust: bool) -> Any:
    require_trust(path, trust, "is a pickle")
    import joblib

    return joblib.load(path)


def _load_torch(path: Path, trust: bool) -> Any:
    require_trust(path, trust, "is a pickle")
    import torch

    if path.suffix.lower() == ".pt2":
        return torch.export.load(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                return torch.jit.load(path, map_location="cpu").eval()
    module = torch.load(path, map_location="cpu", weights_only=False)
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"{path} holds a {type(module).__name__}. Save the whole module: torch.save(module, path)."
        )
    return module.eval()


_LOADERS: dict[str, Callable[[Path, bool], Any]] = {
    ".skops": _load_skops,
    ".onnx": _load_onnx,
    **dict.fromkeys((".json", ".ubj"), xgboost_file.load),
    ".txt": lightgbm_file.load,
    ".cbm": catboost_file.load,
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _load_pickle),
    **dict.fromkeys((".pt", ".pth", ".pt2"), _load_torch),
}
SUFFIXES = tuple(_LOADERS)
