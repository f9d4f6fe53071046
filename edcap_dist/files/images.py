"""Labelled images from IDX files, `.npz` archives, CIFAR's binary batches and class folders."""

import io
import math
import posixpath
import re
import struct
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from tokenize import TokenError

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.core.options import checks_keywords
from edcap_dist.files.contents import (
    DAMAGE,
    HIDDEN,
    ZIP,
    naming,
    open_archive,
    read_contents,
    unpacked,
    user_path,
)
from edcap_dist.files.limits import BINARY_BYTES, MOST_PIXELS, check_bytes, check_pixels

# Relative paths, each with a function that gives the file's bytes.
Files = dict[str, Callable[[], bytes]]
LabelledImages = tuple[np.ndarray, np.ndarray]
_SPLIT_WORDS = {
    "train": "train|training|data_batch",
    "test": "test|testing|t10k",
    "val": "val|valid|validation",
}

_IDX = re.compile(r"images[-._]idx3[-._]ubyte(\.gz)?$", re.IGNORECASE)
_CIFAR = re.compile(r"(^|/)(data_batch_\d+|test_batch|train|test)\.bin$", re.IGNORECASE)

_NPZ_IMAGES = re.compile(r"(^|_)(x|images?|imgs|data)(_|$)|^arr_0$", re.IGNORECASE)
_NPZ_LABELS = re.compile(r"(^|_)(y|labels?|targets?)(_|$)|^arr_1$", re.IGNORECASE)

_PICTURE = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|avif|heic|p[bgp]m)$", re.IGNORECASE)
_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def is_image_source(path: str | Path) -> bool:
    """Whether a path names images, judged by its name or by those in a zip. A folder is never a table."""
    path = user_path(path)
    if path.suffix.lower() == ".zip":
        with suppress(*DAMAGE, ValueError), path.open("rb") as file:
            names = zipfile.ZipFile(file).namelist() if file.read(len(ZIP)) == ZIP else []
            return any(_IDX.search(name) or _CIFAR.search(name) or _is_sorted_picture(name) for name in names)
    is_idx = bool(re.search(r"idx\d[-._]ubyte", path.name.lower()))
    return is_idx or path.suffix.lower() in (".npz", ".zip", ".bin") or path.is_dir()


@checks_keywords
def load_images(path: str | Path, *, split: str | None = None) -> LabelledImages:
    """Read labelled images, with their pixels scaled to [0, 1].

    Parameters
    ----------
    path : str or Path
        An IDX file, an `.npz` archive, a CIFAR batch, or a folder or zip of these or of one folder for each class.
    split : {"train", "test"}, optional
        The part to read. By default it is the file that is named, or the training part, or the only part.

    Returns
    -------
    images : ndarray of float32, of shape (n, channels, height, width)
    labels : ndarray of shape (n,)

    Examples
    --------
    >>> import numpy as np
    >>> import edcap_dist as ed
    >>> np.savez("digits.npz", images=np.zeros((2, 8, 8), np.uint8), labels=[3, 7])
    >>> images, labels = ed.load_images("digits.npz")
    >>> images.shape, labels.tolist()
    ((2, 1, 8, 8), [3, 7])
    """
    if split not in (None, "train", "test"):
        raise InputError(f'split must be "train" or "test", not {split!r}')
    with naming(path):
        try:
            pixels, labels = _load(user_path(path), split)
        except DAMAGE as error:
            raise InputError(f"the file is damaged, incomplete or locked ({error})") from None
        check_pixels(pixels.size)
        if not pixels.size:
            raise InputError("there are no images")
        if len(pixels) != len(labels):
            raise InputError(f"there are {len(pixels):,} images but {len(labels):,} labels")
        return _to_unit_range(pixels), labels.astype(np.int64) if labels.dtype.kind in "iu" else labels


def _load(path: Path, split: str | None) -> LabelledImages:
    if not path.exists():
        raise InputError("there is no such file or folder")
    if path.suffix.lower() == ".npz":
        return _read_npz(path, split)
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
        is_unpacked = any(kind.search(name) for name in files for kind in (_IDX, _CIFAR, _PICTURE))
        if len(archives) == 1 and not is_unpacked:
            return _load(path / archives[0], split)
        return _read_collection(files, path.resolve().name, split)
    files = _on_disk(path.parent, path.parent.iterdir())
    if not (_IDX.search(path.name) or path.suffix.lower() == ".bin"):
        raise InputError(
            "name a folder, a .zip, an .npz, a CIFAR .bin, or an IDX file of images (*-images-idx3-ubyte)"
        )
    names = [path.name]
    if split is not None and _split_of(path.name) not in (split, None):
        stems = {name: re.sub("train|test|t10k|.gz$", "", name.lower()) for name in [path.name, *files]}
        if _IDX.search(path.name):
            alike = [name for name in files if stems[name] == stems[path.name]]
        else:
            alike = list(filter(_CIFAR.search, files))
        names = _in_split(alike, split)
    if _IDX.search(path.name):
        return _read_idx(names, files, path.parent.resolve().name)
    return _read_cifar(names, files)


def _on_disk(folder: Path, paths: Iterable[Path]) -> Files:
    return {
        path.relative_to(folder).as_posix(): partial(read_contents, path, MOST_PIXELS)
        for path in paths
        if path.is_file()
    }


def _read_collection(files: Files, source: str, split: str | None) -> LabelledImages:
    visible = sorted(name for name in files if not HIDDEN.search(name))
    if names := [name for name in visible if _IDX.search(name)]:
        return _read_idx(_in_split(names, split), files, source)
    if names := [name for name in visible if _CIFAR.search(name)]:
        return _read_cifar(_in_split(names, split), files)
    if names := list(filter(_is_sorted_picture, visible)):
        return _read_class_folders(names, files, source, split)
    raise InputError(
        "found no IDX files, CIFAR binary batches, or folders of images with one folder a class. "
        "Unpack any tar archive; CIFAR's Python version is a pickle and is not read"
    )


def _is_sorted_picture(name: str) -> bool:
    return "/" in name and bool(_PICTURE.search(name)) and not HIDDEN.search(name)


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


def _split_of(name: str) -> str | None:
    for split, words in _SPLIT_WORDS.items():
        if re.search(f"(?i)(?<![a-z])({words})(?![a-z])", name):
            return split
    return None


def _in_split(
    names: list[str], split: str | None, part: Callable[[str], str] = lambda name: Path(name).name
) -> list[str]:
    """The names in the split, as told by `part` of each. What is not split at all is for training."""
    splits = {name: _split_of(part(name)) or "train" for name in names}
    present = sorted(set(splits.values()))
    wanted = split or (present[0] if len(present) == 1 else "train")
    if wanted == "test" and present == ["val"]:
        return names  # The user has named the validation folder itself.
    if wanted not in present:
        raise InputError(f"there is no {wanted!r} split, only {' and '.join(map(repr, present))}")
    return [name for name in names if splits[name] == wanted]


def _read_idx(names: list[str], files: Files, source: str) -> LabelledImages:
    sets = sorted({Path(name).name.removesuffix(".gz") for name in names})
    if len(sets) > 1:
        raise InputError(f"there are several sets of images; name the file of one: {', '.join(sets)}")
    stem = re.sub(r"[^a-z0-9]", "", _IDX.sub("labels-idx1-ubyte", sets[0]).lower())
    labels = [name for name in files if re.sub(r"\.gz$|[^a-z0-9]", "", Path(name).name.lower()) == stem]
    if not labels:
        raise InputError(f"the labels, {_IDX.sub('labels-idx1-ubyte', sets[0])}, are not beside the images")
    folders = {Path(name).parent for name in names}
    if len(folders) > 1 and len({unpacked(files[name](), MOST_PIXELS) for name in names}) > 1:
        raise InputError(f"there are several sets of images; name the file of one: {', '.join(names)}")
    pixels = _idx_array(files, names[0], dimensions=3)
    if "emnist" in f"{source}/{names[0]}".lower():
        pixels = pixels.swapaxes(1, 2)
    return pixels[:, None], _idx_array(files, labels[0], dimensions=1)


def _idx_array(files: Files, name: str, dimensions: int) -> np.ndarray:
    data = unpacked(files[name](), MOST_PIXELS)
    start = 4 + 4 * dimensions
    if len(data) < start or data[:4] != bytes([0, 0, 8, dimensions]):
        raise InputError(f"{name} is not an IDX file of bytes in {dimensions} dimension(s)")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if math.prod(shape) != len(data) - start:
        raise InputError(
            f"{name} is damaged or incomplete: {len(data) - start:,} bytes for the shape {shape}"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_cifar(names: list[str], files: Files) -> LabelledImages:
    """A record is a label and 3,072 bytes. CIFAR-100 has a coarse label first, then the fine one."""
    pixels, labels = [], []
    for name in names:
        data = np.frombuffer(files[name](), np.uint8)
        length = next((length for length in (3073, 3074) if len(data) % length == 0), None)
        if length is None:
            raise InputError(
                f"{name} is not a complete CIFAR batch: {len(data):,} bytes are no whole number of images"
            )
        records = data.reshape(-1, length)
        pixels.append(records[:, -3072:].reshape(-1, 3, 32, 32))
        labels.append(records[:, -3073])
        check_pixels(sum(batch.size for batch in pixels))
    return np.concatenate(pixels), np.concatenate(labels)


def _read_npz(path: Path, split: str | None) -> LabelledImages:
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    arrays = []
    for role, pattern in (("images", _NPZ_IMAGES), ("labels", _NPZ_LABELS)):
        keys = [key for key in sizes if pattern.search(key) and not key.lower().endswith("names")]
        if keys:
            keys = _in_split(keys, split, lambda key: key if _split_of(key) else path.name)
        if len(keys) != 1:
            raise InputError(
                f"cannot tell which of the arrays {', '.join(sizes)} holds the {role}. "
                "Call them images and labels, or x_train, y_train, x_test and y_test"
            )
        check_bytes(sizes[keys[0]], BINARY_BYTES)
        try:
            with np.load(path, allow_pickle=False) as npz:
                arrays.append(np.asarray(npz[keys[0]]))
        except (ValueError, TypeError, LookupError, OverflowError, MemoryError, SyntaxError, TokenError):
            raise InputError(
                f"{keys[0]} is damaged or holds pickled objects, which are never loaded"
            ) from None
    pixels, labels = arrays
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(f"the labels must be one to an image, not of the shape {labels.shape}")
    if labels.dtype.kind not in "biufSU" or not labels.itemsize:
        raise InputError(f"the labels hold {labels.dtype} values, not numbers or text")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == np.rint(labels))).all():
            raise InputError("some labels are missing or are not whole numbers")
        labels = labels.astype(np.int64)
    return _channels_first(pixels), labels.ravel()


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3:
        return pixels[:, None]
    first, last = (pixels.ndim == 4 and pixels.shape[axis] <= 4 for axis in (1, -1))
    if first == last:
        raise InputError(
            f"cannot tell the channels in the shape {pixels.shape}. Save images as (n, height, width), "
            "or with one to four channels before or after the height and width"
        )
    return pixels if first else pixels.transpose(0, 3, 1, 2)


def _read_class_folders(names: list[str], files: Files, source: str, split: str | None) -> LabelledImages:
    shared, below = _common_folders(names)
    # CIFAR-100 has a class called train: a split's folder holds further folders.
    if any(_split_of(folders[0]) and len(folders) > 1 for folders in below.values()):
        in_splits = [name for name, folders in below.items() if _split_of(folders[0])]
        below = _common_folders(_in_split(in_splits, split, lambda name: below[name][0]))[1]
    else:
        _in_split([next(filter(_split_of, reversed([source, *shared])), source)], split)
    classes = [folders[0] for folders in below.values()]
    if all(map(_split_of, set(classes))):
        raise InputError(f"the images in {classes[0]} are not sorted into one folder a class")
    numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in set(classes))
    return _stack_pictures(list(below), files), np.array(classes).astype(np.int64 if numbered else str)


def _common_folders(names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The folders that hold every file, and each file's folders below them. Loose files have no class."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in names]).split("/")
    depth = len(shared) if shared[0] else 0
    below = {name: folders for name in names if (folders := name.split("/")[depth:-1])}
    return (shared, below) if below else (shared[:-1], dict.fromkeys(names, shared[-1:]))


def _stack_pictures(names: list[str], files: Files) -> np.ndarray:
    pictures: list[np.ndarray] = []
    for name in names:
        pictures.append(picture := _picture(files[name](), name, len(names)))
        if picture.shape[:2] != pictures[0].shape[:2] or picture.dtype != pictures[0].dtype:
            sizes = [f"{p.shape[1]}x{p.shape[0]} with {8 * p.itemsize} bits" for p in (picture, pictures[0])]
            raise InputError(
                f"{name} is {sizes[0]}, but {names[0]} is {sizes[1]}. Convert the images to one size"
            )
    shape = (*pictures[0].shape[:2], max(picture.shape[2] for picture in pictures))
    return np.stack([np.broadcast_to(picture, shape) for picture in pictures]).transpose(0, 3, 1, 2)


def _picture(data: bytes, name: str, count: int) -> np.ndarray:
    """(height, width, 1 or 3), upright, with anything transparent laid on white."""
    from PIL import Image, ImageOps

    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS)
        mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
        check_pixels(count * image.width * image.height * len(mode))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return np.atleast_3d(np.asarray(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert(mode)))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is too large: {error}") from None
    except Exception:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"{name} is damaged, or is none of {', '.join(_PICTURE_FORMATS)}") from None
