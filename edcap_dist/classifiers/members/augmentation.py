"""Random changes to training images that keep their class."""

from math import radians

import torch
from torch import Tensor
from torch.nn import functional

_LARGEST_TURN = radians(10)


def flip_and_turn(inputs: Tensor) -> Tensor:
    """Mirrors half of the `(members, rows, channels, height, width)` images and turns each a little."""
    images = inputs.flatten(0, 1)
    height, width = images.shape[2:]
    angle, coin = torch.rand(2, len(images), 1, 1, device=images.device, dtype=images.dtype) * 2 - 1
    cos, sin = (angle * _LARGEST_TURN).cos(), (angle * _LARGEST_TURN).sin()
    # Pixel centres, measured from the middle of the image.
    across = (torch.arange(width, device=images.device, dtype=images.dtype) - (width - 1) / 2) * coin.sign()
    down = torch.arange(height, device=images.device, dtype=images.dtype)[:, None] - (height - 1) / 2
    sources = (across * cos - down * sin) * (2 / width), (across * sin + down * cos) * (2 / height)
    return functional.grid_sample(images, torch.stack(sources, 3), align_corners=False).reshape(inputs.shape)
