"""A file's bytes, unpacked and within a limit. The image reader shares this."""

import gzip
import io
import zlib
from pathlib import Path

from edcap_dist.errors import InputError

_GZIP = b"\x1f\x8b\x08"
_PIECE = 2**24


def read_contents(path: Path, limit: int) -> bytes:
    try:
        path = path.expanduser()
        check_unpacked_size(path.stat().st_size, limit)
        with path.open("rb") as file:
            return unpacked(_read_within(file, limit), limit)
    except FileNotFoundError:
        raise InputError("there is no such file") from None
    except IsADirectoryError:
        raise InputError("this is a folder, not a file") from None
    except OSError as error:
        raise InputError(f"the file cannot be read ({error.strerror})") from None


def unpacked(data: bytes, limit: int) -> bytes:
    if not data.startswith(_GZIP):
        return data
    try:
        return _read_within(gzip.GzipFile(fileobj=io.BytesIO(data)), limit)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"the gzip file is damaged or incomplete ({error})") from None


def _read_within(stream: io.BufferedIOBase, limit: int) -> bytes:
    """In pieces, since neither a pipe nor gzip tells its size beforehand."""
    contents = io.BytesIO()
    while piece := stream.read(_PIECE):
        contents.write(piece)
        check_unpacked_size(contents.tell(), limit)
    return contents.getvalue()


def check_unpacked_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"the data takes more than {limit / 2**30:.3g} GiB, which is the limit; use a sample"
        )
