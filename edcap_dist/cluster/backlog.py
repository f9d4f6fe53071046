"""The tasks that no actor has: new ones, and those to try again."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from edcap_dist.scanning.runner import Take, Task


@dataclass(eq=False)
class Errand:
    task: Task
    failed_on: list[str | None] = field(default_factory=list)  # a node for each failed attempt


class Backlog:
    def __init__(self, take: Take) -> None:
        self._take, self._waiting = take, deque[Errand]()

    def __bool__(self) -> bool:
        if not self._waiting and (task := self._take()) is not None:
            self._waiting.append(Errand(task))
        return bool(self._waiting)

    def pop(self) -> Errand:
        return self._waiting.popleft()

    def put_back(self, errands: Iterable[Errand]) -> None:
        """They go first, so that one that always fails is soon found out."""
        self._waiting.extendleft(errands)
