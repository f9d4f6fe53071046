"""The Zarr side of a store: the metadata of its groups and labels, and the coordinates.

Zarr is imported only to make them, so a report does not wait for it.
"""

import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from edcap_dist.core.axis import Axis
from edcap_dist.core.grid import Grid
from edcap_dist.core.values import unused_text
from edcap_dist.engines.base import label_type
from edcap_dist.store.coding import coding_of, label_attributes
from edcap_dist.store.labels import LABELS, RECORDS, ZSTD_LEVEL
from edcap_dist.store.manifest import METADATA

AUDIT = "audit"
_RESERVED = (LABELS, RECORDS, METADATA, AUDIT)
_LONGEST_NAME = 60
_MISSING = "(missing)"


def group_metadata(attributes: Mapping[str, Any]) -> bytes:
    import zarr

    files: dict[str, Any] = {}
    zarr.create_group(files, attributes=dict(attributes), zarr_format=3)
    return files[METADATA].to_bytes()


def scan_files(attributes: Mapping[str, Any], grid: Grid) -> dict[str, bytes]:
    """The group, with the coordinates, subgroups for records and, if it has any, the array of labels."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    files: dict[str, Any] = {}
    group = zarr.create_group(files, attributes=dict(attributes), zarr_format=3)
    names, coding = safe_names(grid.names), coding_of(attributes)
    layout: dict[str, Any] = {
        "chunk_key_encoding": {"name": "default", "separator": "."},
        "compressors": [ZstdCodec(level=ZSTD_LEVEL), Crc32cCodec()],
    }
    for name, axis in zip(names, grid.axes, strict=True):
        values, kind = _coordinates(axis)
        array = group.create_array(
            name,
            shape=values.shape,
            chunks=values.shape,
            dtype=kind,
            dimension_names=[name],
            attributes={"long_name": axis.name} | ({"edges": list(axis.edges)} if axis.edges else {}),
            config={"write_empty_chunks": True},
            **layout,
        )
        array[:] = values
    if attributes["has_labels"]:
        group.create_array(
            LABELS,
            shape=grid.shape,
            chunks=tuple(attributes["chunk"]),
            dtype=label_type(len(coding) - 1),
            fill_value=np.iinfo(label_type(len(coding) - 1)).max,
            dimension_names=names,
            attributes=label_attributes(coding),
            **layout,
        )
    group.create_group(RECORDS)
    group.create_group(AUDIT)
    with warnings.catch_warnings():
        # Consolidated metadata is not in the v3 specification yet, but xarray warns without it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store, zarr_format=3)
    return {name: content.to_bytes() for name, content in files.items()}


def safe_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Distinct folder names that stay inside the store, whatever the user's names are."""
    used, safe = {name.casefold() for name in (*_RESERVED, *taken)}, []
    for name in names:
        stem = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[:_LONGEST_NAME]
        stem = stem.lstrip("._ ").rstrip(". ") or "unnamed"
        if sys.platform == "win32":  # These are its devices.
            stem = re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=$|\.)", r"\1_", stem)
        candidate, copy = stem, 1
        while candidate.casefold() in used:
            copy += 1
            candidate = f"{stem}_{copy}"
        used.add(candidate.casefold())
        safe.append(candidate)
    return safe


def _coordinates(axis: Axis) -> tuple[np.ndarray, Any]:
    if axis.is_text:
        levels = [str(level) for level in axis.levels or ()]
        return np.array(levels + [unused_text(_MISSING, levels)] * axis.missing, object), str
    values = axis.centres if axis.levels is None or axis.missing else np.array(axis.levels)
    return values, values.dtype
