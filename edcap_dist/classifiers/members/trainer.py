"""The one loop that trains members, in the calling process or in a Ray Train worker."""

import time
from collections import defaultdict
from collections.abc import Sequence
from math import ceil

import torch

from edcap_dist.classifiers.members.checkpoints import Checkpoints
from edcap_dist.classifiers.members.devices import Lane, StreamLane, choose_device, torch_settings
from edcap_dist.classifiers.members.member_batch import MemberBatch
from edcap_dist.classifiers.members.plan import Architecture, Device, Training
from edcap_dist.core.errors import RunError

# Members are validated after whole epochs, and no sooner than this many steps after the last time.
_STEPS_BETWEEN_CHECKS = 50
_SECONDS_BETWEEN_SAVES = 2.0
_LARGEST_SHARE_OF_TIME_SAVING = 0.03
# On the CPU, a stack is cut where a layer of it would outgrow the cache.
_CACHED_VALUES, _FEWEST_STACKED = 1 << 17, 16


def train_members(
    training: Training, indices: Sequence[int], store: Checkpoints, wanted: Device, resumable: bool
) -> None:
    """Trains these members from where the store has them, and leaves them with it, finished.

    resumable: whether unfinished members are worth saving too.
    """
    device = choose_device(wanted, training.suits_a_gpu())
    waiting = _cohorts(training, indices, store, device.type == "cuda")
    try:
        with torch_settings(training, device):
            inputs = torch.tensor(training.inputs, device=device)
            while waiting:
                _run(_open_lanes(training, waiting, inputs, store), store, resumable)
                if device.type == "cuda":
                    torch.cuda.empty_cache()
    except torch.OutOfMemoryError as error:
        raise RunError(f"The GPU ran out of memory. Try a batch_size below {training.batch_size}.") from error


def _cohorts(training: Training, indices: Sequence[int], store: Checkpoints, on_gpu: bool) -> list[list[int]]:
    """The unfinished members, with the dense ones of one shape and epoch together."""
    groups: dict[tuple[Architecture, int] | int, list[int]] = defaultdict(list)
    for index in indices:
        snapshot = store.load(index)
        epoch = 0 if snapshot is None else snapshot.epoch
        store.advance([index], epoch)
        network = training.members[index].network
        if epoch < training.epochs:
            groups[(network, epoch) if network.is_dense else index].append(index)
    member_batches = []
    for group in groups.values():
        network = training.members[group[0]].network
        values = training.batch_size * max((network.outputs, *network.hidden))
        parts = 1 if on_gpu else ceil(len(group) / max(_FEWEST_STACKED, _CACHED_VALUES // values))
        member_batches += [group[part::parts] for part in range(parts)]
    return member_batches


def _open_lanes(
    training: Training, waiting: list[list[int]], inputs: torch.Tensor, store: Checkpoints
) -> list[Lane]:
    """Takes as many waiting cohorts as the device runs side by side."""
    lanes: list[Lane] = []
    while waiting and (not lanes or lanes[-1].leaves_room(len(lanes))):
        member_batch = MemberBatch(training, waiting.pop(0), inputs)
        for position, index in enumerate(member_batch.indices):
            if (snapshot := store.load(index)) is not None:
                member_batch.restore(position, snapshot)
        lanes.append(StreamLane(member_batch) if inputs.is_cuda else Lane(member_batch))
    return lanes


def _run(lanes: list[Lane], store: Checkpoints, resumable: bool) -> None:
    training = lanes[0].member_batch.training
    steps = training.steps_per_epoch
    epochs_between_checks = ceil(_STEPS_BETWEEN_CHECKS / steps)
    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
    while lanes:
        _run_epoch(lanes, steps)
        now = time.monotonic()
        save_all, saving = resumable and now >= next_save, 0.0
        for lane in lanes:
            member_batch = lane.member_batch
            finished = member_batch.epoch == training.epochs
            checked = finished or member_batch.epoch % epochs_between_checks == 0
            with lane.active():
                if checked:
                    member_batch.validate()
                if finished or save_all:
                    saving += _save(member_batch, store)
            if checked:
                store.advance(member_batch.indices, member_batch.epoch)
        if save_all:
            next_save = now + max(_SECONDS_BETWEEN_SAVES, saving / _LARGEST_SHARE_OF_TIME_SAVING)
        lanes = [lane for lane in lanes if lane.member_batch.epoch < training.epochs]


def _run_epoch(lanes: list[Lane], steps: int) -> None:
    for lane in lanes:
        with lane.active():
            lane.member_batch.start_epoch()
    for _ in range(steps):
        for lane in lanes:
            lane.step()
    for lane in lanes:
        lane.member_batch.epoch += 1


def _save(member_batch: MemberBatch, store: Checkpoints) -> float:
    """Returns the seconds it took."""
    start = time.monotonic()
    for position, index in enumerate(member_batch.indices):
        store.save(index, member_batch.snapshot(position))
    return time.monotonic() - start
