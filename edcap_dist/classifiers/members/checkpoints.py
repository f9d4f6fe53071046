"""Where members are kept while they train, so that an interrupted training continues."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Protocol

from edcap_dist.classifiers.members.plan import Arrays, Snapshot, Training
from edcap_dist.classifiers.members.tensor_file import (
    by_prefix,
    checksum,
    decode_tensors,
    encode_tensors,
    prefixed,
)
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.store.locations import Location, store_path

Progress = Callable[[int, int], object]
# Raise it when a change to the trainer makes earlier snapshots mean something else.
_TRAINER_VERSION = 2


class Checkpoints(Protocol):
    """What the trainer needs of a store, which may be in another process."""

    def load(self, index: int) -> Snapshot | None: ...

    def save(self, index: int, snapshot: Snapshot) -> None: ...

    def advance(self, indices: Sequence[int], epoch: int) -> None: ...


class CheckpointStore:
    """The latest snapshot of each member: in a folder, or in memory if there is none."""

    def __init__(self, folder: Location | None, on_advance: Callable[[int], object] | None = None) -> None:
        self._folder = folder
        self._on_advance = on_advance
        self._in_memory: dict[int, Snapshot] = {}
        self._epochs: dict[int, int] = {}
        self._done = 0

    def load(self, index: int) -> Snapshot | None:
        if self._folder is None:
            return self._in_memory.get(index)
        if (decoded := decode_tensors((self._folder / _file_name(index)).read() or b"")) is None:
            return None  # A damaged snapshot costs only the time to train its member again.
        header, arrays = decoded[0], by_prefix(decoded[1])
        return Snapshot(**header, best_weights=arrays["best"], resume=arrays["resume"])

    def save(self, index: int, snapshot: Snapshot) -> None:
        if self._folder is None:
            self._in_memory[index] = snapshot
            return
        header = {"epoch": snapshot.epoch, "best_epoch": snapshot.best_epoch, "best_loss": snapshot.best_loss}
        arrays = prefixed("best", snapshot.best_weights) | prefixed("resume", snapshot.resume)
        (self._folder / _file_name(index)).write(encode_tensors(header, arrays))

    def advance(self, indices: Sequence[int], epoch: int) -> None:
        self._done += sum(epoch - self._epochs.get(index, 0) for index in indices)
        self._epochs.update(dict.fromkeys(indices, epoch))
        if self._on_advance is not None:
            self._on_advance(self.epochs_done())

    def epochs_done(self) -> int:
        """Summed over the members."""
        return self._done


def folder_for(training: Training, checkpoints: str | Path | Location) -> Location:
    """A subfolder named by all that decides the result, so other data or settings never find it."""
    settings = {field.name: getattr(training, field.name) for field in fields(training)}
    arrays: Arrays = {name: settings.pop(name) for name in ("inputs", "labels", "held_out")}
    if not (network := training.members[0].network).is_built_in:
        from edcap_dist.classifiers.members.networks import behaviour_of

        described = replace(network, kind=behaviour_of(network, training.inputs[:4]))
        settings["members"] = [replace(member, network=described) for member in training.members]
    # Existing folders are named by the text that these classes have, and `Architecture` was `Network` there.
    text = repr((_TRAINER_VERSION, settings)).replace("Architecture(", "Network(")
    folder = store_path(checkpoints) / checksum(text, arrays)[:24]
    # Both fail now, and not at the first checkpoint, where there is no such disk or bucket.
    try:
        folder.make_folder()
        folder.names()
    except RunError as error:
        raise InputError(f"Cannot keep checkpoints in {folder.parent}. {error}") from None
    return folder


def _file_name(index: int) -> str:
    return f"member-{index}.safetensors"
