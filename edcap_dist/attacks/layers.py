"""Frozen layers that each do the work of the same layer in several members.

Members lie side by side along the features or channels. An input as wide as one member's is shared by all.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# From this size on, oneDNN's float32 product beats that of torch's BLAS on AMD's processors.
_WIDE_WEIGHTS = 1 << 16
_FEW_CHANNELS, _BLOCK = 4, 4


class Linear(nn.Module):
    """weight: `(members, outputs, inputs)`. bias: `(members, outputs)`."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        members, outputs, width = self.weight.shape
        inputs = inputs.to(self.weight.dtype)
        if inputs.shape[-1] == width:
            return _product(inputs, self.weight.flatten(0, 1), self.bias.flatten())
        inputs = inputs.unflatten(1, (members, width))
        if outputs == 1:  # Several times faster than a batch of products with one column.
            return (inputs * self.weight[:, 0]).sum(2) + self.bias[:, 0]
        return (
            torch.baddbmm(self.bias[:, None], inputs.transpose(0, 1), self.weight.mT)
            .transpose(0, 1)
            .flatten(1)
        )


def _product(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = inputs.is_cpu and inputs.dtype == torch.float32 and weight.numel() >= _WIDE_WEIGHTS
    if wide and torch.backends.mkldnn.is_available():
        return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(inputs, weight, bias)


class Convolution(nn.Module):
    def __init__(self, layers: Sequence[nn.Conv2d]) -> None:
        super().__init__()
        first = layers[0]
        self.stride, self.padding, self.dilation = first.stride, first.padding, first.dilation
        weight = torch.cat([layer.weight for layer in layers])
        self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last))
        self.bias = nn.Buffer(torch.cat([_bias_of(layer) for layer in layers]))
        simple = first.dilation == (1, 1) and first.stride[0] == first.stride[1]
        narrow = simple and weight.shape[1] <= _FEW_CHANNELS and not isinstance(first.padding, str)
        self.back = nn.Buffer(_block_kernel(weight, first.stride[0])) if narrow else None

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.weight.dtype, memory_format=torch.channels_last)
        if self.back is not None and images.shape[1] == self.weight.shape[1]:
            return _Narrow.apply(images, self)
        return self.convolved(images)

    def convolved(self, images: Tensor) -> Tensor:
        groups = images.shape[1] // self.weight.shape[1]
        return functional.conv2d(
            images, self.weight, self.bias, self.stride, self.padding, self.dilation, groups
        )


class _Narrow(torch.autograd.Function):
    """The way back to an image's few channels leaves most vector lanes empty, and takes ten times the way forth.

    Here it is a convolution from each block of outputs, whose channels are the pixels that the block has seen.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, layer: Convolution) -> Tensor:
        context.layer, context.size = layer, images.shape[2:]
        return layer.convolved(images)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = context.layer, context.size
        stride, (top, left) = layer.stride[0] * _BLOCK, layer.padding
        below, right = (-size % _BLOCK for size in slope.shape[2:])
        slope = functional.pad(slope, (0, right, 0, below)) if below or right else slope
        patches = functional.conv2d(slope, layer.back, stride=_BLOCK)
        seen = tuple(size + stride - layer.stride[0] for size in layer.weight.shape[2:])
        whole = tuple(size + stride * (n - 1) for size, n in zip(seen, patches.shape[2:], strict=True))
        padded = functional.fold(patches.flatten(2), whole, seen, stride=stride)
        return functional.pad(padded, (-left, width + left - whole[1], -top, height + top - whole[0])), None


def _block_kernel(weight: Tensor, stride: int) -> Tensor:
    """`(pixels seen, outputs, block, block)`: the weights, shifted to each place in a block."""
    spare = stride * (_BLOCK - 1)
    shifts = product(range(0, spare + 1, stride), repeat=2)
    shifted = torch.stack(
        [functional.pad(weight, (x, spare - x, y, spare - y)).flatten(1).T for y, x in shifts], 2
    )
    return shifted.unflatten(2, (_BLOCK, _BLOCK)).contiguous(memory_format=torch.channels_last)


class _Pool(nn.Module):
    """Max pooling over windows that do not overlap. Its way back needs no sums, and so no copy of its input."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return _Pooling.apply(images, self.size)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, size: Any) -> Tensor:
        largest, places = functional.max_pool2d(images, size, return_indices=True)
        context.unpool = partial(
            functional.max_unpool2d, indices=places, kernel_size=size, output_size=images.shape
        )
        return largest

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return context.unpool(slope), None


class _Flatten(nn.Flatten):
    """Hands the gradient back with its channels last, as the layers before it have theirs."""

    def forward(self, signal: Tensor) -> Tensor:
        if signal.requires_grad and signal.ndim == 4:
            signal.register_hook(lambda slope: slope.contiguous(memory_format=torch.channels_last))
        return super().forward(signal)


def merged(layers: Sequence[Any]) -> nn.Module | None:
    """One layer for all of these, if their kind has one."""
    first = layers[0]
    if isinstance(first, nn.Linear):
        return Linear(torch.stack([each.weight for each in layers]), torch.stack([*map(_bias_of, layers)]))
    if isinstance(first, nn.Conv2d):
        return Convolution(layers)
    if type(first) is nn.Flatten:
        return _Flatten(first.start_dim, first.end_dim)
    if type(first) is nn.MaxPool2d and str(first) == str(nn.MaxPool2d(first.kernel_size)):
        return None if first.return_indices else _Pool(first.kernel_size)
    if isinstance(first, nn.BatchNorm1d | nn.BatchNorm2d):
        joined = type(first)(
            first.num_features * len(layers), first.eps, 0, first.affine, first.track_running_stats
        )
        for name, tensor in joined.state_dict().items():
            if tensor.ndim:
                tensor.copy_(torch.cat([getattr(layer, name) for layer in layers]))
        return joined.eval().requires_grad_(False)
    return None


def _bias_of(layer: nn.Linear | nn.Conv2d) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
