"""The format of edcap-dist's model files: a fitted classifier as a JSON header and named arrays."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.gated import GatedClassifier
from edcap_dist.classifiers.gates.coordinates import LogTransform, Whitening
from edcap_dist.classifiers.gates.detectors import Detector
from edcap_dist.classifiers.gates.fitted import Body, Gate, Gates
from edcap_dist.classifiers.gates.predictors import Predictors
from edcap_dist.classifiers.gates.referee import Referee
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.classifiers.gates.tables import ColumnTables
from edcap_dist.classifiers.guard import Guard
from edcap_dist.classifiers.kinds import KINDS
from edcap_dist.classifiers.members.plan import (
    ActivationName,
    Architecture,
    Arrays,
    FittedMember,
    NetworkName,
)
from edcap_dist.classifiers.members.tensor_file import by_prefix, decode_tensors, encode_tensors, prefixed
from edcap_dist.classifiers.neural import MemberClassifier
from edcap_dist.classifiers.parameters import Count, Label, Positive, Share, Widths, plain
from edcap_dist.core.errors import InputError
from edcap_dist.files import embedded

# A file has the lowest version that can hold it, so that earlier releases read what they can.
VERSION, _FIRST_VERSION = 3, 2
_KINDS: dict[str, type[Classifier]] = KINDS | {Guard.kind: Guard}
_OURS, _DETECTORS = ".safetensors", "detectors_"
_WIDEST_LABEL = 2**16
_MALFORMED = (ArithmeticError, AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError)


class _MemberEntry(msgspec.Struct, forbid_unknown_fields=True):
    kind: NetworkName | None  # None stands for the user's own network.
    input_shape: Widths
    outputs: Count
    hidden: Widths
    activation: ActivationName
    dropout: float
    epoch: int
    loss: float


class _GateEntry(msgspec.Struct, forbid_unknown_fields=True):
    spread: Positive
    framed: bool
    autoencoder: _MemberEntry | None = None
    detector: tuple[bool, float, float, float] | None = None  # its fields after the model


class _TableGateEntry(msgspec.Struct, forbid_unknown_fields=True):
    spread: Positive
    broken_share: Share


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    kind: str
    parameters: dict[str, Any]
    # For each parameter that is a model or a module, and for the gates' detectors, the ending of its format.
    embedded: dict[str, str]
    classes: Annotated[list[Label | bool], msgspec.Meta(min_length=1)]
    classes_dtype: str
    reject_label: Label | None
    feature_names: list[str] | None
    feature_levels: dict[int, list[Label | bool]]
    input_shape: Widths
    members: list[_MemberEntry] = []
    gates: list[_GateEntry] = []
    # How a Guard calls its model: the shape of a row that is not flat, and the label of each score.
    row_shape: Widths = ()
    outputs: list[Label | bool] = []
    # What gates see for a missing value, by column.
    fills: dict[int, float] = {}
    takes_frame: bool = False
    has_referee: bool = False
    table_gate: _TableGateEntry | None = None


def encode(model: Classifier) -> tuple[dict[str, Any], Arrays]:
    if type(model) not in _KINDS.values():
        raise InputError(
            f"A model file cannot hold the subclass {type(model).__name__}; it would load as its base."
        )
    try:
        check_is_fitted(model)
    except NotFittedError as error:
        raise InputError(
            f"This {type(model).__name__} is not fitted, so there is nothing to save."
        ) from error
    model.check_parameters()
    parameters = {name: plain(value) for name, value in model.get_params(deep=False).items()}
    if not isinstance(parameters["random_state"], int):
        parameters["random_state"] = None
    header, arrays, inside = _fitted_parts(model)
    inside = {name: value for name, value in parameters.items() if _is_object(value)} | inside
    packed = {name: _pack(value) for name, value in inside.items()}
    arrays |= {f"embedded/{name}": np.frombuffer(content, np.uint8) for name, (_, content) in packed.items()}
    header |= {
        "version": VERSION
        if header.keys() & {"table_gate", "fills", "takes_frame", "has_referee"}
        else _FIRST_VERSION,
        "kind": model.kind,
        "parameters": {name: value for name, value in parameters.items() if name not in inside},
        "embedded": {name: suffix for name, (suffix, _) in packed.items()},
        "classes": plain(model.classes_.tolist()),
        "classes_dtype": model.classes_.dtype.str,
        "reject_label": getattr(model, "reject_label_", None),
        "feature_names": plain(getattr(model, "feature_names_in_", None)),
        "feature_levels": model.feature_levels_,
        "input_shape": model.input_shape_,
    }
    try:
        msgspec.convert(header, _Header)
    except msgspec.ValidationError as error:
        raise InputError(
            f"A model file holds labels and levels that are text or numbers. {error}."
        ) from error
    return header, arrays | {"shift_": model.shift_, "scale_": model.scale_}


def decode(fields: dict[str, Any], arrays: Arrays, path: Path, trust: bool) -> Classifier:
    try:
        if not _FIRST_VERSION <= fields["version"] <= VERSION:
            advice = "Upgrade" if fields["version"] > VERSION else "Train the model again"
            raise InputError(
                f"it has format {fields['version']}, and this edcap-dist reads {_FIRST_VERSION} to {VERSION}. {advice}"
            )
        model = _assemble(msgspec.convert(fields, _Header, str_keys=True), arrays, path, trust)
        # The checksum catches damage. This catches a wrongly written file, before a kernel follows it.
        model.check_fitted_parts()
    except _MALFORMED as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{reason}." if str(path) in reason else f"Cannot load {path}: {reason}.") from error
    return model


def _fitted_parts(model: Classifier) -> tuple[dict[str, Any], Arrays, dict[str, Any]]:
    """Fields of the header, arrays, and the models to embed."""
    if isinstance(model, MemberClassifier):
        entries, arrays = _encode_members(model.members_)
        arrays |= {name: getattr(model, name) for name in model.fitted_arrays}
        network = model.members_[0].network
        return {"members": entries}, arrays, {} if network.is_built_in else {"network": network.kind}
    assert isinstance(model, GatedClassifier)
    header: dict[str, Any] = {}
    inside: dict[str, Any] = {}
    if isinstance(model.gates_, TableGate):
        header["table_gate"], arrays = _encode_table_gate(model.gates_)
    else:
        header["gates"], arrays, detectors = _encode_gates(model.gates_)
        inside |= {_DETECTORS: detectors} if detectors else {}
    header |= {"fills": model.fills_} if model.fills_ else {}
    if referee := getattr(model, "referee_", None):
        header["has_referee"] = True
        arrays |= prefixed("referee", vars(referee))
    if isinstance(model, Guard):
        header |= {"row_shape": model.row_shape_, "outputs": plain(model.outputs)}
        header |= {"takes_frame": True} if model.takes_frame_ else {}
        inside["estimator"] = model.estimator_
    return header, arrays, inside


def _assemble(header: _Header, arrays: Arrays, path: Path, trust: bool) -> Classifier:
    if header.kind not in _KINDS:
        raise InputError(f"this edcap-dist knows no classifier of the kind {header.kind!r}")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("it holds numbers that are not finite")
    features = len(arrays["shift_"])
    names, levels = header.feature_names, header.feature_levels
    if len(names or range(features)) != features or not {*levels, *header.fills} <= set(range(features)):
        raise InputError("its names and levels do not fit its features")
    # The width of a type of text is the header's word alone, and sets the memory that labels take.
    if np.dtype(header.classes_dtype).itemsize > _WIDEST_LABEL:
        raise InputError(f"its labels cannot have the type {header.classes_dtype}")
    contents = by_prefix(arrays)["embedded"]
    inside = {
        name: _unpack(suffix, contents[name].tobytes(), path, trust)
        for name, suffix in header.embedded.items()
    }
    detectors = inside.pop(_DETECTORS, [])
    parameters = {name: _tuples(value) for name, value in header.parameters.items()}
    model = _KINDS[header.kind](**parameters | inside)
    fitted: dict[str, Any] = {
        "shift_": arrays["shift_"],
        "scale_": arrays["scale_"],
        "classes_": np.array(header.classes, header.classes_dtype),
        "reject_label_": header.reject_label,
        "feature_names_in_": np.array(names, object) if names else None,
        "feature_levels_": levels,
        "input_shape_": header.input_shape,
        "n_features_in_": features,
        "fills_": header.fills or None,
        "referee_": Referee(**by_prefix(arrays)["referee"]) if header.has_referee else None,
    }
    if isinstance(model, MemberClassifier):
        fitted["members_"] = _decode_members(header.members, arrays, inside.get("network"))
        fitted |= {name: arrays[name] for name in model.fitted_arrays}
    elif header.table_gate is not None and isinstance(model, Guard):
        fitted["gates_"] = _decode_table_gate(header.table_gate, arrays)
    else:
        fitted["gates_"] = _decode_gates(header.gates, arrays, detectors)
    model.__dict__.update({name: value for name, value in fitted.items() if value is not None})
    if isinstance(model, Guard):
        model.__dict__.update({"takes_frame_": True} if header.takes_frame else {})
        model.connect(model.estimator, header.row_shape, header.outputs)
    return model


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | int | float | list | None)


def _pack(model: Any) -> tuple[str, bytes]:
    return (_OURS, encode_tensors(*encode(model))) if type(model) in _KINDS.values() else embedded.pack(model)


def _unpack(suffix: str, content: bytes, path: Path, trust: bool) -> Any:
    if suffix != _OURS:
        return embedded.unpack(suffix, content, path, trust)
    if (decoded := decode_tensors(content)) is None:
        raise InputError("the model inside it is damaged")
    return decode(*decoded, path, trust)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _encode_members(members: list[FittedMember]) -> tuple[list[dict[str, Any]], Arrays]:
    arrays: Arrays = {}
    for index, member in enumerate(members):
        arrays |= prefixed(f"member{index}", member.weights)
    return [_entry(member) for member in members], arrays


def _decode_members(entries: list[_MemberEntry], arrays: Arrays, own_network: Any) -> list[FittedMember]:
    groups = by_prefix(arrays)
    return [_member(entry, groups[f"member{index}"], own_network) for index, entry in enumerate(entries)]


def _encode_gates(gates: Gates) -> tuple[list[dict[str, Any]], Arrays, list[Any]]:
    """The gates' entries in the header, their arrays, and their detectors' scikit-learn models in order."""
    entries, detectors = [], []
    arrays = prefixed("bend", vars(gates.bend)) | {"held_out": gates.held_out}
    for index, gate in enumerate(gates.each):
        entry: dict[str, Any] = {"spread": gate.spread, "framed": gate.frame is not None}
        if gate.frame is not None:
            arrays |= prefixed(f"frame{index}", vars(gate.frame))
        if isinstance(gate.body, FittedMember):
            entry["autoencoder"] = _entry(gate.body)
            arrays |= prefixed(f"member{index}", gate.body.weights)
        elif isinstance(gate.body, Detector):
            entry["detector"] = gate.body.lowers, gate.body.slope, gate.body.offset, gate.body.reach
            detectors.append(gate.body.model)
        entries.append(entry)
    return entries, arrays, detectors


def _decode_gates(entries: list[_GateEntry], arrays: Arrays, detectors: list[Any]) -> Gates:
    groups, models, each = by_prefix(arrays), list(detectors), []
    for index, entry in enumerate(entries):
        body: Body = None
        if entry.autoencoder is not None:
            body = _member(entry.autoencoder, groups[f"member{index}"], None)
        elif entry.detector is not None:
            body = Detector(models.pop(0), *entry.detector)
        whitening = Whitening(**_flat(groups[f"frame{index}"])) if entry.framed else None
        each.append(Gate(whitening, body, entry.spread))
    log_transform = LogTransform(**_flat(groups["bend"]))
    return Gates(log_transform, tuple(each), **_flat({"held_out": arrays["held_out"]}))


def _encode_table_gate(gate: TableGate) -> tuple[dict[str, float], Arrays]:
    arrays: Arrays = {}
    parts: dict[str, Any] = {"table": gate, "tables": gate.tables, "predictors": gate.predictors}
    for prefix, part in parts.items():
        values = {each.name: getattr(part, each.name) for each in dataclasses.fields(part)}
        arrays |= prefixed(prefix, {name: x for name, x in values.items() if isinstance(x, np.ndarray)})
    return {"spread": gate.spread, "broken_share": gate.broken_share}, arrays


def _decode_table_gate(entry: _TableGateEntry, arrays: Arrays) -> TableGate:
    groups = by_prefix(arrays)
    parts = ColumnTables(**groups["tables"]), Predictors(**groups["predictors"])
    return TableGate(*parts, **groups["table"] | msgspec.structs.asdict(entry))


def _flat(arrays: Arrays) -> Arrays:
    """The arrays, checked to have no spare axis, which numpy would broadcast and a kernel cannot."""
    if any(array.ndim != 1 + (name == "axes") for name, array in arrays.items()):
        raise InputError("its gates do not fit its features")
    return arrays


def _entry(member: FittedMember) -> dict[str, Any]:
    kind = member.network.kind if member.network.is_built_in else None
    return vars(member.network) | {"kind": kind, "epoch": member.epoch, "loss": member.loss}


def _member(entry: _MemberEntry, weights: Arrays, own_network: Any) -> FittedMember:
    kind = entry.kind or own_network
    network = Architecture(
        kind, entry.input_shape, entry.outputs, entry.hidden, entry.activation, entry.dropout
    )
    if network.is_dense and {name: array.shape for name, array in weights.items()} != network.weight_shapes:
        raise InputError("its weights do not have the shapes of its layers")
    return FittedMember(network, weights, entry.epoch, entry.loss)
