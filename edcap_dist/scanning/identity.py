"""Whose store is this? Reads a folder's attributes, and refuses one made for anything else."""

import json
from pathlib import Path
from typing import Any

from edcap_dist import durable
from edcap_dist.errors import InputError
from edcap_dist.grid import Axis, Grid
from edcap_dist.scanning.store import METADATA

FORMAT, FORMAT_VERSION = "edcap-dist", 1
Attributes = dict[str, Any]


def attributes_of(**fields: Any) -> Attributes:
    """The fields as they will read back from JSON."""
    return json.loads(json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **fields}, default=str))


def read_attributes(folder: Path) -> Attributes | None:
    """None where there is nothing yet. Anything that is not ours is an error."""
    if not folder.exists():
        return None
    try:
        # A process killed during the very first write leaves only this.
        if all(path.match(durable.PARTIAL) for path in folder.iterdir()):
            return None
        attributes = json.loads((folder / METADATA).read_bytes())["attributes"]
        version = attributes["format_version"] if attributes["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        version = None
    if not isinstance(version, int):
        raise InputError(f"{folder} exists and is not an edcap-dist store. Choose another path.")
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which needs a newer edcap-dist.")
    return attributes


def require_same(folder: Path, stored: Attributes, wanted: Attributes) -> None:
    if ("models" in stored) != ("models" in wanted):
        held = "several models" if "models" in stored else "a single model"
        raise InputError(f"{folder} holds the scan of {held}. Choose another path.")
    differences = []
    if stored["data_fingerprint"] != wanted["data_fingerprint"]:
        differences.append("other data")
    same_grid = stored["grid"] == wanted["grid"]
    if not same_grid:
        differences.append(
            f"another grid ({_grid_difference(*map(Grid.from_records, (stored['grid'], wanted['grid'])))})"
        )
    for key, words in (("classes", "other classes"), ("reject_label", "another reject label")):
        if stored.get(key) != wanted.get(key):
            differences.append(f"{words} ({stored.get(key)!r} there, {wanted.get(key)!r} here)")
    # A black box's fingerprint comes from cells of the grid, so on another grid it says nothing.
    if same_grid and stored.get("model_fingerprint") != wanted.get("model_fingerprint"):
        differences.append("another model, or one run by another engine")
    if differences:
        raise refusal(folder, " and ".join(differences))


def refusal(folder: Path, difference: str) -> InputError:
    return InputError(
        f"{folder} was made with {difference}. It is untouched; choose another path, or delete it."
    )


def _grid_difference(stored: Grid, wanted: Grid) -> str:
    if stored.shape != wanted.shape:
        return f"{stored.describe()} there, {wanted.describe()} here"
    pairs = zip(stored.axes, wanted.axes, strict=True)
    return next((f"{_describe(a)} there, {_describe(b)} here" for a, b in pairs if a != b), "other levels")


def _describe(axis: Axis) -> str:
    return (
        f"{axis.name} from {axis.low} to {axis.high}"
        if axis.levels is None
        else f"{axis.name} at {axis.levels[:12]}"
    )
