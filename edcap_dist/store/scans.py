"""The store of an exact scan. It resumes where an earlier run stopped, once it is sure that the model is the same."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.grid import NEWEST_FORMAT, Grid
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import FinishedShard
from edcap_dist.engines.base import label_type
from edcap_dist.store import arrays, manifest
from edcap_dist.store.base import Columns, Store
from edcap_dist.store.coding import Coding, coding_of, shared_coding
from edcap_dist.store.folder import DamagedRecords, ScanFolder
from edcap_dist.store.inputs import have_same_labels
from edcap_dist.store.labels import (
    Labels,
    damaged_shards,
    first_mismatch,
    holders_of_rare_labels,
    revoke_tokens,
    shows_damage,
)
from edcap_dist.store.ledger import LedgerWriter
from edcap_dist.store.locations import Location
from edcap_dist.store.persistent import Match, PersistentStore, StoreAccess
from edcap_dist.store.results import ScanResult

# Zarr cannot write an array of more.
_MOST_STORED_AXES = 32
# For a store whose model is likely to be the same.
_RECHECK_SECONDS = 10.0
_WRONG = "An earlier version of edcap-dist had stored labels that are not the model's."
_log = logging.getLogger(__name__)

# Scans shards again for up to so many seconds, and says whether they have the stored counts and labels.
Rescan = Callable[[Sequence[FinishedShard], Labels | None, float], bool]


def scan_stores(access: StoreAccess) -> dict[str, Store]:
    """A store for each model: the Zarr group itself, or a subgroup of it."""
    root = access.path
    stored = manifest.read_attributes(root)
    coding = None
    if access.several:
        attributes = _with_models(access, stored)
        subgroups = manifest.subgroups(attributes)
        paths = {name: root / subgroups[name] for name in access.models}
        earlier = filter(None, (manifest.read_attributes(root / each) for each in subgroups.values()))
        classes = manifest.attributes_of(each=[inputs.classes for _, inputs in access.models.values()])[
            "each"
        ]
        coding = shared_coding(map(coding_of, earlier), classes)
    else:
        attributes, paths = stored or {}, dict.fromkeys(access.models, root)
    stores: dict[str, Store] = {name: ScanStore(access, name, path, coding) for name, path in paths.items()}
    if access.lease is None:
        return stores
    access.confirm_lease()
    if access.several and stored is None:
        (root / manifest.METADATA).write(arrays.group_metadata(manifest.sealed(attributes)))
    elif access.several and attributes != stored:
        manifest.amend(root, attributes)
    if attributes and not access.options.details:
        for path in {root / subgroup for subgroup in manifest.subgroups(attributes).values()} - {
            *paths.values()
        }:
            if (own := manifest.read_attributes(path)) is not None:
                ScanFolder(path, own).forget_rows()
    return stores


def _with_models(access: StoreAccess, stored: manifest.Attributes | None) -> manifest.Attributes:
    """The root's attributes, with a subgroup for each new model. A model that was alone stays in the root."""
    wanted = manifest.attributes_of(**access.grid_and_rows)
    attributes = stored or wanted | {"models": {}}
    key = "models" if "models" in attributes or attributes["in_comparison"] else "others"
    manifest.require_same(access.path, attributes, attributes | wanted | {key: {}})
    if key == "others" and attributes["name"] not in access.models:
        # A lone model is named after its class or its file, and may now have a name of the user's.
        same = (
            name
            for name, (prepared, _) in access.models.items()
            if prepared.source_fingerprint == attributes["model_fingerprint"]
            and name not in attributes.get(key, {})
        )
        attributes = attributes | {"name": next(same, attributes["name"])}
    earlier = manifest.subgroups(attributes)
    new = [name for name in access.models if name not in earlier]
    taken = [
        *earlier.values(),
        *(arrays.safe_names(each["name"] for each in wanted["grid"]) if key == "others" else ()),
    ]
    return attributes | {
        key: attributes.get(key, {}) | dict(zip(new, arrays.safe_names(new, taken), strict=True))
    }


class ScanStore(PersistentStore):
    """One model's scan in a Zarr group."""

    def __init__(self, access: StoreAccess, name: str, path: Location, coding: Coding | None = None) -> None:
        super().__init__(access, name, path)
        self._wanted = manifest.attributes_of(
            name=name, **access.grid_and_rows, **self._model_attributes, in_comparison=access.several
        )
        if coding is not None and coding != coding_of(self._wanted):
            self._wanted |= {"coding": coding, "format_version": NEWEST_FORMAT}
        self._match = Match.SAME
        self._blames_kernels = self._is_replaced = self._started = False
        self._folder: ScanFolder | None = None
        self._writer: LedgerWriter | None = None
        self._damaged: list[FinishedShard] = []  # to leave the ledger at the start
        if (stored := manifest.matching_attributes(path, self._wanted)) is None:
            reason = _why_no_labels(self.inputs.grid, len(self.inputs.classes), access.options)
        else:
            self._folder = ScanFolder(path, stored)
            self.chunk, self.follows_splits = self._folder.chunk, stored.get("follows_splits", False)
            reason = None if stored["has_labels"] else "that is how it was made"
            self._resume(self._folder)
        self.has_labels = reason is None
        if reason:
            self.add_note(f"The store keeps counts and no labels, since {reason}.")

    def recheck(self, rescan: Rescan) -> None:
        """Compare an earlier run's shards with the model: the more of them, the less sure its identity is."""
        assert self._folder is not None
        shards, seconds = self.shards, _RECHECK_SECONDS
        if self._match is Match.SAME:
            rarest = list(holders_of_rare_labels(shards).values())[:1]
            shards = list({min(shards, key=lambda shard: shard.box.cells), *rarest})
        elif self._match is Match.DOUBTFUL:
            if self._access.dry_run:
                self.add_note("The store's finished shards would be checked against the model first.")
                return
            _log.warning(
                "Only its labels can show that %s is this model's, so all are being checked.", self.path
            )
            seconds = math.inf
        if not rescan(shards, self._folder.labels, seconds):
            self._refuse_or_restart()
        self.needs_recheck = False

    def start(self, chunk: tuple[int, ...] | None, follows_splits: bool = False) -> None:
        super().start(chunk, follows_splits)
        if self._access.lease is None:
            return
        self._stop_recording()
        self._access.confirm_lease()
        if self._folder is None:
            attributes = self._wanted | {"chunk": chunk, "has_labels": self.has_labels}
            attributes |= {"follows_splits": True, "format_version": 2} if follows_splits else {}
            self._folder = ScanFolder.create(self.path, attributes, self._kept_inputs, self._identity.record)
        else:
            revoke_tokens(self.path)
            if not self.done.finished:
                self._folder.retract(self._damaged)
            if self._is_replaced or not self._access.options.details:
                self._folder.delete_details()
            self._folder.refresh(self._kept_inputs, self._identity.record)
        self._started, self._damaged, self.labels = True, [], None
        self._begin_recording(self._folder)

    def record(self, shard: FinishedShard) -> None:
        assert self._writer is not None
        super().record(shard)
        self._writer.add(shard)

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        super().retract(shards)
        if not self._started:
            self._damaged += shards
        elif shards:
            assert self._folder is not None
            # An open writer would write their lines again with the page that it is filling.
            self._close_writer()
            self._access.confirm_lease()
            self._folder.retract(shards)
            self._begin_recording(self._folder)

    def add_note(self, text: str) -> None:
        super().add_note(text)
        if self._started:
            assert self._folder is not None
            self._access.confirm_lease()
            self._folder.refresh(self._kept_inputs, self._identity.record)

    def conclude(self, result: ScanResult, columns: Columns) -> None:
        if self._folder is None or self._access.lease is None:
            return
        self._stop_recording()
        self._folder.write_results(columns())
        if self._access.options.details:
            self._folder.keep_details(self.inputs)

    def close(self) -> None:
        # A scan that gets here unconcluded is ending with an error or an interrupt, which says more than this would.
        with suppress(EdcapError):
            self._stop_recording()

    def _begin_recording(self, folder: ScanFolder) -> None:
        if not self.done.finished:
            self._writer = LedgerWriter(folder.ledger, self._access.confirm_lease, self._write_outlook)
            if self.labels is None and folder.labels is not None:
                self.labels = folder.labels.with_fresh_token()

    def _write_outlook(self) -> None:
        assert self._folder is not None
        if self.outlook is not None and not self.done.finished:
            # No scan should fail for want of it.
            with suppress(EdcapError):
                self._folder.write_outlook(self.outlook)

    def _stop_recording(self) -> None:
        if self._writer is not None:
            self._close_writer()
            self._access.confirm_lease()
            revoke_tokens(self.path)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _resume(self, folder: ScanFolder) -> None:
        earlier, record, is_black_box = None, None, self._prepared.lowered is None
        # Damaged records are written again at the start.
        with suppress(DamagedRecords):
            record = folder.model_record()
            earlier = folder.inputs()
        stored_fingerprint = folder.attributes["model_fingerprint"]
        self._match = match = self._identity.match(record, stored_fingerprint)
        if match is Match.OTHER:
            raise self._refusal(labels_differ=is_black_box)
        is_same_source = record is None and stored_fingerprint == self._prepared.source_fingerprint
        # The same graph has the same labels, so the kernels are to blame for any others.
        self._blames_kernels = is_same_source and not is_black_box
        # Test rows lie off the cells' centres, where models with the same labels may differ.
        self._is_replaced = match is Match.DOUBTFUL and not is_same_source
        if earlier and not self._is_replaced:
            self.inputs = self.inputs.continuing(earlier)
        self._set_shards(folder.ledger.read())
        if earlier and not have_same_labels(earlier.training, self.inputs.training):
            self._refuse_or_restart()
        elif folder.labels is not None:
            self._sample_labels(folder.labels)
        is_unseen = folder.labels is None and is_black_box
        self.needs_recheck = bool(self.shards) and (match is not Match.SAME or is_unseen)

    def _sample_labels(self, labels: Labels) -> None:
        """Damaged shards are scanned again. Labels that are whole must be the model's."""
        model = self._prepared.labeller
        if not shows_damage(labels, self.shards, self.inputs.grid.shape):
            if (doubted := first_mismatch(self.shards, labels, model)) is None:
                return
            if not damaged_shards(labels, [doubted]):
                self._refuse_or_restart()
                return
        _log.warning("%s has damaged labels, so all are being checked.", self.path)
        self.retract(damaged_shards(labels, self.shards))
        if first_mismatch(self.shards, labels, model) is not None:
            self._refuse_or_restart()

    def _refuse_or_restart(self) -> None:
        """The store has results that the model does not give."""
        if not self._blames_kernels:
            raise self._refusal(labels_differ=True)
        if self._access.lease is None and not self._access.dry_run:
            raise InputError(f"{self.path} cannot be written to. {_WRONG} Scan into another store.")
        _log.warning("%s: %s All its cells are being scanned again.", self.path, _WRONG)
        self.retract(self.shards)
        self.add_note(f"{_WRONG} The scan was therefore begun again.")

    def _refusal(self, labels_differ: bool) -> InputError:
        difference = ", which gives other labels" if labels_differ else ", or one run by another engine"
        error = manifest.refusal(self.path, f"another model{difference}")
        return (
            error
            if self._access.several
            else InputError(f"{error} To add a model to it, scan both together.")
        )


def _why_no_labels(grid: Grid, classes: int, options: ScanOptions) -> str | None:
    gigabytes = grid.cells * label_type(classes).itemsize / 1e9
    if gigabytes > options.disk_budget_gb:
        return f"{gigabytes:,.3g} GB of labels would pass the disk budget of {options.disk_budget_gb:g} GB"
    return f"labels can have at most {_MOST_STORED_AXES} axes" if len(grid.axes) > _MOST_STORED_AXES else None
