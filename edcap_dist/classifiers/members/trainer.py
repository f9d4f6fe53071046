"""The one loop that trains members, in the calling process or in a Ray Train worker."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from math import ceil

import torch

from edcap_dist.classifiers.members.checkpoints import Checkpoints
from edcap_dist.classifiers.members.member_batch import MemberBatch
from edcap_dist.classifiers.members.networks import choose_device
from edcap_dist.classifiers.members.plan import Architecture, Device, Training
from edcap_dist.core.errors import RunError

# Members are validated after whole epochs, and no sooner than this many steps after the last time.
_STEPS_BETWEEN_CHECKS = 50
_SECONDS_BETWEEN_SAVES = 2.0
_LARGEST_SHARE_OF_TIME_SAVING = 0.03
# On the CPU, a stack is cut where a layer of it would outgrow the cache.
_CACHED_VALUES, _FEWEST_STACKED = 1 << 17, 16

_MOST_STREAMS = 16


class Stepper:
    """Runs the steps of a batch of members, one call at a time."""

    def __init__(self, member_batch: MemberBatch) -> None:
        self.member_batch = member_batch

    def active(self) -> AbstractContextManager[object]:
        """Whatever touches the members does so inside this."""
        return nullcontext()

    def step(self) -> None:
        self.member_batch.step()

    def leaves_room(self, steppers: int) -> bool:
        """Whether another stepper should run beside this one and those before it."""
        return False


class CudaGraphStepper(Stepper):
    """Records the step once as a CUDA graph, and replays it on a stream of its own.

    On a GPU a small step is nearly all launch overhead and fills little of the device.
    """

    def __init__(self, member_batch: MemberBatch) -> None:
        super().__init__(member_batch)
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        self.active = partial(torch.cuda.stream, self._stream)  # type: ignore[method-assign]
        self._run = member_batch.step
        with self.active():
            member_batch.warm_up()
            # A recording would silently freeze any Python logic in a user's module.
            if member_batch.network.is_built_in:
                graph = torch.cuda.CUDAGraph()
                self._stream.synchronize()
                # Not `torch.cuda.graph`, which empties the allocator's cache for every member.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    member_batch.step()
                finally:
                    graph.capture_end()
                self._run = graph.replay

    def step(self) -> None:
        with self.active():
            self._run()

    def leaves_room(self, steppers: int) -> bool:
        free, total = torch.cuda.mem_get_info()
        return steppers < _MOST_STREAMS and free > total / 2


def train_members(
    training: Training, indices: Sequence[int], store: Checkpoints, wanted: Device, resumable: bool
) -> None:
    """Trains these members from where the store has them, and leaves them with it, finished.

    resumable: whether unfinished members are worth saving too.
    """
    device = choose_device(wanted, training.suits_a_gpu(), training.members[0].network)
    waiting = _grouped(training, indices, store, device.type == "cuda")
    try:
        with torch_settings(training, device):
            inputs = torch.tensor(training.inputs, device=device)
            while waiting:
                _run(_open_steppers(training, waiting, inputs, store), store, resumable)
                if device.type == "cuda":
                    torch.cuda.empty_cache()
    except torch.OutOfMemoryError as error:
        raise RunError(f"The GPU ran out of memory. Try a batch_size below {training.batch_size}.") from error


@contextmanager
def torch_settings(training: Training, device: torch.device) -> Iterator[None]:
    """Sets torch up for training, and gives the caller's settings and random state back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda":
            torch.cuda.manual_seed(training.seed)
            stack.callback(torch.cuda.synchronize)
        if device.type == "cuda" or not training.suits_a_gpu():
            # Operations this small lose more in waking threads than they gain, above all on a busy machine.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def _grouped(training: Training, indices: Sequence[int], store: Checkpoints, on_gpu: bool) -> list[list[int]]:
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


def _open_steppers(
    training: Training, waiting: list[list[int]], inputs: torch.Tensor, store: Checkpoints
) -> list[Stepper]:
    """Takes as many waiting batches of members as the device runs side by side."""
    steppers: list[Stepper] = []
    while waiting and (not steppers or steppers[-1].leaves_room(len(steppers))):
        member_batch = MemberBatch(training, waiting.pop(0), inputs)
        for position, index in enumerate(member_batch.indices):
            if (snapshot := store.load(index)) is not None:
                member_batch.restore(position, snapshot)
        steppers.append(CudaGraphStepper(member_batch) if inputs.is_cuda else Stepper(member_batch))
    return steppers


def _run(steppers: list[Stepper], store: Checkpoints, resumable: bool) -> None:
    training = steppers[0].member_batch.training
    steps = training.steps_per_epoch
    epochs_between_checks = ceil(_STEPS_BETWEEN_CHECKS / steps)
    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
    while steppers:
        _run_epoch(steppers, steps)
        now = time.monotonic()
        save_all, saving = resumable and now >= next_save, 0.0
        for stepper in steppers:
            member_batch = stepper.member_batch
            finished = member_batch.epoch == training.epochs
            checked = finished or member_batch.epoch % epochs_between_checks == 0
            with stepper.active():
                if checked:
                    member_batch.validate()
                if finished or save_all:
                    saving += _save(member_batch, store)
            if checked:
                store.advance(member_batch.indices, member_batch.epoch)
        if save_all:
            next_save = now + max(_SECONDS_BETWEEN_SAVES, saving / _LARGEST_SHARE_OF_TIME_SAVING)
        steppers = [stepper for stepper in steppers if stepper.member_batch.epoch < training.epochs]


def _run_epoch(steppers: list[Stepper], steps: int) -> None:
    for stepper in steppers:
        with stepper.active():
            stepper.member_batch.start_epoch()
    for _ in range(steps):
        for stepper in steppers:
            stepper.step()
    for stepper in steppers:
        stepper.member_batch.epoch += 1


def _save(member_batch: MemberBatch, store: Checkpoints) -> float:
    """Saves every member, and returns the seconds that it took."""
    start = time.monotonic()
    for position, index in enumerate(member_batch.indices):
        store.save(index, member_batch.snapshot(position))
    return time.monotonic() - start
