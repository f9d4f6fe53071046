"""Finds which format a path holds, and brings its pixels to [0, 1]."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from lzma import LZMAError
from pathlib import Path

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import naming, open_archive, read_contents, user_path
from edcap_dist.files.images.binary import CIFAR, IDX, read_cifar, read_idx
from edcap_dist.files.images.common import Files, Labelled, of_split, split_of, without_split
from edcap_dist.files.images.folders import PICTURE, read_class_folders
from edcap_dist.files.images.npz import read_npz
from edcap_dist.files.limits import BINARY_BYTES, MOST_PIXELS, check_pixels

_DAMAGE = (OSError, EOFError, RuntimeError, UnicodeError, LZMAError, zipfile.BadZipFile, zlib.error)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")


def is_image_source(path: str | Path) -> bool:
    """Judged by the name alone. Any folder counts, since a table is never one."""
    path = user_path(path)
    named = path.suffix.lower() in (".npz", ".zip", ".bin") or re.search(
        r"idx\d[-._]ubyte", path.name.lower()
    )
    return bool(named) or path.is_dir()


def load_images(path: str | Path, *, split: str | None = None) -> Labelled:
    """float32 images of shape (n, channels, height, width) in [0, 1], and their n labels.

    `split` is "train" or "test". Without it: the file that is named, or the training part, or the only part.
    """
    if split not in (None, "train", "test"):
        raise InputError(f'split must be "train" or "test", not {split!r}')
    with naming(path):
        try:
            pixels, labels = _load(user_path(path), split)
        except _DAMAGE as error:
            raise InputError(f"the file is damaged, incomplete or locked ({error})") from None
        check_pixels(pixels.size)
        if not pixels.size:
            raise InputError("there are no images")
        if len(pixels) != len(labels):
            raise InputError(f"there are {len(pixels):,} images but {len(labels):,} labels")
        return _to_unit_range(pixels), labels.astype(np.int64) if labels.dtype.kind in "iu" else labels


def _load(path: Path, split: str | None) -> Labelled:
    if not path.exists():
        raise InputError("there is no such file or folder")
    if path.suffix.lower() == ".npz":
        return read_npz(path, split)
    if path.suffix.lower() == ".zip":
        with open_archive(path, BINARY_BYTES) as archive:
            files: Files = {
                name.replace("\\", "/").lstrip("/"): partial(archive.read, name)
                for name in archive.namelist()
            }
            # Opening compares an entry's two names, so that no picture is passed over for a damaged one.
            for name in filterfalse(_is_sorted_picture, archive.namelist()):
                archive.open(name).close()
            return _read_collection(files, path.stem, split)
    if path.is_dir():
        files = _on_disk(path, path.rglob("*"))
        archives = [name for name in files if name.lower().endswith((".zip", ".npz"))]
        if len(archives) == 1 and not any(
            kind.search(name) for name in files for kind in (IDX, CIFAR, PICTURE)
        ):
            return _load(path / archives[0], split)
        return _read_collection(files, path.resolve().name, split)
    files = _on_disk(path.parent, path.parent.iterdir())
    if not (IDX.search(path.name) or path.suffix.lower() == ".bin"):
        raise InputError(
            "name a folder, a .zip, an .npz, a CIFAR .bin, or an IDX file of images (*-images-idx3-ubyte)"
        )
    names = [path.name]
    if split is not None and split_of(path.name) not in (split, None):
        stem = without_split(path.name)
        alike = [
            name
            for name in files
            if (without_split(name) == stem if IDX.search(path.name) else CIFAR.search(name))
        ]
        names = of_split(alike, split)
    if IDX.search(path.name):
        return read_idx(names, files, path.parent.resolve().name)
    return read_cifar(names, files)


def _on_disk(folder: Path, paths: Iterable[Path]) -> Files:
    return {
        path.relative_to(folder).as_posix(): partial(read_contents, path, MOST_PIXELS)
        for path in paths
        if path.is_file()
    }


def _read_collection(files: Files, source: str, split: str | None) -> Labelled:
    visible = sorted(name for name in files if not _HIDDEN.search(name))
    if names := [name for name in visible if IDX.search(name)]:
        return read_idx(of_split(names, split), files, source)
    if names := [name for name in visible if CIFAR.search(name)]:
        return read_cifar(of_split(names, split), files)
    if names := list(filter(_is_sorted_picture, visible)):
        return read_class_folders(names, files, source, split)
    raise InputError(
        "found no IDX files, CIFAR binary batches, or folders of images with one folder a class. "
        "Unpack any tar archive; CIFAR's Python version is a pickle and is not read"
    )


def _is_sorted_picture(name: str) -> bool:
    return "/" in name and bool(PICTURE.search(name)) and not _HIDDEN.search(name)


def _to_unit_range(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"the images hold {pixels.dtype} values, not numbers")
    low, high = pixels.min(), pixels.max()
    is_16_bit = pixels.dtype.kind == "u" and pixels.itemsize == 2
    full = 65535 if is_16_bit else 1 if high <= 1 else 255
    whole = full == 1 or pixels.dtype.kind != "f" or (pixels == np.rint(pixels)).all()
    if not (low >= 0 and high <= full and whole):
        raise InputError(
            f"the pixels run from {low} to {high}. Give whole numbers up to 255, or values from 0 to 1"
        )
    images = np.array(pixels, np.float32, order="C")
    images /= full
    return images
