"""The keeper with a store: it picks up where an earlier run stopped, once sure that the model is the same."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from edcap_dist.durable import Location, lease
from edcap_dist.errors import EdcapError
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning import identity, verification
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.scanning.folder import ComparisonFolder, DamagedRecords, ScanFolder
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.labels import Labels, revoke_tokens
from edcap_dist.scanning.ledger import Recorder
from edcap_dist.scanning.partition import Shard
from edcap_dist.scanning.plan import why_counts_alone
from edcap_dist.scanning.reducer import FinishedShard
from edcap_dist.scanning.runner import Runner
from edcap_dist.scanning.worker import ScanShard

_SAMPLED_SHARDS, _SAMPLED_CELLS, _RAREST_LABELS, _CELLS_A_LABEL = 8, 2048, 8, 64


@contextmanager
def store_keepers(
    path: Location,
    models: Mapping[str, tuple[Subject, Evidence]],
    options: ScanOptions,
    subgroups: bool,
    read_only: bool,
) -> Iterator[dict[str, Keeper]]:
    """A keeper for each model, with the store's lease held. A store that is refused is left as it was."""
    _, first = next(iter(models.values()))
    common = {"grid": first.grid.to_records(), "data_fingerprint": first.data_fingerprint}
    root = ComparisonFolder(path, identity.attributes_of(**common, models={}))
    with ExitStack() as stack:
        # This refuses what is not a store, before a lease is put into it.
        leased = identity.leased_folder(path, identity.read_attributes(path))
        confirm, refused = None, None
        try:
            confirm = None if read_only else stack.enter_context(lease.held(leased)).confirm
        except EdcapError as error:
            refused = error  # A finished scan can still be read, as on read-only storage.
        folders = root.subgroups(list(models)) if subgroups else dict.fromkeys(models, "")
        keepers: dict[str, Keeper] = {}
        for name, (subject, evidence) in models.items():
            wanted = identity.attributes_of(
                name=name,
                **common,
                classes=evidence.classes,
                reject_label=evidence.reject_label,
                model_fingerprint=subject.source_fingerprint,
                in_comparison=subgroups,
            )
            keepers[name] = stack.enter_context(
                StoreKeeper(path / folders[name], wanted, subject, evidence, options, confirm)
            )
        if refused and not all(keeper.done.finished for keeper in keepers.values()):
            raise refused
        if subgroups and confirm:
            confirm()
            root.register(folders)
        yield keepers


class StoreKeeper(Keeper):
    path: Location

    def __init__(
        self,
        path: Location,
        wanted: identity.Attributes,
        subject: Subject,
        evidence: Evidence,
        options: ScanOptions,
        confirm_lease: Callable[[], None] | None,
    ) -> None:
        """Without a lease to confirm, the keeper writes nothing."""
        super().__init__(evidence)
        self.path, self._wanted, self._subject, self._confirm_lease = path, wanted, subject, confirm_lease
        self._keeps_details = options.details
        self._folder: ScanFolder | None = None
        self._recorder: Recorder | None = None
        self._damaged: list[FinishedShard] = []  # to leave the ledger at the start
        self._started = False
        if (stored := identity.checked(path, wanted)) is None:
            reason = why_counts_alone(evidence.grid, len(evidence.classes), options)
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

    def recount(self, runner: Runner) -> None:
        stored = self._smallest
        again = runner.perform_all([ScanShard(Shard(stored.box, stored.first))])
        self._require([shard.counts for shard in again] == [stored.counts])

    def start(self, chunk: tuple[int, ...] | None) -> None:
        super().start(chunk)
        if self._confirm_lease is None:
            return
        self._stop_recording()
        self._confirm_lease()
        if self._folder is None:
            attributes = self._wanted | {"chunk": chunk, "has_labels": self.has_labels}
            self._folder = ScanFolder.create(self.path, attributes, self.evidence)
        else:
            revoke_tokens(self.path)
            if not self.done.finished:
                self._folder.retract(self._damaged)
            self._folder.refresh(self.evidence)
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
            self._folder.refresh(self.evidence)

    def conclude(self, results: Callable[[], Mapping[str, Any]]) -> None:
        if self._folder is None or self._confirm_lease is None:
            return
        self._stop_recording()
        self._folder.write_results(results())
        if self._keeps_details:
            self._folder.keep_details(self.evidence)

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
        # Damaged records are written again at the start.
        with suppress(DamagedRecords):
            earlier = folder.evidence()
            if earlier.training and self.evidence.training:
                self._require(np.array_equal(earlier.training.labels, self.evidence.training.labels))
            if self.evidence.held_out is None:
                self.evidence = replace(self.evidence, held_out=earlier.held_out)
        shards = folder.ledger.read()
        if folder.labels is not None:
            shards = self._sound(shards, folder.labels)
        elif (
            shards and self._subject.lowered is None
        ):  # A lowered model's fingerprint covers all that it does.
            self.needs_recount, self._smallest = True, min(shards, key=lambda shard: sum(shard.counts))
        self._take(shards)

    def _sound(self, shards: list[FinishedShard], labels: Labels) -> list[FinishedShard]:
        """The shards to keep. Stored labels that are whole and are not the model's have the store refused."""
        if not verification.shows_damage(labels, shards, self.evidence.grid.shape):
            doubted = self._doubted(shards, labels)
            if doubted is None:
                return shards
            self._require(not verification.sort_out(labels, [doubted])[0])
        logging.getLogger(__name__).warning("%s has damaged labels, so all are being checked.", self.path)
        shards, self._damaged = verification.sort_out(labels, shards)
        self._require(self._doubted(shards, labels) is None)
        return shards

    def _doubted(self, shards: Sequence[FinishedShard], labels: Labels) -> FinishedShard | None:
        """The first of a few shards in which the model disagrees with a sample of the stored labels."""
        for shard in verification.spread(shards, _SAMPLED_SHARDS):
            chunk = next(shard.box.tiles(labels.chunk))
            if (stored := labels.read(chunk)) is None:
                return shard
            # Random cells, and some of the shard's rarest labels, which chance would miss.
            stored = stored.ravel()
            rarest = np.argsort(shard.counts, kind="stable")[shard.counts.count(0) :][:_RAREST_LABELS]
            rare = [np.flatnonzero(stored == label)[:_CELLS_A_LABEL] for label in rarest.tolist()]
            offsets = np.concatenate(
                [np.random.default_rng(0).integers(len(stored), size=_SAMPLED_CELLS), *rare]
            )
            if not np.array_equal(
                self._subject.labeller.label_cells(chunk.indices(offsets)), stored[offsets]
            ):
                return shard
        return None

    def _require(self, same: bool) -> None:
        if not same:
            raise identity.refusal(self.path, "a model that gives other labels")
