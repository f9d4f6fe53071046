"""Reads the JSON files that this package saves: one record or several, however they were reformatted since."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import decode, read_contents
from edcap_dist.files.limits import JSON_BYTES, check_bytes
from edcap_dist.store.locations import store_path

Record = TypeVar("Record")
_SPACE = re.compile(r"\s*")


def read_json_records(
    path: str | os.PathLike[str], kind: type[Record], format_name: str, newest: int, what: str
) -> list[Record]:
    """Those of this format. The file may hold others too, such as a job's attacks."""
    file = store_path(path)
    try:
        content = read_contents(file.local, JSON_BYTES) if file.local else file.read() or b""
        check_bytes(len(content), JSON_BYTES)
        values = [each for each in _values(decode(content)[0]) if isinstance(each, dict)]
        ours = [each for each in values if each.get("format") == format_name]
        for version in (each.get("format_version") for each in ours):
            if version != newest:
                advice = ", so it needs a newer edcap-dist" * (isinstance(version, int) and version > newest)
                raise InputError(f"its format_version is {version!r}, not {newest}{advice}")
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
