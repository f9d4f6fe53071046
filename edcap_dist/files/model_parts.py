"""The fitted parts of a classifier, networks and gates, as entries of a header and named arrays."""

from typing import Any

import msgspec

from edcap_dist.classifiers.gates.coordinates import LogTransform, Whitening
from edcap_dist.classifiers.gates.detectors import Detector
from edcap_dist.classifiers.gates.fitted import Body, Gate, Gates
from edcap_dist.classifiers.members.plan import (
    ActivationName,
    Architecture,
    Arrays,
    FittedMember,
    NetworkName,
)
from edcap_dist.classifiers.members.tensor_file import by_prefix, prefixed
from edcap_dist.classifiers.parameters import Count, Positive, Widths
from edcap_dist.core.errors import InputError


class MemberEntry(msgspec.Struct, forbid_unknown_fields=True):
    kind: NetworkName | None  # None stands for the user's own network.
    input_shape: Widths
    outputs: Count
    hidden: Widths
    activation: ActivationName
    dropout: float
    epoch: int
    loss: float


class GateEntry(msgspec.Struct, forbid_unknown_fields=True):
    spread: Positive
    framed: bool
    autoencoder: MemberEntry | None = None
    detector: tuple[bool, float, float, float] | None = None  # its fields after the model


def encode_members(members: list[FittedMember]) -> tuple[list[dict[str, Any]], Arrays]:
    arrays: Arrays = {}
    for index, member in enumerate(members):
        arrays |= prefixed(f"member{index}", member.weights)
    return [_entry(member) for member in members], arrays


def decode_members(entries: list[MemberEntry], arrays: Arrays, own_network: Any) -> list[FittedMember]:
    groups = by_prefix(arrays)
    return [_member(entry, groups[f"member{index}"], own_network) for index, entry in enumerate(entries)]


def encode_gates(gates: Gates) -> tuple[list[dict[str, Any]], Arrays, list[Any]]:
    """Also gives the detectors' scikit-learn models, in order."""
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


def decode_gates(entries: list[GateEntry], arrays: Arrays, detectors: list[Any]) -> Gates:
    groups, models, each = by_prefix(arrays), list(detectors), []
    for index, entry in enumerate(entries):
        body: Body = None
        if entry.autoencoder is not None:
            body = _member(entry.autoencoder, groups[f"member{index}"], None)
        elif entry.detector is not None:
            body = Detector(models.pop(0), *entry.detector)
        each.append(
            Gate(Whitening(**_flat(groups[f"frame{index}"])) if entry.framed else None, body, entry.spread)
        )
    return Gates(
        LogTransform(**_flat(groups["bend"])), tuple(each), **_flat({"held_out": arrays["held_out"]})
    )


def _flat(arrays: Arrays) -> Arrays:
    """numpy would broadcast an array with a spare axis, which a kernel cannot."""
    if any(array.ndim != 1 + (name == "axes") for name, array in arrays.items()):
        raise InputError("its gates do not fit its features")
    return arrays


def _entry(member: FittedMember) -> dict[str, Any]:
    kind = member.network.kind if member.network.is_built_in else None
    return vars(member.network) | {"kind": kind, "epoch": member.epoch, "loss": member.loss}


def _member(entry: MemberEntry, weights: Arrays, own_network: Any) -> FittedMember:
    kind = entry.kind or own_network
    network = Architecture(
        kind, entry.input_shape, entry.outputs, entry.hidden, entry.activation, entry.dropout
    )
    if network.is_dense and {name: array.shape for name, array in weights.items()} != network.weight_shapes:
        raise InputError("its weights do not have the shapes of its layers")
    return FittedMember(network, weights, entry.epoch, entry.loss)
