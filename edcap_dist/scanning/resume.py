"""The keeper with a store: it picks up where an earlier run stopped, once sure that the model is the same."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from edcap_dist.core.errors import EdcapError, InputError
from edcap_dist.core.options import ScanOptions
from edcap_dist.core.shards import FinishedShard
from edcap_dist.lowering.prepared import PreparedModel
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning import rechecking
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.plan import why_counts_alone
from edcap_dist.store import integrity, manifest
from edcap_dist.store.authorship import Author, Match
from edcap_dist.store.folder import ComparisonFolder, DamagedRecords, ScanFolder
from edcap_dist.store.inputs import ReportInputs, have_same_labels
from edcap_dist.store.labels import Labels, revoke_tokens
from edcap_dist.store.ledger import Recorder
from edcap_dist.store.locations import Location, lease

# For a store whose model is likely to be the same.
_RECHECK_SECONDS = 10.0
_WRONG = "An earlier version of edcap-dist had stored labels that are not the model's."
_log = logging.getLogger(__name__)


@contextmanager
def store_keepers(
    path: Location,
    models: Mapping[str, tuple[PreparedModel, ReportInputs]],
    options: ScanOptions,
    subgroups: bool,
    read_only: bool,
) -> Iterator[dict[str, Keeper]]:
    """A keeper for each model, with the store's lease held. A store that is refused is left as it was."""
    _, first = next(iter(models.values()))
    common = {"grid": first.grid.to_records(), "data_fingerprint": first.data_fingerprint}
    root = ComparisonFolder(path, manifest.attributes_of(**common, models={}))
    with ExitStack() as stack:
        # This refuses what is not a store, before a lease is put into it.
        leased = manifest.leased_folder(path, manifest.read_attributes(path))
        confirm, refused = None, None
        try:
            confirm = None if read_only else stack.enter_context(lease.held(leased)).confirm
        except EdcapError as error:
            refused = error  # A finished scan can still be read, as on read-only storage.
        folders = root.subgroups(list(models)) if subgroups else dict.fromkeys(models, "")
        keepers: dict[str, Keeper] = {}
        for name, (prepared, inputs) in models.items():
            wanted = manifest.attributes_of(
                name=name,
                **common,
                classes=inputs.classes,
                reject_label=inputs.reject_label,
                model_fingerprint=prepared.source_fingerprint,
                in_comparison=subgroups,
            )
            keepers[name] = stack.enter_context(
                StoreKeeper(path / folders[name], wanted, prepared, inputs, options, confirm, read_only)
            )
        if refused and not all(keeper.done.finished for keeper in keepers.values()):
            raise refused
        if subgroups and confirm:
            confirm()
            root.register(folders)
            if not options.details:
                root.forget_rows(folder for name, folder in folders.items() if name not in models)
        yield keepers


class StoreKeeper(Keeper):
    path: Location

    def __init__(
        self,
        path: Location,
        wanted: manifest.Attributes,
        prepared: PreparedModel,
        inputs: ReportInputs,
        options: ScanOptions,
        confirm_lease: Callable[[], None] | None,
        dry_run: bool,
    ) -> None:
        """Without a lease to confirm, the keeper writes nothing."""
        super().__init__(inputs)
        self.path, self._wanted, self._prepared, self._confirm_lease = path, wanted, prepared, confirm_lease
        self._keeps_details, self._dry_run = options.details, dry_run
        self._author, self._match = Author(prepared, inputs), Match.SAME
        self._blames_kernels = self._is_replaced = False
        self._folder: ScanFolder | None = None
        self._recorder: Recorder | None = None
        self._damaged: list[FinishedShard] = []  # to leave the ledger at the start
        self._started = False
        if (stored := manifest.checked(path, wanted)) is None:
            reason = why_counts_alone(inputs.grid, len(inputs.classes), options)
            self.has_labels = reason is None
        else:
            self._folder = ScanFolder(path, stored)
            self.chunk, self.has_labels = self._folder.chunk, stored["has_labels"]
            reason = None if self.has_labels else "that is how it was made"
            self._continue_from(self._folder)
        if reason:
            self.add_note(f"The store keeps counts and no labels, since {reason}.")

    def __enter__(self) -> "StoreKeeper":
        return self

    def __exit__(self, *_: object) -> None:
        # A scan that gets here unconcluded is ending with an error or an interrupt, which says more than this would.
        with suppress(EdcapError):
            self._stop_recording()

    def recount(self, executor: Executor) -> None:
        assert self._folder is not None
        shards, seconds = self.shards, _RECHECK_SECONDS
        if self._match is Match.SAME:
            rarest = list(rechecking.holders_of_rare_labels(shards).values())[:1]
            shards = list({min(shards, key=lambda shard: shard.box.cells), *rarest})
        elif self._match is Match.DOUBTFUL:
            if self._dry_run:
                self.add_note("The store's finished shards would be checked against the model first.")
                return
            _log.warning(
                "Only its labels can show that %s is this model's, so all are being checked.", self.path
            )
            seconds = math.inf
        if not rechecking.all_agree(executor, shards, self._folder.labels, seconds):
            self._disown()
        self.needs_recount = False

    def start(self, chunk: tuple[int, ...] | None) -> None:
        super().start(chunk)
        if self._confirm_lease is None:
            return
        self._stop_recording()
        self._confirm_lease()
        if self._folder is None:
            attributes = self._wanted | {"chunk": chunk, "has_labels": self.has_labels}
            self._folder = ScanFolder.create(self.path, attributes, self._kept_inputs, self._author.record)
        else:
            revoke_tokens(self.path)
            if not self.done.finished:
                self._folder.retract(self._damaged)
            if self._is_replaced or not self._keeps_details:
                self._folder.delete_details()
            self._folder.refresh(self._kept_inputs, self._author.record)
        self._started, self._damaged, self.labels = True, [], None
        self._begin_recording()

    def record(self, shard: FinishedShard) -> None:
        assert self._recorder is not None
        super().record(shard)
        self._recorder.add(shard)

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        super().retract(shards)
        if not self._started:
            self._damaged += shards
        elif shards:
            assert self._folder is not None and self._confirm_lease is not None
            # An open recorder would write their lines again with the page that it is filling.
            recorder, self._recorder = self._recorder, None
            if recorder is not None:
                recorder.close()
            self._confirm_lease()
            self._folder.retract(shards)
            self._begin_recording()

    def add_note(self, text: str) -> None:
        super().add_note(text)
        if self._started:
            assert self._folder is not None and self._confirm_lease is not None
            self._confirm_lease()
            self._folder.refresh(self._kept_inputs, self._author.record)

    def conclude(self, results: Callable[[], Mapping[str, Any]]) -> None:
        if self._folder is None or self._confirm_lease is None:
            return
        self._stop_recording()
        self._folder.write_results(results())
        if self._keeps_details:
            self._folder.keep_details(self.inputs)

    @property
    def _kept_inputs(self) -> ReportInputs:
        return self.inputs if self._keeps_details else self.inputs.without_rows()

    def _begin_recording(self) -> None:
        assert self._folder is not None and self._confirm_lease is not None
        if not self.done.finished:
            self._recorder = Recorder(self._folder.ledger, self._confirm_lease)
            if self.labels is None and self._folder.labels is not None:
                self.labels = self._folder.labels.with_fresh_token()

    def _stop_recording(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None and self._confirm_lease is not None:
            recorder.close()
            self._confirm_lease()
            revoke_tokens(self.path)

    def _continue_from(self, folder: ScanFolder) -> None:
        earlier, record = None, None
        # Damaged records are written again at the start.
        with suppress(DamagedRecords):
            record = folder.model_record()
            earlier = folder.inputs()
        stored_fingerprint = folder.attributes["model_fingerprint"]
        self._match = match = self._author.match(record, stored_fingerprint)
        if match is Match.OTHER:
            raise self._refusal(labels_differ=self._prepared.lowered is None)
        is_same_source = record is None and stored_fingerprint == self._prepared.source_fingerprint
        # The same graph has the same labels, so the kernels are to blame for any others.
        self._blames_kernels = is_same_source and self._prepared.lowered is not None
        # Test rows lie off the cells' centres, where models with the same labels may differ.
        self._is_replaced = match is Match.DOUBTFUL and not is_same_source
        if earlier and self.inputs.held_out is None and not self._is_replaced:
            self.inputs = replace(self.inputs, held_out=earlier.held_out)
        self._take(folder.ledger.read())
        if earlier and not have_same_labels(earlier.training, self.inputs.training):
            self._disown()
        elif folder.labels is not None:
            self._sample(folder.labels)
        is_unseen = folder.labels is None and self._prepared.lowered is None
        self.needs_recount = bool(self.shards) and (match is not Match.SAME or is_unseen)

    def _sample(self, labels: Labels) -> None:
        """Damaged shards are scanned again. Labels that are whole must be the model's."""
        model = self._prepared.labeller
        if not integrity.shows_damage(labels, self.shards, self.inputs.grid.shape):
            if (doubted := rechecking.first_doubted(self.shards, labels, model)) is None:
                return
            if integrity.sort_out(labels, [doubted])[0]:
                self._disown()
                return
        _log.warning("%s has damaged labels, so all are being checked.", self.path)
        self.retract(integrity.sort_out(labels, self.shards)[1])
        if rechecking.first_doubted(self.shards, labels, model) is not None:
            self._disown()

    def _disown(self) -> None:
        """The store has results that the model does not give."""
        if not self._blames_kernels:
            raise self._refusal(labels_differ=True)
        if self._confirm_lease is None and not self._dry_run:
            raise InputError(f"{self.path} cannot be written to. {_WRONG} Scan into another store.")
        _log.warning("%s: %s All its cells are being scanned again.", self.path, _WRONG)
        self.retract(self.shards)
        self.add_note(f"{_WRONG} The scan was therefore begun again.")

    def _refusal(self, labels_differ: bool) -> InputError:
        difference = ", which gives other labels" if labels_differ else ", or one run by another engine"
        return manifest.refusal(self.path, f"another model{difference}")
