"""Joins a guard's gates and model in one checked ONNX file."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import pandas as pd
from google.protobuf.message import DecodeError

from edcap_dist.classifiers.export import checks, gates
from edcap_dist.classifiers.export.columns import Inputs
from edcap_dist.classifiers.export.model import Answers, answers
from edcap_dist.classifiers.export.probes import Probes, probes_of
from edcap_dist.classifiers.export.tensors import Builder, Output, Tensor
from edcap_dist.classifiers.reading import UNSEEN, read_points
from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.values import listed, unused_text
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.store.locations import Location, store_path

if TYPE_CHECKING:
    from edcap_dist.classifiers.guard import Guard

_PRODUCER = "edcap-dist"
_MOST_BYTES = 2**31 - 1


@dataclass(frozen=True)
class Export:
    """What `Guard.to_onnx` wrote."""

    path: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reason: str | None  # why the model is not in the file, if it is not

    @property
    def has_model(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        holds = "the gates and the model" if self.has_model else f"the gates alone, because {self.reason}"
        return f"{self.path} holds {holds}. Its outputs are {listed(self.outputs)}."


def destination(path: str | Path | Location) -> Location:
    """Refuses a place that holds anything but an earlier export, such as the user's own ONNX model."""
    file = store_path(path)
    if file.local and file.local.is_dir():
        raise InputError(f"{file} is a folder. Name a file, such as guard.onnx.")
    if content := file.read():
        with suppress(DecodeError):
            if onnx.ModelProto.FromString(content).producer_name == _PRODUCER:
                return file
        raise InputError(f"{file} exists, and is not an exported guard. Choose another name, or delete it.")
    return file


def export(guard: "Guard", path: str | Path | Location, rows: pd.DataFrame | None) -> Export:
    """`rows` have the gates' columns, and add to those on which the file is checked."""
    file, names = destination(path), list(map(str, guard._names))
    is_array = not hasattr(guard, "feature_names_in_") and not guard.feature_levels_
    probes = probes_of(guard, names)
    levels = {column: each.levels for column, each in enumerate(probes) if each.levels is not None}
    inputs = Inputs(names, levels, (tuple(guard.row_shape_) or (len(names),)) if is_array else None)
    prefixes = ("#" * length for length in count(1))
    builder = Builder(next(each for each in prefixes if not any(name.startswith(each) for name in names)))
    points = inputs.points(builder)
    try:
        strangeness = gates.strangeness(guard, _as_gates_know(guard, inputs, points))
    except NotLowered as reason:
        raise InputError(
            f"This guard cannot be exported: {reason}. Every named type of gate can be, and so can "
            "scikit-learn's IsolationForest, OneClassSVM, SGDOneClassSVM and EllipticEnvelope."
        ) from None
    checks.check_gates(guard, inputs, builder.trial([Output(strangeness, np.float64)]), rows)
    accepted = strangeness <= guard.level
    outputs, why_not = (
        {"accepted": Output(accepted, bool), "score": Output(strangeness * -1, np.float64)},
        None,
    )
    try:
        outputs = _with_model(guard, _checked_answers(guard, inputs, probes, points, rows), accepted, outputs)
    except (NotLowered, EdcapError, AttributeError) as reason:
        # Another version of a library may lack the private attributes that lowering reads.
        why_not = (
            str(reason).rstrip(".")
            if isinstance(reason, NotLowered)
            else f"trying the model failed ({reason})"
        )
    outputs = {unused_text(name, inputs.ports): each for name, each in outputs.items()}
    written = Export(str(file), tuple(inputs.ports), tuple(outputs), why_not)
    model = builder.model(
        outputs, producer_name=_PRODUCER, doc_string=str(written).replace(str(file), "It", 1)
    )
    if model.ByteSize() > _MOST_BYTES:
        raise InputError("The export would be larger than the 2 GB that one ONNX file can hold.")
    file.update(model.SerializeToString())
    if why_not:
        logging.getLogger(__name__).warning("%s", written)
    return written


def _as_gates_know(guard: "Guard", inputs: Inputs, points: Tensor) -> Tensor:
    """A level that only the model knows is unseen to the gates."""
    if inputs.levels == guard.feature_levels_:
        return points
    last = np.full(len(inputs.names), np.inf)
    last[list(guard.feature_levels_)] = [len(known) - 1 for known in guard.feature_levels_.values()]
    return (points > last).choose(UNSEEN, points)


def _checked_answers(
    guard: "Guard", inputs: Inputs, probes: list[Probes], points: Tensor, given: pd.DataFrame | None
) -> Answers:
    found = answers(guard, inputs.names, probes, points)
    tables = [each.transposed for each in (found.scores, found.probabilities) if each is not None]
    outputs = [Output(found.indices, np.int64), *(Output(each, np.float64, ("units",)) for each in tables)]
    model = points.builder.trial(outputs)
    passing = [] if given is None else [given[guard._accepts(read_points(given, guard.feature_levels_))]]
    for rows in [checks.tame_rows(guard, inputs, probes), *passing]:
        if len(rows):
            checks.check_model(guard, inputs, model, rows, found.hides_ties)
    return found


def _with_model(
    guard: "Guard", found: Answers, accepted: Tensor, others: dict[str, Output]
) -> dict[str, Output]:
    labels, classes = _typed(guard._labels().tolist()), len(guard.classes_)
    outputs = {
        "label": Output(accepted.op("Where", found.indices, classes).look_up(labels), labels.dtype),
        **others,
    }
    if found.probabilities is not None:
        shares = accepted.choose(found.probabilities, np.nan).transposed
        outputs["probabilities"] = Output(shares, np.float64, (classes,))
    return outputs


def _typed(labels: list[Any]) -> np.ndarray:
    """Whole numbers, other numbers, or else text."""
    array = np.array(labels)
    if array.dtype.kind in "biuf":
        return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return np.array(list(map(str, labels)), object)
