"""A fitted classifier as a JSON header and arrays."""

import pickle
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
import msgspec
import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from edcap_dist.classifiers.base import MemberClassifier
from edcap_dist.classifiers.kinds import KINDS
from edcap_dist.classifiers.parameters import Count, Label, Widths, plain
from edcap_dist.errors import InputError
from edcap_dist.members.plan import ActivationName, Arrays, FittedMember, Network, NetworkName
from edcap_dist.members.tensor_file import prefixed, under

VERSION = 1
_PICKLED_NETWORK = "pickled_network"


class _Member(msgspec.Struct, forbid_unknown_fields=True):
    kind: NetworkName | None  # None stands for the pickled network.
    input_shape: Widths
    outputs: Count
    hidden: Widths
    activation: ActivationName
    dropout: float
    epoch: int
    loss: float


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    kind: str
    parameters: dict[str, Any]
    classes: Annotated[list[Label | bool], msgspec.Meta(min_length=1)]
    classes_dtype: str
    reject_label: Label | None
    feature_names: list[str] | None
    feature_levels: dict[int, list[Label | bool]]
    input_shape: Widths
    members: Annotated[list[_Member], msgspec.Meta(min_length=1)]


def holds_code(arrays: Arrays) -> bool:
    return _PICKLED_NETWORK in arrays


def encode(model: MemberClassifier) -> tuple[dict[str, Any], Arrays]:
    if type(model) not in KINDS.values():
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
    arrays = {name: getattr(model, name) for name in model.fitted_arrays}
    members = []
    for index, member in enumerate(model.members_):
        arrays |= prefixed(f"member{index}", member.weights)
        kind = member.network.kind if member.network.is_built_in else None
        members.append(vars(member.network) | {"kind": kind, "epoch": member.epoch, "loss": member.loss})
    if not (network := model.members_[0].network).is_built_in:
        arrays[_PICKLED_NETWORK] = np.frombuffer(cloudpickle.dumps(network.kind), np.uint8)
    parameters = {
        name: plain(value) for name, value in model.get_params(deep=False).items() if not callable(value)
    }
    if not isinstance(parameters["random_state"], int):
        parameters["random_state"] = None
    header = {
        "version": VERSION,
        "kind": model.kind,
        "parameters": parameters,
        "classes": plain(model.classes_.tolist()),
        "classes_dtype": model.classes_.dtype.str,
        "reject_label": getattr(model, "reject_label_", None),
        "feature_names": plain(getattr(model, "feature_names_in_", None)),
        "feature_levels": model.feature_levels_,
        "input_shape": model.input_shape_,
        "members": members,
    }
    try:
        msgspec.convert(header, _Header)
    except msgspec.ValidationError as error:
        raise InputError(
            f"A model file holds labels and levels that are text or numbers. {error}."
        ) from error
    return header, arrays


def decode(fields: dict[str, Any], arrays: Arrays, path: Path) -> MemberClassifier:
    try:
        if fields["version"] > VERSION:
            raise InputError(
                f"it has format {fields['version']}, and this edcap-dist reads up to {VERSION}. Upgrade"
            )
        model = _assemble(msgspec.convert(fields, _Header, str_keys=True), arrays)
        _check_parts_fit(model)
    except (
        ArithmeticError,
        AttributeError,
        ImportError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"Cannot load {path}: {reason}.") from error
    return model


def _assemble(header: _Header, arrays: Arrays) -> MemberClassifier:
    if header.kind not in KINDS:
        raise InputError(f"this edcap-dist knows no classifier of the kind {header.kind!r}")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("it holds numbers that are not finite")
    model = KINDS[header.kind](**{name: _tuples(value) for name, value in header.parameters.items()})
    own_network = pickle.loads(arrays[_PICKLED_NETWORK].tobytes()) if holds_code(arrays) else None
    if own_network is not None:
        model.set_params(network=own_network)
    model.members_ = []
    for index, each in enumerate(header.members):
        network = Network(
            each.kind or own_network,
            each.input_shape,
            each.outputs,
            each.hidden,
            each.activation,
            each.dropout,
        )
        model.members_.append(FittedMember(network, under(f"member{index}", arrays), each.epoch, each.loss))
    fitted = {name: arrays[name] for name in model.fitted_arrays} | {
        "classes_": np.array(header.classes, header.classes_dtype),
        "reject_label_": header.reject_label,
        "feature_names_in_": header.feature_names and np.array(header.feature_names, object),
        "feature_levels_": header.feature_levels,
        "input_shape_": header.input_shape,
        "n_features_in_": len(arrays["shift_"]),
    }
    model.__dict__.update({name: value for name, value in fitted.items() if value is not None})
    return model


def _check_parts_fit(model: MemberClassifier) -> None:
    """The checksum catches damage. This catches a wrongly written file, before a kernel follows it."""
    for member in model.members_:
        shapes = {name: array.shape for name, array in member.weights.items()}
        if member.network.is_dense and shapes != member.network.weight_shapes:
            raise InputError("its weights do not have the shapes of its layers")
    model.check_fitted_parts()


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
