"""Images as a table with a column for each pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.core.errors import InputError
from edcap_dist.files import limits
from edcap_dist.files.tables import Table, as_table


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageTable(Table):
    shape: tuple[int, ...]  # of one image


def are_images(X: Any) -> bool:
    return len(getattr(X, "shape", ())) > 2


def image_table(images: Any, labels: Any = None) -> ImageTable:
    """`images` is an array or tensor of shape (n, ...). The pixels are not copied."""
    images = np.asarray(images.detach().cpu() if hasattr(images, "detach") else images)
    if images.dtype.kind not in "biuf" or not images.size:
        raise InputError(f"X holds no images: it has the shape {images.shape} and the type {images.dtype}.")
    limits.check_pixels(images.size)
    limits.check_shape(1, images[0].size)
    pixels = images.reshape(len(images), -1)
    if not (finite := np.isfinite(pixels).all(axis=1)).all():
        raise InputError(f"Image {finite.argmin()} (counting from 0) has a missing or infinite pixel.")
    y = as_table(pixels[:, :1], labels).y
    return ImageTable(pd.DataFrame(pixels, copy=False), y, named=False, shape=images.shape[1:])
