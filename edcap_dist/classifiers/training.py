"""The settings of a training, and running it in the calling process or on Ray Train workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from edcap_dist.classifiers.members.checkpoints import Checkpoints, CheckpointStore, Progress, folder_for
from edcap_dist.classifiers.members.plan import (
    Decay,
    Device,
    FittedMember,
    LossName,
    Member,
    Snapshot,
    Training,
    rows_by_class,
)
from edcap_dist.classifiers.parameters import Count, Positive, ShareBelowOne
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location

_FEWEST_DEFAULT_EPOCHS = 10


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingSettings:
    """The parameters of every classifier that trains networks. `MLP` describes them."""

    epochs: Count | None = None
    batch_size: Count | None = 64
    learning_rate: Positive | None = None
    decay: Decay = "cosine"
    validation_fraction: ShareBelowOne = 0.0
    device: Device = "auto"

    def plan(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        members: Sequence[Member],
        loss: LossName,
        seed: int,
        usual_steps: int,
        usual_rate: float,
    ) -> Training:
        """The usual steps and learning rate count where `epochs` and `learning_rate` are None."""
        draft = Training(
            inputs=inputs,
            labels=labels,
            held_out=stratified_holdout(labels, self.validation_fraction, seed),
            members=tuple(members),
            loss=loss,
            epochs=1,
            batch_size=1,
            learning_rate=float(self.learning_rate or usual_rate),
            decay=self.decay,
            seed=seed,
        )
        batch_size = min(int(self.batch_size or draft.most_rows), draft.most_rows)
        usual_epochs = max(_FEWEST_DEFAULT_EPOCHS, ceil(usual_steps / ceil(draft.most_rows / batch_size)))
        return replace(draft, epochs=int(self.epochs or usual_epochs), batch_size=batch_size)


def stratified_holdout(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """True for about that share of each class's rows. Every class keeps a row to train on."""
    held_out = np.zeros(len(labels), bool)
    generator = np.random.default_rng(seed)
    for rows in map(generator.permutation, rows_by_class(labels) if share else ()):
        held_out[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    return held_out


@dataclass(frozen=True)
class FitContext:
    """What one call of `fit` was given besides the rows."""

    seed: int
    cluster: Cluster | None
    checkpoints: str | Path | Location | None
    progress: Progress | None

    def train(self, training: Training, device: Device) -> list[FittedMember]:
        cluster, checkpoints, members = self.cluster, self.checkpoints, range(len(training.members))
        if not isinstance(cluster, Cluster | None):
            raise InputError(
                f"cluster must be a Cluster, such as Cluster('local', workers=2), not {cluster!r}."
            )

        @lru_cache(maxsize=1)  # The caller hears of changes only.
        def report(done: int) -> None:
            if self.progress is not None:
                self.progress(done, training.member_epochs)

        if cluster is None:
            folder = None if checkpoints is None else folder_for(training, checkpoints)
            store = CheckpointStore(folder, report)
            _train(training, members, store, device, checkpoints is not None)
            return _collect(training, store)

        # Even without the user's folder, a worker that replaces a lost one needs its checkpoints.
        with TemporaryDirectory(prefix="edcap-dist-", ignore_cleanup_errors=True) as scratch:
            folder = folder_for(training, scratch if checkpoints is None else checkpoints)
            store = CheckpointStore(folder)
            if not all(_finished(training, store, index) for index in members):
                with cluster:
                    _train_on(cluster, training, device, folder, Path(scratch), report)
            report(training.member_epochs)
            return _collect(training, store)


def _train(
    training: Training, members: range, store: Checkpoints, device: Device, resumable: bool = True
) -> None:
    # Here, so that a driver which leaves the training to workers does not wait for torch.
    from edcap_dist.classifiers.members.trainer import train_members

    train_members(training, members, store, device, resumable)


def _train_on(
    cluster: Cluster,
    training: Training,
    device: Device,
    folder: Location,
    scratch: Path,
    report: Callable[[int], None],
) -> None:
    """Leaves every member finished in `folder`."""
    from edcap_dist.runtime.cluster.proxy import Proxy

    # Its process starts while this one imports Ray Train.
    store = Proxy(CheckpointStore(folder), unawaited="advance")
    from edcap_dist.runtime.cluster.training import scaling_for, train_on_workers

    members = len(training.members)
    scaling = scaling_for(members, training.suits_a_gpu(), device, cluster)

    def poll() -> None:
        # The wait for workers is not reported, or it would count towards the rate and the time left.
        if done := store.epochs_done():
            report(done)

    train_on_workers(partial(_train, training), members, device, scaling, store, cluster, scratch, poll)


def _finished(training: Training, store: CheckpointStore, index: int) -> Snapshot | None:
    snapshot = store.load(index)
    return snapshot if snapshot is not None and snapshot.epoch == training.epochs else None


def _collect(training: Training, store: CheckpointStore) -> list[FittedMember]:
    fitted = []
    for index, member in enumerate(training.members):
        if (snapshot := _finished(training, store, index)) is None:
            raise RunError(
                f"The checkpoint of member {index} was changed or removed during training. Train again."
            )
        weights = snapshot.best_weights
        fitted.append(FittedMember(member.network, weights, snapshot.best_epoch, snapshot.best_loss))
    return fitted
