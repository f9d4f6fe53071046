"""Fitting members in the calling process, or spread over Ray Train workers."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from edcap_dist.cluster.connection import Cluster
from edcap_dist.durable import Location
from edcap_dist.errors import InputError, RunError
from edcap_dist.members.keeper import Keeper, Progress, folder_for
from edcap_dist.members.plan import Device, FittedMember, Snapshot, Training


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
        from edcap_dist.members.trainer import train_members

        keeper = Keeper(None if checkpoints is None else folder_for(training, checkpoints), report)
        train_members(
            training, range(len(training.members)), keeper, device, resumable=checkpoints is not None
        )
        return _collect(training, keeper)

    # Even without the user's folder, a worker that replaces a lost one needs its checkpoints.
    with TemporaryDirectory(prefix="edcap-dist-", ignore_cleanup_errors=True) as scratch:
        folder = folder_for(training, scratch if checkpoints is None else checkpoints)
        keeper = Keeper(folder)
        if not all(_finished(training, keeper, index) for index in range(len(training.members))):
            with cluster:
                from edcap_dist.cluster.train_run import run_on_workers

                run_on_workers(training, device, cluster, folder, Path(scratch), report)
        report(training.member_epochs)
        return _collect(training, keeper)


def _finished(training: Training, keeper: Keeper, index: int) -> Snapshot | None:
    snapshot = keeper.load(index)
    return snapshot if snapshot is not None and snapshot.epoch == training.epochs else None


def _collect(training: Training, keeper: Keeper) -> list[FittedMember]:
    fitted = []
    for index, member in enumerate(training.members):
        if (snapshot := _finished(training, keeper, index)) is None:
            raise RunError(
                f"The checkpoint of member {index} was changed or removed during training. Train again."
            )
        fitted.append(
            FittedMember(member.network, snapshot.best_weights, snapshot.best_epoch, snapshot.best_loss)
        )
    return fitted
