"""A file's bytes, text or archive, within a limit. Messages leave it to `naming` to name the file."""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edcap_dist.core.errors import InputError
from edcap_dist.files.limits import check_bytes

_GZIP = b"\x1f\x8b\x08"
_PIECE, _SKIPPED_PIECE = 2**26, 2**18


@contextmanager
def naming(file: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def user_path(name: str | os.PathLike[str]) -> Path:
    """With the home folder for a leading ~. Names such as ~$plants.xlsx stay, where pathlib would raise."""
    if "\0" in os.fspath(name):
        raise InputError(f"{os.fspath(name)!r} cannot be the name of a file")
    return Path(os.path.expanduser(name))


def read_contents(path: Path, limit: int) -> bytes:
    """Unpacked, if the file is gzipped."""
    contents = io.BytesIO()
    try:
        path = user_path(path)
        check_bytes(path.stat().st_size, limit)
        with path.open("rb") as file:
            # In pieces, since a pipe does not tell its size.
            while piece := file.read(_PIECE):
                check_bytes(contents.tell() + len(piece), limit)
                contents.write(piece)
    except FileNotFoundError:
        raise InputError("there is no such file") from None
    except IsADirectoryError:
        raise InputError("this is a folder, not a file") from None
    except OSError as error:
        raise InputError(f"the file cannot be read ({error.strerror})") from None
    return unpacked(contents.getvalue(), limit)


def unpacked(data: bytes, limit: int) -> bytes:
    if not data.startswith(_GZIP):
        return data
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            if len(start := stream.read(min(_PIECE, limit))) < min(_PIECE, limit):
                return start
            # A first pass keeps nothing, so what is too large never takes its memory.
            while stream.read(_SKIPPED_PIECE):
                check_bytes(stream.tell(), limit)
            size = stream.tell()
            stream.seek(0)
            return stream.read(size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"the gzip file is damaged or incomplete ({error})") from None


def open_archive(file: Path | io.BytesIO, limit: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    check_bytes(sum(entry.file_size for entry in archive.infolist()), limit)
    # zipfile does not count the entries, so one with a damaged length can swallow those after it.
    if any(b"PK\1\2" in entry.comment for entry in archive.infolist()):
        raise zipfile.BadZipFile("its list of files is cut short")
    return archive


def decode(data: bytes) -> tuple[str, str]:
    """The text, with a line feed at the end of each line, and the name of its encoding."""
    # Imported here, since it takes 50 ms and a scan of arrays needs none of it.
    import chardet

    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=max(1, len(data)))
    if (encoding := found["encoding"]) is None:
        raise InputError("this is not text in any known encoding")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read(), encoding
    except UnicodeError:
        raise InputError(f"the text is not valid {encoding}. Save it as UTF-8") from None
