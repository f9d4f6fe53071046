"""Arrays and a JSON header in one safetensors file that is either whole or noticed to be damaged."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from edcap_dist.classifiers.members.plan import Arrays
from edcap_dist.core.errors import InputError
from edcap_dist.store import locations

_HEADER, _CHECKSUM = "edcap_dist", "sha256"


def write_tensors(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Replaces the file in one step, and only once the new contents are on disk."""
    locations.place(path, encode_tensors(header, arrays))
    locations.flush(path.parent)


def encode_tensors(header: dict[str, Any], arrays: Arrays) -> bytes:
    text = json.dumps(header)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, {_HEADER: text, _CHECKSUM: checksum(text, arrays)})


def decode_tensors(content: bytes) -> tuple[dict[str, Any], Arrays] | None:
    """None if the content is damaged."""
    try:
        arrays = safetensors.numpy.load(content)
        # The library gives the metadata of files only.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        return (json.loads(metadata[_HEADER]), arrays) if _is_whole(metadata, arrays) else None
    except (safetensors.SafetensorError, KeyError, TypeError):
        return None


def read_tensors(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if _HEADER not in metadata:
                raise InputError(f"{path} is a safetensors file that edcap-dist did not write.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not a safetensors file ({error}).") from error
    if not _is_whole(metadata, arrays):
        raise InputError(f"{path} is damaged: its contents do not match its checksum.")
    return json.loads(metadata[_HEADER]), arrays


def is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _HEADER in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _is_whole(metadata: dict[str, str], arrays: Arrays) -> bool:
    return metadata.get(_CHECKSUM) == checksum(metadata[_HEADER], arrays)


def prefixed(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in named.items()}


def by_prefix(named: dict[str, Any]) -> defaultdict[str, dict[str, Any]]:
    """Undoes `prefixed`."""
    groups: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in named.items():
        prefix, _, rest = name.partition("/")
        groups[prefix][rest] = value
    return groups
