"""What is asked of a black box before a scan: that its labels are well defined, and its fingerprint."""

import hashlib
import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.lowering.calling.labellers import ModelLabeller, Network, call
from edcap_dist.lowering.calling.library import has_probabilities, package, stages

# BLAS rounds a row differently in other batches, which can move a cell that is all but tied.
_CELLS_NEAR_A_TIE, _SCORE_ROUNDING = 2, 1e-4
_MOST_ODD_BATCHES = 64
# The name that stores hold for a class, where that is not its own.
_STORED_NAMES = {"edcap_dist.TorchNetwork": "Replica"}


def deterministic_labels(own: ModelLabeller, cells: np.ndarray) -> np.ndarray:
    """A black box's labels at these cells, which must depend on nothing but the cell."""
    labels, moved = own.label_cells(cells), 0
    # In order, like the batches of a scan.
    for batch in np.array_split(np.lexsort(cells.T[::-1]), 4):
        moved += int(np.count_nonzero(own.label_cells(cells[batch]) != labels[batch]))
    if (moved and np.any(own.label_cells(cells) != labels)) or _has_noisy_scores(own, cells[:16]):
        raise InputError(
            "The model gives different labels or scores to the same cells when asked twice, so it has no regions."
        )
    if moved > _CELLS_NEAR_A_TIE or any(_varies(own, cells, labels, size) for size in own.odd_batches(cells)):
        raise InputError(
            "The model's label for a cell depends on the other cells in its batch, so it has no regions. "
            "Batch normalisation in training mode does this, and so does code that reads the batch's size."
        )
    return labels


def refuse_hidden_nan(estimator: Any, points: Any) -> None:
    """Refuses an estimator with NaN scores. Its `predict` takes a NaN for the largest, and says nothing."""
    for method in ("decision_function", "predict_proba")[: 1 + has_probabilities(estimator)]:
        if hasattr(estimator, method):
            with np.errstate(all="ignore"):
                scores = call(getattr(estimator, method), points)
            if np.isnan(scores).any():
                raise InputError(f"The model's {method} is NaN at some cells, so its labels mean nothing.")
            return


def _varies(own: ModelLabeller, cells: np.ndarray, labels: np.ndarray, size: int) -> bool:
    """Whether the cells get other labels in batches of this size."""
    count, moved = min(_MOST_ODD_BATCHES, math.ceil(len(cells) / size)), set[int]()
    # A model may refuse a size that no scan would give it.
    with suppress(RunError, InputError):
        for batch in np.arange(count * size).reshape(count, size) % len(cells):
            found = own.decoder.decode(call(own.predict, own.feed.at(cells[batch])), size)
            moved.update(batch[found != labels[batch]].tolist())
    return len(moved) > _CELLS_NEAR_A_TIE


def _has_noisy_scores(own: ModelLabeller, cells: np.ndarray) -> bool:
    first, second = (call(own.predict, own.feed.at(cells)) for _ in range(2))
    first, second = (np.asarray(getattr(returned, "scores", returned)) for returned in (first, second))
    if first.dtype.kind != "f":
        return False
    size = abs(first[np.isfinite(first)]).max(initial=0)
    return not np.allclose(first, second, rtol=0, atol=_SCORE_ROUNDING * size)


def fingerprint(model: Any, probe_labels: np.ndarray, with_source: bool = True) -> str:
    """A hash of the model's source or only its name, its fitted arrays and its labels at fixed cells."""
    digest = hashlib.sha256(_source(model, with_source).encode() + probe_labels.astype("<i8").tobytes())
    for array in _arrays(model, set()):
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def widest_matrix(model: Any) -> int:
    """A guess at the numbers that the model holds for each row: a stage's inputs, or a fitted matrix's side."""
    sides = {side for array in _arrays(model, set()) if array.ndim > 1 for side in array.shape}
    for earlier, stage in pairwise([None, *stages(model)]):
        if isinstance(inputs := getattr(stage, "n_features_in_", None), int):
            # A sparse row is short however many columns it has, and an encoder's every call is slow.
            is_sparse = getattr(earlier, "sparse_output_", getattr(earlier, "sparse_output", False))
            sides = sides - {inputs} if is_sparse else sides | {inputs}
    return max(sides, default=1)


def _source(model: Any, in_full: bool) -> str:
    code = model if inspect.isroutine(model) else type(model)
    # A library's source changes with its version, while its models stay the same.
    if in_full and package(code) not in ("sklearn", "torch", "edcap_dist"):
        with suppress(OSError, TypeError):
            return inspect.getsource(code)
    return _STORED_NAMES.get(f"{package(code)}.{code.__qualname__}", code.__qualname__)


def _arrays(value: Any, seen: set[int]) -> Iterator[np.ndarray]:
    """The fitted parameters. Other state, such as a cache or a count of calls, may change as the model runs."""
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
    elif package(type(value)) in ("sklearn", "edcap_dist") and hasattr(value, "__dict__"):
        seen.add(id(value))
        yield from _arrays(vars(value), seen)
