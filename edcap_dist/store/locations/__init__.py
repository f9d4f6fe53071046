"""Files that survive a crash, on a disk or in a bucket, behind one interface."""

import os
import re
from pathlib import Path

from edcap_dist.core.errors import InputError
from edcap_dist.store.locations.bucket import BucketLocation
from edcap_dist.store.locations.disk import DiskLocation, flush, place
from edcap_dist.store.locations.location import Location

__all__ = ["Location", "flush", "is_url", "place", "store_path"]


def is_url(name: object) -> bool:
    """One slash is enough, since a Path drops the second."""
    return re.search(r"^\s*[A-Za-z][A-Za-z0-9+]+:/|://", str(name)) is not None


def store_path(store: str | os.PathLike[str] | Location) -> Location:
    """A folder or an s3:// URL as a location. Nothing is read or made yet."""
    if isinstance(store, Location):
        return store
    name = os.fspath(store)
    if "\0" in name:
        raise InputError("The name of a store or an output cannot hold a NUL character.")
    # Absolute, since actors have their own working directories.
    return BucketLocation.of(name) if is_url(name) else DiskLocation(Path(os.path.expanduser(name)).resolve())
