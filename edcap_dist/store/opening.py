"""The two ways into a store's folder, whichever kind it holds: to write under its lease, and to read it back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.store import manifest
from edcap_dist.store.base import Store
from edcap_dist.store.estimates import estimate_stores, stored_estimates
from edcap_dist.store.folder import stored_scans
from edcap_dist.store.inputs import ReportInputs
from edcap_dist.store.locations import Location, lease
from edcap_dist.store.outputs import store_at
from edcap_dist.store.persistent import StoreAccess
from edcap_dist.store.results import ScanResult
from edcap_dist.store.scans import scan_stores


@contextmanager
def open_stores(
    path: Location,
    models: Mapping[str, tuple[PreparedModel, ReportInputs]],
    options: ScanOptions,
    several: bool,
    dry_run: bool,
) -> Iterator[Mapping[str, Store]]:
    """A store for each model, with the folder's lease held. A folder that is refused is left as it was."""
    # Reading refuses what is not a store of this kind, before a lease is put into it.
    attributes = manifest.read_estimates(path) if options.estimate else manifest.read_attributes(path)
    with ExitStack() as stack:
        held, refused = None, None
        try:
            if not dry_run:
                held = stack.enter_context(lease.held(manifest.leased_folder(path, attributes)))
        except EdcapError as error:
            if options.estimate:
                raise
            refused = error  # A finished scan can still be read, as on read-only storage.
        access = StoreAccess(path, models, options, several, dry_run, held)
        stores = estimate_stores(access) if options.estimate else scan_stores(access)
        if refused and not all(store.done.finished for store in stores.values()):
            raise refused
        for store in stores.values():
            stack.callback(store.close)
        yield stores


def read_store(path: Location, verify: bool = False) -> tuple[dict[str, ScanResult], bool]:
    """Each model's result as far as it got, and whether the folder is one of several models."""
    if (attributes := manifest.read_any(path := store_at(path))) is None:
        raise InputError(f"There is no scan at {path}.")
    if "estimates" in attributes:
        return stored_estimates(path, attributes), attributes["several"]
    return stored_scans(path, attributes, verify), "models" in attributes or bool(attributes.get("others"))
