"""The Zarr side of a store: its groups, the labels and their coordinates."""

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
from numcodecs import CRC32C, Zstd
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from edcap_dist import durable
from edcap_dist.box import Box
from edcap_dist.engines.base import label_type
from edcap_dist.errors import InputError, RunError
from edcap_dist.grid import Axis, Grid

LABELS, RECORDS, METADATA = "labels", "records", "zarr.json"
_RESERVED = (LABELS, RECORDS, METADATA, "audit")
_LONGEST_NAME = 60
_ZSTD_LEVEL = 1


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
        """Encodes the chunk here: Zarr's own path runs through one thread, and never forces a file to disk."""
        metadata = self._array.metadata
        if labels.shape != self.chunk:
            margins = [(0, side - length) for side, length in zip(self.chunk, labels.shape, strict=True)]
            labels = np.pad(labels, margins, constant_values=np.iinfo(labels.dtype).max)
        key = metadata.encode_chunk_key(
            tuple(a // side for a, side in zip(chunk.start, self.chunk, strict=True))
        )
        encoded = CRC32C(location="end").encode(Zstd(_ZSTD_LEVEL).encode(labels.ravel()))
        with durable.writing(self.folder):
            durable.place(self.folder / LABELS / key, bytes(encoded))

    def flush(self) -> None:
        with durable.writing(self.folder):
            durable.flush(self.folder / LABELS)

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
        return zarr.open_array(LocalStore(self.folder / LABELS, read_only=True), mode="r", zarr_format=3)


def create_group(folder: Path, attributes: Mapping[str, Any]) -> None:
    files: dict[str, Any] = {}
    zarr.create_group(files, attributes=dict(attributes), zarr_format=3)
    _write(folder, files)


def create_scan(
    folder: Path, attributes: Mapping[str, Any], grid: Grid, chunk: tuple[int, ...] | None
) -> None:
    """The group, with the coordinates, a subgroup for records and, given a chunk shape, the labels."""
    files: dict[str, Any] = {}
    group = zarr.create_group(files, attributes=dict(attributes), zarr_format=3)
    names, classes = safe_names(grid.names), attributes["classes"]
    flat: dict[str, Any] = {"chunk_key_encoding": {"name": "default", "separator": "."}}
    for name, axis in zip(names, grid.axes, strict=True):
        values, kind = _coordinates(axis)
        array = group.create_array(
            name,
            shape=values.shape,
            chunks=values.shape,
            dtype=kind,
            dimension_names=[name],
            attributes={"long_name": axis.name},
            config={"write_empty_chunks": True},
            **flat,
        )
        array[:] = values
    if chunk is not None:
        group.create_array(
            LABELS,
            shape=grid.shape,
            chunks=chunk,
            dtype=label_type(len(classes)),
            fill_value=np.iinfo(label_type(len(classes))).max,
            compressors=[ZstdCodec(level=_ZSTD_LEVEL), Crc32cCodec()],
            dimension_names=names,
            attributes={"classes": classes, "rejected": len(classes)},
            **flat,
        )
    group.create_group(RECORDS)
    with warnings.catch_warnings():
        # Consolidated metadata is not in the v3 specification yet, but xarray warns without it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store, zarr_format=3)
    _write(folder, files)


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


def _write(folder: Path, files: Mapping[str, Any]) -> None:
    """The group's own metadata goes first, so that whatever a crash leaves is known to be ours."""
    for key in sorted(files, key=lambda key: key != METADATA):
        (folder / key).parent.mkdir(exist_ok=True)
        durable.replace(folder / key, files[key].to_bytes())
    durable.flush(folder, folder.parent)


def _coordinates(axis: Axis) -> tuple[np.ndarray, Any]:
    if axis.is_text:
        return np.array([str(level) for level in axis.centres], object), str
    values = axis.centres if axis.levels is None else np.array(axis.levels)
    return values, values.dtype
