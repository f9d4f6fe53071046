"""A store's manifest: the attributes that say what it was made of, with their checksum.

A scan keeps them in its Zarr group's metadata, and estimates in their one file.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import NEWEST_FORMAT, Grid, grid_difference
from edcap_dist.core.options import Count
from edcap_dist.engines.base import MOST_CLASSES
from edcap_dist.store.findings import require
from edcap_dist.store.locations.location import TRANSIENT, Location

METADATA, ESTIMATES = "zarr.json", "estimate.json"
FORMAT = "edcap-dist"
Attributes = dict[str, Any]
_CHECKSUM, _CHECKED = "checksum", "checksum_of"
# What reading a malformed record can raise.
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError)


class _Store(Struct):
    grid: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    data_fingerprint: str | None


class _Model(Struct):
    classes: Annotated[list[Any], Meta(max_length=MOST_CLASSES)]
    reject_label: Any
    model_fingerprint: str


# It lies directly in the store.
_Subgroup = Annotated[str, Meta(pattern=r"\A[^./\\\0][^/\\\0]*\Z")]


class _Scan(_Model):
    id: str
    name: str
    in_comparison: bool
    chunk: list[Count]
    has_labels: bool
    follows_splits: bool = False
    others: dict[str, _Subgroup] = {}  # models that have joined this one
    coding: Annotated[list[str | bool | int | float | None], Meta(max_length=2 * MOST_CLASSES)] | None = None


class _Comparison(Struct):
    models: Annotated[dict[str, _Subgroup], Meta(min_length=1)]


class _Estimates(Struct):
    several: bool
    estimates: Annotated[dict[str, _Model], Meta(min_length=1)]


def attributes_of(**fields: Any) -> Attributes:
    """The fields as they will read back from JSON."""
    return json.loads(json.dumps({"format": FORMAT, **fields}, default=str))


def sealed(fields: Attributes) -> Attributes:
    """The fields with a checksum. It names those that it covers, so users can add attributes of their own."""
    # Another program may write them back with the keys in any order.
    text = json.dumps(json.loads(json.dumps(fields)), sort_keys=True)
    return fields | {_CHECKED: list(fields), _CHECKSUM: zlib.crc32(text.encode())}


def unsealed(stored: Attributes) -> Attributes:
    """Raises an error that `reading` catches if they are not as `sealed` left them."""
    fields = {name: stored[name] for name in stored[_CHECKED]}
    if sealed(fields)[_CHECKSUM] != stored[_CHECKSUM]:
        raise ValueError("the checksum does not match")
    return fields


def as_json(fields: Attributes) -> bytes:
    """The content of a file of these fields, sealed."""
    return json.dumps(sealed(fields)).encode()


def from_json(content: bytes | None) -> Attributes:
    return unsealed(json.loads(content or b""))


@contextmanager
def reading(damaged: InputError) -> Iterator[None]:
    """Raises this error in place of whatever a malformed record causes."""
    try:
        yield
    except _MALFORMED:
        raise damaged from None


def reading_estimates(folder: Location) -> AbstractContextManager[None]:
    return reading(
        InputError(f"{folder / ESTIMATES} is damaged or was edited. Delete it and estimate again.")
    )


def read_attributes(folder: Location) -> Attributes | None:
    """Those of a scan or of several; None where there is nothing yet. Anything else is an error."""
    if _is_vacant(folder):
        return None
    try:
        attributes = json.loads((folder / METADATA).read() or b"")["attributes"]
        version = attributes["format_version"] if attributes["format"] == FORMAT else None
    except _MALFORMED:
        version = None
    if not isinstance(version, int):
        if (folder / ESTIMATES).exists():
            raise InputError(f"{folder} holds an estimate, not an exact scan. Choose another path.")
        raise InputError(f"{folder} exists and is not an edcap-dist store. Choose another path.")
    _refuse_newer(folder, version)
    damaged = InputError(
        f"{folder / METADATA} is damaged or was edited, so it is not known what the store is a scan of."
        " Restore that file, or choose another path."
    )
    with reading(damaged):
        return _validated(unsealed(attributes))


def read_estimates(folder: Location) -> Attributes | None:
    """The contents of a file of estimates; None where there is nothing yet. Anything else is an error."""
    if _is_vacant(folder):
        return None
    if not (folder / ESTIMATES).exists():
        read_attributes(folder)
        raise InputError(
            f"{folder} holds an exact scan, which an estimate never replaces. Choose another path."
        )
    content = (folder / ESTIMATES).read()
    with reading_estimates(folder):
        stored = from_json(content)
    _refuse_newer(folder, stored.get("format_version"))
    with reading_estimates(folder):
        return _validated(stored)


def read_any(folder: Location) -> Attributes | None:
    """Those of estimates or of a scan, whichever the folder holds."""
    return read_estimates(folder) if (folder / ESTIMATES).exists() else read_attributes(folder)


def matching_attributes(folder: Location, wanted: Attributes) -> Attributes | None:
    """The attributes of the store here, which must be the wanted one; None if there is none yet."""
    stored = read_attributes(folder)
    if stored is not None:
        require_same(folder, stored, wanted)
    return stored


def require_same(folder: Location, stored: Attributes, wanted: Attributes) -> None:
    """Refuses a store that differs in anything but the model, which `ModelIdentity` compares."""
    if ("models" in stored) != ("models" in wanted):
        held = "several models" if "models" in stored else "a single model"
        raise InputError(f"{folder} holds the scan of {held}. Choose another path.")
    differences = []
    if stored["data_fingerprint"] != wanted["data_fingerprint"]:
        differences.append("other data")
    if stored["grid"] != wanted["grid"]:
        differences.append(
            f"another grid ({grid_difference(*map(Grid.from_records, (stored['grid'], wanted['grid'])))})"
        )
    for key, words in (("classes", "other classes"), ("reject_label", "another reject label")):
        if stored.get(key) != wanted.get(key):
            differences.append(f"{words} ({stored.get(key)!r} there, {wanted.get(key)!r} here)")
    if differences:
        raise refusal(folder, " and ".join(differences))


def refusal(folder: Location, difference: str) -> InputError:
    return InputError(
        f"{folder} was made with {difference}. It is untouched; choose another path, or delete it."
    )


def subgroups(attributes: Attributes) -> dict[str, str]:
    """The folder of each model's scan within the store. That of a model in the root itself is empty."""
    return (
        attributes["models"]
        if "models" in attributes
        else {attributes["name"]: ""} | attributes.get("others", {})
    )


def amend(folder: Location, attributes: Attributes) -> None:
    """Replaces our attributes, and keeps the rest of the group's metadata."""
    group = json.loads((folder / METADATA).read() or b"")
    group["attributes"] |= sealed(attributes)
    (folder / METADATA).write(json.dumps(group, indent=2).encode())


def leased_folder(path: Location, attributes: Attributes | None) -> Location:
    """The lease of a comparison covers its subgroups, also where one is opened by its own path."""
    with suppress(InputError):
        if attributes and attributes.get("in_comparison") and (parent := read_attributes(path.parent)):
            return path.parent if path.name in subgroups(parent).values() else path
    return path


def _is_vacant(folder: Location) -> bool:
    # Listed first: a scan that is starting writes the metadata before all else.
    return all(name.startswith(TRANSIENT) for name in folder.names()) and not folder.exists()


def _refuse_newer(folder: Location, version: object) -> None:
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise InputError(f"{folder} has format version {version}, which needs a newer edcap-dist.")


def _validated(attributes: Attributes) -> Attributes:
    """A checksum catches damage. This catches what another program wrote wrongly."""
    grid = Grid.from_records(msgspec.convert(attributes, _Store).grid)
    if "estimates" in attributes or "models" in attributes:
        msgspec.convert(attributes, _Estimates if "estimates" in attributes else _Comparison)
    else:
        scan = msgspec.convert(attributes, _Scan)
        require(len(scan.chunk) == len(grid.axes))
        require("coding" not in attributes or {*scan.classes, None} <= set(scan.coding or ()))
    return attributes
