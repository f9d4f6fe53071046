"""What a black box shows of itself: a hash that is the same in any process, and its rough width."""

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from edcap_dist.lowering.networks import Network


def fingerprint(model: Any, probe_labels: np.ndarray, with_source: bool = True) -> str:
    """From the model's source or only its name, its fitted arrays and its labels at fixed cells."""
    digest = hashlib.sha256(_source(model, with_source).encode() + probe_labels.astype("<i8").tobytes())
    for array in _arrays(model, set()):
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def widest_matrix(model: Any) -> int:
    """The longest side of a fitted matrix, as a guess at the numbers that the model holds for each row."""
    return max((max(array.shape) for array in _arrays(model, set()) if array.ndim > 1), default=1)


def _source(model: Any, in_full: bool) -> str:
    code = model if inspect.isroutine(model) else type(model)
    # A library's source changes with its version, while its models stay the same.
    if not in_full or (getattr(code, "__module__", None) or "").partition(".")[0] in (
        "sklearn",
        "torch",
        "edcap_dist",
    ):
        return code.__qualname__
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return code.__qualname__


def _arrays(value: Any, seen: set[int]) -> Iterator[np.ndarray]:
    """Fitted parameters alone: other state, such as a cache or a count of calls, may change as the model runs."""
    if id(value) in seen:
        return
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in np.ravel(value) if isinstance(value, np.ndarray) else value:
            yield from _arrays(item, seen)
    elif isinstance(value, dict):
        # A search's results hold how long each fit took.
        yield from _arrays([value[key] for key in sorted(value, key=str) if key != "cv_results_"], seen)
    elif isinstance(value, Network):
        yield np.frombuffer(value.digest, np.uint8)
    elif type(value).__module__ == "sklearn.tree._tree":
        yield from (value.feature, value.threshold, value.value.ravel())
    elif type(value).__module__.partition(".")[0] in ("sklearn", "edcap_dist") and hasattr(value, "__dict__"):
        seen.add(id(value))
        yield from _arrays(vars(value), seen)
