"""When each kernel is checked against the reference, and the error that says one was wrong."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from edcap_dist.core.errors import WrongResultError

# After its first check, a kernel earns this share of its running time for more.
_SHARE_FOR_CHECKS = 0.02
# A check is taken to cost at least this, so that the shortest scans pay for none.
_LEAST_CHECK_SECONDS = 0.01
# A launch that gives a label for the first time is checked at once, but only so often.
_MOST_CHECKS_OF_NEW_LABELS = 4

TOO_LARGE = "it would overflow the stack"

Result = TypeVar("Result")


class KernelId(NamedTuple):
    kind: str  # "dense", "box", "list", "proving" or "painting"
    arithmetic: str  # "int16", "float32", "float64" or "integer"
    device: str

    def __str__(self) -> str:
        return f"{self.arithmetic} {self.kind} kernel on the {'GPU' if self.device == 'cuda' else 'CPU'}"


class KernelFault(WrongResultError):
    """A kernel failed a check. `was_trusted` if it had passed its first, so that results of it may have counted."""

    def __init__(self, kernel: KernelId, symptom: str, was_trusted: bool) -> None:
        super().__init__(kernel, symptom, was_trusted)
        self.kernel, self.symptom, self.was_trusted = kernel, symptom, was_trusted

    def __str__(self) -> str:
        return f"The {self.kernel} failed a check: {self.symptom}."

    @property
    def note(self) -> str:
        return f"{self} Its work is done again in a slower way."


class _CheckingTime(threading.local):
    seconds = 0.0


# What each thread has spent on checks, which a measurement of speed leaves out.
checking_time = _CheckingTime()


class SpotCheck:
    """One kernel's record. The kernel is checked on test inputs before its first launch, and then on some launches.

    Threads update the schedule without a lock. A lost update could only move a later check.
    """

    def __init__(self, kernel: KernelId, clock: Callable[[], float]) -> None:
        self.kernel, self._clock, self._first_check = kernel, clock, threading.Lock()
        self._trusted, self._symptom = False, ""
        self._earned, self._cost = 0.0, _LEAST_CHECK_SECONDS
        self._checked_labels: set[int] = set()
        self._checks_of_new_labels = 0

    def run(
        self,
        launch: Callable[[], Result],
        labels_in: Callable[[Result], Iterable[int]],
        check_first: Callable[[], Iterable[int]],
        check: Callable[[Result], Iterable[int]],
    ) -> Result:
        """The launch's result. Both checks call `require`, and return the labels that they compared."""
        self.require(not self._symptom, self._symptom)
        if not self._trusted:
            with self._first_check:
                if not self._trusted:
                    self._spend(check_first)
                    self._trusted, self._cost = True, _LEAST_CHECK_SECONDS
        began = time.perf_counter()
        result = launch()
        seconds = time.perf_counter() - began
        self._earned += _SHARE_FOR_CHECKS * seconds
        may_be_new = self._checks_of_new_labels < _MOST_CHECKS_OF_NEW_LABELS
        if may_be_new and not self._checked_labels.issuperset(labels_in(result)):
            self._checks_of_new_labels += 1
        elif self._earned < max(self._cost, 2 * seconds):  # A check repeats the launch.
            return result
        self._earned = 0.0
        self._spend(lambda: check(result))
        return result

    def require(self, holds: object, symptom: str) -> None:
        """A kernel that has failed once fails from then on."""
        if not holds:
            self._symptom = symptom
            raise KernelFault(self.kernel, symptom, self._trusted)

    def _spend(self, check: Callable[[], Iterable[int]]) -> None:
        began, worked = time.perf_counter(), self._clock()
        self._checked_labels.update(check())
        self._cost = max(_LEAST_CHECK_SECONDS, time.perf_counter() - began)
        checking_time.seconds += self._clock() - worked
