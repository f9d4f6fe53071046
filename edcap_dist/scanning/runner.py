"""The interface of runners, which take tasks to workers: in this process (local.py), or on Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from edcap_dist.scanning.worker import Speed, Worker

if TYPE_CHECKING:
    from edcap_dist.scanning.labels import Labels

# Work for one worker. It can be pickled, and doing it twice does no harm.
Task = Callable[[Worker, "Labels | None"], Any]
# Gives the next task, or None if there is none for now: a result may lead to more.
Take = Callable[[], Task | None]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Capacity:
    speed: Speed
    slots: int  # shards that can run at once
    processors: int  # cores or GPUs behind them
    description: str


class Runner(ABC):
    @abstractmethod
    def measure(self) -> Capacity: ...

    @abstractmethod
    def perform(self, take: Take, labels: "Labels | None") -> Generator[Any]:
        """Each task's result exactly once, in any order, until none is running and `take` has none.

        Closing the generator stops the work.
        """

    def perform_all(self, tasks: Iterable[Task]) -> Generator[Any]:
        """The same, for tasks that store no labels and lead to no more."""
        waiting = iter(tasks)
        return self.perform(lambda: next(waiting, None), None)

    def share(self, value: Value) -> Callable[[], Value]:
        """A way for many tasks to read something large, which then travels to each worker once."""
        return lambda: value
