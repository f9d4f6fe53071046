"""A file's bytes, text, archive, TOML or JSON, within a limit. Messages leave it to `naming` to say which file."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from edcap_dist.core.errors import InputError
from edcap_dist.files.limits import JSON_BYTES, SETTINGS_BYTES, check_bytes
from edcap_dist.store.locations import store_path

ZIP = b"PK\x03\x04"
# What unpacking raises, and the entries of an archive that nobody put there.
DAMAGE = (OSError, EOFError, RuntimeError, UnicodeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_COMPRESSIONS: dict[bytes, tuple[str, Any]] = {
    rb"\x1f\x8b\x08": ("gzip", gzip),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": ("bz2", bz2),
    rb"\xfd7zXZ\0": ("xz", lzma),
}
_PIECE, _SKIPPED_PIECE = 2**26, 2**18

Record = TypeVar("Record")
_SPACE = re.compile(r"\s*")


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Puts the file's name before the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path with the home folder for a leading ~. Names such as ~$plants.xlsx stay, where pathlib would raise."""
    if "\0" in os.fspath(name):
        raise InputError(f"{os.fspath(name)!r} cannot be the name of a file")
    return Path(os.path.expanduser(name))


def read_contents(path: Path, limit: int) -> bytes:
    """A file's bytes, unpacked if it is compressed with gzip, bz2 or xz."""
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
    name, library = next((each for start, each in _COMPRESSIONS.items() if re.match(start, data)), ("", None))
    if library is None:
        return data
    try:
        with library.open(io.BytesIO(data)) as stream:
            if len(start := stream.read(min(_PIECE, limit))) < min(_PIECE, limit):
                return start
            # A first pass keeps nothing, so what is too large never takes its memory.
            while stream.read(_SKIPPED_PIECE):
                check_bytes(stream.tell(), limit)
            size = stream.tell()
            stream.seek(0)
            return stream.read(size)
    except DAMAGE as error:
        raise InputError(f"the {name} file is damaged or incomplete ({error})") from None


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


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib  # A plain scan imports this module, and reads no TOML.

    with naming(path):
        text, _ = decode(read_contents(path, SETTINGS_BYTES))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def read_json_records(
    path: str | os.PathLike[str], kind: type[Record], format_name: str, newest: int, what: str
) -> list[Record]:
    """The records of one format in a JSON file, which may hold others too, such as a job's attacks."""
    file = store_path(path)
    try:
        content = read_contents(file.local, JSON_BYTES) if file.local else file.read() or b""
        check_bytes(len(content), JSON_BYTES)
        values = [each for each in _values(decode(content)[0]) if isinstance(each, dict)]
        ours = [each for each in values if each.get("format") == format_name]
        for version in (each.get("format_version") for each in ours):
            if type(version) is not int or not 1 <= version <= newest:
                advice = ", so it needs a newer edcap-dist" * (isinstance(version, int) and version > newest)
                raise InputError(
                    f"its format_version is {version!r}, not {f'1 to {newest}' if newest > 1 else 1}{advice}"
                )
        if not ours:
            raise InputError("it has no such record")
        return msgspec.convert(ours, list[kind])  # type: ignore[valid-type]
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file} as {what}: {error}.") from error


def _values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        yield from value if isinstance(value, list) else [value]
