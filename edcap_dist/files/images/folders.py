"""Pictures in one folder a class."""

import io
import posixpath
import re

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.images.common import Files, Labelled, of_split, split_of
from edcap_dist.files.limits import check_pixels

PICTURE = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|avif|heic|p[bgp]m)$", re.IGNORECASE)
_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def read_class_folders(names: list[str], files: Files, source: str, split: str | None) -> Labelled:
    shared, below = _branches(names)
    # CIFAR-100 has a class called train: a split's folder holds further folders.
    if any(split_of(folders[0]) and len(folders) > 1 for folders in below.values()):
        in_splits = [name for name, folders in below.items() if split_of(folders[0])]
        below = _branches(of_split(in_splits, split, lambda name: below[name][0]))[1]
    else:
        of_split([next(filter(split_of, reversed([source, *shared])), source)], split)
    classes = [folders[0] for folders in below.values()]
    if all(map(split_of, set(classes))):
        raise InputError(f"the images in {classes[0]} are not sorted into one folder a class")
    numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in set(classes))
    return _stack_pictures(list(below), files), np.array(classes).astype(np.int64 if numbered else str)


def _branches(names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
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
