"""The actors of one call, kept in step with a cluster whose nodes come and go."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import cloudpickle
import ray

from edcap_dist.cluster.actor import ScanActor
from edcap_dist.cluster.backlog import Errand
from edcap_dist.cluster.placement import Needs, Seat
from edcap_dist.cluster.resources import NODE_LABEL, survey
from edcap_dist.errors import InputError
from edcap_dist.scanning.worker import Speed

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels


@dataclass(eq=False)
class Actor:
    handle: Any
    seat: Seat
    node: str | None = None  # known, like the speed, once it has loaded the model
    speed: Speed | None = None
    labels: "Labels | None" = None  # with its own token
    proven: bool = False  # it has read that token from the store
    leaving: bool = False  # it gets no more work
    errands: set[Errand] = field(default_factory=set)
    errors: int = 0  # in a row
    heard: float = 0.0  # when it last answered, or was given work while it had none
    longest: float = 0.0  # the seconds that it has taken to answer


@dataclass(frozen=True)
class Answer:
    actor: Actor
    errand: Errand | None  # None for the steps of its start
    outcome: "Future[Any]"


class Crew:
    def __init__(self, can_grow: bool) -> None:
        self._can_grow = can_grow
        self.actors: dict[Actor, None] = {}  # as a set in order of age
        # Unlike `ray.wait`, a queue costs the same for any number of calls in flight.
        self._answers: SimpleQueue[Answer] = SimpleQueue()

    def take_on(self, needs: Needs) -> None:
        """Turn to a model. Actors that served the last one load it, since a new process takes seconds to start."""
        self._needs, self._given_up = needs, Counter[Seat]()
        self.look_around()
        try:
            # As bytes, since Ray would hand over the model's own arrays read-only.
            self._subject = ray.put(cloudpickle.dumps(needs.subject))
        except Exception as error:
            raise InputError(f"The model cannot be sent to Ray's workers: {error}") from error
        self.release(lambda actor: actor.seat not in self.placement.seats)
        # With several threads, one that is still loading the last model might finish that after this one.
        self.release(lambda actor: actor.speed is None and actor.seat.concurrency > 1)
        veterans, self.actors = self.actors, {}
        for actor in veterans:
            self._load(Actor(actor.handle, actor.seat, actor.node))

    def disband(self) -> None:
        for actor in list(self.actors):
            self.dismiss(actor)

    def look_around(self) -> None:
        self.resources = survey(self._can_grow)
        self.placement = self._needs.place(self.resources)

    def fill(self, spares: bool) -> None:
        """Start the actors that are missing, and let go of those that no longer suit the cluster.

        An autoscaler sees actors that wait for room, and unlike other requests they end with the driver.
        """
        seats, spare = self.placement.seats, self.placement.spare
        wanted = Counter({seat: max(1, count - self._given_up[seat]) for seat, count in seats.items()})
        if spares and spare and not self._given_up:
            wanted[spare] += max(1, sum(bool(actor.speed) for actor in self.actors if actor.seat == spare))
        avoided = {seat: seat.avoids for seat in wanted}
        for actor in sorted(self.actors, key=lambda actor: actor.speed is None):
            actor.leaving |= wanted[actor.seat] < 1 or actor.node in avoided[actor.seat]
            if not actor.leaving:
                wanted[actor.seat] -= 1
        self.release(lambda actor: actor.leaving)
        for seat in wanted.elements():
            self._start(seat)

    def give_up_seat(self, actor: Actor) -> bool:
        """After it ran out of memory: leave its room to the others on its node. False if there are none."""
        crowded = any(other.node == actor.node for other in self.actors if other is not actor)
        if crowded:
            self._given_up[actor.seat] += 1
        return crowded

    def admit(self, actor: Actor, labels: "Labels") -> None:
        actor.labels = labels.with_fresh_token()
        self._expect(actor, None, actor.handle.join.remote(actor.labels))

    def send(self, actor: Actor, errand: Errand) -> None:
        if not actor.errands:
            actor.heard = time.monotonic()
        actor.errands.add(errand)
        self._expect(actor, errand, actor.handle.run.remote(errand.task, actor.proven))

    def answers(self, seconds: float) -> list[Answer]:
        """All that have come, after waiting at most so long for the first."""
        try:
            first = self._answers.get(timeout=seconds)
        except Empty:
            return []
        return [first, *(self._answers.get() for _ in range(self._answers.qsize()))]

    def release(self, which: Callable[[Actor], bool]) -> None:
        """Dismiss these actors, unless they have work."""
        for actor in [actor for actor in self.actors if not actor.errands and which(actor)]:
            self.dismiss(actor)

    def dismiss(self, actor: Actor) -> None:
        del self.actors[actor]
        ray.kill(actor.handle)

    def _start(self, seat: Seat) -> None:
        handle = ScanActor.options(  # type: ignore[attr-defined]
            num_cpus=seat.threads,
            num_gpus=seat.gpu_share,
            max_concurrency=seat.concurrency,
            label_selector={NODE_LABEL: f"!in({','.join(seat.avoids)})"} if seat.avoids else None,
        ).remote()
        self._load(Actor(handle, seat))

    def _load(self, actor: Actor) -> None:
        self.actors[actor] = None
        on_gpu, threads = actor.seat.gpu_share > 0, actor.seat.threads
        self._expect(actor, None, actor.handle.load.remote(self._subject, on_gpu, threads))

    def _expect(self, actor: Actor, errand: Errand | None, call: Any) -> None:
        call.future().add_done_callback(lambda outcome: self._answers.put(Answer(actor, errand, outcome)))
