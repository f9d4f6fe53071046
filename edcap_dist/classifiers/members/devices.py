"""How cohorts run on each device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch

from edcap_dist.classifiers.members.member_batch import MemberBatch
from edcap_dist.classifiers.members.plan import Device, Training
from edcap_dist.core.errors import InputError

_MOST_STREAMS = 16


def choose_device(wanted: Device, worthwhile: bool) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no CUDA device. Use 'cpu' or 'auto'.")
    on_gpu = wanted == "cuda" or (wanted == "auto" and worthwhile and torch.cuda.is_available())
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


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


class Lane:
    """Runs a cohort's steps one call at a time."""

    def __init__(self, member_batch: MemberBatch) -> None:
        self.member_batch = member_batch

    def active(self) -> AbstractContextManager[object]:
        """Whatever touches the cohort does so inside this."""
        return nullcontext()

    def step(self) -> None:
        self.member_batch.step()

    def leaves_room(self, lanes: int) -> bool:
        """Whether another lane should run beside this one and those before it."""
        return False


class StreamLane(Lane):
    """On a GPU a small step is nearly all launch overhead and fills little of the device.

    So each cohort records its step once as a CUDA graph, and replays it on a stream of its own.
    """

    def __init__(self, member_batch: MemberBatch) -> None:
        super().__init__(member_batch)
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        self.active = partial(torch.cuda.stream, self._stream)  # type: ignore[method-assign]
        self._run = member_batch.step
        with self.active():
            member_batch.rehearse()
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

    def leaves_room(self, lanes: int) -> bool:
        free, total = torch.cuda.mem_get_info()
        return lanes < _MOST_STREAMS and free > total / 2
