"""A job's output folder, which stands for the store inside it wherever a store is only looked at."""

from edcap_dist.core.errors import InputError
from edcap_dist.store import manifest
from edcap_dist.store.locations import Location, lease
from edcap_dist.store.locations.location import TRANSIENT

SCAN, ESTIMATE = "scan.zarr", "estimate"
# Its lease shows that the job is running, whatever step it is at.
JOB = f"{TRANSIENT}job"


def store_at(path: Location) -> Location:
    """The path itself, unless it is a job's output."""
    names = path.names()
    if manifest.METADATA in names or manifest.ESTIMATES in names:
        return path
    stores = [path / name for name in (SCAN, ESTIMATE) if name in names]
    if len(stores) > 1:
        raise InputError(f"{path} has a scan and an estimate. Name one: {stores[0]} or {stores[1]}.")
    return stores[0] if stores else path


def held_folder(path: Location) -> Location | None:
    """The folder whose lease the run holds that writes to this store or output, if one does."""
    folders = [path / JOB, path, path / SCAN, path / ESTIMATE]
    if (path / manifest.METADATA).exists():
        folders = [manifest.leased_folder(path, manifest.read_attributes(path))]
    return next(filter(lease.holder_of, folders), None)
