"""The executor on Ray. It gets each task done once, whatever happens to the actors."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, RuntimeEnvSetupError

from edcap_dist.core import hardware
from edcap_dist.core.errors import EdcapError, InputError, RunError, WrongResultError
from edcap_dist.runtime.cluster import metrics, shipping
from edcap_dist.runtime.cluster.pool import Actor, ActorPool, Backlog, PendingTask, Reply
from edcap_dist.runtime.executor import Capacity, Executor, Take, Value

if TYPE_CHECKING:
    from edcap_dist.store.labels import Labels

# Failures of one task, or of each actor's start, before the scan gives up.
MOST_ATTEMPTS = 4
# An actor that raises this often in a row may be at fault itself, as after a CUDA error.
MOST_ERRORS = 2
REVIEW_SECONDS = 0.5
# Actors that are still starting get this long to prove that they share the store, before work begins.
GATHER_SECONDS = 30.0
# A shorter scan would be over before a new node had booted.
GROW_AFTER_SECONDS = 30.0
IDLE_SECONDS = 10.0
# An actor has hung if it is silent for this long, and for this many times the slowest answer so far.
SILENT_SECONDS, SILENT_FACTOR = 300.0, 20
_CAUSES: dict[type, str] = {OutOfMemoryError: "memory", TimeoutError: "silent"}


class RayExecutor(Executor):
    def __init__(self, pool: ActorPool, start_timeout: float) -> None:
        self._pool, self._start_timeout = pool, start_timeout
        self._backlog = Backlog(lambda: None)
        self._failed_starts, self._slowest = 0, 0.0

    def start(self) -> tuple[Capacity, Any]:
        pool, began = self._pool, time.monotonic()
        while True:
            pool.refresh()
            pool.fill(spares=False)
            placement, actors = next(iter(pool.allocation.counts.items()))
            ready = [each for each in pool.actors if each.loaded and each.placement == placement]
            # One that has left its GPU says nothing of the others' speed.
            if ready := [
                each for each in ready if not each.fallback or time.monotonic() - began > GATHER_SECONDS
            ]:
                break
            self._require_start(began)
            list(self._results())
        gpus, slots = math.ceil(actors * placement.gpu_share), actors * placement.slots
        helpers = sum(pool.allocation.counts.values()) - actors
        place = f"on {gpus} GPU{'s' * (gpus > 1)}" if gpus else "on the CPU"
        description = (
            f"{actors} Ray actor{'s' * (actors > 1)} {place}" + f", and {helpers} on the CPU" * bool(helpers)
        )
        return Capacity(slots, gpus or slots, description), ready[0].warm_up

    def run(self, take: Take, labels: "Labels | None" = None) -> Generator[Any]:
        pool, self._backlog = self._pool, Backlog(take)
        began = last_ready = time.monotonic()
        reviewed, gathering = -math.inf, labels is not None and len(pool.resources.nodes) > 1
        try:
            while self._backlog or any(actor.tasks for actor in pool.actors):
                if (now := time.monotonic()) - reviewed >= REVIEW_SECONDS:
                    reviewed = now
                    self._review(spares=now - began >= GROW_AFTER_SECONDS)
                if ready := self._ready(labels):
                    last_ready = now
                metrics.set_workers(len(ready))
                self._require_start(last_ready)
                gathering &= len(ready) < pool.allocation.fitting and now - began < GATHER_SECONDS
                if not gathering:
                    self._hand_out(ready)
                yield from self._results()
        finally:
            metrics.set_workers(0)
            for actor in list(pool.actors):
                if actor.tasks or (actor.labels and not actor.proven):
                    pool.dismiss(actor)
                actor.labels, actor.proven = None, False

    def share(self, value: Value) -> Callable[[], Value]:
        return partial(_fetch, ray.put(value))

    def _ready(self, labels: "Labels | None") -> list[Actor]:
        """The actors that may work: they have loaded the model, and have proved that they see the store."""
        loaded = [actor for actor in self._pool.actors if actor.loaded]
        if labels is None:
            return loaded
        for actor in loaded:
            if actor.labels is None:
                self._pool.admit(actor, labels)
        return [actor for actor in loaded if actor.proven]

    def _hand_out(self, actors: list[Actor]) -> None:
        """One task beyond what an actor computes at once is sent to it, so that it never idles between two."""
        while actors := [
            each for each in actors if len(each.tasks) <= each.placement.slots and not each.leaving
        ]:
            for actor in sorted(actors, key=lambda actor: (len(actor.tasks), not actor.placement.gpu_share)):
                if not self._backlog:
                    return
                self._pool.send(actor, self._backlog.pop())

    def _results(self) -> Iterator[Any]:
        for reply in self._pool.replies(REVIEW_SECONDS):
            actor = reply.actor
            if actor not in self._pool.actors:
                continue  # Its work has gone to others.
            try:
                result = reply.outcome.result()
            except RayTaskError as error:
                self._raised(reply, error)
            except RayError as error:
                self._died(actor, error)
            else:
                waited, actor.heard = time.monotonic() - actor.heard, time.monotonic()
                if reply.pending is not None:
                    actor.tasks.remove(reply.pending)
                    actor.errors, actor.longest = 0, max(actor.longest, waited)
                    self._slowest = max(self._slowest, waited)
                    metrics.count("edcap_tasks")
                    yield result
                elif not actor.loaded:
                    self._loaded(actor, *result)
                else:
                    actor.proven = True

    def _loaded(self, actor: Actor, node: str, warm_up: Any, fallback: str | None) -> None:
        if fallback and not any(other.fallback == fallback for other in self._pool.actors):
            hardware.say_fallback(fallback)
        actor.node, actor.warm_up, actor.fallback = node, warm_up, fallback
        actor.loaded, self._failed_starts = True, 0
        if fallback:
            self._pool.leave_gpus()

    def _review(self, spares: bool) -> None:
        pool, now = self._pool, time.monotonic()
        pool.refresh()
        silence = max(SILENT_SECONDS, SILENT_FACTOR * self._slowest) if self._slowest else math.inf
        for actor in [actor for actor in pool.actors if actor.tasks and now - actor.heard > silence]:
            self._died(actor, TimeoutError(f"An actor gave no answer for {silence:.0f} s."))
        if not self._backlog:
            self._relieve_cpus()
        if self._backlog:
            pool.fill(spares)
        else:
            # A GPU waits for as long as it may have to relieve a CPU.
            helped = any(actor.tasks and not actor.placement.gpu_share for actor in pool.actors)
            pool.release(
                lambda actor: now - actor.heard > IDLE_SECONDS and not (helped and actor.placement.gpu_share)
            )

    def _relieve_cpus(self) -> None:
        """At the end, an idle GPU takes over from a CPU that has been slower than it ever was."""
        actors, now = list(self._pool.actors), time.monotonic()
        idle = [
            each.longest for each in actors if each.placement.gpu_share and each.loaded and not each.tasks
        ]
        for actor in actors:
            if idle and actor.tasks and not actor.placement.gpu_share and now - actor.heard > min(idle):
                self._take_back(actor)

    def _raised(self, reply: Reply, error: RayTaskError) -> None:
        actor, pending, cause = reply.actor, reply.pending, error.cause
        metrics.count("edcap_failures", cause="raised")
        if isinstance(cause, WrongResultError):
            raise cause from error
        if missing := shipping.missing_module(error):
            raise missing from None
        message = str(cause) if isinstance(cause, EdcapError) else f"A worker raised {cause!r}"
        if pending is None or isinstance(cause, InputError):
            raise (InputError if isinstance(cause, InputError) else RunError)(message) from error
        self._blame([pending], actor, message, error)
        actor.tasks.remove(pending)
        self._backlog.put_back([pending])
        actor.errors += 1
        if actor.errors >= MOST_ERRORS:
            self._take_back(actor)

    def _died(self, actor: Actor, error: Exception) -> None:
        if isinstance(error, RuntimeEnvSetupError):
            raise shipping.setup_failure(error) from None
        if missing := shipping.missing_module(error):
            raise missing from None
        metrics.count("edcap_failures", cause=_CAUSES.get(type(error), "died"))
        crowded = isinstance(error, OutOfMemoryError) and self._pool.shrink(actor)
        if not crowded:
            self._blame(actor.tasks, actor, str(error), error)
            self._failed_starts += not actor.loaded
        if self._failed_starts >= MOST_ATTEMPTS * sum(self._pool.allocation.counts.values()):
            raise RunError(f"Ray actors died {self._failed_starts} times as they started. {error}") from error
        self._take_back(actor)

    def _blame(self, tasks: Iterable[PendingTask], actor: Actor, message: str, error: Exception) -> None:
        for pending in tasks:
            pending.failed_on.append(actor.node)
            if len(pending.failed_on) >= MOST_ATTEMPTS:
                # Spot nodes tend to go together, which is no fault of the task.
                self._pool.refresh()
                alive = {node.id for node in self._pool.resources.nodes}
                if sum(node in alive for node in pending.failed_on) >= MOST_ATTEMPTS:
                    raise RunError(f"A shard failed {MOST_ATTEMPTS} times. {message}") from error

    def _take_back(self, actor: Actor) -> None:
        self._pool.dismiss(actor)
        # Ray may not reach an actor to kill it, and that one may yet finish a write.
        if actor.labels is not None:
            actor.labels.revoke()
        self._backlog.put_back(actor.tasks)

    def _require_start(self, since: float) -> None:
        if time.monotonic() - since > self._start_timeout:
            placement, free = next(iter(self._pool.allocation.counts)), ray.available_resources()
            raise RunError(
                f"No Ray actor was ready within {self._start_timeout:g} s. Each needs {placement.threads} CPU and "
                f"{placement.gpu_share:g} GPU; the cluster has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free."
            )


@lru_cache(maxsize=4)
def _fetch(shared: "ray.ObjectRef") -> Any:
    return ray.get(shared)
