"""Hands shards to Ray actors, and replaces the actors that die."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from edcap_dist.cluster.actor import ScanActor
from edcap_dist.cluster.connection import Cluster
from edcap_dist.cluster.placement import Placement, place
from edcap_dist.errors import EdcapError, InputError, RunError
from edcap_dist.lowering.subject import Subject
from edcap_dist.options import ScanOptions
from edcap_dist.scanning.runner import Capacity, Runner, Take, Task
from edcap_dist.scanning.worker import Speed

if TYPE_CHECKING:
    from edcap_dist.scanning.store import Labels

# Deaths that one shard, or one actor's start, may cause before the scan gives up.
_MOST_ATTEMPTS = 4
_POLL_SECONDS = 0.5


@contextmanager
def ray_runner(cluster: Cluster, subject: Subject, options: ScanOptions, storing: bool) -> Iterator[Runner]:
    with cluster:
        import ray

        placement = place(
            subject, options, storing, cluster.workers, ray.cluster_resources(), cluster.address != "local"
        )
        runner = _RayRunner(ray, subject, placement, cluster.start_timeout)
        try:
            yield runner
        finally:
            runner.release()


@dataclass(eq=False)
class _Actor:
    handle: Any
    failed_starts: int
    speed: Speed | None = None  # known once it has loaded the model; until then it gets no work
    running: int = 0


class _RayRunner(Runner):
    def __init__(self, ray: Any, subject: Subject, placement: Placement, start_timeout: float) -> None:
        self._ray, self._placement, self._start_timeout = ray, placement, start_timeout
        try:
            self._subject = ray.put(subject)
        except Exception as error:
            raise InputError(f"The model cannot be sent to Ray's workers: {error}") from error
        self._actors: list[_Actor] = []
        self._calls: dict[Any, tuple[_Actor, Task | None]] = {}
        self._queue: deque[Task] = deque()  # the next shard, and those to try again
        self._attempts: Counter[int] = Counter()
        self._last_ready = time.monotonic()

    def measure(self) -> Capacity:
        self._fill()
        while not (speeds := [actor.speed for actor in self._actors if actor.speed]):
            self._collect()
        placement = self._placement
        slots = placement.actors * placement.concurrency
        place = f"on {placement.gpus} GPU{'s' * (placement.gpus > 1)}" if placement.gpus else "on the CPU"
        description = f"{placement.actors} Ray actor{'s' * (placement.actors > 1)} {place}"
        return Capacity(speeds[0], slots, placement.gpus or slots, description)

    def perform(self, take: Take, labels: "Labels | None") -> Generator[Any]:
        labels = labels and labels.with_fresh_token()
        self._fill()
        while self._has_work(take) or any(actor.running for actor in self._actors):
            # One call beyond what an actor runs at once waits there, so that it never idles between two.
            for depth in range(1, self._placement.concurrency + 2):
                for actor in self._actors:
                    if actor.speed and actor.running < depth and self._has_work(take):
                        task = self._queue.popleft()
                        self._calls[actor.handle.run.remote(task, labels)] = actor, task
                        actor.running += 1
            yield from self._collect()

    def release(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor.handle)

    def _has_work(self, take: Take) -> bool:
        if not self._queue and (task := take()):
            self._queue.append(task)
        return bool(self._queue)

    def _fill(self) -> None:
        while len(self._actors) < self._placement.actors:
            self._start()

    def _start(self, failed_starts: int = 0) -> None:
        placement = self._placement
        handle = (
            self._ray.remote(ScanActor)
            .options(
                num_cpus=placement.threads,
                num_gpus=placement.gpu_share,
                max_concurrency=placement.concurrency,
            )
            .remote()
        )
        actor = _Actor(handle, failed_starts)
        self._actors.append(actor)
        self._calls[handle.load.remote(self._subject, placement.gpu_share > 0)] = actor, None

    def _collect(self) -> list[Any]:
        """Wait a moment for one answer, and deal with it."""
        exceptions = self._ray.exceptions
        if any(actor.speed for actor in self._actors):
            self._last_ready = time.monotonic()
        elif time.monotonic() - self._last_ready > self._start_timeout:
            raise RunError(
                f"No Ray actor was ready within {self._start_timeout:g} s. Each needs {self._placement.threads} CPU "
                f"and {self._placement.gpu_share:g} GPU; the cluster has {self._ray.available_resources()} free."
            )
        for call in self._ray.wait(list(self._calls), timeout=_POLL_SECONDS)[0]:
            actor, shard = self._calls.pop(call)
            try:
                answer = self._ray.get(call)
            except exceptions.RayTaskError as error:
                cause = error.cause
                kind = InputError if isinstance(cause, InputError) else RunError
                raise kind(
                    str(cause) if isinstance(cause, EdcapError) else f"A worker raised {cause!r}"
                ) from error
            except exceptions.RayError as error:
                self._replace(actor, shard, error)
            else:
                if shard is not None:
                    actor.running -= 1
                    return [answer]
                actor.speed = answer
        return []

    def _replace(self, actor: _Actor, shard: Task | None, error: Exception) -> None:
        lost = [box for owner, box in [(actor, shard), *self._calls.values()] if owner is actor and box]
        self._calls = {call: work for call, work in self._calls.items() if work[0] is not actor}
        self._ray.kill(actor.handle)
        self._actors.remove(actor)
        self._queue.extend(lost)
        self._attempts.update(map(id, lost))
        failed_starts = 0 if actor.speed else actor.failed_starts + 1
        if max([failed_starts, *(self._attempts[id(box)] for box in lost)]) >= _MOST_ATTEMPTS:
            raise RunError(
                f"Ray actors died {_MOST_ATTEMPTS} times on the same work. The last: {error}"
            ) from error
        self._start(failed_starts)
