"""Hands tasks to Ray actors, and gets each done once whatever befalls them."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from edcap_dist.cluster.actor import fetch
from edcap_dist.cluster.backlog import Backlog, Errand
from edcap_dist.cluster.crew import Actor, Answer, Crew
from edcap_dist.engines.faults import KernelFault
from edcap_dist.errors import EdcapError, InputError, RunError
from edcap_dist.scanning.runner import Capacity, Runner, Take, Value

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels

# Failures of one task, or of each actor's start, before the scan gives up.
MOST_ATTEMPTS = 4
# An actor that raises this often in a row may be at fault itself, as after a CUDA error.
MOST_ERRORS = 2
REVIEW_SECONDS = 0.5
# Actors that are still starting get this long to prove that they share the store, before work begins.
MUSTER_SECONDS = 30.0
# A shorter scan would be over before a new node had booted.
GROW_AFTER_SECONDS = 30.0
IDLE_SECONDS = 10.0
# An actor has hung if it is silent for this long, and for this many times the slowest answer so far.
SILENT_SECONDS, SILENT_FACTOR = 300.0, 20


class RayRunner(Runner):
    def __init__(self, crew: Crew, start_timeout: float) -> None:
        self._crew, self._start_timeout = crew, start_timeout
        self._backlog = Backlog(lambda: None)
        self._failed_starts, self._slowest = 0, 0.0

    def measure(self) -> Capacity:
        crew, began = self._crew, time.monotonic()
        while True:
            crew.look_around()
            crew.fill(spares=False)
            seat, actors = next(iter(crew.placement.seats.items()))
            if speed := next((each.speed for each in crew.actors if each.speed and each.seat == seat), None):
                break
            self._require_start(began)
            list(self._results())
        gpus, slots = math.ceil(actors * seat.gpu_share), actors * seat.concurrency
        helpers = sum(crew.placement.seats.values()) - actors
        place = f"on {gpus} GPU{'s' * (gpus > 1)}" if gpus else "on the CPU"
        description = (
            f"{actors} Ray actor{'s' * (actors > 1)} {place}" + f", and {helpers} on the CPU" * bool(helpers)
        )
        return Capacity(speed, slots, gpus or slots, description)

    def perform(self, take: Take, labels: "Labels | None") -> Generator[Any]:
        crew, self._backlog = self._crew, Backlog(take)
        began = last_ready = time.monotonic()
        reviewed, mustering = -math.inf, labels is not None and len(crew.resources.nodes) > 1
        try:
            while self._backlog or any(actor.errands for actor in crew.actors):
                if (now := time.monotonic()) - reviewed >= REVIEW_SECONDS:
                    reviewed = now
                    self._review(spares=now - began >= GROW_AFTER_SECONDS)
                if ready := self._ready(labels):
                    last_ready = now
                self._require_start(last_ready)
                mustering &= len(ready) < crew.placement.fitting and now - began < MUSTER_SECONDS
                if not mustering:
                    self._hand_out(ready)
                yield from self._results()
        finally:
            for actor in list(crew.actors):
                if actor.errands or (actor.labels and not actor.proven):
                    crew.dismiss(actor)
                actor.labels, actor.proven = None, False

    def share(self, value: Value) -> Callable[[], Value]:
        return partial(fetch, ray.put(value))

    def _ready(self, labels: "Labels | None") -> list[Actor]:
        """The actors that may work: they have loaded the model, and have proved that they see the store."""
        loaded = [actor for actor in self._crew.actors if actor.speed]
        if labels is None:
            return loaded
        for actor in loaded:
            if actor.labels is None:
                self._crew.admit(actor, labels)
        return [actor for actor in loaded if actor.proven]

    def _hand_out(self, actors: list[Actor]) -> None:
        """One task beyond what an actor runs at once waits there, so that it never idles between two."""
        while actors := [
            each for each in actors if len(each.errands) <= each.seat.concurrency and not each.leaving
        ]:
            for actor in sorted(actors, key=lambda actor: (len(actor.errands), not actor.seat.gpu_share)):
                if not self._backlog:
                    return
                self._crew.send(actor, self._backlog.pop())

    def _results(self) -> Iterator[Any]:
        for answer in self._crew.answers(REVIEW_SECONDS):
            actor = answer.actor
            if actor not in self._crew.actors:
                continue  # Its work has gone to others.
            try:
                result = answer.outcome.result()
            except RayTaskError as error:
                self._raised(answer, error)
            except RayError as error:
                self._died(actor, error)
            else:
                waited, actor.heard = time.monotonic() - actor.heard, time.monotonic()
                if answer.errand is not None:
                    actor.errands.remove(answer.errand)
                    actor.errors, actor.longest = 0, max(actor.longest, waited)
                    self._slowest = max(self._slowest, waited)
                    yield result
                elif actor.speed is None:
                    (actor.node, actor.speed), self._failed_starts = result, 0
                else:
                    actor.proven = True

    def _review(self, spares: bool) -> None:
        crew, now = self._crew, time.monotonic()
        crew.look_around()
        silence = max(SILENT_SECONDS, SILENT_FACTOR * self._slowest) if self._slowest else math.inf
        for actor in [actor for actor in crew.actors if actor.errands and now - actor.heard > silence]:
            self._died(actor, TimeoutError(f"An actor gave no answer for {silence:.0f} s."))
        if not self._backlog:
            self._relieve_cpus()
        if self._backlog:
            crew.fill(spares)
        else:
            # A GPU waits for as long as it may have to relieve a CPU.
            helped = any(actor.errands and not actor.seat.gpu_share for actor in crew.actors)
            crew.release(
                lambda actor: now - actor.heard > IDLE_SECONDS and not (helped and actor.seat.gpu_share)
            )

    def _relieve_cpus(self) -> None:
        """At the end, an idle GPU takes over from a CPU that has been slower than it ever was."""
        actors, now = list(self._crew.actors), time.monotonic()
        idle = [each.longest for each in actors if each.seat.gpu_share and each.speed and not each.errands]
        for actor in actors:
            if idle and actor.errands and not actor.seat.gpu_share and now - actor.heard > min(idle):
                self._take_back(actor)

    def _raised(self, answer: Answer, error: RayTaskError) -> None:
        actor, errand, cause = answer.actor, answer.errand, error.cause
        if isinstance(cause, KernelFault):
            raise cause from error  # No other attempt may hide it.
        message = str(cause) if isinstance(cause, EdcapError) else f"A worker raised {cause!r}"
        if errand is None or isinstance(cause, InputError):
            raise (InputError if isinstance(cause, InputError) else RunError)(message) from error
        self._blame([errand], actor, message, error)
        actor.errands.remove(errand)
        self._backlog.put_back([errand])
        actor.errors += 1
        if actor.errors >= MOST_ERRORS:
            self._take_back(actor)

    def _died(self, actor: Actor, error: Exception) -> None:
        crowded = isinstance(error, OutOfMemoryError) and self._crew.give_up_seat(actor)
        if not crowded:
            self._blame(actor.errands, actor, str(error), error)
            self._failed_starts += actor.speed is None
        if self._failed_starts >= MOST_ATTEMPTS * sum(self._crew.placement.seats.values()):
            raise RunError(f"Ray actors died {self._failed_starts} times as they started. {error}") from error
        self._take_back(actor)

    def _blame(self, errands: Iterable[Errand], actor: Actor, message: str, error: Exception) -> None:
        for errand in errands:
            errand.failed_on.append(actor.node)
            if len(errand.failed_on) >= MOST_ATTEMPTS:
                # Spot nodes tend to go together, which is no fault of the task.
                self._crew.look_around()
                alive = {node.id for node in self._crew.resources.nodes}
                if sum(node in alive for node in errand.failed_on) >= MOST_ATTEMPTS:
                    raise RunError(f"A shard failed {MOST_ATTEMPTS} times. {message}") from error

    def _take_back(self, actor: Actor) -> None:
        self._crew.dismiss(actor)
        # Ray may not reach an actor to kill it, and that one may yet finish a write.
        if actor.labels is not None:
            actor.labels.revoke()
        self._backlog.put_back(actor.errands)

    def _require_start(self, since: float) -> None:
        if time.monotonic() - since > self._start_timeout:
            seat, free = next(iter(self._crew.placement.seats)), ray.available_resources()
            raise RunError(
                f"No Ray actor was ready within {self._start_timeout:g} s. Each needs {seat.threads} CPU and "
                f"{seat.gpu_share:g} GPU; the cluster has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free."
            )
