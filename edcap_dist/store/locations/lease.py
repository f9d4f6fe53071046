"""A lease keeps a second driver out of a folder, on any storage, and never needs to be unlocked by hand.

The holder rewrites a small file every few seconds. A newcomer that finds it dead creates the file with the next
number, which only one can do. The file also tells how far the holder has got, and one beside it asks it to stop.
"""

import _thread
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.store.locations.location import TRANSIENT, Location

_PREFIX, _STOP = f"{TRANSIENT}lease-", f"{TRANSIENT}stop-"
_BEAT_SECONDS, _EXPIRY_SECONDS = 2.0, 30.0
# Clocks may differ, so even a lease that looks expired is watched for this long.
_FEWEST_BEATS_WATCHED = 3
_STOP_SECONDS = 120.0
_held_here: set[str] = set()
_progress: str | None = None


class Holder(msgspec.Struct, frozen=True):
    """The content of a lease's file."""

    identity: Annotated[str, msgspec.Meta(pattern=r"\A\w+\Z")]  # it becomes part of a file's name
    host: str
    machine: str | None  # equal where process numbers mean the same
    pid: int
    renewed: float
    started: str | None = None  # 0.1.0 needs the key
    progress: str | None = None

    @property
    def name(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def age(self) -> float:
        return time.time() - self.renewed

    @property
    def is_local(self) -> bool:
        return self.machine is not None and self.machine == _machine()

    @property
    def is_proved_dead(self) -> bool:
        if self.is_local and self.pid == os.getpid():
            return self.identity not in _held_here
        return self.is_local and not _still_runs(self.pid, self.renewed)


class Lease:
    """This process's hold on a folder, which a heartbeat renews."""

    def __init__(self, folder: Location, number: int) -> None:
        self._folder, self._number, self._identity = folder, number, secrets.token_hex(8)
        self.file = _file(folder, number)
        self._lost, self._stop_file = False, folder / f"{_STOP}{self._identity}"
        self._in_main_thread = threading.current_thread() is threading.main_thread()

    def confirm(self) -> None:
        """Raises if the folder has been taken over."""
        self._look(self._folder)
        if self._lost:
            raise RunError(
                f"This run no longer holds {self._folder}: it was asked to stop, another took over while it was"
                " stalled, or the store was removed."
            )

    def _look(self, folder: Location) -> None:
        holder = _read(folder, self._number)
        self._lost |= holder is None or holder.identity != self._identity

    def _content(self) -> bytes:
        return msgspec.json.encode(
            Holder(
                self._identity, socket.gethostname(), _machine(), os.getpid(), time.time(), progress=_progress
            )
        )

    def _beat(self, stopped: threading.Event) -> None:
        while not self._lost and not stopped.wait(_BEAT_SECONDS):
            # The scan's own writes report a failure of the storage.
            with suppress(EdcapError):
                self._lost |= max(_numbers(self._folder.impatient), default=0) != self._number
                self._look(self._folder.impatient)
                if not self._lost:
                    self.file.impatient.write(self._content())
                    if self._stop_file.impatient.exists():
                        self._stop_file.impatient.delete()
                        self._stop()

    def _stop(self) -> None:
        """As Ctrl-C would. Where that is not this run's to take, it gives the lease up, which its next write finds."""
        numbers = [
            each
            for each in (signal.SIGTERM, signal.SIGINT)
            if signal.getsignal(each) is signal.default_int_handler
        ]
        if not (numbers and self._in_main_thread):
            self._release()
        elif hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, numbers[0])
        else:
            _thread.interrupt_main(numbers[0])

    def _release(self) -> None:
        with suppress(EdcapError):
            self._look(self._folder.impatient)
            if not self._lost:
                self.file.impatient.delete()


@contextmanager
def held(folder: Location) -> Iterator[Lease]:
    """Holds the folder's lease. Makes the folder if need be, and leaves nothing behind."""
    with ExitStack() as stack:
        if folder.make_folder():
            stack.callback(folder.delete_if_empty)
        earlier = _numbers(folder)
        for number in earlier:
            _wait_until_gone(folder, number)
        lease = Lease(folder, max(earlier, default=0) + 1)
        if not _held_here:
            announce(None)
        _held_here.add(lease._identity)
        stack.callback(_held_here.discard, lease._identity)
        stack.callback(lease._release)
        if not lease.file.create(lease._content()) or _numbers(folder) - earlier != {lease._number}:
            raise InputError(f"Another run is writing to {folder}.")
        for number in earlier:
            _file(folder, number).delete()
        folder.sweep()
        stopped = threading.Event()
        heartbeat = threading.Thread(target=lease._beat, args=(stopped,), name="edcap-lease", daemon=True)
        heartbeat.start()
        stack.callback(heartbeat.join)
        stack.callback(stopped.set)
        yield lease


def announce(progress: str | None) -> None:
    """This process's leases tell it from their next beat on."""
    global _progress
    _progress = progress


def holder_of(folder: Location) -> Holder | None:
    """The driver that holds the folder. One that died on another machine counts until its lease expires."""
    holders = filter(None, (_read(folder, number) for number in _numbers(folder)))
    return next((each for each in holders if not each.is_proved_dead and each.age < _EXPIRY_SECONDS), None)


def is_held(folder: Location) -> bool:
    return holder_of(folder) is not None


def stop_holder(folder: Location) -> None:
    """Asks the driver that holds the folder to stop, and returns once it has."""
    if (holder := holder_of(folder)) is None:
        return
    (request := folder / f"{_STOP}{holder.identity}").write(b"")
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        while (now := holder_of(folder)) and now.identity == holder.identity:
            if time.monotonic() > deadline:
                raise RunError(f"The run has not stopped within {_STOP_SECONDS:.0f} s. It is {holder.name}.")
            time.sleep(_BEAT_SECONDS / 8)
    finally:
        request.delete()


def _wait_until_gone(folder: Location, number: int) -> None:
    """Returns once this lease's holder is known to have gone, and refuses if it shows life."""
    holder = now = _read(folder, number)
    if holder is None or holder.is_proved_dead:
        return
    if not holder.is_local or holder.age >= _EXPIRY_SECONDS:
        seconds = max(_FEWEST_BEATS_WATCHED * _BEAT_SECONDS, _EXPIRY_SECONDS - max(0, holder.age))
        logging.getLogger(__name__).warning(
            "Waiting up to %.0f s to see whether %s still writes to %s.", seconds, holder.name, folder
        )
        deadline = time.monotonic() + seconds
        while now == holder and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 4)
            now = _read(folder, number)
        if now in (holder, None):
            return
    raise InputError(f"Another run is writing to {folder}: {holder.name}.")


def _file(folder: Location, number: int) -> Location:
    return folder / f"{_PREFIX}{number}"


def _numbers(folder: Location) -> set[int]:
    endings = (name.removeprefix(_PREFIX) for name in folder.names() if name.startswith(_PREFIX))
    return {int(ending) for ending in endings if ending.isdecimal()}


def _read(folder: Location, number: int) -> Holder | None:
    try:
        return msgspec.json.decode(_file(folder, number).read() or b"", type=Holder)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _machine() -> str | None:
    """This boot and, on Linux, this namespace of processes and user. None where Linux's /proc does not tell."""
    if sys.platform != "linux":
        import psutil

        # It wavers by a second or so. Where that changes the minute, the holder is judged by its beat.
        return f"{socket.gethostname()} {psutil.boot_time() // 60}"
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _still_runs(pid: int, seen: float) -> bool:
    """Whether a process that ran at that time does now. One that began since has only been given its number."""
    import psutil

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < seen + _BEAT_SECONDS + 1
    except psutil.AccessDenied:
        return True
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        return False
