"""IDX files and CIFAR's binary batches."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import unpacked
from edcap_dist.files.images.common import Files, Labelled
from edcap_dist.files.limits import MOST_PIXELS, check_pixels

IDX = re.compile(r"images[-._]idx3[-._]ubyte(\.gz)?$", re.IGNORECASE)
CIFAR = re.compile(r"(^|/)(data_batch_\d+|test_batch|train|test)\.bin$", re.IGNORECASE)


def read_idx(names: list[str], files: Files, source: str) -> Labelled:
    sets = sorted({Path(name).name.removesuffix(".gz") for name in names})
    if len(sets) > 1:
        raise InputError(f"there are several sets of images; name the file of one: {', '.join(sets)}")
    stem = re.sub(r"[^a-z0-9]", "", IDX.sub("labels-idx1-ubyte", sets[0]).lower())
    labels = [name for name in files if re.sub(r"\.gz$|[^a-z0-9]", "", Path(name).name.lower()) == stem]
    if not labels:
        raise InputError(f"the labels, {IDX.sub('labels-idx1-ubyte', sets[0])}, are not beside the images")
    if (
        len({Path(name).parent for name in names}) > 1
        and len({unpacked(files[n](), MOST_PIXELS) for n in names}) > 1
    ):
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


def read_cifar(names: list[str], files: Files) -> Labelled:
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
