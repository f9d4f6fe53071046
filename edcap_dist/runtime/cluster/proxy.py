"""An object in an actor of its own. It is apart from Ray Train, which that actor would take a second to import."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from edcap_dist.core import hardware
from edcap_dist.runtime.cluster import shipping
from edcap_dist.runtime.cluster.placement import this_node


class Proxy:
    """An object that lives in an actor on this node, and whose methods any worker can call.

    `ray.train.report` would be a barrier for all ranks, and needs a disk that all nodes share.
    """

    def __init__(self, target: object, unawaited: str) -> None:
        """Calls of the method named `unawaited` return at once."""
        self._actor: Any = ray.remote(num_cpus=0, label_selector=this_node())(_Host).remote(target)
        self._unawaited = unawaited

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def fail(self, error: Exception) -> None:
        """Has the caller's next look raise this."""
        ray.get(self._actor.fail.remote(error))

    def note(self, text: str) -> None:
        """Has the caller's next look say this."""
        ray.get(self._actor.note.remote(text))

    def look(self) -> None:
        notes, error = ray.get(self._actor.news.remote())
        for note in notes:
            hardware.say_fallback(note)
        if error is not None:
            raise shipping.missing_module(error) or error

    def close(self) -> None:
        ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        reply = self._actor.call.remote(method, *arguments)
        try:
            return None if method == self._unawaited else ray.get(reply)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


class _Host:
    def __init__(self, target: object) -> None:
        self._target = target
        self._error: Exception | None = None
        self._notes: dict[str, bool] = {}  # whether each has been said

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._target, method)(*arguments)

    def fail(self, error: Exception) -> None:
        self._error = error

    def note(self, text: str) -> None:
        self._notes.setdefault(text, False)

    def news(self) -> tuple[list[str], Exception | None]:
        fresh, self._notes = (
            [text for text, said in self._notes.items() if not said],
            dict.fromkeys(self._notes, True),
        )
        return fresh, self._error
