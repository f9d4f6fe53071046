"""A lease keeps a second driver out of a folder, on any storage, and never needs to be unlocked by hand.

The holder rewrites a small file every few seconds. A newcomer that finds it dead creates the file with the next
number, which only one can do.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.store.locations.location import TRANSIENT, Location

_PREFIX = f"{TRANSIENT}lease-"
_BEAT_SECONDS, _EXPIRY_SECONDS = 2.0, 30.0
# Clocks may differ, so even a lease that looks expired is watched for this long.
_FEWEST_BEATS_WATCHED = 3
_held_here: set[str] = set()


class _Holder(msgspec.Struct, frozen=True):
    """The content of a lease's file."""

    identity: str
    host: str
    machine: str | None  # equal where process numbers mean the same
    pid: int
    started: str | None
    renewed: float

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
        return self.is_local and _start_of(self.pid) != self.started


class Lease:
    """This process's hold on a folder, which a heartbeat renews."""

    def __init__(self, folder: Location, number: int) -> None:
        self._folder, self._number, self._identity = folder, number, secrets.token_hex(8)
        self.file = _file(folder, number)
        self._lost = False

    def confirm(self) -> None:
        """Raises if the folder has been taken over."""
        self._look(self._folder)
        if self._lost:
            raise RunError(
                f"This run no longer holds {self._folder}: another took over while it was stalled,"
                " or the store was removed."
            )

    def _look(self, folder: Location) -> None:
        holder = _read(folder, self._number)
        self._lost |= holder is None or holder.identity != self._identity

    def _content(self) -> bytes:
        pid = os.getpid()
        return msgspec.json.encode(
            _Holder(self._identity, socket.gethostname(), _machine(), pid, _start_of(pid), time.time())
        )

    def _beat(self, stopped: threading.Event) -> None:
        while not self._lost and not stopped.wait(_BEAT_SECONDS):
            # The scan's own writes report a failure of the storage.
            with suppress(EdcapError):
                self._lost |= max(_numbers(self._folder.impatient), default=0) != self._number
                self._look(self._folder.impatient)
                if not self._lost:
                    self.file.impatient.write(self._content())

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


def is_held(folder: Location) -> bool:
    """Whether a driver holds the folder. One that died on another machine counts until its lease expires."""
    holders = (_read(folder, number) for number in _numbers(folder))
    return any(holder and not holder.is_proved_dead and holder.age < _EXPIRY_SECONDS for holder in holders)


def _wait_until_gone(folder: Location, number: int) -> None:
    """Returns once this lease's holder is known to have gone, and refuses if it shows life."""
    holder = now = _read(folder, number)
    if holder is None or holder.is_proved_dead:
        return
    who = f"process {holder.pid} on {holder.host}"
    if not holder.is_local or holder.age >= _EXPIRY_SECONDS:
        seconds = max(_FEWEST_BEATS_WATCHED * _BEAT_SECONDS, _EXPIRY_SECONDS - max(0, holder.age))
        logging.getLogger(__name__).warning(
            "Waiting up to %.0f s to see whether %s still writes to %s.", seconds, who, folder
        )
        deadline = time.monotonic() + seconds
        while now == holder and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 4)
            now = _read(folder, number)
        if now in (holder, None):
            return
    raise InputError(f"Another run is writing to {folder}: {who}.")


def _file(folder: Location, number: int) -> Location:
    return folder / f"{_PREFIX}{number}"


def _numbers(folder: Location) -> set[int]:
    endings = (name.removeprefix(_PREFIX) for name in folder.names() if name.startswith(_PREFIX))
    return {int(ending) for ending in endings if ending.isdecimal()}


def _read(folder: Location, number: int) -> _Holder | None:
    try:
        return msgspec.json.decode(_file(folder, number).read() or b"", type=_Holder)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _machine() -> str | None:
    """This boot, namespace of processes and user. None where Linux's /proc does not tell."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _start_of(pid: int) -> str | None:
    """When a living process started, which tells it from a later one with its number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
