"""Whose store is this? Reads a folder's attributes, and refuses one made for anything else."""

import json
import zlib
from contextlib import suppress
from typing import Any

from edcap_dist.core.errors import InputError
from edcap_dist.core.grid import Grid, grid_difference
from edcap_dist.store import schema
from edcap_dist.store.locations.location import TRANSIENT, Location

METADATA = "zarr.json"
FORMAT, FORMAT_VERSION = "edcap-dist", 1
Attributes = dict[str, Any]
_CHECKSUM, _CHECKED = "checksum", "checksum_of"


def attributes_of(**fields: Any) -> Attributes:
    """The fields as they will read back from JSON."""
    return json.loads(json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **fields}, default=str))


def sealed(fields: Attributes) -> Attributes:
    """The fields with a checksum. It names those that it covers, so users can add attributes of their own."""
    # Another program may write them back with the keys in any order.
    text = json.dumps(json.loads(json.dumps(fields)), sort_keys=True)
    return fields | {_CHECKED: list(fields), _CHECKSUM: zlib.crc32(text.encode())}


def unsealed(stored: Attributes) -> Attributes:
    """Raises one of `schema.FAULTS` if they are not as `sealed` left them."""
    fields = {name: stored[name] for name in stored[_CHECKED]}
    if sealed(fields)[_CHECKSUM] != stored[_CHECKSUM]:
        raise ValueError("the checksum does not match")
    return fields


def is_vacant(folder: Location) -> bool:
    # Listed first: a scan that is starting writes the metadata before all else.
    return all(name.startswith(TRANSIENT) for name in folder.names()) and not folder.exists()


def read_attributes(folder: Location) -> Attributes | None:
    """None where there is nothing yet. Anything that is not ours is an error."""
    if is_vacant(folder):
        return None
    try:
        attributes = json.loads((folder / METADATA).read() or b"")["attributes"]
        version = attributes["format_version"] if attributes["format"] == FORMAT else None
    except schema.FAULTS:
        version = None
    if not isinstance(version, int):
        if (folder / "estimate.json").exists():
            raise InputError(f"{folder} holds an estimate, not an exact scan. Choose another path.")
        raise InputError(f"{folder} exists and is not an edcap-dist store. Choose another path.")
    refuse_newer(folder, version)
    try:
        fields = unsealed(attributes)
        schema.check_attributes(fields)
    except schema.FAULTS:
        raise InputError(
            f"{folder / METADATA} is damaged or was edited, so it is not known what the store is a scan of."
            " Restore that file, or choose another path."
        ) from None
    return fields


def refuse_newer(folder: Location, version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which needs a newer edcap-dist.")


def checked(folder: Location, wanted: Attributes) -> Attributes | None:
    """The attributes of the store here, which must be the wanted one; None if there is none yet."""
    stored = read_attributes(folder)
    if stored is not None:
        require_same(folder, stored, wanted)
    return stored


def require_same(folder: Location, stored: Attributes, wanted: Attributes) -> None:
    """In all but the model, which authorship.py compares."""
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


def leased_folder(path: Location, attributes: Attributes | None) -> Location:
    """The lease of a comparison covers its subgroups, also where one is opened by its own path."""
    with suppress(InputError):
        if attributes and attributes.get("in_comparison") and (parent := read_attributes(path.parent)):
            return path.parent if path.name in parent.get("models", {}).values() else path
    return path
