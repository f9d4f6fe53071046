"""The keeper with a store: it picks up where an earlier run stopped, once sure that the model is the same."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edcap_dist.errors import InputError
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning import identity
from edcap_dist.scanning.evidence import Evidence
from edcap_dist.scanning.folder import ComparisonFolder, ScanFolder
from edcap_dist.scanning.keeper import Keeper
from edcap_dist.scanning.partition import Shard
from edcap_dist.scanning.plan import why_counts_alone
from edcap_dist.scanning.reducer import FinishedShard
from edcap_dist.scanning.runner import Runner
from edcap_dist.scanning.store import Labels

_SAMPLED_SHARDS, _SAMPLED_CELLS, _RAREST_LABELS, _CELLS_A_LABEL = 8, 2048, 8, 64


@contextmanager
def store_keepers(
    path: Path,
    models: Mapping[str, tuple[Subject, Evidence]],
    data_fingerprint: str | None,
    options: ScanOptions,
    subgroups: bool,
    read_only: bool,
) -> Iterator[dict[str, Keeper]]:
    """A keeper for each model, with the store locked. A store that is refused has not been written to."""
    grid = next(subject.grid for subject, _ in models.values())
    common = {"grid": grid.to_records(), "data_fingerprint": data_fingerprint}
    root, of_root = ComparisonFolder(path), identity.attributes_of(**common, models={})
    with ExitStack() as stack:
        if not read_only:
            identity.read_attributes(path)  # Refuses what is not a store before it is locked.
            stack.enter_context(root.locked())
        folders = root.subgroups(of_root, list(models)) if subgroups else dict.fromkeys(models, "")
        keepers: dict[str, Keeper] = {}
        for name, (subject, evidence) in models.items():
            labels = {"classes": evidence.classes, "reject_label": evidence.reject_label}
            wanted = identity.attributes_of(
                name=name, **common, **labels, model_fingerprint=subject.fingerprint
            )
            keepers[name] = StoreKeeper(ScanFolder(path / folders[name]), wanted, subject, evidence, options)
        if subgroups and not read_only:
            root.register(of_root, list(models))
        yield keepers


class StoreKeeper(Keeper):
    def __init__(
        self,
        folder: ScanFolder,
        wanted: identity.Attributes,
        subject: Subject,
        evidence: Evidence,
        options: ScanOptions,
    ) -> None:
        super().__init__(evidence)
        self._folder, self._wanted, self._subject = folder, wanted, subject
        self.path, stored = folder.path, folder.check(wanted)
        if stored is None or not folder.is_ready:
            reason = why_counts_alone(evidence.grid, len(evidence.classes), options)
            self.has_labels = reason is None
        else:
            self.chunk, self.has_labels = tuple(stored["chunk"]), stored["has_labels"]
            reason = None if self.has_labels else "that is how it was made"
            self._continue_from(folder.evidence(stored))
        if reason:
            note = f"The store keeps counts and no labels, since {reason}."
            self.evidence = replace(self.evidence, notes=(*self.evidence.notes, note))

    def recount(self, runner: Runner) -> None:
        stored = min(self._folder.finished_shards(), key=lambda shard: shard.box.cells)
        self._require(
            [shard.counts for shard in runner.run(iter([Shard(stored.box, stored.first)]), None)]
            == [stored.counts]
        )

    def start(self, chunk: tuple[int, ...] | None) -> None:
        if self.chunk is None:
            self._folder.create(self._wanted | {"chunk": chunk, "has_labels": self.has_labels}, self.evidence)
        else:
            self._folder.refresh(self.evidence)
        self.labels = Labels(self._folder.path, chunk) if self.has_labels and chunk else None

    def record(self, shard: FinishedShard) -> None:
        super().record(shard)
        self._folder.record(shard)

    def conclude(self, results: Callable[[], Mapping[str, Any]]) -> None:
        self._folder.write_results(results())

    def _continue_from(self, earlier: Evidence) -> None:
        self.done = self._folder.reduce(earlier)
        if earlier.training and self.evidence.training:
            self._require(np.array_equal(earlier.training.labels, self.evidence.training.labels))
        if self.evidence.test_counts is None:
            self.evidence = replace(self.evidence, test_counts=earlier.test_counts)
        if self.has_labels and self.chunk:
            labels = Labels(self._folder.path, self.chunk)
            stride = max(1, -(-self.done.shards // _SAMPLED_SHARDS))
            for shard in itertools.islice(self._folder.finished_shards(), 0, None, stride):
                self._relabel_sample(shard, labels)
        # A lowered model's fingerprint covers all that it does.
        self.needs_recount = not self.has_labels and self._subject.lowered is None and self.done.shards > 0

    def _relabel_sample(self, shard: FinishedShard, labels: Labels) -> None:
        """Random cells of the shard's first chunk, and some of its rarest labels, which chance would miss."""
        chunk = next(shard.box.tiles(labels.chunk))
        stored = labels.read(chunk).ravel()
        if stored.max() > len(self.evidence.classes):
            raise InputError(
                f"The labels in {labels.folder} are missing at {chunk.start}. Delete it and scan again."
            )
        rarest = np.argsort(shard.counts, kind="stable")[shard.counts.count(0) :][:_RAREST_LABELS]
        rare = [np.flatnonzero(stored == label)[:_CELLS_A_LABEL] for label in rarest.tolist()]
        offsets = np.concatenate([np.random.default_rng(0).integers(len(stored), size=_SAMPLED_CELLS), *rare])
        self._require(
            np.array_equal(self._subject.labeller.label_cells(chunk.indices(offsets)), stored[offsets])
        )

    def _require(self, same: bool) -> None:
        if not same:
            raise identity.refusal(self._folder.path, "a model that gives other labels")
