"""Writes that survive a crash, and one clear error for those that fail."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edcap_dist.errors import InputError, RunError

# The names of files that are still being written.
PARTIAL = ".edcap-*.partial"


def store_path(store: str | os.PathLike[str]) -> Path:
    if "://" in str(store):
        raise InputError("A store is a folder, on a local or a shared disk; URLs are not supported.")
    # Absolute, since actors have their own working directories.
    return Path(store).expanduser().resolve()


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write to {place}: {error.strerror or error}. "
            "Finished work is kept; once that is mended, the same call continues."
        ) from error


def flush(*paths: Path) -> None:
    """Force files, and folders' lists of files, onto the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def place(path: Path, content: bytes) -> None:
    """Afterwards the file holds its old content or all of the new. Flushing its folder makes that last."""
    # A worker that was given up on may still be writing the same file.
    partial = path.with_name(PARTIAL.replace("*", secrets.token_hex(8)))
    try:
        partial.write_bytes(content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        place(path, content)
        flush(path.parent)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other scans out of a folder. The lock leaves no file, and ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another scan is writing to {folder}.") from None
        yield
    finally:
        os.close(descriptor)
