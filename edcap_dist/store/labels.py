"""The chunks of a store's labels, as workers write them.

They are encoded here: Zarr's own path runs through one thread, and never forces a file to disk.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numcodecs import CRC32C, Zstd

from edcap_dist.core.box import Box
from edcap_dist.core.errors import RunError
from edcap_dist.engines.base import label_type
from edcap_dist.store.locations import Location

LABELS, RECORDS = "labels", "records"
ZSTD_LEVEL = 1
_TOKEN = "token-"
_CHECKSUM = CRC32C(location="end")
_GLANCED_CELLS = 64


@dataclass(frozen=True)
class Labels:
    """The labels of one scan, with a worker's token.

    A token is a file in the store. Finding it proves that the worker shares the storage. Only while it exists may
    the worker replace a chunk, so a late write cannot undo the work of the worker's successor.
    """

    folder: Location
    chunk: tuple[int, ...]
    classes: int
    token: str = ""

    def with_fresh_token(self) -> "Labels":
        labels = replace(self, token=secrets.token_hex(16))
        labels._token_file.write(b"")
        return labels

    def prove_shared(self) -> None:
        """One small request, the first time that this process is asked."""
        _prove_shared(self)

    def revoke(self) -> None:
        self._token_file.delete()

    def write(self, chunk: Box, labels: np.ndarray) -> None:
        cells = labels.ravel()
        glance = cells[:: max(1, len(cells) // _GLANCED_CELLS)]
        if glance.min() == glance.max() and cells.min() == cells.max():
            self.fill(chunk, int(cells[0]))
        else:
            self._put(chunk, _encoded(labels, self.chunk))

    def fill(self, chunk: Box, label: int) -> None:
        """Write a chunk whose cells all have one label."""
        self._put(chunk, _encoded_uniform(chunk.shape, self.chunk, self.classes, label))

    def flush(self) -> None:
        """Make the chunks written so far durable."""
        (self.folder / LABELS).flush()

    def read(self, chunk: Box) -> np.ndarray | None:
        """None if the chunk is missing or damaged."""
        compressed = self._compressed(chunk)
        with suppress(ValueError, RuntimeError):
            if compressed is not None:
                whole = np.frombuffer(Zstd().decode(compressed), label_type(self.classes)).reshape(self.chunk)
                return whole[Box.whole(chunk.shape).slices]
        return None

    def matches_checksum(self, chunk: Box) -> bool:
        return self._compressed(chunk) is not None

    def file_name(self, chunk: Box) -> str:
        return ".".join(["c", *(str(a // side) for a, side in zip(chunk.start, self.chunk, strict=True))])

    def _compressed(self, chunk: Box) -> memoryview | None:
        content = (self.folder / LABELS / self.file_name(chunk)).read() or b""
        with suppress(RuntimeError):
            # Four zero bytes would pass as the checksum of nothing.
            return _CHECKSUM.decode(content) if len(content) > 4 else None
        return None

    def _put(self, chunk: Box, content: bytes) -> None:
        self.prove_shared()
        file = self.folder / LABELS / self.file_name(chunk)
        if not file.create(content):
            if not self._token_file.exists():
                raise RunError(f"This worker has been relieved of its work on {self.folder}.")
            file.write(content)

    @property
    def _token_file(self) -> Location:
        return self.folder / RECORDS / f"{_TOKEN}{self.token}"


def revoke_tokens(folder: Location) -> None:
    records = folder / RECORDS
    records.each(lambda name: (records / name).delete(), [n for n in records.names() if n.startswith(_TOKEN)])


@lru_cache(maxsize=64)
def _prove_shared(labels: Labels) -> None:
    if not labels._token_file.exists():
        raise RunError(
            f"A worker does not see the same {labels.folder}. Put the store on storage that all nodes share."
        )


def _encoded(labels: np.ndarray, chunk: tuple[int, ...]) -> bytes:
    if labels.shape != chunk:
        margins = [(0, side - length) for side, length in zip(chunk, labels.shape, strict=True)]
        labels = np.pad(labels, margins, constant_values=np.iinfo(labels.dtype).max)
    return bytes(_CHECKSUM.encode(Zstd(ZSTD_LEVEL).encode(labels.ravel())))


@lru_cache(maxsize=1024)
def _encoded_uniform(shape: tuple[int, ...], chunk: tuple[int, ...], classes: int, label: int) -> bytes:
    return _encoded(np.full(shape, label, label_type(classes)), chunk)
