"""The subject of a scan: a user's model, checked, joined to a grid, and lowered if it can be."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.engines import hardware
from edcap_dist.engines.base import Engine
from edcap_dist.engines.black_box import BlackBoxEngine
from edcap_dist.engines.compiled.engine import CompiledEngine, device_named
from edcap_dist.errors import InputError, RunError
from edcap_dist.grid import Grid
from edcap_dist.lowering import scikit
from edcap_dist.lowering.fingerprint import fingerprint, is_torch_module, widest_matrix
from edcap_dist.lowering.inputs import Feed, feed_for
from edcap_dist.lowering.labellers import ModelLabeller, call
from edcap_dist.lowering.lower import Lowered, lower
from edcap_dist.lowering.outputs import Decoder, guess_outputs
from edcap_dist.lowering.protocol import NotLowered
from edcap_dist.options import ScanOptions
from edcap_dist.values import plain

PROBE_CELLS = 1024
# What scikit-learn's outlier detectors predict.
INLIER, OUTLIER = 1, -1


@dataclass(frozen=True)
class Subject:
    """Everything a worker needs, and all that travels to one."""

    grid: Grid
    labeller: ModelLabeller
    lowered: Lowered | None
    fingerprint: str
    can_use_gpu: bool
    notes: tuple[str, ...]

    def engine(self, on_gpu: bool) -> Engine:
        device = hardware.current_gpu() if on_gpu else "cpu"
        if self.lowered is None:
            return BlackBoxEngine(self.labeller.on(device), device.partition(":")[0])
        return CompiledEngine(self.lowered.graph, self.lowered.features, self.labeller, device_named(device))


def prepare(
    model: Any, grid: Grid, table: pd.DataFrame | None, y: Any, options: ScanOptions
) -> tuple[Subject, ModelLabeller]:
    """The subject, and a labeller that speaks in the user's labels and takes the user's rows."""
    try:
        return _prepare(model, grid, table, y, options)
    except RunError as error:
        # A model that fails on its first cells does not fit this data.
        raise InputError(f"{error} (given {len(grid.axes)} features)") from error.__cause__


def is_outlier_detector(model: Any) -> bool:
    estimator = scikit.stages(model)[-1]
    return (
        hasattr(estimator, "__sklearn_tags__")
        and estimator.__sklearn_tags__().estimator_type == "outlier_detector"
    )


def stated_classes(model: Any) -> list[Any] | None:
    classes = getattr(model, "classes_", None)
    return None if classes is None or np.ndim(classes[0]) else [plain(label) for label in classes]


def _prepare(
    model: Any, grid: Grid, table: pd.DataFrame | None, y: Any, options: ScanOptions
) -> tuple[Subject, ModelLabeller]:
    probes, feed = grid.sample(PROBE_CELLS), feed_for(model, grid, table)
    own = _own_labeller(model, feed, probes, y, options)
    notes = []
    if options.engine == "auto":
        try:
            lowered, reference = lower(model, own, grid, probes, table)
        except NotLowered as reason:
            notes.append(f"The model runs as a black box, because {reason}.")
        else:
            subject = Subject(grid, reference, lowered, lowered.graph.fingerprint, can_use_gpu=True, notes=())
            return subject, reference if is_torch_module(model) else own
    labels = own.label_cells(probes)
    if np.any(labels != own.label_cells(probes)):
        raise InputError(
            "The model gives different labels to the same cells when asked twice, so it has no regions."
        )
    if is_torch_module(model) and own.predict.dtype.itemsize < 8:  # type: ignore[attr-defined]
        notes.append(
            "The module rounds to less than float64, so a cell near a tie may differ on other hardware."
        )
    return Subject(grid, own, None, fingerprint(model, labels), is_torch_module(model), tuple(notes)), own


def _own_labeller(model: Any, feed: Feed, probes: np.ndarray, y: Any, options: ScanOptions) -> ModelLabeller:
    """The labeller that calls the model itself."""
    kind: type[ModelLabeller] = ModelLabeller
    thread_safe = False
    if is_torch_module(model):
        from edcap_dist.lowering.replica import Replica, ReplicaLabeller

        if any(axis.dtype == object for axis in feed.values):
            raise InputError("A torch module takes numbers, but a feature holds text.")
        kind, predict = ReplicaLabeller, Replica(model)
    elif hasattr(model, "predict"):
        predict = model.predict
        if scikit.library_name(model) and np.size(call(predict, feed.at(probes[:2]))) > 2:
            raise InputError("The model predicts several targets; a scan takes one.")
        # Nothing says that anyone else's code may be called from several threads.
        thread_safe = scikit.is_all_library_code(model)
    elif callable(model) and not isinstance(model, type):
        predict = model
    else:
        raise InputError(
            f"A model is an estimator, a torch module or a function, not a {type(model).__name__}."
        )
    decoder = _decoder(model, partial(call, predict, feed.at(probes)), y, options)
    return kind(predict, feed, decoder, thread_safe, widest_matrix(model))


def _decoder(model: Any, sample: Any, y: Any, options: ScanOptions) -> Decoder:
    stated, own_reject = (
        stated_classes(model),
        plain(getattr(scikit.stages(model)[-1], "reject_label_", None)),
    )
    if is_outlier_detector(model):
        stated, own_reject = [INLIER], OUTLIER
    if stated and options.threshold is not None and hasattr(model, "predict"):
        raise InputError("threshold is for a model that gives a single score, but this one predicts labels.")
    outputs = stated or options.classes or guess_outputs(sample(), y, options.reject_label, options.threshold)
    # A command line cannot tell the label -1 from the label "-1".
    given = next(
        (label for label in outputs if str(label) == str(options.reject_label)), options.reject_label
    )
    # One that is none of this model's classes may be meant for another model of a comparison.
    if (
        own_reject is not None
        and options.reject_label is not None
        and given in outputs
        and given != own_reject
    ):
        raise InputError(f"reject_label is {given!r}, but the model's own is {own_reject!r}.")
    reject_label = own_reject if own_reject is not None or options.reject_label is None else given
    return Decoder(tuple(outputs), reject_label, options.threshold)
