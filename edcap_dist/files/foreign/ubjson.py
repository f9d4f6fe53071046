"""Reads Universal Binary JSON, as much of it as XGBoost writes."""

from io import BytesIO
from typing import Any

import numpy as np

_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_WORDS = {b"T": True, b"F": False, b"Z": None}


def read(stream: BytesIO, marker: bytes | None = None) -> Any:
    """The next value. An array of one type of number comes as a numpy array."""
    marker = marker or stream.read(1)
    if marker in _WORDS:
        return _WORDS[marker]
    if marker in _NUMBERS:
        return _numbers(stream, marker, 1).item()
    if marker == b"S":
        return stream.read(read(stream)).decode()
    if marker == b"{":
        entries = {}
        while (marker := stream.read(1)) != b"}":
            key = stream.read(read(stream, marker)).decode()
            entries[key] = read(stream)
        return entries
    if marker == b"[":
        kind = stream.read(1) if (marker := stream.read(1)) == b"$" else None
        if (stream.read(1) if kind else marker) == b"#":
            count = read(stream)
            return _numbers(stream, kind, count) if kind else [read(stream) for _ in range(count)]
    raise ValueError(f"byte {stream.tell()} does not start a value")


def _numbers(stream: BytesIO, marker: bytes, count: int) -> np.ndarray:
    kind = np.dtype(_NUMBERS[marker])
    return np.frombuffer(stream.read(count * kind.itemsize), kind, count)
