"""The Ray actors of one call, kept in step with a cluster whose nodes come and go."""

import os
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import cloudpickle
import ray

from edcap_dist.core.errors import InputError, RunError
from edcap_dist.runtime.cluster.placement import NODE_LABEL, Allocator, Placement, cluster_resources
from edcap_dist.runtime.executor import Take, Task, WorkerContext, Workload

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels


@ray.remote
class WorkerActor:
    def __init__(self) -> None:
        self._loaded = ExitStack()

    # Not the constructor, whose errors Ray reports as a death.
    def load(
        self, pickled: bytes, on_gpu: bool, sees_gpus: bool, threads: int
    ) -> tuple[str, Any, str | None]:
        """Returns this node's id, the result of the warm-up, and why it has left its GPU if it has."""
        self._loaded.close()
        self._state = None  # An earlier model may fill the GPU.
        if not sees_gpus:
            # Ray leaves a node's GPUs in sight of every actor, and each would open a context on one.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._workload: Workload = pickle.loads(pickled)
        self._context, self._limited = WorkerContext(on_gpu), set[int]()
        self._state, warm_up = self._loaded.enter_context(self._workload.loaded(self._context, threads))
        if self._workload.stores_labels:
            # While the driver plans and makes the store, and not when this actor's first shard is waiting.
            threading.Thread(target=import_module, args=("edcap_dist.store.labels",), daemon=True).start()
        return ray.get_runtime_context().get_node_id(), warm_up, self._context.fallback

    def join(self, labels: "Labels") -> None:
        try:
            labels.prove_shared()
        except RunError as error:
            raise RunError(f"On node {ray.util.get_node_ip_address()}: {error}") from error
        self._context.labels = labels

    def run(self, task: Task) -> Any:
        if (thread := threading.get_ident()) not in self._limited:
            self._limited.add(thread)
            self._workload.limit_this_thread()
        return task(self._state)


@dataclass(eq=False)
class PendingTask:
    task: Task
    failed_on: list[str | None] = field(default_factory=list)  # a node for each failed attempt


class Backlog:
    def __init__(self, take: Take) -> None:
        self._take, self._waiting = take, deque[PendingTask]()

    def __bool__(self) -> bool:
        if not self._waiting and (task := self._take()) is not None:
            self._waiting.append(PendingTask(task))
        return bool(self._waiting)

    def pop(self) -> PendingTask:
        return self._waiting.popleft()

    def put_back(self, tasks: Iterable[PendingTask]) -> None:
        """They go first, so that one that always fails is soon found out."""
        self._waiting.extendleft(tasks)


@dataclass(eq=False)
class Actor:
    handle: Any
    placement: Placement
    node: str | None = None
    loaded: bool = False
    fallback: str | None = None  # why it has left its GPU
    warm_up: Any = None  # its result
    labels: "Labels | None" = None  # with its own token
    proven: bool = False  # it has read that token from the store
    leaving: bool = False  # it gets no more work
    tasks: set[PendingTask] = field(default_factory=set)
    errors: int = 0  # in a row
    heard: float = 0.0  # when it last answered, or was given work while it had none
    longest: float = 0.0  # the seconds that it has taken to answer


@dataclass(frozen=True)
class Reply:
    actor: Actor
    pending: PendingTask | None  # None for the steps of its start
    outcome: "Future[Any]"


class ActorPool:
    def __init__(self, can_grow: bool) -> None:
        self._can_grow, self.resources = can_grow, cluster_resources(can_grow)
        self.actors: dict[Actor, None] = {}  # as a set in order of age
        # Unlike `ray.wait`, a queue costs the same for any number of calls in flight.
        self._replies: SimpleQueue[Reply] = SimpleQueue()

    def load(self, workload: Workload, workers: int | None) -> None:
        """Turn to a workload. Actors that served the last one load it, since a new process takes seconds to start."""
        self._allocator, self._given_up = Allocator(workload, workers), Counter[Placement]()
        self.refresh()
        try:
            # As bytes, since Ray would hand over the model's own arrays read-only.
            self._workload = ray.put(cloudpickle.dumps(workload))
        except Exception as error:
            raise InputError(f"The model cannot be sent to Ray's workers: {error}") from error
        self.release(lambda actor: actor.placement not in self.allocation.counts)
        # With several threads, one that is still loading the last model might finish that after this one.
        self.release(lambda actor: not actor.loaded and actor.placement.concurrency > 1)
        earlier, self.actors = self.actors, {}
        for actor in earlier:
            self._load(Actor(actor.handle, actor.placement, actor.node))

    def close(self) -> None:
        for actor in list(self.actors):
            self.dismiss(actor)

    def refresh(self) -> None:
        if self._can_grow:
            self.resources = cluster_resources(can_grow=True)
        self.allocation = self._allocator.allocate(self.resources)

    def fill(self, spares: bool) -> None:
        """Start the actors that are missing, and let go of those that no longer suit the cluster.

        An autoscaler sees actors that wait for room, and unlike other requests they end with the driver.
        """
        counts, spare = self.allocation.counts, self.allocation.spare
        wanted = Counter(
            {placement: max(1, count - self._given_up[placement]) for placement, count in counts.items()}
        )
        if spares and spare and not self._given_up:
            wanted[spare] += max(1, sum(actor.loaded for actor in self.actors if actor.placement == spare))
        avoided = {placement: placement.avoids for placement in wanted}
        for actor in sorted(self.actors, key=lambda actor: not actor.loaded):
            actor.leaving |= wanted[actor.placement] < 1 or actor.node in avoided[actor.placement]
            if not actor.leaving:
                wanted[actor.placement] -= 1
        self.release(lambda actor: actor.leaving)
        for placement in wanted.elements():
            self._start(placement)

    def leave_gpus(self) -> None:
        """After an actor could not use its GPU. If none could, the work goes to the cluster's cores."""
        if all(actor.fallback for actor in self.actors if actor.placement.gpu_share):
            self._allocator = replace(
                self._allocator, workload=replace(self._allocator.workload, can_use_gpu=False)
            )
            self.refresh()

    def shrink(self, actor: Actor) -> bool:
        """After it ran out of memory: leave its room to the others on its node. False if there are none."""
        crowded = any(other.node == actor.node for other in self.actors if other is not actor)
        if crowded:
            self._given_up[actor.placement] += 1
        return crowded

    def admit(self, actor: Actor, labels: "Labels") -> None:
        actor.labels = labels.with_fresh_token()
        self._expect(actor, None, actor.handle.join.remote(actor.labels))

    def send(self, actor: Actor, pending: PendingTask) -> None:
        if not actor.tasks:
            actor.heard = time.monotonic()
        actor.tasks.add(pending)
        self._expect(actor, pending, actor.handle.run.remote(pending.task))

    def replies(self, seconds: float) -> list[Reply]:
        """All that have come, after waiting at most so long for the first."""
        try:
            first = self._replies.get(timeout=seconds)
        except Empty:
            return []
        return [first, *(self._replies.get() for _ in range(self._replies.qsize()))]

    def release(self, which: Callable[[Actor], bool]) -> None:
        """Dismiss these actors, unless they have work."""
        for actor in [actor for actor in self.actors if not actor.tasks and which(actor)]:
            self.dismiss(actor)

    def dismiss(self, actor: Actor) -> None:
        del self.actors[actor]
        ray.kill(actor.handle)

    def _start(self, placement: Placement) -> None:
        handle = WorkerActor.options(  # type: ignore[attr-defined]
            num_cpus=placement.threads,
            num_gpus=placement.gpu_share,
            max_concurrency=placement.concurrency,
            label_selector={NODE_LABEL: f"!in({','.join(placement.avoids)})"} if placement.avoids else None,
        ).remote()
        self._load(Actor(handle, placement))

    def _load(self, actor: Actor) -> None:
        self.actors[actor] = None
        on_gpu, threads = actor.placement.gpu_share > 0, actor.placement.threads
        # With device="cuda", a black box may look for a GPU itself.
        sees_gpus = on_gpu or self._allocator.workload.device == "cuda"
        self._expect(actor, None, actor.handle.load.remote(self._workload, on_gpu, sees_gpus, threads))

    def _expect(self, actor: Actor, pending: PendingTask | None, call: Any) -> None:
        call.future().add_done_callback(lambda outcome: self._replies.put(Reply(actor, pending, outcome)))
