"""Arrays of images and labels in an `.npz` archive."""

import re
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.images.common import Labelled, of_split, split_of
from edcap_dist.files.limits import BINARY_BYTES, check_bytes

_NPZ_IMAGES = re.compile(r"(^|_)(x|images?|imgs|data)(_|$)|^arr_0$", re.IGNORECASE)
_NPZ_LABELS = re.compile(r"(^|_)(y|labels?|targets?)(_|$)|^arr_1$", re.IGNORECASE)


def read_npz(path: Path, split: str | None) -> Labelled:
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    arrays = []
    for role, pattern in (("images", _NPZ_IMAGES), ("labels", _NPZ_LABELS)):
        keys = [key for key in sizes if pattern.search(key) and not key.lower().endswith("names")]
        if (
            not keys
            or len(keys := of_split(keys, split, lambda key: key if split_of(key) else path.name)) > 1
        ):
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
