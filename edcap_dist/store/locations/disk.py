"""Storage on a local or shared disk, with every write forced onto it."""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from edcap_dist.store.locations.location import TRANSIENT, Location, Result

_PARTIAL = ".partial"
_ABSENT = (FileNotFoundError, NotADirectoryError)
# How a file system says that it has no hard links, or cannot sync a folder. Windows says EINVAL.
_UNSUPPORTED = (errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_PAUSES_WHILE_OPEN = [0.001 * 2**turn for turn in range(11)]


@dataclass(frozen=True)
class DiskLocation(Location):
    """A file or folder, by its absolute path."""

    path: Path

    _requests_at_once = 8

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "DiskLocation":
        try:
            os.fsencode(name)
        except UnicodeEncodeError:
            # An axis's array is named after its column, which an ASCII locale may be unable to spell.
            name = os.fsdecode(name.encode(errors="surrogateescape"))
        return DiskLocation(self.path / name)

    @property
    def parent(self) -> "DiskLocation":
        return DiskLocation(self.path.parent)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def local(self) -> Path:
        return self.path

    def read(self) -> bytes | None:
        with self._trying("read"), suppress(*_ABSENT):
            return _once_closed(self.path.read_bytes)
        return None

    def exists(self) -> bool:
        with self._trying("read"):
            return self.path.is_file()

    def names(self) -> list[str]:
        with self._trying("read"), suppress(*_ABSENT):
            return os.listdir(self.path)
        return []

    def write(self, content: bytes) -> None:
        self.parent.make_folder()
        with self._trying("write to"):
            place(self.path, content)
            flush(self.path.parent)

    def create(self, content: bytes) -> bool:
        with self._trying("write to"), _partial(self.path, content) as partial:
            try:
                self.path.hardlink_to(partial)
            except OSError as error:
                if self.path.exists():
                    return self.read() == content
                if error.errno not in _UNSUPPORTED:
                    raise
                _once_closed(lambda: partial.replace(self.path))
        return True

    def delete(self) -> None:
        with self._trying("remove"), suppress(*_ABSENT):
            _once_closed(self.path.unlink)

    def delete_all(self) -> None:
        with self._trying("remove"), suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def make_folder(self) -> bool:
        with self._trying("write to"):
            if self.path.is_dir():
                return False
            self.parent.make_folder()
            self.path.mkdir(exist_ok=True)
            flush(self.path.parent)
        return True

    def flush(self) -> None:
        with self._trying("write to"):
            flush(self.path)

    def delete_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def sweep(self) -> None:
        for folder, _, names in os.walk(self.path):
            for name in names:
                if name.startswith(TRANSIENT) and name.endswith(_PARTIAL):
                    DiskLocation(Path(folder, name)).delete()

    @contextmanager
    def _trying(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(verb, error.strerror or error) from error


def flush(folder: Path) -> None:
    """Force a folder's list of files onto the disk, where the system has a way to."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _once_closed(action: Callable[[], Result]) -> Result:
    """Windows refuses a file that is being replaced or that another process, such as a virus scanner, has open."""
    for pause in _PAUSES_WHILE_OPEN if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def place(path: Path, content: bytes) -> None:
    """Afterwards the file holds its old content or all of the new. Flushing its folder makes that last."""
    with _partial(path, content) as partial:
        _once_closed(lambda: partial.replace(path))


@contextmanager
def _partial(path: Path, content: bytes) -> Iterator[Path]:
    # A name of its own, since a worker that was given up on may still be writing the same file.
    partial = path.with_name(f"{TRANSIENT}{secrets.token_hex(8)}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)
