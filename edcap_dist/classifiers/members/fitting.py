"""Fitting members in the calling process, or spread over Ray Train workers."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from edcap_dist.classifiers.members.checkpoints import Checkpoints, CheckpointStore, Progress, folder_for
from edcap_dist.classifiers.members.plan import Device, FittedMember, Snapshot, Training
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.store.locations import Location


def fit_members(
    training: Training,
    device: Device,
    cluster: Cluster | None,
    checkpoints: str | Path | Location | None,
    progress: Progress | None,
) -> list[FittedMember]:
    if not isinstance(cluster, Cluster | None):
        raise InputError(f"cluster must be a Cluster, such as Cluster('local', workers=2), not {cluster!r}.")

    @lru_cache(maxsize=1)  # The caller hears of changes only.
    def report(done: int) -> None:
        if progress is not None:
            progress(done, training.member_epochs)

    if cluster is None:
        store = CheckpointStore(None if checkpoints is None else folder_for(training, checkpoints), report)
        _train(training, range(len(training.members)), store, device, checkpoints is not None)
        return _collect(training, store)

    # Even without the user's folder, a worker that replaces a lost one needs its checkpoints.
    with TemporaryDirectory(prefix="edcap-dist-", ignore_cleanup_errors=True) as scratch:
        folder = folder_for(training, scratch if checkpoints is None else checkpoints)
        store = CheckpointStore(folder)
        if not all(_finished(training, store, index) for index in range(len(training.members))):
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
    from edcap_dist.runtime.cluster.training import Proxy, scaling_for, train_on_workers

    members = len(training.members)
    scaling = scaling_for(members, training.suits_a_gpu(), device, cluster)
    store = Proxy(CheckpointStore(folder), unawaited="advance")

    def poll() -> None:
        # The wait for workers is not reported, or it would count towards the rate and the time left.
        if done := store.epochs_done():
            report(done)

    train_on_workers(partial(_train, training), members, scaling, store, cluster, scratch, poll)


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
        fitted.append(
            FittedMember(member.network, snapshot.best_weights, snapshot.best_epoch, snapshot.best_loss)
        )
    return fitted
