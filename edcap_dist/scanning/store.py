"""The Zarr side of a store: its groups, the labels and their coordinates."""

import asyncio
import re
import secrets
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from edcap_dist.box import Box
from edcap_dist.engines.base import label_type
from edcap_dist.errors import InputError, RunError
from edcap_dist.grid import Axis, Grid
from edcap_dist.scanning import durable

LABELS, RECORDS, METADATA = "labels", "records", "zarr.json"
_RESERVED = (LABELS, RECORDS, METADATA, "audit")
_LONGEST_NAME = 60


class _DurableStore(LocalStore):
    """Zarr renames a finished file into place, but never forces it onto the disk."""

    async def set(self, key: str, value: Any) -> None:
        await super().set(key, value)
        await asyncio.to_thread(durable.flush, self.root / key, (self.root / key).parent)


@dataclass(frozen=True)
class Labels:
    """The labels of one scan. Only the path and the token travel to a worker."""

    folder: Path
    chunk: tuple[int, ...]
    token: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.folder, self.chunk, self.token)

    def with_fresh_token(self) -> "Labels":
        """Leave a new token in the store, by which workers on other nodes prove that they share it."""
        token = secrets.token_hex(16)
        with durable.writing(self.folder):
            durable.replace(self.folder / RECORDS / "token", token.encode())
        return Labels(self.folder, self.chunk, token)

    def write(self, chunk: Box, labels: np.ndarray) -> None:
        with durable.writing(self.folder):
            self._array[chunk.slices] = labels

    def read(self, chunk: Box) -> np.ndarray:
        try:
            return np.asarray(self._array[chunk.slices])
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"The labels in {self.folder} are damaged at {chunk.start}: {error}") from error

    @cached_property
    def _array(self) -> zarr.Array:
        token = self.folder / RECORDS / "token"
        if self.token and not (token.exists() and token.read_text() == self.token):
            raise RunError(
                f"A worker does not see the same {self.folder}. Put the store on storage that all nodes share."
            )
        # Skipping the test for an empty chunk halves the cost of a write.
        array = zarr.open_array(_DurableStore(self.folder / LABELS), mode="r+", zarr_format=3)
        return array.with_config({"write_empty_chunks": True})


def create_group(folder: Path, attributes: Mapping[str, Any]) -> None:
    """Make the folder a group with these attributes, in one atomic write."""
    durable.replace(folder / METADATA, _group_metadata(attributes))
    durable.flush(folder.parent)


def create_arrays(folder: Path, grid: Grid, classes: list[Any], chunk: tuple[int, ...] | None) -> None:
    """Add the coordinates, the group for records and, given a chunk shape, the labels."""
    with warnings.catch_warnings():
        # Consolidated metadata is not in the v3 specification yet, but xarray warns without it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        group = zarr.open_group(_DurableStore(folder), mode="r+", zarr_format=3, use_consolidated=False)
        names = safe_names(grid.names)
        for name, axis in zip(names, grid.axes, strict=True):
            values, kind = _coordinates(axis)
            array = group.create_array(
                name,
                shape=values.shape,
                chunks=values.shape,
                dtype=kind,
                dimension_names=[name],
                attributes={"long_name": axis.name},
                chunk_key_encoding={"name": "default", "separator": "."},
                config={"write_empty_chunks": True},
                overwrite=True,
            )
            array[:] = values
        if chunk is not None:
            group.create_array(
                LABELS,
                shape=grid.shape,
                chunks=chunk,
                dtype=label_type(len(classes)),
                fill_value=np.iinfo(label_type(len(classes))).max,
                compressors=[ZstdCodec(level=1), Crc32cCodec()],
                dimension_names=names,
                attributes={"classes": classes, "rejected": len(classes)},
                chunk_key_encoding={"name": "default", "separator": "."},
                overwrite=True,
            )
        group.create_group(RECORDS, overwrite=True)
        zarr.consolidate_metadata(group.store, zarr_format=3)


def safe_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Distinct folder names that stay inside the store, whatever the user's names are."""
    used, safe = {name.casefold() for name in (*_RESERVED, *taken)}, []
    for name in names:
        stem = (
            re.sub(r"^[._ ]+|[. ]+$", "", re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[:_LONGEST_NAME])
            or "unnamed"
        )
        candidate, copy = stem, 1
        while candidate.casefold() in used:
            copy += 1
            candidate = f"{stem}_{copy}"
        used.add(candidate.casefold())
        safe.append(candidate)
    return safe


def _group_metadata(attributes: Mapping[str, Any]) -> bytes:
    documents: dict[str, Any] = {}
    zarr.create_group(documents, attributes=dict(attributes), zarr_format=3)
    return documents[METADATA].to_bytes()


def _coordinates(axis: Axis) -> tuple[np.ndarray, Any]:
    if axis.is_text:
        return np.array([str(level) for level in axis.centres], object), str
    values = axis.centres if axis.levels is None else np.array(axis.levels)
    return values, values.dtype
