"""The one interface to storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, TypeVar

from edcap_dist.core.errors import RunError

# Files with this prefix come and go, and say nothing about whose folder it is.
TRANSIENT = ".edcap-"

Item = TypeVar("Item")
Result = TypeVar("Result")


class Location(ABC):
    """The name of a file or folder. It holds no credentials, so it can be shown and sent to workers.

    A file is always whole: a reader sees its old content or all of the new.
    """

    _requests_at_once: ClassVar[int]

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def local(self) -> Path | None:
        return None

    @property
    def impatient(self) -> "Location":
        """The same place, for requests that are not worth a long wait."""
        return self

    @abstractmethod
    def read(self) -> bytes | None:
        """None if there is no such file. Storage that cannot say raises."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is a file of this name."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders in this folder, if there is one."""

    @abstractmethod
    def write(self, content: bytes) -> None:
        """Durable on return. Makes the folders that it needs."""

    @abstractmethod
    def create(self, content: bytes) -> bool:
        """Never replaces a file, and says whether it now has this content. Durable after its folder's `flush`."""

    @abstractmethod
    def delete(self) -> None:
        """Remove this file, if it is there."""

    @abstractmethod
    def delete_all(self) -> None:
        """Remove this folder and all that is in it."""

    # The next four have nothing to do in a bucket: it has no folders, and an upload is either durable or absent.

    def make_folder(self) -> bool:
        """Whether it had to be made."""
        return False

    def flush(self) -> None:  # noqa: B027
        """Make this folder's list of files durable."""

    def delete_if_empty(self) -> None:  # noqa: B027
        """Remove this folder, unless it has files."""

    def sweep(self) -> None:  # noqa: B027
        """Remove what interrupted writes have left in this folder and below."""

    def update(self, content: bytes) -> None:
        if self.read() != content:
            self.write(content)

    def each(self, action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """The results in order, with as many requests at once as suits this storage."""
        pool = ThreadPoolExecutor(self._requests_at_once)
        try:
            return list(pool.map(action, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def _failure(self, verb: str, cause: object) -> RunError:
        return RunError(
            f"Could not {verb} {self}: {cause}. Finished work is kept; once that is mended, the same call continues."
        )
