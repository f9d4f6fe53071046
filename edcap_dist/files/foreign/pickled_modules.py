"""The user's own modules that a pickle needs. A pickle holds only their names."""

import bz2
import lzma
import re
import zlib
from contextlib import suppress
from pathlib import Path

from edcap_dist.files.foreign.python_models import imported, source_of

SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
# A class or function, from protocol 4 on and before it. joblib puts raw arrays between a pickle's steps, and torch
# a zip file around them, so they cannot be read one by one.
_NAMED = (
    re.compile(rb"\x8c.([\w.]+)\x94(?:\x8c.[\w.]+\x94|h.|j.{4})\x93", re.DOTALL),
    re.compile(rb"c([\w.]{1,200})\n[\w.]+\n"),
)
_SEARCHED_BYTES = 1 << 28


def own_modules(pickle: Path, folder: Path) -> dict[str, Path]:
    """The modules that the file names, and that lie beside it or in the folder, with their folders. No code runs."""
    if pickle.suffix.lower() not in SUFFIXES or not pickle.is_file():
        return {}
    with pickle.open("rb") as file:
        content = file.read(_SEARCHED_BYTES)
    for decompressor in (
        zlib.decompressobj(zlib.MAX_WBITS | 32),
        bz2.BZ2Decompressor(),
        lzma.LZMADecompressor(),
    ):
        with suppress(OSError, zlib.error, lzma.LZMAError):
            content = decompressor.decompress(content, _SEARCHED_BYTES) or content
    names = dict.fromkeys(name.decode() for pattern in _NAMED for name in pattern.findall(content))
    return {
        name: place
        for name in names
        if all(map(str.isidentifier, name.split(".")))
        and not re.match(r"__main__|edcap_dist\b|.*\.py$", name)
        for place in (folder, pickle.parent)
        if source_of(name, place)
    }


def import_own_modules(pickle: Path, folder: Path) -> None:
    """Imports them as a model named in Python code is, so that they travel to Ray's workers with the model."""
    for name, place in own_modules(pickle, folder).items():
        imported(name, source_of(name, place), place)
